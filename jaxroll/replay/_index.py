"""Indices: the int32 names of stored steps.

Step `t` of environment `e` has index `t * N + e`, where `t` counts from the first add and starts
again after as many whole laps of the ring as fit in an int32. So an index names a step and not a
slot, and goes stale when that step is overwritten. Inside the package a step is its `env` and its
`age`, which is 1 for the newest.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import ring
from jaxroll.replay._state import Replay

NOTHING = np.int32(-(2**31))  # the index of a draw that found no step


class Place(NamedTuple):
    """Where indices point. `age` and `env` are in bounds even where `stored` is false."""

    age: jax.Array
    env: jax.Array
    stored: jax.Array
    out_of_range: jax.Array  # no step ever had this index


def row(buf: Replay, age: jax.Array) -> jax.Array:
    """Returns the row of the ring that holds steps of this age."""
    return ring.wrap(buf._head - age, buf._length)


def age_of(buf: Replay, time: jax.Array) -> jax.Array:
    """The inverse of `row`."""
    return ring.wrap(buf._head - time - 1, buf._length) + 1


def encode(buf: Replay, age: jax.Array, env: jax.Array, stored: jax.Array) -> jax.Array:
    """Returns the indices of steps."""
    now, last = _clock(buf)
    time = jnp.where(now < age, now - age + last + 1, now - age)
    return jnp.where(stored, time * buf._width + env, NOTHING)


def decode(buf: Replay, index: Any) -> Place:
    """Finds the steps that indices name."""
    index = jnp.asarray(index)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"index must hold integers, as sample.index does, got {index.dtype}.")
    now, last = _clock(buf)
    narrow = index.astype(jnp.int32)
    exact = (narrow.astype(index.dtype) == index) & ((narrow < 0) == (index < 0))
    named = exact & (narrow >= 0)
    number = jnp.where(named, narrow, 0)
    time = jax.lax.div(number, np.int32(buf._width))
    named &= (time <= last) & ((time < now) | (buf._laps >= _laps(buf)))
    before = jnp.where(time < now, now - time - 1, now - time + last)
    stored = named & (before < buf._used)
    nothing = exact & (narrow == NOTHING)
    return Place(
        jnp.where(stored, before + 1, 1), number - time * buf._width, stored, ~named & ~nothing
    )


def _laps(buf: Replay) -> np.uint32:
    """Laps before indices repeat: a power of two, so that the lap counter may overflow."""
    return np.uint32(1 << (2**31 // buf.capacity).bit_length() - 1)


def _clock(buf: Replay) -> tuple[jax.Array, int]:
    """The time of the next step, and the last time before times start again."""
    laps = _laps(buf)
    lap = (buf._laps & (laps - np.uint32(1))).astype(jnp.int32)
    return lap * buf._length + buf._head, int(laps) * buf._length - 1
