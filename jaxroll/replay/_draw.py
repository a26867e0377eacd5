"""Which steps a sample starts at. What they expand into is decided elsewhere."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxroll._core import checks, loops, priority_tree
from jaxroll._core.shuffle import permute
from jaxroll._core.trees import AxisName
from jaxroll.replay import _index
from jaxroll.replay._state import Replay, check_buffer


class Starts(NamedTuple):
    """`[B]` drawn steps. `age` and `env` are in bounds even where `found` is false."""

    age: jax.Array
    env: jax.Array
    found: jax.Array
    weight: jax.Array


def draw(
    buf: Replay,
    key: jax.Array,
    batch_size: int,
    *,
    beta: ArrayLike,
    axis_name: AxisName,
    window: int = 1,
    replace: bool = True,
) -> Starts:
    """Draws steps. Uniform draws take only those that begin `window` stored steps."""
    check_buffer(buf)
    batch_size = checks.size("batch_size", batch_size)
    beta = checks.scalar("beta", beta, jnp.float32)
    checks.key(key)
    key = loops.shard_key(key, axis_name)
    if buf._priorities is not None:
        if not replace:
            raise ValueError("replace=False needs a buffer without priorities.")
        return _prioritized(buf, buf._priorities.forest, key, batch_size, beta, axis_name)
    choices = jnp.maximum(buf._used - (window - 1), 0) * buf._width
    if replace:
        number = below(jax.random.bits(key, (2, batch_size), jnp.uint32), choices)
        found = jnp.broadcast_to(choices > 0, (batch_size,))
    else:
        position = jnp.arange(batch_size, dtype=jnp.int32)
        found = position < choices
        number = permute(key, jnp.where(found, position, 0), jnp.maximum(choices, 1))
    rows = jax.lax.div(number, np.int32(buf._width))
    return Starts(rows + window, number - rows * buf._width, found, found.astype(jnp.float32))


def below(bits: jax.Array, limit: jax.Array) -> jax.Array:
    """Scales two rows of random words into `[0, limit)`, with a bias under 2**-33."""
    high, low = bits[0], bits[1]
    factor = limit.astype(jnp.uint32)
    middle = high * factor
    carry = middle + _high_word(low, factor) < middle
    return (_high_word(high, factor) + carry.astype(jnp.uint32)).astype(jnp.int32)


def _high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """The upper half of a 64-bit product. `lax.mulhi` does not compile in a sharded program."""
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16)


def _prioritized(
    buf: Replay,
    forest: jax.Array,
    key: jax.Array,
    batch_size: int,
    beta: jax.Array,
    axis_name: AxisName,
) -> Starts:
    time, env, priority, total = priority_tree.draw(forest, buf._length, key, batch_size, buf._used)
    age, weighted = _index.age_of(buf, time), total > 0
    chance = jnp.where(weighted, priority, 1)
    if axis_name is not None:
        chance /= jnp.where(weighted, total, jnp.maximum(buf.size, 1).astype(jnp.float32))
    least = jnp.min(chance)
    if axis_name is not None:
        least = jax.lax.pmin(least, axis_name)
    found = jnp.broadcast_to(buf._used > 0, (batch_size,))
    return Starts(age, env, found, jnp.where(found, (least / chance) ** beta, 0))
