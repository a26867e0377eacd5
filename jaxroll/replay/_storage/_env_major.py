"""Storage for sequences: each environment's steps lie side by side in memory."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxroll._core import trees
from jaxroll._core.ring import Cursor
from jaxroll._core.state import field
from jaxroll._core.trees import PyTree
from jaxroll.replay._storage._fields import Fields
from jaxroll.replay._storage._layout import Blocks
from jaxroll.replay._storage._plain import Storage


class EnvMajorStorage(Storage):
    """`[N, T]` steps. A sequence is then one stretch of memory, and not a cache miss a step.

    Checkpoints hold the steps in this order of axes too.
    """

    blocks: Blocks = field(env_axis=-3)

    time_axis = 1

    def _whole_row(self, slot: jax.Array, step: PyTree, mask: jax.Array | None) -> Blocks:
        slot = slot if mask is None else jnp.where(mask, slot, self.blocks[0].shape[1])
        return self.write_many(*jax.tree.map(lambda x: x[None], (step, slot))).blocks

    def write_many(self, steps: PyTree, slots: jax.Array) -> Self:
        at = jnp.broadcast_to(slots, (self.num_envs, len(slots)))
        put = jax.vmap(trees.put, (0, 0, 1))
        return self.replace(blocks=put(self.blocks, at, self.layout.pack(steps)))

    def read(self, cursor: Cursor, age: jax.Array, env: jax.Array, fields: Fields) -> PyTree:
        if age.ndim != 2:
            return super().read(cursor, age, env, fields)
        return _swap(super().read(cursor, age.T, env.T, fields))  # gathered in the order of memory

    def read_sequences(
        self, cursor: Cursor, ages: jax.Array, envs: jax.Array, fields: Fields, valid: jax.Array
    ) -> PyTree:
        # With the swap last, the compiler can often leave it to whatever reads the result.
        return _swap(trees.keep(valid.T, super().read(cursor, ages.T, envs.T, fields)))


def _swap(steps: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), steps)
