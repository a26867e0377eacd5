"""What `jaxroll.fifo` needs of the buffer that it keeps its steps in."""

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import trees
from jaxroll._core.trees import PyTree
from jaxroll.replay._result import Sample, result
from jaxroll.replay._samplers._sampler import Starts
from jaxroll.replay._state import Replay


def example(buf: Replay, axes: chex.Shape = ()) -> PyTree:
    """Describes a step, with these leading axes."""
    return buf._example(axes)


def slots(buf: Replay, age: jax.Array | int, length: int) -> jax.Array:
    """Returns the slots of `length` time steps from the one of this age on. The next has age 0."""
    return buf._cursor.slot(age - jnp.arange(length, dtype=jnp.int32))


def read(buf: Replay, age: jax.Array, length: int, found: jax.Array) -> Sample:
    """Reads `length` whole time steps from the one of this age on, if the scalar `found`."""
    ages = jnp.maximum(age - jnp.arange(max(length, 2), dtype=jnp.int32), 1)
    data, shape = buf._store.read_many(buf._cursor.slot(ages)), (length, buf._store.num_envs)
    if length == 1:  # A lone row is read inside whatever uses it, too late for a push in place.
        ages, data = jax.tree.map(lambda x: x[:1], (ages, jax.lax.optimization_barrier(data)))
    envs, valid = jax.lax.broadcasted_iota(jnp.int32, shape, 1), jnp.broadcast_to(found, shape)
    steps = Starts(jnp.broadcast_to(ages[:, None], shape), envs, valid)
    sample = result(buf, steps, trees.keep(found, data), valid)
    return sample if buf._batched else jax.tree.map(lambda x: x[:, 0], sample)
