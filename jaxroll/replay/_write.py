"""Adding steps, and ending their episodes.

`add` and `extend` go through the same stages, which follow them in this file:

1. `_conform` checks the steps against the example.
2. `_note_priorities` turns priorities into the values that the sampler stores.
3. `_cut_at_jumps` truncates each step that, by its id, the next one does not follow.
4. `_write_one` or `_write_many` moves the cursor, and updates the storage, sampler and tracker.

Every index written to includes `zero`, which makes the write wait for the reads in `after`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxroll import _step_ids, transition
from jaxroll._core import checks, loops, ring, trees
from jaxroll._core.jit import jit
from jaxroll._core.trees import PyTree
from jaxroll.replay._priorities import prioritized_sampler
from jaxroll.replay._state import Replay, check_buffer
from jaxroll.transition import Transition


class _NewSteps(NamedTuple):
    """`[K, N]` steps that are ready to be written, or `[N]` for one time step."""

    steps: PyTree
    wanted: jax.Array | None  # which time steps to store; None for all
    values: jax.Array | None  # of their priorities; None for the largest so far
    follows: jax.Array | None  # whose id follows that of the step before; None without ids


@jit(stores=(Replay, Replay._example))
def add(
    buf: Replay,
    step: PyTree,
    *,
    mask: ArrayLike | None = True,
    after: PyTree = None,
    priority: ArrayLike | None = None,
) -> Replay:
    """Stores one time step, over the oldest one if the buffer is full.

    If its `step_id` does not follow that of the newest step, that one becomes `truncated`.

    Args:
        buf: The buffer.
        step: Like the example, with a leading axis of `num_envs` unless that is None.
        mask: A bool scalar; false skips the step. Unlike a `cond`, it copies nothing under `vmap`.
        after: Everything sampled from `buf` earlier in the same compiled program. The write then
            waits for those reads; otherwise the compiler may copy the buffer to keep them apart.
        priority: One number, or one for each environment, as for `update_priorities`. By default,
            and in place of one that is not finite, a step gets the largest so far.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxroll import replay
        >>> buf = replay.init({"x": 0.0}, capacity=8, num_envs=2)
        >>> int(replay.add(buf, {"x": jnp.array([1.0, 2.0])}).size)
        2
    """
    check_buffer(buf)
    wanted = None if mask is True or mask is None else checks.flags("mask", mask, ())
    step, ids, wanted = _conform(buf, "step", step, (), wanted)
    buf, values = _note_priorities(buf, priority, (), wanted)
    zero = ring.zero_after(after)
    steps, ids, kept = jax.tree.map(lambda x: x[None], (step, ids, wanted))
    buf, steps, follows = _cut_at_jumps(buf, steps, ids, kept, zero)
    step, follows = jax.tree.map(lambda x: x[0], (steps, follows))
    return _write_one(buf, _NewSteps(step, wanted, values, follows), zero)


@jit(stores=(Replay, Replay._example))
def extend(
    buf: Replay,
    steps: PyTree,
    *,
    mask: ArrayLike | None = None,
    after: PyTree = None,
    priority: ArrayLike | None = None,
) -> Replay:
    """Stores `T` time steps, as `T` calls of `add` would. `T` may exceed the capacity.

    Args:
        buf: The buffer.
        steps: Like the example, with leading axes `[T, num_envs]`, or `[T]` if that is None. Such
            a buffer also takes the `[T, N]` of `episodes.to_steps`, and leaves out the padding.
        mask: `[T]` bools, or one for all; only the time steps where it is true are stored.
        after: As for `add`.
        priority: As for `add`: one number, or one for each step.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxroll import replay
        >>> x = jnp.arange(6)
        >>> buf = replay.extend(replay.init(0, capacity=3), x, mask=x != 4)
        >>> replay.contents(buf).data.tolist()
        [2, 3, 5]
    """
    check_buffer(buf)
    if not buf._batched:
        steps, mask, priority = _end_to_end(steps, mask, priority)
    total = checks.length(steps)
    given = None if mask is None else checks.mask(mask, (total,))
    steps, ids, wanted = _conform(buf, "steps", steps, (total,), given)
    if total == 0:
        return buf
    rank = jnp.arange(1, total + 1, dtype=jnp.int32)  # how many steps are wanted up to each
    is_one_bool = mask is not None and wanted is given and not jnp.ndim(mask)
    if wanted is not None:
        rank = jnp.where(wanted, rank, 0) if is_one_bool else wanted.cumsum(dtype=jnp.int32)
    buf, values = _note_priorities(buf, priority, (total,), wanted)
    zero = ring.zero_after(after)
    mask = jnp.asarray(mask) if is_one_bool else wanted
    buf, steps, follows = _cut_at_jumps(buf, steps, ids, mask, zero)
    new = _NewSteps(steps, wanted, values, follows)
    if total == 1:
        return _write_one(buf, jax.tree.map(lambda x: x[0], new), zero)
    if not buf._store.can_write_many:
        return loops.scan(lambda buf, row: (_write_one(buf, row, zero), None), buf, new)[0]
    return _write_many(buf, new, rank, zero)


def _conform(
    buf: Replay, name: str, steps: PyTree, time: tuple[int, ...], wanted: jax.Array | None
) -> tuple[PyTree, jax.Array | None, jax.Array | None]:
    """Returns steps and their ids with an environment axis, and `wanted` without any padding."""
    axes = time + buf._step_axes
    checked = checks.conform(name, transition.without_ids(steps), buf._example(), axes)
    ids = transition.ids_of(name, steps, axes)
    if not buf._batched:
        checked, ids = jax.tree.map(lambda x: jnp.expand_dims(x, len(time)), (checked, ids))
    if ids is not None and _step_ids.is_padded(steps.step_id):
        if buf._batched:
            raise ValueError(
                f"{name} holds padded episodes, which differ in length, and this buffer stores the "
                "same number of steps for each environment. Give them to extend, with a buffer "
                "made with num_envs=None, which stores one episode after another."
            )
        real = ids[..., 0] != _step_ids.PADDING
        wanted = real if wanted is None else wanted & real
    return checked, ids, wanted


def _note_priorities(
    buf: Replay, priority: ArrayLike | None, time: tuple[int, ...], wanted: jax.Array | None
) -> tuple[Replay, jax.Array | None]:
    """Checks the `priority` of new steps, and returns the `[*time, N]` values to store for them."""
    if priority is None:
        return buf, None
    old = prioritized_sampler(buf)
    shape = (*time, *buf._step_axes)
    priority = jnp.asarray(priority)
    if priority.shape not in ((), shape):
        raise ValueError(f"priority: expected shape {shape} or (), got {priority.shape}.")
    priority = jnp.broadcast_to(priority, shape).reshape(-1, buf._store.num_envs)
    given = jnp.broadcast_to(True if wanted is None else wanted.reshape(-1, 1), priority.shape)
    new, values, accepted = old.accept(priority, given, jnp.bool_(False))
    largest = jnp.maximum(old.largest[None], jax.lax.cummax(values.max(1, keepdims=True)))
    return buf.replace(_sampler=new), jnp.where(accepted, values, largest).reshape(*time, -1)


def _cut_at_jumps(
    buf: Replay, steps: PyTree, ids: jax.Array | None, wanted: jax.Array | None, zero: jax.Array
) -> tuple[Replay, PyTree, jax.Array | None]:
    """Truncates stored and `[K, N]` new steps before a jump in the ids. Also returns `follows`."""
    if buf._intake is None:
        return buf, steps, None
    intake, steps, jumps, follows = buf._intake.admit(steps, ids, wanted)
    if jumps is not None:
        buf = buf._truncate(jumps, zero)
    return buf.replace(_intake=intake), steps, follows


def _write_one(buf: Replay, new: _NewSteps, zero: jax.Array) -> Replay:
    step, wanted, values, follows = new
    slot = buf._cursor.head + zero
    cursor = buf._cursor.advance(jnp.int32(1) if wanted is None else wanted.astype(jnp.int32))
    if buf._tracker is not None:
        place = slot if wanted is None else jnp.where(wanted, slot, cursor.num_slots)
        rows = jax.tree.map(lambda x: x[None], (step, wanted, place, follows))
        buf = buf.replace(_tracker=buf._tracker.extend(*rows))
    store = buf._store.write(slot, step, wanted, zero, follows)
    sampler = buf._sampler.add(cursor, slot, wanted, values)
    return buf.replace(_store=store, _sampler=sampler, _cursor=cursor)


def _write_many(buf: Replay, new: _NewSteps, rank: jax.Array, zero: jax.Array) -> Replay:
    steps, wanted, values, follows = new
    cursor = buf._cursor.advance(rank[-1])
    kept = rank[-1] - rank < cursor.num_slots  # later steps would overwrite the rest
    kept = kept if wanted is None else kept & wanted
    slots = buf._cursor.next_slot(rank) + zero
    places = jnp.where(kept, slots, cursor.num_slots)  # a place past the end is dropped
    store = buf._store.write_many(steps, places)
    sampler = buf._sampler.extend(cursor, slots, kept, values)
    tracker = None if buf._tracker is None else buf._tracker.extend(steps, wanted, places, follows)
    return buf.replace(_store=store, _sampler=sampler, _cursor=cursor, _tracker=tracker)


@jit()
def truncate(buf: Replay, mask: ArrayLike | None = True, *, after: PyTree = None) -> Replay:
    """Marks the newest step as `truncated`, so that no window runs on into what is added next.

    Collected steps need no such call. Make it before steps of your own, with no `step_id`, that do
    not follow from the stored ones. An empty buffer stays as it is.

    Args:
        buf: A buffer of Transitions.
        mask: Which environments: `[num_envs]` bools, or one bool or None for all.
        after: As for `add`.

    Examples:
        >>> from jaxroll import Transition, replay
        >>> step = Transition(0.0, 0, 1.0, terminated=False, truncated=False, next_obs=1.0)
        >>> buf = replay.truncate(replay.add(replay.init(step, capacity=8), step))
        >>> bool(replay.get(buf, 0).data.truncated)
        True
    """
    check_buffer(buf)
    checks.instance("The buffer's example", buf._example(), Transition, "truncate needs its flags.")
    return buf._truncate(checks.mask(mask, buf._step_axes), ring.zero_after(after))


def _end_to_end(steps: PyTree, mask: Any, priority: Any) -> tuple[PyTree, Any, Any]:
    """Lays `[T, N]` padded episodes end to end, with what is given for each of their steps."""
    ids = steps.step_id if isinstance(steps, Transition) else None
    if ids is None or not _step_ids.is_padded(ids) or ids.ndim != 2:
        return steps, mask, priority
    transition.batch_shape("steps", steps, (2,))

    def flatten(x: jax.Array) -> jax.Array:
        return trees.merge_axes(x.swapaxes(0, 1)) if x.shape[:2] == ids.shape else x

    return jax.tree.map(flatten, (steps, mask, priority))
