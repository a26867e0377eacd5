"""Drawing steps in proportion to their priorities."""

import dataclasses
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import checks, count, trees
from jaxroll._core.codecs import Codec, Coded
from jaxroll._core.ring import Cursor
from jaxroll._core.state import field
from jaxroll._core.trees import PyTree
from jaxroll.replay._samplers import _descent, _sum_tree
from jaxroll.replay._samplers._sampler import Request, Sampler, Starts, Windows, strata

# A full buffer of such priorities still has a finite sum.
_MAX_PRIORITY = np.float32(2.0**96)


class PrioritizedSampler(Sampler):
    """Proportional prioritization (Schaul et al., 2016), with a sum tree for each environment."""

    forest: jax.Array = field(env_axis=-2)  # of |priority| ** exponent
    largest: jax.Array = field(env_axis=-1)  # what new steps get
    out_of_range: jax.Array = field(env_axis=-1)
    not_finite: jax.Array = field(env_axis=-1)
    exponent: jax.Array
    num_slots: int = field(static=True)

    @classmethod
    def empty(cls, exponent: jax.Array, num_slots: int, num_envs: int, **more: Any) -> Self:
        forest = _sum_tree.init(num_slots, num_envs)
        largest = jnp.ones(num_envs, jnp.float32)
        out_of_range = jnp.zeros(num_envs, jnp.uint32)
        not_finite = jnp.zeros(num_envs, jnp.uint32)
        return cls(forest, largest, out_of_range, not_finite, exponent, num_slots, **more)

    def add(self, cursor: Cursor, slot: jax.Array, mask: jax.Array | None, values: Any) -> Self:
        """Gives new steps their values, or else the largest so far."""
        values = self.largest if values is None else values
        return self.replace(forest=_sum_tree.write(self.forest, self.num_slots, slot, values, mask))

    def extend(self, cursor: Cursor, slots: jax.Array, mask: jax.Array, values: Any) -> Self:
        values = self.largest if values is None else values
        forest = _sum_tree.write_many(self.forest, self.num_slots, slots, values, mask)
        return self.replace(forest=forest)

    def accept(
        self, priority: jax.Array, given: jax.Array, out_of_range: jax.Array
    ) -> tuple[Self, jax.Array, jax.Array]:
        """Notes the `given` priorities and the faults. Returns their values, and which are good."""
        # `abs` of the most negative integer is negative, so take it again as a float.
        magnitude = jnp.abs(jnp.abs(jax.lax.stop_gradient(priority)).astype(jnp.float32))
        values = magnitude**self.exponent
        finite = jnp.isfinite(magnitude) & (values <= _MAX_PRIORITY)
        values = jnp.where(given & finite, values, 0)

        def add_faults(counter: jax.Array, faults: jax.Array) -> jax.Array:
            # There is a counter for each environment. The first takes all the faults.
            first = jnp.arange(len(counter)) == 0
            total = jnp.sum(faults, dtype=jnp.uint32)
            return count.saturating_add(counter, jnp.where(first, total, 0))

        new = self.replace(
            largest=jnp.maximum(self.largest, jnp.max(values, initial=0)),
            out_of_range=add_faults(self.out_of_range, out_of_range),
            not_finite=add_faults(self.not_finite, given & ~finite),
        )
        return new, values, given & finite

    def update(
        self, cursor: Cursor, age: jax.Array, env: jax.Array, values: jax.Array, mask: jax.Array
    ) -> Self:
        """Sets the values of `[B]` steps where `mask` is true. Of two for one, the larger wins."""
        forest = _sum_tree.update(self.forest, self.num_slots, cursor.slot(age), env, values, mask)
        return self.replace(forest=forest)

    def values(self, slot: jax.Array, env: jax.Array) -> jax.Array:
        """The `|priority| ** exponent` of steps."""
        return _sum_tree.read(self.forest, slot, env)

    def draw(self, cursor: Cursor, num_envs: int, key: chex.PRNGKey, request: Request) -> Starts:
        if not request.replace:
            raise ValueError("replace=False needs a buffer without priorities.")
        windows = self.windows or Windows()
        rows = windows.count(cursor)
        slots = None
        if request.ages is not None:
            young, old = (jnp.broadcast_to(x, (num_envs,)) for x in request.ages)
            slots = (cursor.slot(old), jnp.maximum(old - young + 1, 0))
            if windows.period == 1:
                young = jnp.maximum(young, windows.length)
                rows = jnp.maximum(old - young + 1, 0)
        stratum, key = strata(key, request)
        slot, env, priority, total = _descent.draw(
            self.forest, self.num_slots, key, request.batch_size, rows, stratum, slots
        )
        # If nothing is weighted, the draws were uniform, and `slot` numbers the starts.
        weighted = total > 0
        by_number = trees.take(young, env) + slot if rows.ndim else windows.age(cursor, slot)
        age = jnp.where(weighted, cursor.age(slot), by_number)
        priority = jnp.where(weighted, priority, 1)
        choices = rows.sum(dtype=jnp.int32) if rows.ndim else rows * num_envs
        size = jnp.maximum(choices, 1).astype(jnp.float32)
        probability = priority / jnp.where(weighted, total, size)
        if request.axis_name is None:
            ratio = jnp.min(priority) / priority
        else:  # each shard has its own total
            ratio = jax.lax.pmin(jnp.min(probability), request.axis_name) / probability
        found = jnp.broadcast_to(choices > 0, env.shape)
        weight = jnp.where(found, ratio**request.beta, 0)
        return Starts(jnp.where(found, age, 1), env, found, weight, probability)

    def fault_counts(self) -> dict[str, jax.Array]:
        return {
            "priority updates dropped: index out of range": self.out_of_range,
            "priority updates dropped: not finite, or too large": self.not_finite,
        }

    def large_arrays(self) -> list[jax.Array]:
        return [self.forest]

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"priority_exponent": "set"}

    def _stored(self) -> dict[str, PyTree]:
        named = super()._stored()
        named["values"] = Coded(_ForestCodec(self.num_slots), (named.pop("forest"),))
        return {"priority": named}


class PrioritizedWindows(PrioritizedSampler):
    """Every step has a priority, which the trees hold only while the step is a start."""

    given: jax.Array = field(env_axis=-2)  # [N, T]
    windows: Windows = field(static=True, kw_only=True)

    @classmethod
    def empty(cls, exponent: jax.Array, num_slots: int, num_envs: int, **more: Any) -> Self:
        given = jnp.zeros((num_envs, num_slots), jnp.float32)
        return super().empty(exponent, num_slots, num_envs, given=given, **more)

    def add(self, cursor: Cursor, slot: jax.Array, mask: jax.Array | None, values: Any) -> Self:
        wanted = True if mask is None else mask
        return self.extend(cursor, slot[None], jnp.reshape(wanted, 1), values)

    def extend(self, cursor: Cursor, slots: jax.Array, mask: jax.Array, values: Any) -> Self:
        shape = (len(slots), len(self.largest))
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
        for slot, row in zip(slots, values, strict=True):  # much faster on a CPU than `extend`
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


def check_exponent(exponent: Any) -> jax.Array:
    value = checks.scalar("priority_exponent", exponent, jnp.float32)
    if not isinstance(exponent, jax.core.Tracer) and not 0 <= np.asarray(exponent) < np.inf:
        raise ValueError(f"priority_exponent must be finite and at least 0, got {exponent}.")
    return value


@dataclasses.dataclass(frozen=True)
class _ForestCodec(Codec):
    """A checkpoint stores sum trees as their `[T, N]` leaves."""

    num_slots: int
    can_cut = False

    def shared_axes(self, ndim: int) -> int:
        return ndim - 1

    def encode(self, arrays: list[jax.Array]) -> PyTree:
        leaves = jnp.vectorize(_sum_tree.leaves, excluded={1}, signature="(g,n,w)->(t,n)")
        return leaves(arrays[0], self.num_slots)

    def decode(self, stored: PyTree) -> list[jax.Array]:
        return [jnp.vectorize(_sum_tree.build, signature="(t,n)->(g,n,w)")(stored)]
