"""Random permutations without a sort.

A keyed Feistel network permutes a grid of `rows x columns` cells that just covers the range, and
an index that lands outside the range is permuted again until it is inside ("cycle walking"). Each
index maps on its own, so one minibatch costs nothing for the others. The grid is chosen to fit the
range exactly where it can, and then nothing walks. Small ranges, where Feistel networks mix
slowly, get an exactly uniform permutation.
"""

import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import loops, platforms

_EXACT_UP_TO = 256
_MIN_SIDE = 16


def permute(
    key: chex.PRNGKey, index: jax.Array, size: int | jax.Array, *, at_most: int = 2**31 - 1
) -> jax.Array:
    """Maps int32 indices through the permutation of `range(size)` that `key` chooses.

    `size` may be traced, and then `at_most` bounds it. Indices outside the range come back as they
    are. Every platform gives the same permutation.
    """
    if isinstance(size, int) and size <= _EXACT_UP_TO:
        return _ranks(key, size).at[index].get(mode="clip") if size else index
    rows, columns = _grid(size)
    wide = isinstance(rows, int) and rows >= 64
    # A plain hash of the key would compile sooner, and give weaker round keys.
    round_keys = jax.random.bits(key, (8 if wide else 12,), jnp.uint32)
    original = index.astype(jnp.uint32)
    limit = jnp.asarray(size).astype(jnp.uint32)
    inside = original < limit

    def move(x: jax.Array) -> jax.Array:
        return _feistel(round_keys, x, jnp.uint32(rows), jnp.uint32(columns))

    def walk() -> jax.Array:
        def moving(first: jax.Array, x: jax.Array) -> jax.Array:
            return inside & (first | (x >= limit))

        # The loop stays even if the grid fits: XLA would otherwise recompute the network inside
        # every gather that reads the result.
        return loops.while_loop(
            lambda carry: loops.largest(moving(*carry).any()),
            lambda carry: (jnp.bool_(False), jnp.where(moving(*carry), move(carry[1]), carry[1])),
            (jnp.bool_(True), original),
        )[1]

    def look_up() -> jax.Array:
        """Needs no loop: a table holds where the walk from each cell outside the range ends."""

        def follow(table: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.where(x < limit, x, table.at[x - limit].get(mode="clip"))

        end = move(original)
        if isinstance(size, int):
            spare = rows * columns - size
        else:
            spare = max(math.isqrt(at_most) + 1, _MIN_SIDE**2)
        if spare:
            table = move(limit + jnp.arange(spare, dtype=jnp.uint32))
            for _ in range((spare - 1).bit_length()):  # each pass doubles the moves covered
                table = jax.lax.optimization_barrier(table)
                table = follow(table, table)
            end = follow(table, end)
        return jax.lax.optimization_barrier(jnp.where(inside, end, original))

    return platforms.choose(cpu=walk, default=look_up).astype(jnp.int32)


def _ranks(key: chex.PRNGKey, size: int) -> jax.Array:
    """Ranks random words by comparing all pairs. Ties go to the earlier one."""
    bits = jax.random.bits(key, (size,), jnp.uint32)
    order = jnp.arange(size)
    a = bits[:, None]
    b = bits[None, :]
    return jnp.sum((b < a) | ((b == a) & (order[None, :] < order[:, None])), 1, dtype=jnp.int32)


def _grid(size: int | jax.Array) -> tuple[Any, Any]:
    if isinstance(size, int):
        root = math.isqrt(size)
        fewest = max(_MIN_SIDE, root // 4, -(-size // 2**16))
        rows = min(range(root, fewest - 1, -1), key=lambda rows: -size % rows)
        return rows, -(-size // rows)
    cells = size.astype(jnp.uint32)
    side = jnp.maximum(jnp.sqrt(cells.astype(jnp.float32)).astype(jnp.uint32), _MIN_SIDE)
    return side, jnp.maximum((cells + side - 1) // side, _MIN_SIDE)


@jax.jit  # traced once for both platforms
def _feistel(keys: jax.Array, x: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    def shift(value: jax.Array, by: jax.Array, key: jax.Array, modulus: jax.Array) -> jax.Array:
        mixed = (by ^ key) * np.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
        moved = value + (((mixed >> 16) * modulus) >> 16)
        return jnp.minimum(moved, moved - modulus)  # unsigned, so this is moved % modulus

    row = jax.lax.div(x, columns)
    column = x - row * columns
    for i in range(0, len(keys), 2):
        row = shift(row, column, keys[i], rows)
        column = shift(column, row, keys[i + 1], columns)
    return row * columns + column
