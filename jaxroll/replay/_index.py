"""Indices: the int32 names of stored steps.

Step `t` of environment `e` has index `t * N + e`, where `t` counts from the first add and returns
to 0 after as many whole laps of the ring as fit in an int32. So an index names a step and not a
slot, and goes stale when that step is overwritten. Inside the package a step is its `env` and its
`age`, which is 1 for the newest.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll.replay._samplers._sampler import Starts
from jaxroll.replay._state import Replay

NOTHING = np.int32(-(2**31))  # the index of a draw that found no step


def encode(buf: Replay, steps: Starts) -> jax.Array:
    now, last, _ = _clock(buf)
    time = jnp.where(now < steps.age, now - steps.age + last + 1, now - steps.age)
    return jnp.where(steps.found, time * buf._store.num_envs + steps.env, NOTHING)


def decode(buf: Replay, index: Any) -> tuple[Starts, jax.Array]:
    """Finds the steps that indices name, and tells which indices no step ever had."""
    index = jnp.asarray(index)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"index must hold integers, as sample.index does, got {index.dtype}.")
    now, last, has_wrapped = _clock(buf)
    narrow = index.astype(jnp.int32)
    exact = (narrow.astype(index.dtype) == index) & ((narrow < 0) == (index < 0))
    named = exact & (narrow >= 0)
    number = jnp.where(named, narrow, 0)
    time = jax.lax.div(number, np.int32(buf._store.num_envs))
    named &= (time <= last) & ((time < now) | has_wrapped)
    before = jnp.where(time < now, now - time - 1, now - time + last)
    stored = named & (before < buf._read_cursor.size)
    nothing = exact & (narrow == NOTHING)
    env = number - time * buf._store.num_envs
    return Starts(jnp.where(stored, before + 1, 1), env, stored), ~named & ~nothing


def _clock(buf: Replay) -> tuple[jax.Array, int, jax.Array]:
    """The time of the next step, the last time before times return to 0, and whether they have."""
    # Laps before indices repeat: a power of two, so that the lap counter may overflow.
    laps = np.uint32(1 << (2**31 // buf.capacity).bit_length() - 1)
    cursor = buf._cursor
    lap = (cursor.laps & (laps - np.uint32(1))).astype(jnp.int32)
    now = lap * cursor.num_slots + cursor.head
    return now, int(laps) * cursor.num_slots - 1, cursor.laps >= laps
