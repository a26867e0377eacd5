"""Fewer kernels for small arrays, whose kernels take far longer to compile than to run.

On a CPU, XLA gives each array a kernel of its own, and three to a reduction over more than 32
elements. Only a reduction of several arrays at once stays in one piece, and has several results.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroll._core import loops, platforms
from jaxroll._core.trees import PyTree

_RULES: dict[str, tuple[Any, Any, float]] = {
    "sum": (jnp.sum, lax.add, -0.0),
    "any": (jnp.any, lax.bitwise_or, False),
    "min": (jnp.min, lax.min, math.inf),
    "max": (jnp.max, lax.max, -math.inf),
}
# One kernel takes the elements in turn. For more, a tree is faster, and rounds a sum less.
_SMALL = 512


def is_small(x: jax.Array) -> bool:
    """Tells whether `together` takes one kernel, on a CPU, for arrays of this size."""
    return not jax.export.is_symbolic_dim(x.size) and 0 < x.size <= _SMALL


def together(axis: tuple[int, ...], *pairs: tuple[str, jax.Array]) -> list[jax.Array]:
    """Takes the `"sum"`, `"min"` or `"max"` of each array of floats, with no gradient.

    It keeps the reduced axes.
    """
    rules, arrays = zip(*pairs, strict=True)
    arrays = lax.stop_gradient(arrays)

    def apart(*arrays: jax.Array) -> list[jax.Array]:
        return [_RULES[r][0](x, axis, keepdims=True) for r, x in zip(rules, arrays, strict=True)]

    def joined(*arrays: jax.Array) -> list[jax.Array]:
        results = in_one_kernel(axis, *zip(rules, arrays, strict=True))
        return [lax.expand_dims(x, axis) for x in results]

    if not is_small(arrays[0]) or len({(x.shape, x.dtype) for x in arrays}) > 1:
        return apart(*arrays)
    return platforms.choose(*loops.vary_like(arrays, arrays), cpu=joined, default=apart)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sums(axis: tuple[int, ...], arrays: list[jax.Array]) -> list[jax.Array]:
    """`together`, for sums. They have a gradient, which JAX cannot take for only some by itself."""
    return together(axis, *(("sum", x) for x in arrays))


@sums.defjvp
def _sums_jvp(axis: tuple[int, ...], primals: tuple, tangents: tuple) -> tuple[list, list]:
    results = sums(axis, *primals)
    slopes = [x.sum(axis, keepdims=True) for x in tangents[0]]
    return results, list(map(loops.vary_like, slopes, results))


def in_one_kernel(axis: tuple[int, ...], *pairs: tuple[str, jax.Array]) -> list[jax.Array]:
    """`together` for arrays of one shape, however large, without the axes. It sums integers too."""

    def combine(left: list[jax.Array], right: list[jax.Array]) -> list[jax.Array]:
        return [_RULES[rule][1](a, b) for (rule, _), a, b in zip(pairs, left, right, strict=True)]

    return lax.reduce([x for _, x in pairs], [_neutral(*pair) for pair in pairs], combine, axis)


def fused(tree: PyTree) -> PyTree:
    """Returns `tree` with no gradient, and has a CPU compute leaves of one shape in one kernel.

    Under `vmap` or `shard_map`, those leaves all vary if one does.
    """
    leaves, structure = jax.tree.flatten(lax.stop_gradient(tree))
    # XLA refuses floats of two widths in one reduction. Other leaves go with the first width.
    floats = [x.dtype for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact)]
    kinds = [(x.shape, floats.index(x.dtype) if x.dtype in floats else 0) for x in leaves]
    for kind in dict.fromkeys(kinds):
        group = {i: x for i, x in enumerate(leaves) if kinds[i] == kind}
        if len(group) > 1:
            group = loops.vary_like(group, group)
            group = platforms.choose(group, cpu=_plus_nothing, default=lambda same: same)
            leaves = [group.get(i, x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, leaves)


def _plus_nothing(arrays: dict[int, jax.Array]) -> dict[int, jax.Array]:
    """Sums each element with a zero, along a new axis."""
    pairs = []
    for x in arrays.values():
        rule = "any" if x.dtype == bool else "sum"
        edges = [(0, 1, 0)] + [(0, 0, 0)] * x.ndim
        pairs.append((rule, lax.pad(lax.expand_dims(x, (0,)), _neutral(rule, x), edges)))
    return dict(zip(arrays, in_one_kernel((0,), *pairs), strict=True))


def _neutral(rule: str, like: jax.Array) -> np.ndarray:
    return np.array(_RULES[rule][2], like.dtype)
