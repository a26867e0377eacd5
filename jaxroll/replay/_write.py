"""Adding steps, ending their episodes, and adding fields."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxroll._core import checks, loops, ring
from jaxroll._core.jit import jit
from jaxroll._core.trees import PyTree
from jaxroll.replay._fields import merge
from jaxroll.replay._layout import Layout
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

    Args:
        buf: The buffer.
        step: Like the example, with a leading axis of `num_envs` unless that is None.
        mask: A bool scalar; false skips the step. Unlike a `cond`, it copies nothing under `vmap`.
        after: Everything sampled from `buf` earlier in the same compiled program. The write then
            waits for those reads; otherwise the compiler may copy the buffer to keep them apart.
        priority: One number, or one for each environment, as for `update_priorities`. By default,
            and in place of one that is not finite, a step gets the largest so far.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxroll import replay
        >>> buf = replay.init({"x": 0.0}, capacity=8, num_envs=2)
        >>> int(replay.add(buf, {"x": jnp.array([1.0, 2.0])}).size)
        2
    """
    check_buffer(buf)
    step = checks.conform("step", step, buf._example(), buf._step_axes)
    wanted = None if mask is True or mask is None else checks.flags("mask", mask, ())
    buf, values = admit(buf, priority, (), wanted)
    return _add(buf, _with_env_axis(buf, step, 0), wanted, values, ring.zero_after(after))


def _add(
    buf: Replay, step: PyTree, mask: jax.Array | None, values: jax.Array | None, zero: jax.Array
) -> Replay:
    slot, tracker = buf._cursor.head + zero, buf._tracker
    cursor = buf._cursor.advance(jnp.int32(1) if mask is None else mask.astype(jnp.int32))
    if tracker is not None:
        kept = slot if mask is None else jnp.where(mask, slot, cursor.num_slots)
        tracker = tracker.extend(*jax.tree.map(lambda x: x[None], (step, mask, kept)))
    return buf.replace(
        _store=buf._store.write(slot, step, mask, zero),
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
        steps: Like the example, with leading axes `[T, num_envs]`, or `[T]` if that is None.
        mask: `[T]` bools, or one for all; only the time steps where it is true are stored.
        after: As for `add`.
        priority: As for `add`: one number, or one for each step.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxroll import replay
        >>> x = jnp.arange(6)
        >>> buf = replay.extend(replay.init(0, capacity=3), x, mask=x != 4)
        >>> replay.contents(buf).data.tolist()
        [2, 3, 5]
    """
    check_buffer(buf)
    total = checks.length(steps)
    steps = checks.conform("steps", steps, buf._example(), (total, *buf._step_axes))
    every = jnp.arange(1, total + 1, dtype=jnp.int32)
    wanted, rank = None, every
    if mask is not None:
        wanted = checks.mask(mask, (total,))
        rank = wanted.cumsum(dtype=jnp.int32) if jnp.ndim(mask) else jnp.where(wanted, every, 0)
    if total == 0:
        return buf
    buf, values = admit(buf, priority, (total,), wanted)
    steps, zero = _with_env_axis(buf, steps, 1), ring.zero_after(after)
    rows = steps, wanted, values
    if total == 1:
        step, wanted, values = jax.tree.map(lambda x: x[0], rows)
        return _add(buf, step, wanted, values, zero)
    if not buf._store.can_write_many:
        return loops.scan(lambda b, x: (_add(b, x[0], x[1], x[2], zero), None), buf, rows)[0]

    cursor, tracker = buf._cursor.advance(rank[-1]), buf._tracker
    kept = rank[-1] - rank < cursor.num_slots  # later steps would overwrite the rest
    kept = kept if wanted is None else kept & wanted
    slots = buf._cursor.next_slot(rank) + zero
    places = jnp.where(kept, slots, cursor.num_slots)
    return buf.replace(
        _store=buf._store.write_many(steps, places),
        _sampler=buf._sampler.extend(cursor, slots, kept, values),
        _cursor=cursor,
        _tracker=None if tracker is None else tracker.extend(steps, wanted, places),
    )


@jit()
def truncate(buf: Replay, mask: ArrayLike | None = True, *, after: PyTree = None) -> Replay:
    """Marks the newest step as `truncated`, so that no window runs on into what is added next.

    Call it before steps that do not follow from the stored ones: those of a new collector, or
    those after a gap. An empty buffer stays as it is.

    Args:
        buf: A buffer of Transitions.
        mask: Which environments: `[num_envs]` bools, or one bool or None for all.
        after: As for `add`.

    Example:
        >>> from jaxroll import Transition, replay
        >>> step = Transition(0.0, 0, 1.0, terminated=False, truncated=False, next_obs=1.0)
        >>> buf = replay.truncate(replay.add(replay.init(step, capacity=8), step))
        >>> bool(replay.get(buf, 0).data.truncated)
        True
    """
    check_buffer(buf)
    checks.instance("The buffer's example", buf._example(), Transition, "truncate needs its flags.")
    return buf._truncate(checks.mask(mask, buf._step_axes), ring.zero_after(after))


def add_fields(buf: Replay, example: PyTree) -> Replay:
    """Returns a buffer that also stores the new fields of `example`, as zeros for old steps.

    Steps, indices and priorities are kept. The rows are packed anew, which copies them.

    Args:
        buf: The buffer.
        example: One step with new fields: new keys of a dict, or values where there was None.
            It may repeat the old fields or leave them out, and a dict may stand for a `Transition`.

    Example:
        >>> from jaxroll import replay
        >>> buf = replay.add(replay.init({"x": 0}, capacity=2), {"x": 5})
        >>> buf = replay.add_fields(buf, {"y": 0.0})
        >>> {name: float(x) for name, x in replay.get(buf, 0).data.items()}
        {'x': 5.0, 'y': 0.0}
    """
    check_buffer(buf)
    old = buf._example()
    new = merge("example", old, checks.spec(example))
    if buf._tracker and Layout.of((old.obs, old.next_obs)) != Layout.of((new.obs, new.next_obs)):
        raise ValueError("A buffer that tracks episodes cannot add fields to obs or next_obs.")
    return _repack(buf, Layout.of(new))


@jit("layout")
def _repack(buf: Replay, layout: Layout) -> Replay:
    return buf.replace(_store=buf._store.repack(layout.example()))


def _with_env_axis(buf: Replay, steps: PyTree, axis: int) -> PyTree:
    return steps if buf._batched else jax.tree.map(lambda x: jnp.expand_dims(x, axis), steps)
