"""Compact storage of observations: each frame once.

A step stores only the newest frame of its `next_obs`. Its `obs` is the `next_obs` before it,
unless the two differ, as after a reset: that step is a *start*, and all frames of its `obs` go
into a second, smaller ring. Starts are found by comparing bits, not from the episode flags, so
skipped steps and changes of collector are stored exactly too.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from jaxroll._core import checks, count, ring
from jaxroll._core.state import State, per_env, static
from jaxroll._core.trees import PyTree, put, select, zeros
from jaxroll.replay._layout import Blocks, Layout


class Frames(State):
    """The observations of `T` steps of `N` environments, as stacks of `stack` frames."""

    frames: Blocks = per_env(1)  # [T + stack, N, ...]: the oldest step needs the frames before it
    # [T + stack, N, 2]: the number of the step's start, and the steps since it, up to `stack`.
    # A step whose frames did not slide has `stack + 1`.
    links: jax.Array = per_env(1)
    starts: Blocks = per_env(0)  # [N, room * stack, ...]
    start_times: jax.Array = per_env(0)  # [N, room + 1]: `clock` at each start, newest at `cursor`
    newest: PyTree = per_env(0)  # [N, ...]: the last next_obs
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
    frame = Layout.of(
        checks.spec(jax.eval_shape(lambda x: _split(x, stack), whole.example((1,))), skip=2)
    )
    return Frames(
        frames=frame.zeros((length + stack, num_envs)),
        links=jnp.zeros((length + stack, num_envs, 2), jnp.int32),
        starts=frame.zeros((num_envs, room * stack)),
        start_times=jnp.zeros((num_envs, room + 1), jnp.int32),
        newest=zeros(obs, (num_envs,)),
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
    number, since = old.link[:, 0], old.link[:, 1]
    begins = wanted & (~_same(old.whole, obs, old.newest, axes) | (since > stack))
    since = jnp.where(begins, 0, jnp.minimum(since + 1, stack))
    before, after = _split(obs, stack), _split(next_obs, stack)
    overlap = _part(before, slice(1, None)), _part(after, slice(-1))
    slides = _same(old.frame, *overlap, (*axes, stack - 1))
    step = begins.astype(jnp.int32)
    link = jnp.stack([number + step, jnp.where(slides, since, stack + 1)], axis=1)

    slot = ring.wrap(old.cursor[:, 0] + step, room)
    time_slot = ring.wrap(old.cursor[:, 1] + step, room + 1)
    start_times = jax.vmap(put)(
        old.start_times,
        jnp.where(begins, time_slot, room + 1) + zero,
        jnp.broadcast_to(old.clock, axes),
    )
    first = jnp.where(begins, slot, room) * stack + zero
    slots = first[:, None] + jnp.arange(stack, dtype=jnp.int32)[None]
    new = dataclasses.replace(
        old,
        frames=old.frame.write(old.frames, _part(after, -1), old.head + zero, mask),
        links=ring.write(old.links, link, old.head + zero, mask),
        starts=old.frame.put(old.starts, before, slots),
        start_times=start_times,
        newest=next_obs if mask is None else select(mask, next_obs, old.newest),
        link=jnp.where(wanted, link, old.link),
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

    def frames(blocks: Blocks, *at: jax.Array) -> PyTree:
        return store.frame.unpack(blocks, (*age.shape, stack), read=lambda x: ring.gather(x, *at))

    place = jax.lax.broadcasted_iota(jnp.int32, (*age.shape, stack), age.ndim) + int(successor)
    envs = jnp.broadcast_to(env[..., None], place.shape)
    time = ring.wrap(store.head - age[..., None] - stack + place, len(store.links))
    result = frames(store.frames, time, envs)
    if stack > 1 or not successor:
        behind, since = (x[..., None] for x in _link(store, age, env))
        needed = (since + place < stack) & (behind < store.room)
        slot = ring.wrap(store.cursor[env, 0][..., None] - behind, store.room)
        # Frames that need no start all read the same one, which stays in the cache.
        at = (jnp.where(needed, x, 0) for x in (envs, slot * stack + since + place))
        result = select(needed, frames(store.starts, *at), result)
    return jax.tree.map(lambda x: _join(x, age.ndim), result)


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


def _split(obs: PyTree, stack: int) -> PyTree:
    """Turns `[N, ..., stack * C]` leaves into `[N, stack, ..., C]`."""
    if stack == 1:
        return jax.tree.map(lambda x: x[:, None], obs)
    return jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:-1], stack, -1), -2, 1), obs)


def _join(frames: jax.Array, axis: int) -> jax.Array:
    """Merges the frames along `axis` into the last axis."""
    stack = frames.shape[axis]
    if stack == 1:
        return frames.squeeze(axis)
    channels = frames.shape[-1]
    if channels.bit_count() > 1:  # a CPU transposes these eight times as slowly
        return jnp.concatenate(jnp.unstack(frames, axis=axis), axis=-1)
    moved = jnp.moveaxis(frames, axis, -2)
    return moved.reshape(*moved.shape[:-2], stack * channels)


def _part(frames: PyTree, index: int | slice) -> PyTree:
    return jax.tree.map(lambda x: x[:, index], frames)


def _same(layout: Layout, a: PyTree, b: PyTree, axes: tuple[int, ...]) -> jax.Array:
    """Compares each environment's stored bits, so NaN equals itself and the two zeros differ."""
    same = jnp.ones(axes[0], bool)
    for (_, _, x), (_, _, y) in zip(layout.pieces(a, axes), layout.pieces(b, axes), strict=True):
        same &= jnp.all(x == y, axis=tuple(range(1, x.ndim)))
    return same
