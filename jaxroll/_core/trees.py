"""Small operations on arrays and pytrees that also work on typed PRNG keys."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

PyTree = Any
AxisName = str | tuple[str, ...] | None
# Options for a scatter whose indices come from `apart`.
UNIQUE: dict[str, Any] = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}


def is_key(x: Any) -> bool:
    """Tells whether an array, or a description of one, holds typed PRNG keys."""
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def structure(tree: PyTree) -> Any:
    """`jax.tree.structure`, whose own return type mypy cannot read."""
    return jax.tree.structure(tree)


def numbered(tree: PyTree) -> PyTree:
    """Replaces each leaf by its place in the flattened tree."""
    return structure(tree).unflatten(range(structure(tree).num_leaves))


def nbytes(tree: PyTree) -> int:
    """The size of a tree of arrays, or of their descriptions."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def wide_float(*values: Any) -> Any:
    """Returns float64 if any value is a float64 array, and float32 otherwise."""
    types = [jax.typeof(x) for x in values]
    wide = any(t.dtype == jnp.float64 and not t.weak_type for t in types)
    return jnp.float64 if wide else jnp.float32


def strong(tree: PyTree) -> PyTree:
    """Turns every leaf into an array with no weak type, so that loop carries keep their type."""

    def convert(x: Any) -> jax.Array:
        return x if is_key(x) else jnp.asarray(x, jax.typeof(x).dtype)

    return jax.tree.map(convert, tree)


def align(x: jax.Array, ndim: int) -> jax.Array:
    """Appends axes of size one, so that `x` broadcasts from the leading axes."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def select(mask: jax.Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Selects leaf by leaf. `mask` matches the leading axes of both trees."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return jax.lax.select(jnp.broadcast_to(align(mask, a.ndim), a.shape), a, b)

    return jax.tree.map(choose, on_true, on_false)


def zeros(example: PyTree, leading: tuple[int, ...] = ()) -> PyTree:
    """Returns zeros like `example` (arrays or their descriptions), with new leading axes."""
    return jax.tree.map(lambda x: jnp.zeros(leading + x.shape, x.dtype), example)


def made(function: Callable[..., PyTree], *settings: PyTree) -> PyTree:
    """Returns `function(*settings)`, whose leaves are Python values or descriptions of arrays.

    Outside `jit`, this compiles one program, where each new array would otherwise compile its own.
    """
    leaves, tree = jax.tree.flatten(settings)
    return _made(function, tuple(leaves), tree)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _made(function: Callable[..., PyTree], leaves: tuple, tree: Any) -> PyTree:
    return function(*tree.unflatten(leaves))


def keep(mask: jax.Array, tree: PyTree) -> PyTree:
    """Replaces with zeros wherever `mask` is false."""
    return select(mask, tree, zeros(tree))


def repeat(tree: PyTree, size: int) -> PyTree:
    """Adds a leading axis of equal copies."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), strong(tree))


def vmap(function: Callable[[Any], Any], count: int) -> Callable[[Any], Any]:
    """Maps a function over the first `count` axes of its argument."""
    for _ in range(count):
        function = jax.vmap(function)
    return function


def merge_axes(tree: PyTree, count: int = 2) -> PyTree:
    """Merges the first `count` axes into one."""
    return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:count]), *x.shape[count:]), tree)


def as_rows(tree: PyTree, count: int) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Merges the axes after the first `count`, and returns a function that splits them again.

    Gather from the result: to gather images, a TPU copies them all, with their last axes padded.
    """

    def merge(x: jax.Array) -> jax.Array:
        merged = (*x.shape[:count], math.prod(x.shape[count:]))
        return x.reshape(merged) if x.ndim > count + 1 else x

    def split(row: jax.Array, x: jax.Array) -> jax.Array:
        return row.reshape(row.shape[:-1] + x.shape[count:]) if x.ndim > count + 1 else row

    return jax.tree.map(merge, tree), lambda rows: jax.tree.map(split, rows, tree)


def take(tree: PyTree, index: Any) -> PyTree:
    """Gathers along the first axis. Every index must be in bounds and not negative."""
    return jax.tree.map(
        lambda x: x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), tree
    )


def put(tree: PyTree, index: jax.Array, values: PyTree) -> PyTree:
    """Scatters along the first axis, dropping every index past the end. The others must differ."""
    return jax.tree.map(lambda x, new: x.at[apart(index, len(x))].set(new, **UNIQUE), tree, values)


def apart(index: jax.Array, size: int) -> jax.Array:
    """Makes the indices past the end differ from each other, as `UNIQUE` promises.

    Without that promise, a GPU in deterministic mode sorts a scatter or writes one row at a time.
    """
    spare = jnp.arange(size, size + index.size, dtype=index.dtype).reshape(index.shape)
    return jnp.where(index < size, index, spare)
