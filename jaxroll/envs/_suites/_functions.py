"""Environments written as two functions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np

from jaxroll._core import checks, trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import _env, _purity, _spaces
from jaxroll.envs._dynamics import Dynamics, Outcome, own_truncation
from jaxroll.envs._env import Env
from jaxroll.envs._spaces import Discrete
from jaxroll.envs._transforms import _shared
from jaxroll.envs._transforms._time_limit import TimeLimit, time_limit

_STEP_RESULT = ("state", "obs", "reward", "terminated", "info")
_RESULTS: dict[str, list[tuple[str, ...]]] = {
    "reset": [("state", "obs")],
    "step": [_STEP_RESULT, ("state", "obs", "reward", "terminated", "truncated", "info")],
}


@dataclasses.dataclass(frozen=True)
class Functions(Dynamics):
    """Dynamics that call the user's functions."""

    reset_function: Callable[..., Any]
    step_function: Callable[..., Any]
    space: _spaces.Static
    mask_function: Callable[[PyTree], PyTree] | None

    def reset(self, key: chex.PRNGKey, params: PyTree) -> tuple[PyTree, PyTree]:
        return _call("reset", self.reset_function, {"key": key}, params)

    def step(self, key: chex.PRNGKey, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        arguments = {"key": key, "state": state, "action": action}
        result = _call("step", self.step_function, arguments, params)
        state, obs, reward, terminated, *truncated, info = result
        if not jax.tree_util.treedef_is_leaf(trees.structure(reward)):
            raise TypeError(
                f"step's reward must be one array, got {type(reward).__name__}. Stack the rewards "
                "of several agents or objectives."
            )
        if getattr(reward, "dtype", type(reward)) in (bool, np.bool_):
            raise TypeError(
                f"step's reward is a bool. It must return ({', '.join(_STEP_RESULT)}), with the "
                "state first, and not Gymnasium's five values. If a bool is meant, make it a float."
            )
        if not truncated:
            return Outcome(state, obs, reward, terminated, False, info)
        cut = own_truncation(checks.flags(f"{self.name}: truncated", truncated[0], ()))
        return Outcome(state, obs, reward, terminated, cut, info)

    def shortest_truncation(self, params: PyTree) -> float:
        return math.inf

    def action_space(self, params: PyTree) -> PyTree:
        return self.space.tree()

    def action_mask(self, obs: PyTree) -> PyTree:
        if self.mask_function is None:
            return None
        return _shared.call("from_functions: action_mask(obs)", self.mask_function, obs)


def from_functions(
    reset: Callable[..., Any],
    step: Callable[..., Any],
    *,
    max_steps: chex.Numeric | None = None,
    action_space: PyTree = None,
    params: PyTree = None,
    name: str = "custom",
    action_mask: Callable[[PyTree], PyTree] | None = None,
) -> Env:
    """Makes an environment of two pure functions, for one environment, with no auto-reset.

    `envs.check` finds the common mistakes in them.

    Args:
        reset: `reset(key) -> (state, obs)`.
        step: `step(key, state, action) -> (state, obs, reward, terminated, info)`. `terminated`
            is a bool that leaves time limits out. `info` is any pytree, or None. To cut episodes
            short itself, it returns `(state, obs, reward, terminated, truncated, info)`.
        max_steps: Episodes are truncated after this many steps. It may be traced.
        action_space: A `Discrete`, a `Box` or a pytree of them. `collector.random_policy` needs
            it, and actions are checked against it.
        params: If given, both functions get it as a last argument. It may be traced, and
            `per_env` can vary the entries of a dict or dataclass.
        name: What logs and errors call the environment.
        action_mask: `action_mask(obs)` returns bools `(*shape, n)` for a `Discrete`, true for
            the legal actions, which `collector.random_policy` keeps to. For a pytree of spaces
            it returns that tree, with None for the parts that are not masked.

    Examples:
        >>> from jaxroll import envs
        >>> def reset(key):
        ...     return 0, 0.0
        >>> def step(key, position, action):
        ...     position += action
        ...     return position, position / 5, -1.0, position == 5, None
        >>> envs.from_functions(reset, step, max_steps=20, action_space=envs.Discrete(2)).max_steps
        20
    """
    if not callable(reset) or not callable(step):
        raise TypeError(f"reset and step must be functions, got {reset!r} and {step!r}.")
    space = _spaces.Static.of("action_space", action_space)
    if action_mask is not None:
        _shared.check_function("action_mask", action_mask)
        if not any(isinstance(part, Discrete) for part in space.parts):
            raise ValueError(f"action_mask needs a Discrete action_space, got {action_space}.")
    dynamics = Functions(reset, step, space, action_mask, name=name, casts_dtypes=False)
    env = _env.new(dynamics, params)
    if max_steps is None:
        return env
    if isinstance(max_steps, jax.core.Tracer):
        return time_limit(env, max_steps)
    return _env.wrap(env, TimeLimit, limit=checks.int32_size("max_steps", max_steps))


def _call(name: str, function: Callable[..., Any], args: dict[str, Any], params: PyTree) -> Any:
    """Calls the user's `reset` or `step`, and checks how many values it returns."""
    if params is not None:
        args = {**args, "params": params}
    with checks.calling(f"{name} is called as {name}({', '.join(args)}), for one environment."):
        out = _purity.call(name, function, *args.values())
    if not isinstance(out, tuple) or len(out) not in map(len, _RESULTS[name]):
        got = f"{len(out)} values" if isinstance(out, tuple) else type(out).__name__
        wanted = " or ".join(f"({', '.join(form)})" for form in _RESULTS[name])
        raise TypeError(f"{name} must return {wanted}, got {got}.")
    return out
