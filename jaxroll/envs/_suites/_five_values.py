"""Environments in the style of gymnax 0.0.9, whose one `done` flag includes the time limit."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxroll._core.trees import PyTree
from jaxroll.envs import _params
from jaxroll.envs._suites import _adapter

_LIMIT_NAMES = ("max_steps_in_episode", "max_timesteps", "max_steps")


def limit_name(params: PyTree) -> str | None:
    """Returns the name of the parameter that holds the time limit, if there is one."""
    known = _params.by_name(params)
    return next((name for name in _LIMIT_NAMES if known.get(name) is not None), None)


def split_done(
    name: str, step: Callable[[PyTree], tuple], params: PyTree, result: tuple, *, may_reset: bool
) -> tuple[PyTree, jax.Array, jax.Array]:
    """Tells the time limit from termination, by taking the same step with a later limit.

    The compiler merges what the two steps have in common.

    Args:
        name: The environment's name, for warnings.
        step: From parameters to `(obs, state, reward, done, info)`.
        params: The real parameters.
        result: `step(params)`.
        may_reset: Whether `step` may have replaced the final observation with a new start.

    Returns:
        `(next_obs, terminated, truncated)`.
    """
    next_obs = result[0]
    terminated = done = _adapter.flag(result[3])
    limit = limit_name(params)
    losses = []
    if limit is None:
        losses.append(
            "its time limit, if it has one, counts as termination, because it has no parameter "
            f"named {' or '.join(_LIMIT_NAMES)}"
        )
    else:
        later = _params.by_name(params)[limit] + _adapter.LIMIT_MARGIN
        final_obs, _, _, still_done, *_ = step(_params.replace(params, {limit: later}))
        terminated = done & _adapter.flag(still_done)
        if may_reset:
            next_obs = jax.tree.map(
                lambda final, seen: jnp.where(done & ~terminated, final, seen), final_obs, next_obs
            )
    if may_reset:
        losses.append("if it resets itself, next_obs of a terminated step is a new episode's start")
    if losses:
        warnings.warn(
            f"{name} steps with one done flag, so {', and '.join(losses)}. To be exact, put "
            "terminated, truncated and final_observation in its info, or use envs.from_functions.",
            stacklevel=2,
        )
    return next_obs, terminated, done & ~terminated
