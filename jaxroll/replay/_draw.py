"""Which steps a sample starts at. What they expand into is decided elsewhere."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxroll._core import checks, loops, priority_tree
from jaxroll._core.bits import below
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
        position = jnp.where(found, position, 0)
        number = permute(key, position, jnp.maximum(choices, 1), at_most=buf.capacity)
    rows = jax.lax.div(number, np.int32(buf._width))
    return Starts(rows + window, number - rows * buf._width, found, found.astype(jnp.float32))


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
