"""Giving steps to a monitor."""

from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxroll import _step_ids, transition
from jaxroll._core import checks, count, trees
from jaxroll._core.jit import jit
from jaxroll._core.trees import PyTree
from jaxroll._math import recurrence, reductions
from jaxroll.monitor import _draining, _latest, _records, _rings
from jaxroll.monitor._monitor import BROKEN, ONE_ARRAY, Monitor, env_shape, restart
from jaxroll.transition import Transition

# A new collector's ids are random, and may land near the old ones. So a near jump counts only if
# a neighbouring environment makes the same one. A lone environment needs a narrower window.
_NEAR = 2**16
_NEAR_ALONE = 2**10
# What `_extend` has a CPU compute in one kernel for each shape.
_SMALL = ("_best", "_last_id", "_repeated", "_bad_rewards", "_episodes", "_undrained")


def _stored_dtypes(mon: Monitor) -> Transition:
    unused: Any = None
    return Transition(None, None, mon._return, unused, unused, None, info=mon._recent.rows.info)


@jit(stores=(Monitor, _stored_dtypes))
def add(mon: Monitor, step: Transition, *, mask: jax.Array | None = None) -> Monitor:
    """Records one time step `[N, ...]`.

    Args:
        mon: The monitor.
        step: With the raw reward. Only that, the flags, `step_id` and the kept `info` are read. An
            episode that is cut off by `collector.reset`, or lacks some steps, leaves no record.
            Nor does the first episode of a staggered start.
        mask: `[N]`, false for steps that belong to no episode. They still count in the total of
            steps, as padding does.
    """
    return _record(mon, "step", step, (), mask)


@jit(stores=(Monitor, _stored_dtypes))
def extend(mon: Monitor, steps: Transition, *, mask: jax.Array | None = None) -> Monitor:
    """Records a whole rollout `[T, N, ...]`, as `T` calls of `add` would."""
    shape = transition.batch_shape("steps", steps, (1 + len(env_shape(mon)),))
    return _record(mon, "steps", steps, shape[:1], mask) if shape[0] else mon


def _record(
    mon: Monitor, name: str, steps: Transition, time: tuple[int, ...], mask: jax.Array | None
) -> Monitor:
    axes = time + env_shape(mon)
    checks.instance(name, steps, Transition)
    checks.instance(f"{name}.reward", steps.reward, jax.Array, ONE_ARRAY)
    terminated = checks.flags(f"{name}.terminated", steps.terminated, axes)
    done = terminated | checks.flags(f"{name}.truncated", steps.truncated, axes)
    if steps.reward.ndim > len(axes) and mon._return.ndim == 1:
        raise ValueError(
            f"{name}.reward: expected shape {axes}, got {steps.reward.shape}. For rewards with "
            "trailing axes, give monitor.init an example."
        )
    reward = jax.lax.stop_gradient(steps.reward).astype(mon._return.dtype)
    reward = checks.conform(f"{name}.reward", reward, checks.spec(mon._return, skip=1), axes)
    kept = checks.spec(mon._recent.rows.info, skip=2)
    info = _select_info(steps.info, kept)
    info = mon._info.cast_bools(info, kept) if mon._info else info
    info = checks.conform(f"{name}.info", info, kept, axes)
    mask = None if mask is None else checks.flags("mask", mask, axes)
    ids = transition.ids_of(name, steps, axes)
    shape = (time[0] if time else 1, len(mon._length))
    rows = reward, done, terminated, info, mask, ids
    return _extend(mon, *jax.tree.map(lambda x: x.reshape(shape + x.shape[len(axes) :]), rows))


def _extend(
    mon: Monitor,
    reward: jax.Array,
    done: jax.Array,
    terminated: jax.Array,
    info: PyTree,
    mask: jax.Array | None,
    ids: jax.Array | None,
) -> Monitor:
    """Records `[T, N]` steps."""
    cuts = misplaced = jnp.zeros_like(done)
    if ids is None:
        mon = mon.replace(_last_id=jnp.zeros_like(mon._last_id))
    else:
        mon, cuts, misplaced = _follow_ids(mon, ids, done, mask)
        real = ids != _step_ids.PADDING
        mask = real if mask is None else mask & real
    if mask is not None:
        done &= mask
    first = mon._return, mon._length
    first, ends, done, mask = reductions.fused((first, done | cuts, done, mask))
    gains = (reward, jnp.ones_like(done, jnp.int32))
    running, (returns, lengths) = recurrence.running(first, gains, ends, mask=mask)
    running_info, info = mon._info.extend(info, ends, mask) if mon._info else (None, info)
    done &= lengths > 0  # see BROKEN
    if ids is not None:
        # All warm-ups are left out, cut or not: those that end before their cut are the short ones.
        done &= ~_step_ids.is_warm_up(ids)

    values = (returns, lengths, ~terminated, info)
    chex.assert_tree_shape_prefix(values, done.shape)
    time = mon._time_steps
    recent, ended = _rings.push(mon._recent, values, done, time)
    mon = _take_totals(mon, transition.nan_if_bad(reward, mask), misplaced, returns, done).replace(
        _return=running[0],
        _length=running[1],
        _info=running_info,
        _latest=_latest.push(mon._latest, _latest.of(returns, lengths, info), done),
        _per_env=_rings.push(mon._per_env, values, done, time)[0] if mon._per_env else None,
        _recent=recent,
        _episodes=mon._episodes + ended,
        _undrained=mon._undrained + ended,
        _time_steps=_draining.advance(time, len(done)),
    )
    small = {name: getattr(mon, name) for name in _SMALL}
    cursor, small = reductions.fused((recent.cursor, small))
    return mon.replace(_recent=recent._replace(cursor=cursor), **small)


def _follow_ids(
    mon: Monitor, ids: jax.Array, done: jax.Array, mask: jax.Array | None
) -> tuple[Monitor, jax.Array, jax.Array]:
    """Forgets the running episodes that new `[T, N]` steps do not continue.

    Also returns where the next step does not continue a step's episode, and where steps came twice
    or with gaps among them. Any step may follow one that `mask` leaves out.
    """
    seen = ids if mask is None else trees.keep(mask | (ids == _step_ids.PADDING), ids)
    restarted = _step_ids.jumps(mon._last_id, ids[0])
    distance = _step_ids.distance(mon._last_id, seen[0]).reshape(mon._episodes.shape[-1], -1)
    window = max(_NEAR if distance.shape[1] > 1 else _NEAR_ALONE, len(ids))
    neighbour = (jnp.arange(distance.shape[1]) + 1) % distance.shape[1]  # `roll` takes a kernel
    is_near = (jnp.abs(distance) <= window) & (distance == distance[:, neighbour])
    distance = jnp.where(is_near, distance, 0).ravel()

    # Within a call, only a jump of at most its length counts as near, which chance hardly gives.
    within = _step_ids.distance(seen[:-1], seen[1:])
    misplaced = (within != 0) & (jnp.abs(within) <= len(ids))
    skipped = distance > 0
    between = misplaced, _step_ids.jumps(seen[:-1], ids[1:])
    misplaced, cuts = (jax.lax.pad(x, False, [(0, 1, 0), (0, 0, 0)]) for x in between)
    misplaced |= (distance < 0)[None]
    last_id = _step_ids.last(mon._last_id, seen)
    if not mon._batched:
        strays = _step_ids.count_strays(mon._last_id, ids, done)
        mon = mon.replace(_strays=count.saturating_add(mon._strays, strays))
    mon = restart(mon, restarted)
    mon = mon.replace(_length=jnp.where(skipped, BROKEN, mon._length), _last_id=last_id)
    return mon, cuts, misplaced


def _take_totals(
    mon: Monitor, marks: jax.Array, misplaced: jax.Array, returns: jax.Array, done: jax.Array
) -> Monitor:
    """Counts the faults, and updates the best returns.

    One sum finds both faults: it is NaN after a bad reward, or else the misplaced steps' count.
    """
    logged = _records.single_return(returns, 2, mon._logged_return)
    scores = {"_best": logged} if mon._best_sum is None else {"_best": returns, "_best_sum": logged}
    pairs = [("sum", jnp.where(misplaced, marks + 1, marks))]
    for x in scores.values():
        pairs.append(("max", jnp.where(trees.align(done, x.ndim) & ~jnp.isnan(x), x, -jnp.inf)))
    total, *found = (x.squeeze(0) for x in reductions.together((0,), *pairs))
    return mon.replace(
        _bad_rewards=count.saturating_add(mon._bad_rewards, jnp.isnan(total)),
        _repeated=count.saturating_add(mon._repeated, total > 0),
        # Never true. Depending on `total` makes XLA fuse this with the sum, which saves a copy.
        _last_id=jnp.where(total < 0, 0, mon._last_id),
        **{
            name: jnp.fmax(getattr(mon, name), jnp.where(best > -jnp.inf, best, jnp.nan))
            for name, best in zip(scores, found, strict=True)
        },
    )


def _select_info(info: PyTree, kept: PyTree) -> PyTree:
    """Leaves out the entries of `info` that the monitor does not keep."""
    if isinstance(kept, Mapping) and isinstance(info, Mapping):
        return {key: _select_info(info[key], kept[key]) for key in kept if key in info}
    return info if jax.tree.leaves(kept) else kept
