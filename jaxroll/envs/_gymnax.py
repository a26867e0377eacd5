"""gymnax environments, bare or wrapped."""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxroll._core import checks, trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import _env
from jaxroll.envs._env import Dynamics, Env, Outcome
from jaxroll.envs._spaces import Box, Discrete


@dataclasses.dataclass(frozen=True)
class _Gymnax(Dynamics):
    env: Any = dataclasses.field(compare=False)
    identity: Any  # the recipe of `make`, so that equal recipes share compiled code, or `env`
    info_keys: tuple[str, ...]

    @property
    def name(self) -> str:
        return str(getattr(self.env, "name", type(self.env).__name__))

    @property
    def checks_actions(self) -> bool:
        return self._is_bare

    @property
    def _is_bare(self) -> bool:
        """Whether `step_env` says it all. Wrappers forward it, which would skip their work."""
        from gymnax.environments.environment import Environment

        kind = type(self.env)
        return all(
            inspect.getattr_static(kind, name, None) is vars(Environment)[name]
            for name in ("step", "reset")
        )

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = (self.env.reset_env if self._is_bare else self.env.reset)(key, params)
        return state, obs

    def step(self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        if self._is_bare:
            next_obs, state, reward, terminated, info = self.env.step_env(
                key, state, action, params
            )
            truncated, obs = self.env.is_truncated(state, params), None
        else:
            obs, state, reward, *flags, info = self.env.step(key, state, action, params)
            terminated, truncated = flags if len(flags) == 2 else map(info.get, _FLAGS)
            next_obs = info["final_observation"]
        return Outcome(
            state,
            next_obs,
            jnp.asarray(reward).astype(trees.wide_float(reward)),
            jnp.asarray(terminated).astype(bool).reshape(()),
            jnp.asarray(truncated).astype(bool).reshape(()),
            _env.pick_info(self.name, info, self.info_keys),
            obs,
        )

    def action_space(self, params: PyTree) -> PyTree:
        try:
            return _convert_space(self.env.action_space(params))
        except NotImplementedError:
            return None

    def max_steps(self, params: PyTree) -> Any:
        return getattr(params, "max_steps_in_episode", None)


_FLAGS = ("terminated", "truncated")


def make(name: str, *, info_keys: Iterable[str] = (), **params: Any) -> Env:
    """Makes a registered gymnax environment.

    Args:
        name: A gymnax id, such as `"CartPole-v1"`.
        info_keys: The entries of the environment's `info` to keep in each Transition.
        **params: Override the default parameters, and may be traced. Arguments of the
            environment's constructor, such as DeepSea's `size`, are accepted too.

    Example:
        >>> from jaxroll import envs
        >>> envs.make("CartPole-v1", max_steps_in_episode=200).max_steps
        200
    """
    import gymnax

    checks.instance("name", name, str, "For an environment object, use envs.from_gymnax.")
    if name not in gymnax.registered_envs:
        matches = checks.near_matches(name, gymnax.registered_envs)
        raise ValueError(f"gymnax has no environment {name!r}. {matches}")
    accepted = [
        p.name
        for p in inspect.signature(gymnax.registration._registry[name]).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    options = {key: params.pop(key) for key in accepted if key in params}
    env, defaults = gymnax.make(name, **options)
    known = _env.param_values(defaults)
    for key, value in params.items():
        _env.require_param(name, key, [*known, *accepted])
        if jnp.isscalar(known[key]) and not jnp.isscalar(value):
            raise ValueError(
                f"{key} must be one number, got {value!r}. envs.per_env gives each environment "
                "its own value."
            )
    plain = all(isinstance(value, int | float | str | None) for value in options.values())
    identity = (name, tuple(options.items())) if plain else env
    dynamics = _Gymnax(env, identity, _env.info_key_tuple(info_keys))
    return Env(dynamics, _env.with_params(defaults, params), {})


def from_gymnax(env: Any, params: PyTree = None, *, info_keys: Iterable[str] = ()) -> Env:
    """Adapts a gymnax environment object.

    A wrapped environment is stepped through its wrappers and resets itself, as they expect.

    Args:
        env: The environment, bare or wrapped.
        params: Its parameters. Defaults to `env.default_params`.
        info_keys: The entries of the environment's `info` to keep in each Transition.

    Example:
        >>> import gymnax
        >>> from gymnax.wrappers.purerl import FlattenObservationWrapper
        >>> from jaxroll import envs
        >>> catch, params = gymnax.make("Catch-bsuite")
        >>> envs.from_gymnax(FlattenObservationWrapper(catch), params).action_space
        Discrete(n=3)
    """
    if not all(callable(getattr(env, name, None)) for name in ("reset", "step")):
        raise TypeError(
            f"env must be a gymnax environment, got {type(env).__name__}. gymnax.make returns "
            "(env, params); for an id, use envs.make."
        )
    params = env.default_params if params is None else params
    return Env(_Gymnax(env, env, _env.info_key_tuple(info_keys)), params, {})


def _convert_space(space: Any) -> PyTree:
    if hasattr(space, "n"):
        return Discrete(space.n)
    if hasattr(space, "low"):
        return Box(space.low, space.high, tuple(int(n) for n in space.shape))
    if isinstance(space.spaces, dict):
        return {key: _convert_space(part) for key, part in space.spaces.items()}
    return tuple(map(_convert_space, space.spaces))
