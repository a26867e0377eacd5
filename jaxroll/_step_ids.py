"""The numbers in `Transition.step_id`, which tell whether one step follows another.

A collector's ids are uint32 with the top bit set, so that they never wrap to UNKNOWN or PADDING.
Only a warm-up, the first episode of a staggered start, lacks that bit. The other bits count on.
Padded episodes have small uint16 ids, so that a buffer knows while tracing to expect padding.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import trees
from jaxroll._math import bits

UNKNOWN = 0  # a real step that joins any other, as one built from zeros or from an old checkpoint
PADDING = 1
STAMPED = np.uint32(2**31)
LONGEST_WARM_UP = 2**24
_LOWEST = np.uint32(2**16)  # of a collector's ids; those below are of padded episodes


def first(key: chex.PRNGKey, index: jax.Array) -> jax.Array:
    """Returns the first id of each of these environments. No two are related."""
    return (bits.mix(jax.random.key_data(key), index) >> 1) | STAMPED


def after_reset(ids: jax.Array, key: chex.PRNGKey) -> jax.Array:
    """Jumps far ahead, so that a reset is never taken for a gap or a repeat."""
    return plus(ids, np.uint32(2**29) + (bits.mix(jax.random.key_data(key), ids) >> 2))


def plus(ids: Any, steps: Any) -> Any:
    """Returns the ids that come so many steps later. It works in NumPy too."""
    return (ids + steps) | (ids & STAMPED)


def stamp(ids: Any, num_steps: int) -> tuple[Any, Any]:
    """Returns `[T, N]` ids that start at `ids`, and the next ids. It works in NumPy too."""
    offsets = (jnp if isinstance(ids, jax.Array) else np).arange(num_steps, dtype=np.uint32)
    return plus(ids[None], offsets[:, None]), plus(ids, np.uint32(num_steps))


def before_warm_up(ids: jax.Array, length: jax.Array) -> jax.Array:
    """Moves on the few ids that, within `length` steps of warm-up, would pass for padded ones."""
    room = length.astype(jnp.uint32) + _LOWEST
    is_low = ((ids + length.astype(jnp.uint32)) & ~STAMPED) < room
    return jnp.where(is_low & (length > 0), plus(ids, room), ids)


def with_warm_up(ids: Any, where: Any) -> Any:
    """Marks the ids of steps that belong to a warm-up. It works in NumPy too."""
    return ids ^ (where.astype(np.uint32) << 31)


def is_warm_up(ids: jax.Array) -> jax.Array:
    """Tells which steps belong to the first episode of a staggered start."""
    return (ids >= _LOWEST) & (ids < STAMPED)


def of_episodes(mask: jax.Array) -> jax.Array:
    """Numbers the steps of `[T, N]` or `[T]` padded episodes."""
    ids = 2 + jax.lax.broadcasted_iota(jnp.uint32, mask.shape, 0)
    if mask.ndim > 1:  # Two apart, so that no episode continues another if they are flattened.
        ids += 2 * (jax.lax.broadcasted_iota(jnp.uint32, mask.shape, 1) % 2**14)
    return jnp.where(mask, jnp.where(ids < 2**16, ids, UNKNOWN), PADDING).astype(jnp.uint16)


def is_padded(ids: Any) -> bool:
    """Tells whether these are the ids of padded episodes."""
    return ids is not None and ids.dtype == np.uint16


def follows(before: Any, after: Any) -> Any:
    """Tells where a step is known to be the next one."""
    return (before > PADDING) & (after == _expected(before, after))


def jumps(before: Any, after: Any) -> Any:
    """Tells where a step is known not to be the next one."""
    return (before > PADDING) & (after > PADDING) & (after != _expected(before, after))


def _expected(before: Any, after: Any) -> Any:
    """Returns what `after` is if it follows `before`. The top bit comes on as a warm-up ends."""
    return (before + np.uint32(1)) | ((before | after) & STAMPED)


def jumps_after(ids: jax.Array) -> jax.Array:
    """Tells which of `[T, ...]` steps are known not to be followed by the next row."""
    return jnp.pad(jumps(ids[:-1], ids[1:]), [(0, 1)] + [(0, 0)] * (ids.ndim - 1))


def last(before: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns the id to remember after `[T, ...]` ids. If all are padding, it is `before`."""
    return trees.select((ids[0] == PADDING) & (ids[-1] == PADDING), before, ids[-1])


def distance(before: jax.Array, after: jax.Array) -> jax.Array:
    """Counts the steps that a jump skips, or minus those it repeats. It is 0 without one."""
    skipped = jax.lax.bitcast_convert_type((after - before - 1) << 1, jnp.int32) >> 1
    return jnp.where(jnp.minimum(before, after) >= _LOWEST, skipped, 0)


def count_strays(last: jax.Array, ids: jax.Array, done: jax.Array) -> jax.Array:
    """Counts the `[T, ...]` steps that belong with neither neighbour, as in a flattened batch.

    `last` is the id before them all.
    """
    before = jnp.concatenate([last[None], ids[:-1]])
    return (jumps(before, ids) & jumps_after(ids) & ~done).sum(0, dtype=jnp.uint32)
