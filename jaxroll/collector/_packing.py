"""A scan that keeps its small arrays together, for a GPU.

There, each array that a scan stacks costs a kernel in every pass, and so do many that it carries.
This scan joins small ones into one array of words, and splits that once after the loop.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxroll._core import loops, trees
from jaxroll._core.trees import PyTree, is_key

_MAX_WORDS = 16  # of one leaf in one environment; larger ones are worth a kernel of their own


def scan(body: Callable[[Any, Any], Any], init: PyTree, xs: PyTree, *, unroll: int) -> Any:
    """`loops.scan`, for a carry and outputs whose leaves are all `[N, ...]`."""
    init = loops.varying_init(body, init, xs)
    first, structure = jax.tree.flatten(init)
    floats = {i for i, x in enumerate(first) if jax.dtypes.issubdtype(x.dtype, jnp.inexact)}
    # Packing the carry's floats pays only in an unrolled loop, which copies each in every pass.
    carried = [i for i in _packable(first) if unroll > 1 or i not in floats]
    carried = carried if len(carried) > 1 else []
    stacked: list[int] = []

    def join(carry: PyTree) -> tuple[Any, list[Any]]:
        leaves = jax.tree.leaves(carry)
        rest = [None if i in carried and i not in floats else x for i, x in enumerate(leaves)]
        return _pack([leaves[i] for i in carried]), rest

    def split(words: jax.Array, rest: list[Any]) -> PyTree:
        found = dict(zip(carried, _unpack(words, [first[i] for i in carried]), strict=True))
        for i in floats.intersection(carried):  # Bits have no derivative.
            found[i] = _with_derivative_of(found[i], rest[i])
        return jax.tree.unflatten(structure, (found.get(i, x) for i, x in enumerate(rest)))

    def step(carry: tuple[Any, list[Any]], x: PyTree) -> Any:
        new, output = body(split(*carry), x)
        leaves = jax.tree.leaves(output)
        stacked[:] = _packable(leaves)
        # The compiler drops each separate stack that nothing reads.
        return join(new), (_pack([leaves[i] for i in stacked]), output)

    last, (words, outputs) = loops.scan(step, join(init), xs, unroll=unroll)
    leaves = jax.tree.leaves(outputs)
    for i, x in zip(stacked, _unpack(words, [leaves[i] for i in stacked]), strict=True):
        leaves[i] = _with_derivative_of(x, leaves[i])
    return split(*last), trees.structure(outputs).unflatten(leaves)


def _packable(leaves: list[jax.Array]) -> list[int]:
    """The numbers of the leaves to pack. In a `shard_map`, packing must not make any vary more."""
    axes = frozenset().union(*map(loops.varying, leaves))
    return [
        i
        for i, x in enumerate(leaves)
        if not is_key(x)
        and (x.dtype == bool or jax.dtypes.itemsize_bits(x.dtype) in (8, 16, 32))
        and 0 < math.prod(x.shape[1:]) <= _MAX_WORDS
        and loops.varying(x) == axes
    ]


def _pack(leaves: list[jax.Array]) -> jax.Array | None:
    """Returns the bits of `[N, ...]` arrays as `[words, N]`."""
    bits = (x if x.dtype == bool else jax.lax.bitcast_convert_type(x, _uint(x)) for x in leaves)
    rows = [x.astype(jnp.uint32).reshape(len(x), -1).T for x in bits]
    return jnp.concatenate(rows) if rows else None


def _unpack(words: jax.Array, like: list[jax.Array]) -> list[jax.Array]:
    """The inverse of `_pack`, also for a stack of its results."""
    leaves = []
    start = 0
    for x in like:
        stop = start + math.prod(x.shape[words.ndim - 1 :])
        rows = jax.lax.slice_in_dim(words, start, stop, axis=words.ndim - 2)
        bits = rows.swapaxes(-1, -2).reshape(x.shape).astype(_uint(x))
        leaves.append(bits != 0 if x.dtype == bool else jax.lax.bitcast_convert_type(bits, x.dtype))
        start = stop
    return leaves


def _uint(x: jax.Array) -> jnp.dtype:
    return jnp.dtype(f"uint{8 * x.dtype.itemsize}")


@jax.custom_jvp
def _with_derivative_of(x: jax.Array, equal: jax.Array) -> jax.Array:
    """Returns `x`. A program that needs a derivative reads the separate array, `equal`."""
    return x


_with_derivative_of.defjvp(lambda primals, tangents: (primals[1], tangents[1]))
