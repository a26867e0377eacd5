"""Reading a monitor's finished episodes, and emptying it of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll import stats
from jaxroll._core import checks, count, shards, trees
from jaxroll._core.jit import jit
from jaxroll._core.shards import AUTO
from jaxroll._core.trees import AxisName, PyTree
from jaxroll._math import reductions
from jaxroll.monitor import _latest, _rings
from jaxroll.monitor._monitor import Monitor, env_shape
from jaxroll.monitor._records import Records, single_return


@jit("last", "axis_name")
def summary(mon: Monitor, *, last: int | None = None, axis_name: AxisName = AUTO) -> dict[str, Any]:
    """Returns statistics of the latest finished episodes. They are NaN until one has finished.

    Every environment that has finished an episode counts equally. Each gives its latest ones: 100
    between them, or `capacity` if that is less, rounded up to an equal share.

    Args:
        mon: The monitor.
        last: Takes this many of the episodes that ended last instead, whichever environments ran
            them. That favours environments and outcomes that end together.
        axis_name: Inside `shard_map`, summarizes the environments of all shards.
            `sharding.data_parallel` sets it.

    Returns:
        `return_mean`, `return_std`, `return_min`, `return_max` and `length_mean` over those
        episodes, and `return_last`; `return_best` and the Counts `episodes` and `steps` over the
        whole run, which `clear` leaves. With several agents, a return is the number that logs show.
        Without a `logged_return`, there are also `return_mean_by_agent` and `return_best_by_agent`.
        `info_mean/NAME` is the mean over the same episodes of each kept info value that is one
        number or bool, or one for each agent. Nested names are joined with `/`, as in logs.
    """
    env_shape(mon)
    axis_name = shards.pooled(axis_name, mon._length)
    if last is None:
        newest = _ended_last(mon, 1, axis_name)
        returns, lengths, info, _ = trees.merge_axes(mon._latest)
        weight = _latest.weights(mon._latest.length > 0)
        result = _statistics(mon, returns, lengths, weight, axis_name)
        if info is not None:
            result |= _info_means(info, _latest.weights(mon._latest.has_info), axis_name)
    else:
        if checks.size("last", last) > max(mon.capacity, _latest.EPISODES):
            raise ValueError(f"last={last} is more than the monitor's capacity of {mon.capacity}.")
        newest = _ended_last(mon, min(last, mon.capacity), axis_name)
        result = _statistics(mon, newest.episode_return, newest.length, newest.valid, None)
        if newest.info is not None:
            result |= _info_means(newest.info, newest.valid, None)
    latest_return = newest.episode_return[newest.valid.sum(dtype=jnp.int32) - 1]
    result["return_last"] = single_return(latest_return, 0, mon._logged_return)
    result = {name: jnp.where(newest.valid[0], value, jnp.nan) for name, value in result.items()}

    bests = {"return_best": mon._best}
    if mon._best_sum is not None:
        bests = {"return_best": mon._best_sum, "return_best_by_agent": mon._best}
    bests = {name: _highest(x)[None] for name, x in bests.items()}
    episodes = mon._episodes
    num_envs = len(mon._length)
    if axis_name is not None:
        episodes, bests = _from_all_shards((episodes, bests), axis_name)
        num_envs *= jax.lax.axis_size(axis_name)
    return {
        **reductions.fused(result | {name: _highest(x) for name, x in bests.items()}),
        "episodes": reductions.fused(count.total(episodes)),
        "steps": reductions.fused(count.times(mon._time_steps, num_envs)),
    }


def _highest(bests: jax.Array) -> jax.Array:
    """`nanmax` in one reduction. No best return is `-inf`."""
    best = jnp.where(jnp.isnan(bests), -jnp.inf, bests).max(0)
    return jnp.where(best > -jnp.inf, best, jnp.nan)


def _ended_last(mon: Monitor, limit: int, axis_name: AxisName) -> Records:
    """Returns the episodes of all shards that ended last, with the info that is averaged."""
    how_many = jnp.minimum(mon._recent.size, limit)
    records = _rings.newest(mon._recent, how_many, limit, len(mon._length), axis_name)
    info = _latest.of(records.episode_return, records.length, records.info).info
    records = records.replace(info=info)
    if axis_name is not None:
        records = _from_all_shards(records, axis_name)
    return _rings.interleave(records, limit)


def _from_all_shards(tree: PyTree, axis_name: str | tuple[str, ...]) -> PyTree:
    """Joins the first axes of all shards. It uses `psum`, so JAX knows that all shards agree."""
    own = jnp.arange(jax.lax.axis_size(axis_name), dtype=jnp.int32) == jax.lax.axis_index(axis_name)

    def join(x: jax.Array) -> jax.Array:
        number = x.astype(jnp.int32) if x.dtype == bool else x
        spread = jnp.where(trees.align(own, x.ndim + 1), number[None], 0)
        return jax.lax.psum(spread, axis_name).astype(x.dtype)

    return trees.merge_axes(jax.tree.map(join, tree))


def _statistics(
    mon: Monitor, returns: jax.Array, lengths: jax.Array, weight: jax.Array, axis_name: AxisName
) -> dict[str, jax.Array]:
    """Describes `[K]` episodes with these weights, and those of the other shards."""
    logged = single_return(returns, 1, mon._logged_return)
    columns = [logged[:, None], lengths.astype(logged.dtype)[:, None]]
    if mon._best_sum is not None:
        columns.append(returns.reshape(len(returns), -1))
    mean, std = stats.moments(jnp.concatenate(columns, 1), weight, axis=0, axis_name=axis_name)
    means = {"return_mean": mean[0], "length_mean": mean[1].astype(jnp.float32)}
    if mon._best_sum is not None:
        means["return_mean_by_agent"] = mean[2:].reshape(returns.shape[1:])
    counted = weight.astype(bool)
    low, high = reductions.together(
        (0,),
        ("min", jnp.where(counted, logged, jnp.inf)),
        ("max", jnp.where(counted, logged, -jnp.inf)),
    )
    if axis_name is not None:
        low = jax.lax.pmin(low, axis_name)
        high = jax.lax.pmax(high, axis_name)
    return means | {"return_std": std[0], "return_min": low[0], "return_max": high[0]}


def _info_means(info: PyTree, weight: jax.Array, axis_name: AxisName) -> dict[str, jax.Array]:
    """Averages the values of `[K]` episodes and those of the other shards, in one reduction."""
    values = {
        jax.tree_util.keystr(path, simple=True, separator="/"): x
        for path, x in jax.tree.leaves_with_path({"info_mean": info})
    }
    columns = [x.reshape(len(x), -1) for x in values.values()]
    mean, _ = stats.moments(jnp.concatenate(columns, 1), weight, axis=0, axis_name=axis_name)
    parts = jnp.split(mean, np.cumsum([x.shape[1] for x in columns[:-1]], dtype=int))
    pairs = zip(values.items(), parts, strict=True)
    return {name: part.reshape(x.shape[1:]) for (name, x), part in pairs}


def _for_user(mon: Monitor, records: Records) -> Records:
    """Makes the returns of empty rows NaN, so that a mean that ignores `valid` is NaN too."""
    valid = trees.align(records.valid, records.episode_return.ndim)
    returns = jnp.where(valid, records.episode_return, jnp.nan)
    return records.replace(episode_return=returns, logged_return=mon._logged_return)


@jit()
def recent(mon: Monitor) -> Records:
    """Returns the last `capacity` finished episodes, oldest first, drained or not."""
    env_shape(mon)
    how_many = jnp.minimum(mon._recent.size, mon.capacity)
    records = _rings.newest(mon._recent, how_many, mon.capacity, len(mon._length), None)
    return _for_user(mon, _rings.interleave(records, mon.capacity))


@jit()
def per_env(mon: Monitor) -> Records:
    """Returns the last finished episodes of each environment, `[per_env, N]`, oldest first."""
    env_shape(mon)
    if mon._per_env is None:
        raise ValueError("This monitor keeps no episodes per environment: give init a per_env.")
    capacity = mon._per_env.cursor.num_slots
    records = _rings.newest(mon._per_env, mon._per_env.size, capacity, len(mon._length), None)
    records = _for_user(mon, records)
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1) if mon._batched else x[0], records)


@jit("axis_name")
def drain(mon: Monitor, *, axis_name: AxisName = AUTO) -> tuple[Monitor, Records]:
    """Returns the episodes that finished since the last drain, oldest first, each one once.

    If more than `capacity` finished, the oldest are gone: `mon.lost` counts them and
    `jaxroll.check` reports them. A monitor that is never drained reports no fault.

    Args:
        mon: The monitor. Its `summary` and `recent` are not affected.
        axis_name: Inside `shard_map`, numbers environments and steps over all shards. Each shard
            still gets only its own episodes. `sharding.data_parallel` sets it.
    """
    env_shape(mon)
    axis_name = shards.pooled(axis_name, mon._length)
    records = _rings.newest(mon._recent, mon._drainable, mon.capacity, len(mon._length), axis_name)
    zeros = jax.tree.map(jnp.zeros_like, mon._undrained)
    drained = mon.replace(_undrained=zeros, _lost=mon._lost + mon._overflow)
    return drained, _for_user(mon, _rings.interleave(records, records.valid.size))


@jit()
def clear(
    mon: Monitor, *, recent: bool | jax.Array = True, per_env: bool | jax.Array = True
) -> Monitor:
    """Empties the windows, so that they show only the episodes that finish from now on.

    Running episodes, the totals and `return_best` stay, and `drain` still gives every episode.

    Args:
        mon: The monitor.
        recent: Empties what `summary` and `recent` read. It may be traced.
        per_env: Empties the windows that `per_env` reads: all, or with `[N]` bools, some.

    Examples:
        >>> from jaxroll import Transition, monitor
        >>> step = Transition(None, None, 10.0, terminated=True, truncated=False, next_obs=None)
        >>> mon = monitor.clear(monitor.add(monitor.init(), step))
        >>> summary = monitor.summary(monitor.add(mon, step.replace(reward=2.0)))
        >>> float(summary["return_mean"]), int(summary["episodes"])
        (2.0, 2)
    """
    chosen = checks.mask(per_env, env_shape(mon), "per_env")
    all_recent = checks.flags("recent", recent, ())
    return mon.replace(
        _recent=_rings.clear(mon._recent, all_recent),
        _latest=trees.keep(~all_recent, mon._latest),
        _per_env=None if mon._per_env is None else _rings.clear(mon._per_env, chosen),
    )
