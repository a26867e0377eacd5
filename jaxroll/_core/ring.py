"""Ring buffers: their cursor, and writing in place into time-major storage."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core.state import State, field
from jaxroll._core.trees import PyTree, is_key, select


class Cursor(State):
    """The position of a ring, or of an array of rings. The newest entry has age 1."""

    num_slots: int = field(static=True)
    head: jax.Array  # the slot that is written next
    size: Any = None  # slots in use, or None if they are not counted
    laps: Any = None  # how often the head has wrapped, or None; the top bit stays set once reached

    def advance(self, count: jax.Array) -> Self:
        """Moves past `count` new entries: at most `num_slots`, unless laps are counted."""
        head = self.head + count
        size = None if self.size is None else jnp.minimum(self.size + count, self.num_slots)
        if self.laps is None:
            return self.replace(head=self._wrap(head), size=size)
        turns = jax.lax.div(head, np.int32(self.num_slots))
        laps = (self.laps + turns.astype(jnp.uint32)) | (self.laps & np.uint32(2**31))
        return self.replace(head=head - turns * self.num_slots, size=size, laps=laps)

    def slot(self, age: jax.Array | int) -> jax.Array:
        """The slot of the entry of this age, which is within one lap of the head."""
        return self._wrap(self.head - age)

    def age(self, slot: jax.Array) -> jax.Array:
        """The inverse of `slot`, from 1 to `num_slots`."""
        return self._wrap(self.head - slot - 1) + 1

    def next_slot(self, rank: jax.Array) -> jax.Array:
        """The slot of the `rank`-th new entry, counted from 1, however many laps ahead."""
        return (self.head + rank - 1) % self.num_slots

    def _wrap(self, position: jax.Array) -> jax.Array:
        """`position % num_slots` without a division, for positions at most one lap outside."""
        position = jnp.where(position < 0, position + self.num_slots, position)
        return jnp.where(position >= self.num_slots, position - self.num_slots, position)


def write(storage: PyTree, row: PyTree, index: jax.Array, mask: jax.Array | None = None) -> PyTree:
    """Writes `row` at `index` of the first axis, in place.

    Where `mask`, which matches the row's leading axes, is false, the old row is written back. A
    `cond` around the write would copy the whole storage under `vmap`. An index past the end is
    clamped, so callers must mask it.
    """
    if mask is not None:
        old = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False), storage)
        row = select(mask, row, old)
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, index, 0), storage, row
    )


def zero_after(tree: PyTree) -> jax.Array:
    """Returns an int32 zero that the compiler cannot have before it has every leaf of `tree`.

    A write whose index includes it is ordered after the reads that made `tree`, and so needs no
    copy of the storage. `optimization_barrier` is removed too early for that on some versions.
    """
    zero = jnp.int32(0)
    for leaf in jax.tree.leaves(tree):
        x = jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf)
        if x.size:
            first = jnp.real(jax.lax.stop_gradient(x)[(0,) * x.ndim]).astype(jnp.float32)
            # A word has at most 32 set bits, so the shift always gives zero.
            zero |= jax.lax.population_count(jax.lax.bitcast_convert_type(first, jnp.int32)) >> 6
    return zero
