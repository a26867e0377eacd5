"""Adding steps, and setting their priorities."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxroll._core import checks, count, loops, priority_tree, ring
from jaxroll._core.jit import jit, storing
from jaxroll._core.trees import PyTree
from jaxroll.replay import _frames, _index
from jaxroll.replay._state import Replay, check_buffer, without_observations

# A full buffer of such priorities still has a finite sum.
_MAX_PRIORITY = np.float32(2.0**96)


@storing(Replay, Replay._example)
def add(buf: Replay, step: PyTree, *, mask: ArrayLike = True, after: PyTree = None) -> Replay:
    """Stores one time step, over the oldest one if the buffer is full.

    Args:
        buf: The buffer.
        step: Like the example, with a leading axis of `num_envs` unless that is None.
        mask: A bool scalar; false skips the step. Unlike a `cond`, it copies nothing under `vmap`.
        after: Everything sampled from `buf` earlier in the same compiled program. The write then
            waits for those reads; otherwise the compiler may copy the buffer to keep them apart.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxroll import replay
        >>> buf = replay.init({"x": 0.0}, capacity=8, num_envs=2)
        >>> int(replay.add(buf, {"x": jnp.array([1.0, 2.0])}).size)
        2
    """
    check_buffer(buf)
    step = checks.conform("step", step, buf._example(), buf._step_axes)
    wanted = None if mask is True else checks.flags("mask", mask, ())
    return _add(buf, _with_env_axis(buf, step, 0), wanted, ring.zero_after(after))


@storing(Replay, Replay._example)
def extend(
    buf: Replay, steps: PyTree, *, mask: ArrayLike | None = None, after: PyTree = None
) -> Replay:
    """Stores `T` time steps, as `T` calls of `add` would. `T` may exceed the capacity.

    Args:
        buf: The buffer.
        steps: Like the example, with leading axes `[T, num_envs]`, or `[T]` if that is None.
        mask: `[T]` bools; only the time steps where it is true are stored.
        after: As for `add`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxroll import replay
        >>> x = jnp.arange(6)
        >>> buf = replay.extend(replay.init(0, capacity=3), x, mask=x != 4)
        >>> replay.contents(buf).data.tolist()
        [2, 3, 5]
    """
    check_buffer(buf)
    shapes = [jnp.shape(x) for x in jax.tree.leaves(steps)]
    total = next((shape[0] for shape in shapes if shape), 1)
    steps = checks.conform("steps", steps, buf._example(), (total, *buf._step_axes))
    wanted = None if mask is None else checks.flags("mask", mask, (total,))
    steps, zero = _with_env_axis(buf, steps, 1), ring.zero_after(after)
    if total == 0:
        return buf
    if total == 1:
        step, wanted = jax.tree.map(lambda x: x[0], (steps, wanted))
        return _add(buf, step, wanted, zero)
    if buf._frames is not None:
        return loops.scan(lambda b, x: (_add(b, x[0], x[1], zero), None), buf, (steps, wanted))[0]

    wanted = jnp.ones(total, bool) if wanted is None else wanted
    rank = (
        jnp.cumsum(wanted, dtype=jnp.int32)
        if mask is not None
        else jnp.arange(1, total + 1, dtype=jnp.int32)
    )
    kept = wanted & (rank[-1] - rank < buf._length)
    time = (buf._head + rank - 1) % buf._length + zero
    rows = buf._layout.pack(steps, (total, buf._width))
    blocks = ring.write_many(buf._blocks, rows, jnp.where(kept, time, buf._length))
    if (priorities := buf._priorities) is not None:
        forest = priority_tree.write_many(
            priorities.forest, buf._length, time, priorities.largest, kept
        )
        priorities = dataclasses.replace(priorities, forest=forest)
    return _advance(dataclasses.replace(buf, _blocks=blocks, _priorities=priorities), rank[-1])


@jit()
def update_priorities(buf: Replay, index: ArrayLike, priority: ArrayLike) -> Replay:
    """Sets priorities. Steps are then drawn in proportion to `|priority| ** priority_exponent`.

    An index given twice takes the larger priority. Updates for steps overwritten since they were
    sampled are dropped. So are indices that no step ever had and priorities that are not finite;
    `jaxroll.check` reports those two.

    Args:
        buf: A buffer made with `priority_exponent`.
        index: Integers of any shape, usually `sample.index`.
        priority: Numbers of the same shape, such as TD errors. A step of priority 0 is not drawn.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from jaxroll import replay
        >>> buf = replay.init(0, capacity=4, priority_exponent=0.6)
        >>> buf = replay.extend(buf, jnp.array([7, 8]))
        >>> buf = replay.update_priorities(buf, jnp.array([0, 1]), jnp.array([0.0, 2.0]))
        >>> replay.sample(buf, jax.random.key(0), 3).data.tolist()
        [8, 8, 8]
    """
    check_buffer(buf)
    if (old := buf._priorities) is None:
        raise ValueError("This buffer has no priorities: pass priority_exponent to replay.init.")
    index, priority = jnp.asarray(index), jnp.asarray(priority)
    if index.shape != priority.shape:
        raise ValueError(
            f"priority: expected the index's shape {index.shape}, got {priority.shape}."
        )
    index = index.ravel()
    place = _index.decode(buf, index)
    magnitude = jnp.abs(jax.lax.stop_gradient(priority).ravel()).astype(jnp.float32)
    value = magnitude**old.exponent
    finite = jnp.isfinite(magnitude) & (value <= _MAX_PRIORITY)
    accepted = place.stored & finite
    value = jnp.where(accepted, value, 0)

    def tally(counter: jax.Array, faults: jax.Array) -> jax.Array:
        first = jnp.arange(buf._width) == 0
        return count.saturating_add(counter, jnp.where(first, jnp.sum(faults, dtype=jnp.uint32), 0))

    time = _index.row(buf, place.age)
    new = dataclasses.replace(
        old,
        forest=priority_tree.update(old.forest, buf._length, time, place.env, value, accepted),
        largest=jnp.maximum(old.largest, jnp.max(value, initial=0)),
        out_of_range=tally(old.out_of_range, place.out_of_range),
        not_finite=tally(old.not_finite, place.stored & ~finite),
    )
    return dataclasses.replace(buf, _priorities=new)


def _add(buf: Replay, step: Any, mask: jax.Array | None, zero: jax.Array) -> Replay:
    frames, priorities, time = buf._frames, buf._priorities, buf._head + zero
    if frames is not None:
        frames = _frames.add(frames, step.obs, step.next_obs, mask, zero)
        step = without_observations(step)
    if priorities is not None:
        forest = priority_tree.write(priorities.forest, buf._length, time, priorities.largest, mask)
        priorities = dataclasses.replace(priorities, forest=forest)
    blocks = buf._layout.write(buf._blocks, step, time, mask)
    buf = dataclasses.replace(buf, _blocks=blocks, _frames=frames, _priorities=priorities)
    return _advance(buf, jnp.int32(1) if mask is None else mask.astype(jnp.int32))


def _advance(buf: Replay, rows: jax.Array) -> Replay:
    laps = jax.lax.div(buf._head + rows, np.int32(buf._length))
    return dataclasses.replace(
        buf,
        _head=buf._head + rows - laps * buf._length,
        _used=jnp.minimum(buf._used + rows, buf._length),
        _laps=(buf._laps + laps.astype(jnp.uint32)) | (buf._laps & np.uint32(2**31)),
    )


def _with_env_axis(buf: Replay, steps: PyTree, axis: int) -> PyTree:
    return steps if buf._batched else jax.tree.map(lambda x: jnp.expand_dims(x, axis), steps)
