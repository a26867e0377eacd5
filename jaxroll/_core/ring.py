"""The one write into time-major storage."""

import jax

from jaxroll._core.trees import PyTree, select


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
