"""Brax and MuJoCo Playground environments."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxroll._core import checks
from jaxroll._core.trees import PyTree
from jaxroll.envs import _env, _suites
from jaxroll.envs._env import Dynamics, Env, Outcome, TimeLimit
from jaxroll.envs._spaces import Box

_USUAL_LIMIT = 1000  # what brax.envs.create and brax's trainers apply
_DROPPED = {"AutoResetWrapper", "BraxAutoResetWrapper", "VmapWrapper"}
_REFUSED = {*_DROPPED, "DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper"}


@dataclasses.dataclass(frozen=True)
class _Brax(Dynamics):
    env: Any = dataclasses.field(compare=False)
    identity: Any
    label: str
    own_limit: int | None  # of an EpisodeWrapper, which reports it as info["truncation"]
    info_keys: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.label

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        state = self.env.reset(_suites.raw_key(key))
        return state, state.obs

    def step(self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        # Steps write into the dicts of the state that they are given.
        state = self.env.step(jax.tree.map(lambda x: x, state), action)
        truncated = _suites.flag(state.info["truncation"] if self.own_limit else False)
        terminated = jnp.logical_and(state.done, ~truncated)
        info = _env.pick_info(self.name, {**state.info, **state.metrics}, self.info_keys)
        return _suites.outcome(state, state.obs, state.reward, terminated, truncated, info)

    def action_space(self, params: PyTree) -> Box:
        return Box(-1.0, 1.0, (int(self.env.action_size),))

    def max_steps(self, params: PyTree) -> int | None:
        return self.own_limit


def from_brax(
    env: Any, *, max_steps: int | None = None, info_keys: Iterable[str] = (), **options: Any
) -> Env:
    """Adapts a Brax or MuJoCo Playground environment.

    Every episode gets a fresh start, the final observation is kept, and the time limit is a
    truncation. The suites' own auto-reset and vmap wrappers do neither, and are taken off.

    Args:
        env: A Brax id such as `"ant"`, or an environment of either suite.
        max_steps: The time limit. Defaults to that of an `EpisodeWrapper`, then to Playground's
            `episode_length`, then to 1000.
        info_keys: The entries of the state's `metrics` or `info` to keep in each Transition.
        **options: With an id, arguments of the environment's constructor, such as `backend`.
    """
    if isinstance(env, str):
        brax, label = _suites.load("brax.envs", "brax"), env
        hint = "For MuJoCo Playground, pass what mujoco_playground.registry.load returns."
        _suites.require_id("brax", label, brax._envs, hint)
        with _suites.constructing():
            env = brax.get_environment(label, **options)
        identity = _suites.identity(label, options, env)
    else:
        _suites.refuse_options(options)
        if not all(hasattr(env, name) for name in ("reset", "step", "action_size")):
            raise TypeError(
                f"env must be a Brax id, or a Brax or MuJoCo Playground environment, got "
                f"{type(env).__name__}."
            )
        identity, label = env, type(_suites.layers(env, "env")[-1]).__name__
        env = _single(env)

    own_limit = None
    for layer in _suites.layers(env, "env"):
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        if kinds & _REFUSED:
            raise ValueError(
                f"{label} is wrapped in {type(layer).__name__}, which cannot be taken off. The "
                "collector batches and resets environments: pass the environment without it."
            )
        if "EpisodeWrapper" in kinds:
            own_limit = -(-layer.episode_length // layer.action_repeat)

    dynamics: Dynamics = _Brax(env, identity, label, own_limit, _env.info_key_tuple(info_keys))
    if max_steps is None and own_limit is None:
        max_steps = getattr(getattr(env, "_config", None), "episode_length", _USUAL_LIMIT)
    if max_steps is not None:
        max_steps = checks.size("max_steps", max_steps)
        if own_limit is not None and max_steps > own_limit:
            raise ValueError(
                f"max_steps is {max_steps}, but {label}'s EpisodeWrapper ends episodes after "
                f"{own_limit} steps. Raise its episode_length, or pass the environment without it."
            )
        dynamics = TimeLimit(dynamics, max_steps)
    return Env(dynamics, None, {})


def _single(env: Any) -> Any:
    """Takes off the wrappers that batch and reset, down to the first that is the user's."""
    if type(env).__name__ == "EpisodeWrapper":
        return type(env)(_single(env.env), env.episode_length, env.action_repeat)
    return _single(env.env) if type(env).__name__ in _DROPPED else env
