"""Cheap random words, and numbers made from them."""

import jax
import jax.numpy as jnp
import numpy as np


def words(seed: jax.Array, stream: jax.Array | int, size: int) -> jax.Array:
    """Hashes three random words and a stream number under 32 into `size` words."""
    return mix(seed, jnp.arange(size, dtype=jnp.uint32) * 32 + jnp.asarray(stream, jnp.uint32))


def mix(seed: jax.Array, x: jax.Array) -> jax.Array:
    """Hashes each of the words `x` with a few words of `seed`.

    A round is MurmurHash3's finalizer. In a small loop, `jax.random` would cost more than the rest.
    """
    for i in range(len(seed)):
        x ^= seed[i]
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x


def uniform(bits: jax.Array) -> jax.Array:
    """Turns random words into floats in `[0, 1)`."""
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def below(bits: jax.Array, limit: jax.Array) -> jax.Array:
    """Scales two rows of random words into `[0, limit)`, with a bias under 2**-33."""
    high = bits[0]
    low = bits[1]
    factor = limit.astype(jnp.uint32)
    middle = high * factor
    carry = middle + _high_word(low, factor) < middle
    return (_high_word(high, factor) + carry.astype(jnp.uint32)).astype(jnp.int32)


def _high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """The upper half of a 64-bit product. `lax.mulhi` does not compile in a sharded program."""
    a1 = a >> 16
    a0 = a & 0xFFFF
    b1 = b >> 16
    b0 = b & 0xFFFF
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16)
