"""Adding steps, and ending their episodes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxroll import _step_ids, transition
from jaxroll._core import checks, loops, ring, trees
from jaxroll._core.jit import jit
from jaxroll._core.trees import PyTree
from jaxroll.replay._priorities import admit
from jaxroll.replay._state import Replay, check_buffer
from jaxroll.transition import Transition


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
    buf, values = admit(buf, priority, (), wanted)
    zero = ring.zero_after(after)
    steps, ids, kept = jax.tree.map(lambda x: x[None], (step, ids, wanted))
    buf, steps, follows = _join(buf, steps, ids, kept, zero)
    step, follows = jax.tree.map(lambda x: x[0], (steps, follows))
    return _add(buf, step, wanted, values, follows, zero)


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


def _join(
    buf: Replay, steps: PyTree, ids: jax.Array | None, wanted: jax.Array | None, zero: jax.Array
) -> tuple[Replay, PyTree, jax.Array | None]:
    """Truncates, among the stored and the `[K, N]` new steps, each that the next does not follow.

    Also returns which new steps are known to follow the one before.
    """
    if buf._intake is None:
        return buf, steps, None
    intake, steps, joints = buf._intake.admit(steps, ids, wanted)
    if joints is None:
        return buf.replace(_intake=intake), steps, None
    return buf._truncate(joints.cut, zero).replace(_intake=intake), steps, joints.follows


def _add(
    buf: Replay, step: PyTree, mask: Any, values: Any, follows: Any, zero: jax.Array
) -> Replay:
    slot, tracker = buf._cursor.head + zero, buf._tracker
    cursor = buf._cursor.advance(jnp.int32(1) if mask is None else mask.astype(jnp.int32))
    if tracker is not None:
        kept = slot if mask is None else jnp.where(mask, slot, cursor.num_slots)
        tracker = tracker.extend(*jax.tree.map(lambda x: x[None], (step, mask, kept, follows)))
    return buf.replace(
        _store=buf._store.write(slot, step, mask, zero, follows),
        _sampler=buf._sampler.add(cursor, slot, mask, values),
        _cursor=cursor,
        _tracker=tracker,
    )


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
    rank = jnp.arange(1, total + 1, dtype=jnp.int32)
    is_one_bool = mask is not None and wanted is given and not jnp.ndim(mask)
    if wanted is not None:
        rank = jnp.where(wanted, rank, 0) if is_one_bool else wanted.cumsum(dtype=jnp.int32)
    buf, values = admit(buf, priority, (total,), wanted)
    zero = ring.zero_after(after)
    buf, steps, follows = _join(buf, steps, ids, jnp.asarray(mask) if is_one_bool else wanted, zero)
    rows = steps, wanted, values, follows

    def add_row(buf: Replay, row: tuple[PyTree, Any, Any, Any]) -> tuple[Replay, None]:
        return _add(buf, *row, zero), None

    if total == 1:
        return add_row(buf, jax.tree.map(lambda x: x[0], rows))[0]
    if not buf._store.can_write_many:
        return loops.scan(add_row, buf, rows)[0]

    cursor, tracker = buf._cursor.advance(rank[-1]), buf._tracker
    kept = rank[-1] - rank < cursor.num_slots  # later steps would overwrite the rest
    kept = kept if wanted is None else kept & wanted
    slots = buf._cursor.next_slot(rank) + zero
    places = jnp.where(kept, slots, cursor.num_slots)
    return buf.replace(
        _store=buf._store.write_many(steps, places),
        _sampler=buf._sampler.extend(cursor, slots, kept, values),
        _cursor=cursor,
        _tracker=None if tracker is None else tracker.extend(steps, wanted, places, follows),
    )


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
