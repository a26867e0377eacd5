"""Rings of finished episodes, one for each group of neighbouring environments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import count, state, trees
from jaxroll._core.count import Count
from jaxroll._core.ring import Cursor
from jaxroll._core.trees import AxisName, PyTree
from jaxroll._math import flags, reductions
from jaxroll.monitor._records import Records


class StoredEpisode(NamedTuple):
    """One row of a ring."""

    episode_return: jax.Array
    length: jax.Array
    truncated: jax.Array
    info: PyTree
    env: jax.Array  # within its group
    time: Count  # time steps taken when it ended


class EpisodeRings(NamedTuple):
    """`G` rings of `C` rows.

    `cursor.num_slots` is the capacity that users see. During a chunk, the driver gives a ring more
    rows than that. Only shapes change then, so a tree of specs or axes still fits the state.
    """

    rows: StoredEpisode  # [G, C, ...]
    cursor: Cursor  # [G]

    @property
    def whole(self) -> "EpisodeRings":
        """These rings, with all their rows as their capacity."""
        return self._replace(cursor=self.cursor.replace(num_slots=self.rows.length.shape[-1]))

    @property
    def size(self) -> jax.Array:
        """`[G]` how many rows each ring holds."""
        return self.cursor.size


def empty(reward: PyTree, info: PyTree, groups: int, capacity: int) -> EpisodeRings:
    """Returns rings that hold nothing."""
    zero = jnp.int32(0)
    row = StoredEpisode(reward, zero, jnp.bool_(False), info, zero, count.zeros())
    cursor = Cursor(capacity, head=zero, size=zero)
    return EpisodeRings(trees.zeros(row, (groups, capacity)), trees.zeros(cursor, (groups,)))


def clear(rings: EpisodeRings, mask: jax.Array) -> EpisodeRings:
    """Empties the rings where `mask` is true. Their rows stay in place, to be drained."""
    return rings._replace(cursor=rings.cursor.replace(size=jnp.where(mask, 0, rings.size)))


def stored(rings: EpisodeRings) -> dict[str, PyTree]:
    """Names the leaves for a checkpoint."""
    named = rings.rows._asdict()
    named["return"] = named.pop("episode_return")
    return named | state.stored(rings.cursor)


def push(
    rings: EpisodeRings, values: tuple, done: jax.Array, time: Count
) -> tuple[EpisodeRings, jax.Array]:
    """Appends the episodes that end at `done` `[T, N]`, by time and then by environment.

    `values` holds the first four fields of a `StoredEpisode`, `[T, N, ...]` each, and `time` counts
    the time steps before them. Also returns how many ended in each group, kept or not.
    """
    groups, capacity = rings.rows.length.shape
    group_size = done.shape[1] // groups

    def push_group(ring: EpisodeRings, values: tuple, done: jax.Array) -> tuple:
        values, done = trees.merge_axes((values, done))

        def rows(values: tuple, place: jax.Array) -> StoredEpisode:
            row, env = (f(place, np.int32(group_size)) for f in (jax.lax.div, jax.lax.rem))
            return StoredEpisode._make((*values, env, time + (row + 1).astype(jnp.uint32)))

        if len(done) <= capacity:
            total, ended = flags.counts(done)
            slots = jnp.where(done, ring.cursor.slot(1 - ended), capacity)
            new = rows(values, jnp.arange(len(done), dtype=jnp.int32))
            slots, known = reductions.fused((slots, new._replace(info=None)))
            new = trees.put(ring.rows, slots, known._replace(info=new.info))
        else:  # each slot looks up its episode, which is less work than scattering every step
            rank = capacity - ring.cursor.age(jnp.arange(capacity, dtype=jnp.int32))
            total, place = flags.last(done, rank)
            new = trees.select(rank < total, rows(trees.take(values, place), place), ring.rows)
            new = reductions.fused(new._replace(info=None))._replace(info=new.info)
        cursor = ring.cursor.advance(jnp.minimum(total, capacity))
        cursor = cursor.replace(num_slots=rings.cursor.num_slots)
        return EpisodeRings(new, cursor), total.astype(jnp.uint32)

    if groups == 1:  # A `vmap` would add kernels that only transpose and number the groups.
        pushed = push_group(jax.tree.map(lambda x: x.squeeze(0), rings.whole), values, done)
        return jax.tree.map(lambda x: jax.lax.expand_dims(x, (0,)), pushed)
    by_group = (len(done), groups, group_size)
    grouped = jax.tree.map(lambda x: x.reshape(by_group + x.shape[2:]), (values, done))
    return jax.vmap(push_group, (0, 1, 1))(rings.whole, *grouped)


def resized(rings: EpisodeRings, length: int) -> EpisodeRings:
    """Returns rings of `length` rows. The newest is last, whatever the history of the old ones."""
    groups, old_length = rings.rows.length.shape
    kept = min(length, old_length)
    rows = _of_age(rings, trees.repeat(jnp.arange(kept, 0, -1, dtype=jnp.int32), groups))
    padding = (0, 0), (length - kept, 0)
    rows = jax.tree.map(lambda x: jnp.pad(x, (*padding, *[(0, 0)] * (x.ndim - 2))), rows)
    size = jnp.minimum(rings.size, length)
    return EpisodeRings(rows, rings.cursor.replace(head=jnp.zeros_like(size), size=size))


def regrouped(
    rings: EpisodeRings, undrained: jax.Array, num_envs: int, groups: int, capacity: int
) -> tuple[EpisodeRings, jax.Array]:
    """Deals the episodes out to other rings. Also counts those of the `undrained` `[G]` in each."""
    old_groups, length = rings.rows.length.shape
    rows = resized(rings, length).rows
    age = jnp.arange(length, 0, -1, dtype=jnp.int32)[None]
    first_env = jnp.arange(old_groups, dtype=jnp.int32)[:, None] * (num_envs // old_groups)
    rows = rows._replace(env=rows.env + first_env)
    rows, shown, waiting = trees.merge_axes(
        (rows, age <= rings.size[:, None], age <= undrained[:, None])
    )
    high, low = count.words(rows.time)
    group, env = jnp.divmod(rows.env, num_envs // groups)

    def gather(number: jax.Array) -> tuple[StoredEpisode, jax.Array, jax.Array]:
        own = (group == number) & (shown | waiting)
        order = jnp.lexsort((env, low, high, own))
        ordered = trees.take(trees.keep(own, rows._replace(env=env)), order)
        return ordered, (own & shown).sum(dtype=jnp.int32), (own & waiting).sum(dtype=jnp.uint32)

    dealt, size, undrained = jax.vmap(gather)(jnp.arange(groups, dtype=jnp.int32))
    cursor = Cursor(capacity, head=jnp.zeros_like(size), size=size)
    return resized(EpisodeRings(dealt, cursor), capacity), undrained


def _of_age(rings: EpisodeRings, age: jax.Array) -> StoredEpisode:
    return jax.vmap(trees.take)(rings.rows, jax.vmap(Cursor.slot)(rings.whole.cursor, age))


def newest(
    rings: EpisodeRings, how_many: jax.Array, limit: int, num_envs: int, axis_name: AxisName
) -> Records:
    """Returns the newest `how_many` `[G]` of each ring as `[G, limit]` records, oldest first."""
    groups = len(how_many)
    age = how_many[:, None] - jnp.arange(limit, dtype=jnp.int32)[None]
    valid = age > 0
    rows = _of_age(rings, age)
    env = rows.env + jnp.arange(groups, dtype=jnp.int32)[:, None] * (num_envs // groups)
    if axis_name is not None:
        env += jax.lax.axis_index(axis_name).astype(jnp.int32) * num_envs
        num_envs *= jax.lax.axis_size(axis_name)
    step = count.times(rows.time, num_envs)
    records = Records(
        rows.episode_return, rows.length, rows.truncated, env, step, rows.info, valid, valid
    )
    return trees.keep(valid, records)


def interleave(records: Records, limit: int) -> Records:
    """Merges `[G, K]` records into the newest `[limit]` of them all, oldest first."""
    groups = len(records.valid)
    records = trees.merge_axes(records)
    if groups == 1:
        return records
    high, low = count.words(records.step)
    order = jnp.lexsort((records.env, low, high, ~records.valid))
    first = jnp.maximum(records.valid.sum(dtype=jnp.int32) - limit, 0)
    return trees.take(records, jax.lax.dynamic_slice_in_dim(order, first, limit))
