"""Plain storage, in which each step is packed into a row, with time or the environment first."""

import functools
from typing import Any, ClassVar, Self

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import platforms, ring, trees
from jaxroll._core.ring import Cursor
from jaxroll._core.state import State, field
from jaxroll._core.trees import PyTree
from jaxroll.replay._storage._fields import Fields, only_fields
from jaxroll.replay._storage._layout import Blocks, Layout


class Storage(State):
    """`[T, N]` steps, of any pytree."""

    blocks: Blocks = field(env_axis=-2)
    layout: Layout = field(static=True)

    time_axis: ClassVar[int] = 0  # of a block; the other of the first two runs over environments
    can_write_many: ClassVar[bool] = True  # if not, `extend` writes one step at a time
    can_lose_steps: ClassVar[bool] = False  # whether `readable` ever drops one
    shared_fields: ClassVar[tuple[str, ...]] = ()  # those that `overwrite` cannot change

    @property
    def num_envs(self) -> int:
        """`N`, which is 1 in a buffer made with `num_envs=None`."""
        return self.blocks[0].shape[-2 - self.time_axis]

    def example(self, axes: chex.Shape = ()) -> PyTree:
        """Describes a step, with these leading axes."""
        return self.layout.example(axes)

    def at(self, slot: jax.Array, env: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The index of steps in a block."""
        return (env, slot) if self.time_axis else (slot, env)

    def write(
        self, slot: jax.Array, step: PyTree, mask: Any, zero: jax.Array, follows: Any = None
    ) -> Self:
        """Writes an `[N]` step, unless the scalar `mask` is false.

        `follows` marks the steps whose ids follow the newest one. Adding `zero` to an index orders
        its write after earlier reads, and `slot` includes it already.
        """

        def in_pieces() -> Blocks:
            blocks = list(self.blocks)
            for i, column, piece in self.layout.pieces(step):
                at = (*self.at(slot, jnp.zeros_like(slot)), jnp.full_like(slot, column))
                new = jnp.expand_dims(piece, self.time_axis)
                if mask is not None:
                    new = trees.select(mask, new, jax.lax.dynamic_slice(blocks[i], at, new.shape))
                blocks[i] = jax.lax.dynamic_update_slice(blocks[i], new, at)
            return tuple(blocks)

        blocks = platforms.choose(cpu=in_pieces, default=lambda: self._whole_row(slot, step, mask))
        return self.replace(blocks=blocks)

    def _whole_row(self, slot: jax.Array, step: PyTree, mask: jax.Array | None) -> Blocks:
        return ring.write(self.blocks, self.layout.pack(step), slot, mask)

    def write_many(self, steps: PyTree, slots: jax.Array) -> Self:
        """Writes `[K, N]` steps into `[K]` slots. A slot past the end drops its step."""
        rows = self.layout.pack(steps)

        def by_env() -> Blocks:  # given whole rows, a TPU may pad N to 128 in a copy of it all
            put = jax.vmap(trees.put, in_axes=1, out_axes=1)
            return put(self.blocks, jnp.broadcast_to(slots[:, None], rows[0].shape[:2]), rows)

        blocks = platforms.choose(tpu=by_env, default=lambda: trees.put(self.blocks, slots, rows))
        return self.replace(blocks=blocks)

    def overwrite(
        self, slot: jax.Array, env: jax.Array, mask: jax.Array, leaves: dict[int, jax.Array]
    ) -> Self:
        """Replaces leaves, by number, in the `[B]` steps where `mask` is true. None may repeat."""
        old = jax.tree.leaves(self.layout.unpack(self.blocks, self.at(slot, env)))
        steps = self.layout.structure.unflatten(leaves.get(i, x) for i, x in enumerate(old))
        rows = self.layout.pack(steps)
        blocks = list(self.blocks)
        past = blocks[0].shape[self.time_axis]
        at = self.at(trees.apart(jnp.where(mask, slot, past), past), env)
        for i in {block for block, _ in self.layout.places(leaves)}:
            blocks[i] = blocks[i].at[at].set(rows[i], **trees.UNIQUE)
        return self.replace(blocks=tuple(blocks))

    def truncate(self, slot: jax.Array, mask: jax.Array) -> Self:
        """Sets the `truncated` flags in one slot, where the `[N]` mask is true."""
        i, column, bit = self.layout.find_flag(self.layout.numbered().truncated)
        block = self.blocks[i]
        env_axis = 1 - self.time_axis

        def of_env(rows: jax.Array, at: jax.Array) -> jax.Array:
            return rows.at[at, column].apply(lambda x: jnp.bitwise_or(x, 1 << bit), **trees.UNIQUE)

        def scatter() -> jax.Array:
            at = jnp.where(mask, slot, block.shape[self.time_axis])  # past the end is dropped
            return jax.vmap(of_env, (env_axis, 0), env_axis)(block, at)

        def whole_row() -> jax.Array:  # A TPU keeps the block's layout if whole rows are written.
            old = jax.lax.dynamic_index_in_dim(block, slot, self.time_axis, keepdims=False)
            chosen = mask[:, None] & (jnp.arange(old.shape[1]) == column)[None]
            row = old | (chosen.astype(old.dtype) << bit)
            return jax.lax.dynamic_update_index_in_dim(block, row, slot, self.time_axis)

        def one_column() -> jax.Array:  # A CPU would copy the whole block for that scatter.
            at = *self.at(slot, jnp.zeros_like(slot)), jnp.full_like(slot, column)
            bits = jnp.expand_dims(mask.astype(block.dtype) << bit, (self.time_axis, 2))
            old = jax.lax.dynamic_slice(block, at, bits.shape)
            return jax.lax.dynamic_update_slice(block, old | bits, at)

        new = platforms.choose(cpu=one_column, tpu=whole_row, default=scatter)
        return self.replace(blocks=(*self.blocks[:i], new, *self.blocks[i + 1 :]))

    def repack(self, example: PyTree) -> Self:
        """Packs the steps anew for an example with more fields, which are zero."""
        layout = Layout.of(example)
        axes = self.blocks[0].shape[:2]
        old = dict(jax.tree.leaves_with_path(self.layout.unpack(self.blocks)))
        steps = jax.tree.map_with_path(
            lambda path, x: old[path] if path in old else trees.zeros(x, axes), example
        )
        return self.replace(blocks=layout.pack(steps), layout=layout)

    def read(self, cursor: Cursor, age: jax.Array, env: jax.Array, fields: Fields) -> PyTree:
        """Gathers these fields of the steps at `age` and `env`."""
        chex.assert_equal_shape((age, env))
        only = jax.tree.leaves(only_fields(self.layout.numbered(), fields))
        return only_fields(self._gather(self.at(cursor.slot(age), env), only), fields)

    def _gather(self, at: tuple[jax.Array, jax.Array], only: list[int]) -> PyTree:
        return self.layout.unpack(self.blocks, at, only)

    def read_sequences(
        self, cursor: Cursor, ages: jax.Array, envs: jax.Array, fields: Fields, valid: jax.Array
    ) -> PyTree:
        """`read`, for `[L, B]` steps, with zeros where they are not `valid`."""
        return trees.keep(valid, self.read(cursor, ages, envs, fields))

    def read_many(self, slots: jax.Array) -> PyTree:
        """Gathers the `[K, N]` steps in `[K]` slots."""

        def by_env() -> Blocks:  # as in `write_many`
            at = jnp.broadcast_to(slots[:, None], (len(slots), self.num_envs))
            return jax.vmap(trees.take, in_axes=1, out_axes=1)(self.blocks, at)

        rows = platforms.choose(tpu=by_env, default=lambda: trees.take(self.blocks, slots))
        return self.layout.unpack(rows)

    def held(self, size: jax.Array) -> jax.Array:
        """How many of the newest `size` time steps are still whole in every environment."""
        return size

    def readable(self, age: jax.Array, env: jax.Array, stored: jax.Array) -> jax.Array:
        """Narrows `stored` to the steps that have not been lost."""
        return stored

    def precedes_seam(self, age: jax.Array, env: jax.Array) -> jax.Array:
        """Whether the step after each stored one is seen not to continue its episode."""
        return jnp.zeros(age.shape, bool)

    def fault_counts(self) -> dict[str, jax.Array]:
        """What the buffer reports in its `faults`."""
        return {}

    def large_arrays(self) -> list[jax.Array]:
        """The arrays that grow with the capacity, and must never be copied."""
        return list(self.blocks)

    def _stored(self) -> dict[str, PyTree]:
        return {"steps": self.layout.stored(self.blocks)}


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

    def _gather(self, at: tuple[jax.Array, jax.Array], only: list[int]) -> PyTree:
        whole_rows = functools.partial(self.layout.unpack, self.blocks, at, only)
        if at[0].ndim != 2:
            return whole_rows()
        # Sequences are contiguous, so a CPU's time goes to copying, which whole rows need twice.
        return platforms.choose(cpu=lambda: whole_rows(by_leaf=True), default=whole_rows)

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
