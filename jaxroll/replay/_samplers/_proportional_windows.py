"""Drawing by priority among the starts of full windows."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import trees
from jaxroll._core.ring import Cursor
from jaxroll._core.state import field
from jaxroll.replay._samplers._proportional import PrioritizedSampler
from jaxroll.replay._samplers._sampler import Windows


class PrioritizedWindows(PrioritizedSampler):
    """Every step has a priority, which the trees hold only while the step is a start."""

    given: jax.Array = field(env_axis=-2)  # [N, T]
    windows: Windows = field(static=True, kw_only=True)

    @classmethod
    def empty(cls, exponent: jax.Array, num_slots: int, num_envs: int, **more: Any) -> Self:
        given = jnp.zeros((num_envs, num_slots), jnp.float32)
        return super().empty(exponent, num_slots, num_envs, given=given, **more)

    def add(self, cursor: Cursor, slot: jax.Array, mask: jax.Array | None, values: Any) -> Self:
        return self.extend(
            cursor, slot[None], jnp.reshape(True if mask is None else mask, 1), values
        )

    def extend(self, cursor: Cursor, slots: jax.Array, mask: jax.Array, values: Any) -> Self:
        shape = len(slots), len(self.largest)
        values = jnp.broadcast_to(self.largest if values is None else values, shape)
        at = jnp.broadcast_to(jnp.where(mask, slots, self.num_slots)[:, None], shape)
        given = jax.vmap(trees.put, (0, 1, 1))(self.given, at, values)

        # The new steps may have replaced starts, and filled the windows of earlier ones.
        added = np.arange(len(slots), dtype=np.int32)
        changed = np.union1d(added + 1, added + self.windows.length)
        ages = jnp.asarray(changed[changed <= self.num_slots])
        slots = cursor.slot(ages)
        values = jax.vmap(trees.take, (0, None), 1)(given, slots)
        values = trees.keep(self.windows.is_start(cursor, ages), values)
        new = self.replace(given=given)
        if len(mask) > 1:
            return PrioritizedSampler.extend(new, cursor, slots, ages > 0, values)
        for slot, row in zip(slots, values, strict=True):  # a CPU does this much sooner
            new = PrioritizedSampler.add(new, cursor, slot, None, row)
        return new

    def update(
        self, cursor: Cursor, age: jax.Array, env: jax.Array, values: jax.Array, mask: jax.Array
    ) -> Self:
        at = env, jnp.where(mask, cursor.slot(age), self.num_slots)
        given = self.given.at[at].min(0, mode="drop").at[at].max(values, mode="drop")
        new = super().update(cursor, age, env, values, mask & self.windows.is_start(cursor, age))
        return new.replace(given=given)

    def values(self, slot: jax.Array, env: jax.Array) -> jax.Array:
        return trees.take(self.given, (env, slot))

    def large_arrays(self) -> list[jax.Array]:
        return [*super().large_arrays(), self.given]
