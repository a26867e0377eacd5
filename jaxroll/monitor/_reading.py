"""Reading a monitor."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxroll import stats
from jaxroll._core import checks, count, trees
from jaxroll._core.jit import jit
from jaxroll._core.records import Records
from jaxroll._core.trees import AxisName
from jaxroll.monitor import _window
from jaxroll.monitor._monitor import Monitor, env_shape

_LAST = 100


@jit("last", "axis_name")
def summary(mon: Monitor, *, last: int = _LAST, axis_name: AxisName = None) -> dict[str, Any]:
    """Returns statistics of finished episodes. They are NaN until one has finished.

    Args:
        mon: The monitor.
        last: How many of the latest episodes to average. A monitor with a `capacity` under 100
            averages as many as it keeps.
        axis_name: Inside `shard_map`, summarizes the environments of all shards.

    Returns:
        `return_mean`, `return_std`, `return_min`, `return_max` and `length_mean` over the last
        episodes; `return_last`, `return_best` and the Counts `episodes` and `steps` over the
        whole run.
    """
    env_shape(mon)
    if checks.size("last", last) > max(mon.capacity, _LAST):
        raise ValueError(f"last={last} is more than the monitor's capacity of {mon.capacity}.")
    last, num_envs = min(last, mon.capacity), len(mon._length)
    records = _window.newest(
        mon._recent, jnp.minimum(mon._recent.size, last), last, num_envs, axis_name
    )
    parts = _window.without_info(records), mon._episodes, jnp.nanmax(mon._best, 0, keepdims=True)
    if axis_name is not None:
        parts = _window.from_all_shards(parts, axis_name)
        num_envs *= jax.lax.axis_size(axis_name)
    records = _window.interleave(parts[0], last)
    returns, valid = records.episode_return, records.valid
    shown = trees.align(valid, returns.ndim)
    mean, std = stats.moments(returns, valid, axis=0)
    over_last = {
        "return_mean": mean,
        "return_std": std,
        "return_min": jnp.where(shown, returns, jnp.inf).min(0),
        "return_max": jnp.where(shown, returns, -jnp.inf).max(0),
        "length_mean": stats.moments(records.length, valid)[0],
        "return_last": returns[valid.sum(dtype=jnp.int32) - 1],
    }
    return {
        **{name: jnp.where(valid[0], value, jnp.nan) for name, value in over_last.items()},
        "return_best": jnp.nanmax(parts[2], 0),
        "episodes": count.total(parts[1]),
        "steps": count.times(mon._ticks, num_envs),
    }


@jit()
def recent(mon: Monitor) -> Records:
    """Returns the last `capacity` finished episodes, oldest first, drained or not."""
    env_shape(mon)
    records = _window.newest(mon._recent, mon._recent.size, mon.capacity, len(mon._length), None)
    return _window.interleave(records, mon.capacity)


@jit()
def per_env(mon: Monitor) -> Records:
    """Returns the last finished episodes of each environment, `[per_env, N]`, oldest first."""
    batched = bool(env_shape(mon))
    if mon._per_env is None:
        raise ValueError("This monitor keeps no episodes per environment: give init a per_env.")
    room = mon._settings()["per_env"]
    records = _window.newest(mon._per_env, mon._per_env.size, room, len(mon._length), None)
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1) if batched else x[0], records)


@jit("axis_name")
def drain(mon: Monitor, *, axis_name: AxisName = None) -> tuple[Monitor, Records]:
    """Returns the episodes that finished since the last drain, oldest first, each one once.

    If more than `capacity` finished, the oldest are gone: `mon.lost` counts them and
    `jaxroll.check` reports them. A monitor that is never drained reports no fault.

    Args:
        mon: The monitor. Its `summary` and `recent` are not affected.
        axis_name: Inside `shard_map`, numbers environments and steps over all shards. Each shard
            still gets only its own episodes.
    """
    env_shape(mon)
    records = _window.newest(mon._recent, mon._drainable, mon.capacity, len(mon._length), axis_name)
    drained = dataclasses.replace(
        mon,
        _undrained=jax.tree.map(jnp.zeros_like, mon._undrained),
        _lost=mon._lost + mon._overflow,
    )
    return drained, _window.interleave(records, records.valid.size)
