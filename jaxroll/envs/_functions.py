"""Environments written as two functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxroll._core import checks, trees
from jaxroll._core.trees import PyTree
from jaxroll.envs._env import Dynamics, Env, Outcome, TimeLimit
from jaxroll.envs._spaces import Box, Discrete, check_part


@dataclasses.dataclass(frozen=True)
class _Functions(Dynamics):
    reset_function: Callable[..., Any]
    step_function: Callable[..., Any]
    label: str
    space_parts: tuple[Box | Discrete, ...]
    space_structure: Any

    @property
    def name(self) -> str:
        return self.label

    @property
    def casts_dtypes(self) -> bool:
        return False

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        return _call(self.reset_function, (key,), params, "reset", ("state", "obs"))

    def step(self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        results = ("state", "obs", "reward", "terminated", "info")
        state, obs, reward, terminated, info = _call(
            self.step_function, (key, state, action), params, "step", results
        )
        if not jax.tree_util.treedef_is_leaf(trees.structure(reward)):
            raise TypeError(
                f"step's reward must be one array, got {type(reward).__name__}. Stack the rewards "
                "of several agents or objectives."
            )
        return Outcome(state, obs, reward, terminated, False, info)

    def action_space(self, params: PyTree) -> PyTree:
        return self.space_structure.unflatten(self.space_parts)


def from_functions(
    reset: Callable[..., Any],
    step: Callable[..., Any],
    *,
    max_steps: int | None = None,
    action_space: PyTree = None,
    params: PyTree = None,
    name: str = "custom",
) -> Env:
    """Makes an environment of two pure functions, for one environment, with no auto-reset.

    Args:
        reset: `reset(key) -> (state, obs)`.
        step: `step(key, state, action) -> (state, obs, reward, terminated, info)`. `terminated`
            is a bool that leaves time limits out. `info` is any pytree, or None.
        max_steps: Episodes are truncated after this many steps.
        action_space: A `Discrete`, a `Box` or a pytree of them. `collector.random_policy` needs
            it, and actions are checked against it.
        params: If given, both functions get it as a last argument. It may be traced, and
            `per_env` can vary the entries of a dict or dataclass.
        name: What logs and errors call the environment.

    Example:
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
    parts, structure = jax.tree.flatten(action_space)
    if not all(isinstance(part, Box | Discrete) for part in parts):
        raise TypeError(
            f"action_space must be made of envs.Discrete and envs.Box, got {action_space!r}."
        )
    for part in parts:
        check_part(part)
    dynamics: Dynamics = _Functions(reset, step, name, tuple(parts), structure)
    if max_steps is not None:
        dynamics = TimeLimit(dynamics, checks.size("max_steps", max_steps))
    return Env(dynamics, params, {})


def _call(
    function: Callable[..., Any], args: tuple, params: PyTree, name: str, results: tuple[str, ...]
) -> Any:
    names = ("key", "state", "action")[: len(args)] + (() if params is None else ("params",))
    with checks.calling(f"{name} is called as {name}({', '.join(names)}), for one environment."):
        out = function(*args) if params is None else function(*args, params)
    if not isinstance(out, tuple) or len(out) != len(results):
        got = f"{len(out)} values" if isinstance(out, tuple) else type(out).__name__
        raise TypeError(f"{name} must return ({', '.join(results)}), got {got}.")
    return out
