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
from jaxroll._math import threefry

_EXACT_UP_TO = 256
_MIN_SIDE = 16


def permute(
    key: chex.PRNGKey, index: jax.Array | None, size: int | jax.Array, *, at_most: int = 2**31 - 1
) -> jax.Array:
    """Maps int32 indices through the permutation of `range(size)` that `key` chooses.

    `size` may be traced, and then `at_most` bounds it. Indices outside the range come back as they
    are, and None stands for the whole range. Every platform gives the same permutation.
    """
    is_whole = index is None
    index = jnp.arange(size, dtype=jnp.int32) if index is None else index
    if isinstance(size, int) and size <= _EXACT_UP_TO:
        return _ranks(key, size).at[index].get(mode="clip") if size else index
    rows, columns = _grid(size)
    wide = isinstance(rows, int) and rows >= 64
    # A plain hash of the key would give weaker round keys.
    round_keys = _words(key, 8 if wide else 12).reshape(-1, 2)
    original = index.astype(jnp.uint32)
    limit = jnp.asarray(size).astype(jnp.uint32)
    inside: Any = is_whole or original < limit

    def move(x: jax.Array, chosen: Any, *, unroll: bool) -> jax.Array:
        return _feistel(round_keys, x, chosen, jnp.uint32(rows), jnp.uint32(columns), unroll)

    def walk() -> jax.Array:
        def outside(x: jax.Array) -> jax.Array:
            return inside & (x >= limit)

        def again(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            first, x = carry
            return jnp.bool_(False), move(x, (inside & first) | outside(x), unroll=False)

        def goes_on(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
            return loops.largest(carry[0] | outside(carry[1]).any())

        if isinstance(size, int) and rows * columns == size:
            return move(original, inside, unroll=False).astype(jnp.int32)
        return loops.while_loop(goes_on, again, (jnp.bool_(True), original))[1].astype(jnp.int32)

    def look_up() -> jax.Array:
        """Needs no loop: a table holds where the walk from each cell outside the range ends."""

        def follow(table: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.where(x < limit, x, table.at[x - limit].get(mode="clip"))

        end = move(original, inside, unroll=True)
        if isinstance(size, int):
            spare = rows * columns - size
        else:
            spare = max(math.isqrt(at_most) + 1, _MIN_SIDE**2)
        if spare:
            table = move(limit + jnp.arange(spare, dtype=jnp.uint32), True, unroll=True)
            for _ in range((spare - 1).bit_length()):  # each pass doubles the moves covered
                table = jax.lax.optimization_barrier(table)
                table = follow(table, table)
            end = jnp.where(inside, follow(table, end), original)
        return jax.lax.optimization_barrier(end.astype(jnp.int32))

    return platforms.choose(cpu=walk, default=look_up)


def _words(key: chex.PRNGKey, size: int) -> jax.Array:
    return threefry.unrolled(lambda key: jax.random.bits(key, (size,), jnp.uint32))(key)


def _ranks(key: chex.PRNGKey, size: int) -> jax.Array:
    """Ranks random words by comparing all pairs. Ties go to the earlier one."""
    words = _words(key, size)
    order = jnp.arange(size)
    a = words[:, None]
    b = words[None, :]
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


def _feistel(
    keys: jax.Array, x: jax.Array, chosen: Any, rows: jax.Array, columns: jax.Array, unroll: bool
) -> jax.Array:
    """Moves the chosen cells. A loop compiles far sooner, and is not repeated in every gather.

    Between rounds, a cell has its row in the upper 16 bits and its column in the lower.
    """

    def step(cell: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        moved = _two_rounds(cell, *row, rows, columns)
        return moved if chosen is True else jnp.where(chosen, moved, x), None

    row = jax.lax.div(x, columns)
    strides = jnp.where(np.arange(len(keys)) == len(keys) - 1, columns, np.uint32(2**16))
    return loops.scan(step, (row << 16) | (x - row * columns), (keys, strides), unroll=unroll)[0]


@jax.jit  # traced once for both platforms
def _two_rounds(
    cell: jax.Array, keys: jax.Array, stride: jax.Array, rows: jax.Array, columns: jax.Array
) -> jax.Array:
    def shift(value: jax.Array, by: jax.Array, key: jax.Array, modulus: jax.Array) -> jax.Array:
        mixed = (by ^ key) * np.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
        moved = value + (((mixed >> 16) * modulus) >> 16)
        return jnp.minimum(moved, moved - modulus)  # unsigned, so this is moved % modulus

    column = cell & 0xFFFF
    row = shift(cell >> 16, column, keys[0], rows)
    return row * stride + shift(column, row, keys[1], columns)
