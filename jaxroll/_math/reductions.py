"""Several reductions of small arrays in one kernel.

On a CPU, XLA makes three kernels of a reduction over more than 32 elements, and each takes far
longer to compile than to run. It leaves a reduction of several arrays in one piece.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_RULES: dict[str, tuple[Any, Any, float]] = {
    "sum": (jnp.sum, jax.lax.add, 0),
    "min": (jnp.min, jax.lax.min, math.inf),
    "max": (jnp.max, jax.lax.max, -math.inf),
}
# One kernel takes the elements in turn. For more, a tree is faster, and rounds a sum less.
_MOST_ELEMENTS = 4096
_MOST_TERMS = 512


def is_small(shape: tuple[int, ...], axis: tuple[int, ...]) -> bool:
    """Tells whether `together` takes one kernel."""
    return (
        0 < math.prod(shape) <= _MOST_ELEMENTS and math.prod(shape[i] for i in axis) <= _MOST_TERMS
    )


def together(axis: tuple[int, ...], *pairs: tuple[str, jax.Array]) -> list[jax.Array]:
    """Takes the `"sum"`, `"min"` or `"max"` of arrays of floats of one shape, and keeps the reduced axes."""
    if not is_small(pairs[0][1].shape, axis):
        return [_RULES[rule][0](x, axis, keepdims=True) for rule, x in pairs]
    return [jax.lax.expand_dims(x, axis) for x in in_one_kernel(axis, *pairs)]


def in_one_kernel(axis: tuple[int, ...], *pairs: tuple[str, jax.Array]) -> list[jax.Array]:
    """`together` for arrays of any size, without the axes. It also sums integers."""
    rules = [_RULES[rule] for rule, _ in pairs]
    arrays = [x for _, x in pairs]
    first = [np.array(rule[2], x.dtype) for rule, x in zip(rules, arrays, strict=True)]

    def combine(left: list[jax.Array], right: list[jax.Array]) -> list[jax.Array]:
        return [rule[1](a, b) for rule, a, b in zip(rules, left, right, strict=True)]

    return jax.lax.reduce(arrays, first, combine, axis)
