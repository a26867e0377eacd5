"""Counting and finding true flags. Packed 32 to a word, they need a far shorter cumulative sum."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroll._core import loops, platforms, trees
from jaxroll._math import reductions


def counts(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Counts the true flags along the first axis: all, and those up to each, itself included."""
    if len(flags) <= 16:  # XLA takes one kernel for this.
        so_far = lax.cumsum(flags.astype(jnp.int32))
        return so_far[-1], so_far
    words, ended = _packed(flags)
    later = words[:, None] >> _bits(words.ndim + 1) >> 1
    so_far = ended[:, None] - _ones(later)
    return ended[-1], trees.merge_axes(so_far)[: len(flags)]


def last(flags: jax.Array, rank: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Counts the true flags, and finds those of each rank among the last `len(rank)` of them.

    A rank that none has gives some other place among the flags.
    """
    words, ended = _packed(flags)
    before = lax.max(ended[-1] - len(rank), np.int32(0)) + rank
    end = np.int32(len(flags) - 1)

    def step(place: jax.Array, width: jax.Array) -> tuple[jax.Array, None]:
        further = lax.min(place + width, end)
        word, up_to = trees.take((words, ended), further >> 5)
        earlier = up_to - _ones(word >> (further & 31).astype(jnp.uint32))
        return lax.select(earlier <= before, further, place), None

    def in_a_loop() -> jax.Array:
        widths = np.int32(1) << np.arange(len(flags).bit_length(), dtype=np.int32)[::-1]
        return loops.scan(step, jnp.zeros_like(before), widths)[0]

    def by_words() -> jax.Array:
        index = jnp.searchsorted(ended, before, side="right", method="scan_unrolled")
        index = lax.min(index.astype(jnp.int32), end >> 5)
        word, up_to = trees.take((words, ended), index)
        is_reached = _ones(word[:, None] >> _bits(2) >> 1) >= (up_to - before)[:, None]
        return lax.min(32 * index + is_reached.sum(1, dtype=jnp.int32), end)

    return ended[-1], platforms.choose(cpu=in_a_loop, default=by_words)


def _packed(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the words, and how many flags are true up to the end of each."""
    edges = [(0, -len(flags) % 32, 0)] + [(0, 0, 0)] * (flags.ndim - 1)
    bits = lax.pad(flags, np.False_, edges).reshape(-1, 32, *flags.shape[1:])
    placed = bits.astype(jnp.uint32) << _bits(bits.ndim)
    words, ones = reductions.in_one_kernel((1,), ("sum", placed), ("sum", bits.astype(jnp.int32)))
    return words, lax.cumsum(ones)


def _bits(ndim: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.uint32, (1, 32) + (1,) * (ndim - 2), 1)


def _ones(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)
