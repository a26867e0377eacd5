"""Rings of finished episodes, one for each group of neighbouring environments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxroll._core import count, platforms, state, trees
from jaxroll._core.count import Count
from jaxroll._core.ring import Cursor
from jaxroll._core.trees import AxisName, PyTree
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
    """`G` rings of `C` rows."""

    rows: StoredEpisode  # [G, C, ...]
    cursor: Cursor  # [G]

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
            env = place % group_size
            return StoredEpisode._make((*values, env, time + (place // group_size + 1)))

        if len(done) <= capacity:
            ended = jnp.cumsum(done, dtype=jnp.int32)
            total = ended[-1]
            slots = jnp.where(done, ring.cursor.next_slot(ended), capacity)
            new = trees.put(ring.rows, slots, rows(values, jnp.arange(len(done), dtype=jnp.int32)))
        else:  # each slot looks up its episode, which is less work than scattering every step
            rank = capacity - ring.cursor.age(jnp.arange(capacity, dtype=jnp.int32))
            total, place = _last_true(done, rank)
            place = jnp.minimum(place, len(done) - 1)
            new = trees.select(rank < total, rows(trees.take(values, place), place), ring.rows)
        cursor = ring.cursor.advance(jnp.minimum(total, capacity))
        return EpisodeRings(new, cursor), total.astype(jnp.uint32)

    by_group = (len(done), groups, group_size)
    grouped = jax.tree.map(lambda x: x.reshape(by_group + x.shape[2:]), (values, done))
    return jax.vmap(push_group, (0, 1, 1))(rings, *grouped)


def _last_true(flags: jax.Array, rank: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Counts the true flags, and finds those of each rank among the last `len(rank)` of them."""

    def search(counts: jax.Array, method: str) -> tuple[jax.Array, jax.Array, jax.Array]:
        ended = jnp.cumsum(counts, dtype=jnp.int32)
        before = jnp.maximum(ended[-1] - len(rank), 0) + rank
        index = jnp.searchsorted(ended, before, side="right", method=method).astype(jnp.int32)
        return ended[-1], index, ended.at[index].get(mode="clip") - before

    def by_words() -> tuple[jax.Array, jax.Array]:
        """A CPU's cumulative sum is slow, so find the right word of 32 flags, then bisect it."""
        bits = jnp.pad(flags, (0, -len(flags) % 32)).reshape(-1, 32).astype(jnp.uint32)
        words = (bits << jnp.arange(32, dtype=jnp.uint32)[None]).sum(1, dtype=jnp.uint32)
        total, index, from_top = search(jnp.bitwise_count(words), "scan")
        word = words.at[index].get(mode="clip")
        place = 32 * index
        for width in (16, 8, 4, 2, 1):
            higher = jnp.bitwise_count(word >> width).astype(jnp.int32) >= from_top
            word = jnp.where(higher, word >> width, word)
            place = jnp.where(higher, place + width, place)
        return total, place

    return platforms.choose(cpu=by_words, default=lambda: search(flags, "scan_unrolled")[:2])


def newest(
    rings: EpisodeRings, how_many: jax.Array, limit: int, num_envs: int, axis_name: AxisName
) -> Records:
    """Returns the newest `how_many` `[G]` of each ring as `[G, limit]` records, oldest first."""
    groups = len(how_many)
    age = how_many[:, None] - jnp.arange(limit, dtype=jnp.int32)[None]
    valid = age > 0
    rows = jax.vmap(trees.take)(rings.rows, jax.vmap(Cursor.slot)(rings.cursor, age))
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
