"""The one write into, and gather from, time-major storage."""

import jax
import jax.numpy as jnp

from jaxroll._core import platforms
from jaxroll._core.trees import PyTree, is_key, put, select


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


def write_columns(
    storage: jax.Array, part: jax.Array, index: jax.Array, column: int, mask: jax.Array | None
) -> jax.Array:
    """`write`, for the `[N, w]` part of a row of `[T, N, W]` storage that starts at `column`."""
    start, part = (index, jnp.zeros_like(index), jnp.full_like(index, column)), part[None]
    if mask is not None:
        part = select(mask, part, jax.lax.dynamic_slice(storage, start, part.shape))
    return jax.lax.dynamic_update_slice(storage, part, start)


def write_many(storage: PyTree, rows: PyTree, time: jax.Array) -> PyTree:
    """Writes `[K, N, W]` rows into `[T, N, W]` storage. A time past the end drops its row."""

    def by_environment() -> PyTree:  # given whole rows, a TPU may pad N to 128 in a copy of it all
        width = jax.tree.leaves(rows)[0].shape[1]
        times = jnp.broadcast_to(time[:, None], (len(time), width))
        return jax.vmap(put, in_axes=1, out_axes=1)(storage, times, rows)

    if not jax.tree.leaves(storage):
        return storage
    return platforms.choose(tpu=by_environment, default=lambda: put(storage, time, rows))


def gather(storage: jax.Array, time: jax.Array, env: jax.Array) -> jax.Array:
    """Reads `storage[time, env]` from a `[T, N, W]` array. Indices must be in bounds.

    The first two axes are never merged, which would move a sharded array between devices.
    """
    return storage.at[time, env].get(mode="promise_in_bounds", wrap_negative_indices=False)


def wrap(position: jax.Array, size: int) -> jax.Array:
    """Brings a position from `[-size, 2 * size)` into `[0, size)`, without dividing."""
    position = jnp.where(position < 0, position + size, position)
    return jnp.where(position >= size, position - size, position)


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
            zero |= jax.lax.population_count(jax.lax.bitcast_convert_type(first, jnp.int32)) >> 6
    return zero
