"""What `jaxroll.fifo` needs of the buffer that it keeps its steps in."""

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import trees
from jaxroll._core.trees import PyTree
from jaxroll.replay._expand import make_sample
from jaxroll.replay._result import Popped, Sample
from jaxroll.replay._samplers._sampler import Starts
from jaxroll.replay._state import Replay


def example(buf: Replay, axes: chex.Shape = ()) -> PyTree:
    return buf._example(axes)


def slots(buf: Replay, age: jax.Array | int, length: int) -> jax.Array:
    """Returns the slots of `length` time steps from this age on. Age 0 is the next one written."""
    return buf._cursor.slot(age - jnp.arange(length, dtype=jnp.int32))


def read(buf: Replay, age: jax.Array, length: int, found: jax.Array) -> Sample:
    """Reads `length` whole time steps from the one of this age on, if the scalar `found`."""
    ages = jnp.maximum(age - jnp.arange(max(length, 2), dtype=jnp.int32), 1)
    data = buf._store.read_many(buf._cursor.slot(ages))
    # XLA fuses a one-row gather into its consumer, which forces a push to copy. So two are read.
    if length == 1:
        ages, data = jax.tree.map(lambda x: x[:1], (ages, jax.lax.optimization_barrier(data)))
    shape = (length, buf._store.num_envs)
    envs = jax.lax.broadcasted_iota(jnp.int32, shape, 1)
    valid = jnp.broadcast_to(found, shape)
    steps = Starts(jnp.broadcast_to(ages[:, None], shape), envs, valid)
    sample = Popped(**vars(make_sample(buf, steps, trees.keep(found, data), valid)))
    return sample if buf._batched else jax.tree.map(lambda x: x[:, 0], sample)
