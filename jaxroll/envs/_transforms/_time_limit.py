"""Truncating episodes at a number of steps."""

import dataclasses
import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import casts, checks
from jaxroll._core.trees import PyTree
from jaxroll.envs import _env
from jaxroll.envs._dynamics import Outcome, known, numpy_promotion
from jaxroll.envs._env import Env
from jaxroll.envs._params import Layer
from jaxroll.envs._transforms import _shared
from jaxroll.envs._wrapper import Wrapper


@dataclasses.dataclass(frozen=True)
class TimeLimit(Wrapper):
    """Truncates episodes after `limit` steps or, if that is None, after its parameter's."""

    limit: int | None

    def reset(self, key: chex.PRNGKey, params: Layer) -> tuple[PyTree, PyTree]:
        state, obs = super().reset(key, params)
        return {**state, "time": jnp.int32(0)}, obs

    def step(self, key: chex.PRNGKey, state: PyTree, action: PyTree, params: Layer) -> Outcome:
        out = super().step(key, state, action, params)
        time = state["time"] + 1
        truncated = out.truncated | (time >= self._limit(params))
        return out._replace(state={**out.state, "time": time}, truncated=truncated)

    def max_steps(self, params: Layer) -> Any:
        limits = [x for x in (super().max_steps(params), self._limit(params)) if x is not None]
        if not any(isinstance(x, jax.Array) for x in limits):
            return min(limits)
        with numpy_promotion():  # a traced limit may be 0, and an episode still has a step
            return jnp.maximum(functools.reduce(jnp.minimum, limits), 1)

    def shortest_truncation(self, params: Layer) -> float:
        return min(super().shortest_truncation(params), known(self._limit(params)))

    def _limit(self, params: Layer) -> Any:
        return params.own["max_steps"] if self.limit is None else self.limit


def time_limit(env: Env, max_steps: chex.Numeric) -> Env:
    """Truncates episodes after `max_steps` steps. A shorter limit of `env` still holds.

    Args:
        env: A compiled environment.
        max_steps: It may be traced, and `per_env` can vary it. Its name there is `max_steps`,
            with `outer_` in front if `env` has a parameter of that name.

    Examples:
        >>> from jaxroll import envs
        >>> envs.time_limit(envs.make("CartPole-v1"), 100).max_steps
        100
    """
    _shared.check_env("time_limit", env, "gymnasium.wrappers.TimeLimit")
    name = "time_limit: max_steps"
    if getattr(max_steps, "ndim", 0) or isinstance(max_steps, list):
        raise ValueError(f"{name} must be one number. envs.per_env can then vary it.")
    if not isinstance(max_steps, jax.core.Tracer):
        max_steps = int(casts.fitting(name, checks.size(name, max_steps), jnp.int32))
    elif not jnp.issubdtype(max_steps.dtype, jnp.integer):
        raise TypeError(f"{name} must be an integer, got {max_steps.dtype}.")
    return _env.wrap(env, TimeLimit, {"max_steps": max_steps}, limit=None)
