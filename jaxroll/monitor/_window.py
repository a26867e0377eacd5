"""Rings of finished episodes, one for each group of neighbouring environments."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxroll._core import count, platforms, trees
from jaxroll._core.count import Count
from jaxroll._core.records import Records
from jaxroll._core.trees import AxisName, PyTree


class Row(NamedTuple):
    """What is kept of an episode."""

    episode_return: jax.Array
    length: jax.Array
    truncated: jax.Array
    info: PyTree
    env: jax.Array  # within its group
    tick: Count  # time steps taken when it ended


class Windows(NamedTuple):
    """`G` rings of `C` rows."""

    rows: Row  # [G, C, ...]
    head: jax.Array  # [G] where the next row goes
    size: jax.Array  # [G]


def empty(reward: PyTree, info: PyTree, groups: int, capacity: int) -> Windows:
    """Returns rings that hold nothing."""
    zero = jnp.int32(0)
    row = Row(reward, zero, jnp.bool_(False), info, zero, count.zeros())
    head, size = trees.zeros((zero, zero), (groups,))
    return Windows(trees.zeros(row, (groups, capacity)), head, size)


def push(windows: Windows, values: tuple, done: jax.Array, tick: Count) -> Windows:
    """Appends the episodes that end at `done` `[T, N]`, by time and then by environment.

    `values` holds the first four fields of a `Row`, `[T, N, ...]` each.
    """
    groups, capacity = windows.rows.length.shape
    length, width = len(done), done.shape[1] // groups

    def push_group(ring: Windows, values: tuple, done: jax.Array) -> Windows:
        values, done = trees.merge_axes((values, done))
        ended = jnp.cumsum(done, dtype=jnp.int32)
        total = ended[-1]
        kept = jnp.minimum(total, capacity)

        def rows(values: tuple, place: jax.Array) -> Row:
            return Row(*values, place % width, tick + (place // width + 1))  # type: ignore[call-arg]

        if len(done) <= capacity:
            slots = jnp.where(done, (ring.head + ended - 1) % capacity, capacity)
            new = trees.put(ring.rows, slots, rows(values, jnp.arange(len(done), dtype=jnp.int32)))
        else:  # each slot looks up its episode, which is less work than scattering every step
            rank = (jnp.arange(capacity, dtype=jnp.int32) - ring.head) % capacity
            place = jnp.minimum(_count_up_to(ended, total - kept + rank), len(done) - 1)
            new = trees.select(rank < kept, rows(trees.take(values, place), place), ring.rows)
        return Windows(new, (ring.head + kept) % capacity, jnp.minimum(ring.size + kept, capacity))

    grouped = jax.tree.map(lambda x: x.reshape(length, groups, width, *x.shape[2:]), (values, done))
    return jax.vmap(push_group, (0, 1, 1))(windows, *grouped)


def _count_up_to(ordered: jax.Array, limits: jax.Array) -> jax.Array:
    search = functools.partial(jnp.searchsorted, ordered, limits, side="right")
    unrolled = functools.partial(search, method="scan_unrolled")
    return platforms.choose(cpu=search, default=unrolled).astype(jnp.int32)


def newest(
    windows: Windows, how_many: jax.Array, room: int, num_envs: int, axis_name: AxisName
) -> Records:
    """Returns the newest `how_many` `[G]` of each ring as `[G, room]` records, oldest first."""
    groups, capacity = windows.rows.length.shape
    place = jnp.arange(room, dtype=jnp.int32)[None]
    slots = (windows.head[:, None] - how_many[:, None] + place) % capacity
    valid = place < how_many[:, None]
    rows = jax.vmap(trees.take)(windows.rows, slots)
    env = rows.env + jnp.arange(groups, dtype=jnp.int32)[:, None] * (num_envs // groups)
    if axis_name is not None:
        env += jax.lax.axis_index(axis_name).astype(jnp.int32) * num_envs
        num_envs *= jax.lax.axis_size(axis_name)
    step = count.times(rows.tick, num_envs)
    records = Records(
        rows.episode_return, rows.length, rows.truncated, env, step, rows.info, valid, valid
    )
    return trees.keep(valid, records)


def interleave(records: Records, room: int) -> Records:
    """Merges `[G, K]` records into the newest `[room]` of them all, oldest first."""
    groups = len(records.valid)
    records = trees.merge_axes(records)
    if groups == 1:
        return records
    order = jnp.lexsort((records.env, records.step._low, records.step._high, ~records.valid))
    first = jnp.maximum(records.valid.sum(dtype=jnp.int32) - room, 0)
    return trees.take(records, jax.lax.dynamic_slice_in_dim(order, first, room))


def from_all_shards(tree: PyTree, axis_name: str | tuple[str, ...]) -> PyTree:
    """Joins the first axes of all shards. A sum does it, so JAX knows that they all agree."""
    own = jnp.arange(jax.lax.axis_size(axis_name), dtype=jnp.int32) == jax.lax.axis_index(axis_name)

    def join(x: jax.Array) -> jax.Array:
        number = x.astype(jnp.int32) if x.dtype == bool else x
        spread = jnp.where(trees.align(own, x.ndim + 1), number[None], 0)
        return jax.lax.psum(spread, axis_name).astype(x.dtype)

    return trees.merge_axes(jax.tree.map(join, tree))


def without_info(records: Records) -> Records:
    """Drops what a summary does not need to send between devices."""
    return dataclasses.replace(records, info=None)
