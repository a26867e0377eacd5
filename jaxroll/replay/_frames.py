"""Compact storage of observations: each frame once.

A step stores only the newest frame of its `next_obs`. Its `obs` is the `next_obs` before it,
unless the two differ, as after a reset: that step is a *start*, and its whole `obs` goes into a
second, smaller ring. Starts are found by comparing bits, not from the episode flags, so skipped
steps and changes of collector are stored exactly too.
"""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxroll._core import count, ring
from jaxroll._core.state import State, per_env, static
from jaxroll._core.trees import PyTree, align, put, select
from jaxroll.replay._layout import Blocks, Layout


class Frames(State):
    """The observations of `T` steps of `N` environments, as stacks of `stack` frames."""

    frames: Blocks = per_env(1)  # [T + stack, N, ...]: the oldest step needs the frames before it
    # [T + stack, N, 2]: the number of the step's start, and the steps since it, up to `stack`.
    # A step whose frames did not slide has `stack + 1`.
    links: jax.Array = per_env(1)
    starts: Blocks = per_env(0)  # [N, room, ...]
    start_times: jax.Array = per_env(0)  # [N, room + 1]: `clock` at each start, newest at `cursor`
    newest: Blocks = per_env(0)  # [N, ...]: the last next_obs
    link: jax.Array = per_env(0)  # [N, 2]: the last step's link
    cursor: jax.Array = per_env(0)  # [N, 2]: the last start's place in `starts` and `start_times`
    held: jax.Array = per_env(0)  # [N]: how many starts there have been, up to `room + 1`
    lost: jax.Array = per_env(0)
    unstacked: jax.Array = per_env(0)
    head: jax.Array
    clock: jax.Array  # steps added, modulo 2**32
    whole: Layout = static()
    frame: Layout = static()
    stack: int = static()
    room: int = static()


def init(obs: PyTree, length: int, num_envs: int, stack: int, room: int) -> Frames:
    """Returns empty storage, with `room` starts for each environment."""
    whole = Layout.of(obs)
    frame = Layout.of(jax.eval_shape(functools.partial(_newest_frame, stack=stack), obs))
    return Frames(
        frames=frame.zeros((length + stack, num_envs)),
        links=jnp.zeros((length + stack, num_envs, 2), jnp.int32),
        starts=whole.zeros((num_envs, room)),
        start_times=jnp.zeros((num_envs, room + 1), jnp.int32),
        newest=whole.zeros((num_envs,)),
        link=jnp.zeros((num_envs, 2), jnp.int32).at[:, 1].set(stack + 1),
        cursor=jnp.zeros((num_envs, 2), jnp.int32),
        held=jnp.zeros(num_envs, jnp.int32),
        lost=jnp.zeros(num_envs, jnp.uint32),
        unstacked=jnp.zeros(num_envs, jnp.uint32),
        head=jnp.int32(0),
        clock=jnp.int32(0),
        whole=whole,
        frame=frame,
        stack=stack,
        room=room,
    )


def add(
    old: Frames, obs: PyTree, next_obs: PyTree, mask: jax.Array | None, zero: jax.Array
) -> Frames:
    """Stores one time step. `zero` is added to the index of every large write, to order it."""
    stack, room, axes = old.stack, old.room, old.held.shape
    wanted = jnp.bool_(True) if mask is None else mask
    packed = old.whole.pack(obs, axes)
    number, since = old.link[:, 0], old.link[:, 1]
    begins = wanted & (~_same(packed, old.newest, axes) | (since > stack))
    since = jnp.where(begins, 0, jnp.minimum(since + 1, stack))
    slides = _slides(obs, next_obs, stack, axes)
    step = begins.astype(jnp.int32)
    link = jnp.stack([number + step, jnp.where(slides, since, stack + 1)], axis=1)

    slot = ring.wrap(old.cursor[:, 0] + step, room)
    time_slot = ring.wrap(old.cursor[:, 1] + step, room + 1)
    start_times = jax.vmap(put)(
        old.start_times,
        jnp.where(begins, time_slot, room + 1) + zero,
        jnp.broadcast_to(old.clock, axes),
    )
    frame = old.frame.pack(_newest_frame(next_obs, stack), axes)
    frames, links = ring.write((old.frames, old.links), (frame, link), old.head + zero, mask)
    last = (old.whole.pack(next_obs, axes), link)
    newest, link = last if mask is None else select(mask, last, (old.newest, old.link))
    new = dataclasses.replace(
        old,
        frames=frames,
        links=links,
        starts=jax.vmap(put)(old.starts, jnp.where(begins, slot, room) + zero, packed),
        start_times=start_times,
        newest=newest,
        link=link,
        cursor=jnp.stack([slot, time_slot], axis=1),
        held=jnp.minimum(old.held + step, room + 1),
        unstacked=count.saturating_add(old.unstacked, wanted & ~slides),
        head=ring.wrap(old.head + wanted.astype(jnp.int32), len(old.links)),
        clock=old.clock + wanted.astype(jnp.int32),
    )
    lost = jnp.where(begins & (new.held > room), _orphans(new), 0)
    return dataclasses.replace(new, lost=count.saturating_add(old.lost, lost))


def intact(store: Frames, age: jax.Array, env: jax.Array) -> jax.Array:
    """Tells which steps can be rebuilt. The newest step has age 1."""
    behind, since = _link(store, age, env)
    return (since == store.stack) | ((since < store.stack) & (behind < store.room))


def read(store: Frames, age: jax.Array, env: jax.Array, *, successor: bool) -> PyTree:
    """Rebuilds `obs`, or with `successor`, `next_obs`. Only right where the step is intact."""
    stack = store.stack

    def frame(back: int) -> PyTree:
        time = ring.wrap(store.head - age - back, len(store.links))
        return store.frame.unpack(
            store.frames, age.shape, read=lambda block: ring.gather(block, time, env)
        )

    frames = [frame(back - successor) for back in range(stack, 0, -1)]
    if successor and stack == 1:
        return frames[0]
    behind, since = _link(store, age, env)
    since = since + int(successor)
    # Steps that need no start all read the same one, which stays in the cache.
    needed = (since < stack) & (behind < store.room)
    slot = jnp.where(needed, ring.wrap(store.cursor[env, 0] - behind, store.room), 0)
    owner = jnp.where(needed, env, 0)
    start = store.whole.unpack(
        store.starts, age.shape, read=lambda block: ring.gather(block, owner, slot)
    )
    if stack == 1:
        return select(since == 0, start, frames[0])

    def join(first: jax.Array, *later: jax.Array) -> jax.Array:
        # Selects over whole stacks: a CPU concatenates along the last axis four times as slowly.
        start = first.reshape(*first.shape[:-1], stack, -1)
        place = jax.lax.broadcasted_iota(jnp.int32, start.shape, start.ndim - 2)
        joined = later[0][..., None, :]
        for i in range(1, stack):
            joined = jnp.where(place == i, later[i][..., None, :], joined)
        for shift in range(successor, stack):
            padding = [(0, 0)] * (start.ndim - 2) + [(0, shift), (0, 0)]
            from_start = align(since == shift, start.ndim) & (place < stack - shift)
            joined = jnp.where(from_start, jnp.pad(start[..., shift:, :], padding), joined)
        return joined.reshape(first.shape)

    return jax.tree.map(join, start, *frames)


def _link(store: Frames, age: jax.Array, env: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns how many starts came after each step's own, and how many steps since that one."""
    link = ring.gather(store.links, ring.wrap(store.head - age, len(store.links)), env)
    return store.link[env, 0] - link[..., 0], link[..., 1]


def _orphans(store: Frames) -> jax.Array:
    """Counts the stored steps that depend on the start that was overwritten last."""
    size = len(store.links)
    oldest = ring.wrap(store.cursor[:, 1] + 1, store.room + 1)
    began = jax.vmap(lambda times, i: times[i])(store.start_times, oldest)
    age = (store.clock - began)[None] - jnp.arange(store.stack, dtype=jnp.int32)[:, None]
    stored = (age >= 1) & (age <= size - store.stack)
    time = ring.wrap(store.head - jnp.where(stored, age, 1), size)
    link = jax.vmap(lambda links, t: links[t], 1, 1)(store.links, time)
    depends = (store.link[None, :, 0] - link[..., 0] == store.room) & (link[..., 1] < store.stack)
    return jnp.sum(stored & depends, axis=0, dtype=jnp.int32)


def _newest_frame(obs: PyTree, stack: int) -> PyTree:
    if stack == 1:
        return obs
    return jax.tree.map(lambda x: x[..., -(x.shape[-1] // stack) :], obs)


def _slides(obs: PyTree, next_obs: PyTree, stack: int, axes: tuple[int, ...]) -> jax.Array:
    """Tells for each environment whether `next_obs` is `obs` moved on by one frame."""
    if stack == 1:
        return jnp.ones(axes, bool)
    kept = jax.tree.map(lambda x: x[..., x.shape[-1] // stack :], obs)
    older = jax.tree.map(lambda x: x[..., : -(x.shape[-1] // stack)], next_obs)
    layout = Layout.of(jax.tree.map(lambda x: x[0], kept))
    return _same(layout.pack(kept, axes), layout.pack(older, axes), axes)


def _same(a: Blocks, b: Blocks, axes: tuple[int, ...]) -> jax.Array:
    """Compares packed rows, in which NaN equals itself and the two zeros differ."""
    same = jnp.ones(axes, bool)
    for x, y in zip(a, b, strict=True):
        same &= jnp.all(x == y, axis=-1)
    return same
