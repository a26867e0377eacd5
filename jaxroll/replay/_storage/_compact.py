"""Compact storage: each frame of the observations is stored once.

A step stores only the newest frame of its `next_obs`. Its `obs` is the `next_obs` before it,
unless the two differ, as after a reset. That `obs` is a *keyframe*, and goes whole into a second,
smaller ring. Keyframes are found by comparing bits, not from the episode flags, so skipped steps
and changes of collector are stored exactly too. When keyframes come faster than their ring allows,
the buffer holds fewer steps.
"""

import dataclasses
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import checks, count, platforms, ring, state
from jaxroll._core.ring import Cursor
from jaxroll._core.state import field
from jaxroll._core.trees import PyTree, put, select, take, zeros
from jaxroll.replay._storage._fields import Fields, only_fields
from jaxroll.replay._storage._layout import Blocks, Layout
from jaxroll.replay._storage._plain import Storage
from jaxroll.replay._storage._stacking import Stacking
from jaxroll.transition import Transition

# The shortest mean episode that the default episode_capacity allows, without and with frame stacks.
_DEFAULT_EPISODE = 12
_DEFAULT_STACKED_EPISODE = 20
_MIN_DEFAULT_KEYFRAMES = 4
# Added to the second word of a keyframe's link if its episode goes on, as after a new normalizer.
_FOLLOWS = 2**30


class CompactStorage(Storage):
    """Transitions with stacks of `S` frames. The inherited rows hold all but the observations.

    A step's *link* is the number of its keyframe and the steps since that, up to `S`. A step whose
    `next_obs` is not its `obs` moved on by one frame has `S + 1`, and is lost.
    """

    frames: Storage  # [T + S, N]: the oldest step needs the frames before it
    links: jax.Array = field(env_axis=1)  # [T + S, N, 2]
    keyframes: Blocks = field(env_axis=0)  # [N, max_keyframes * S]
    keyframe_times: jax.Array = field(env_axis=0)  # [N, max_keyframes + 1]: `time` at each
    last_obs: PyTree = field(env_axis=0)  # the newest step's next_obs
    last_link: jax.Array = field(env_axis=0)
    last_keyframe: jax.Array = field(env_axis=0)  # [N, 2]: its slot in each of the two rings above
    num_keyframes: jax.Array = field(env_axis=0)  # the size of `keyframe_times`
    unstacked: jax.Array = field(env_axis=0)
    frame_cursor: Cursor  # of `frames` and `links`
    time: jax.Array  # time steps added, modulo 2**32
    obs_layout: Layout = field(static=True)
    stacking: Stacking = field(static=True)
    max_keyframes: int = field(static=True)  # of each environment

    can_write_many = False
    can_lose_steps = True
    shared_fields = ("obs", "next_obs")

    @classmethod
    def empty(
        cls, example: Any, num_slots: int, num_envs: int, stacking: Stacking, episodes: int | None
    ) -> Self:
        """Returns empty storage. `episodes` is the `episode_capacity` of `replay.init`."""
        mean_length = _DEFAULT_EPISODE if stacking.size == 1 else _DEFAULT_STACKED_EPISODE
        default = max(-(-num_slots // mean_length), _MIN_DEFAULT_KEYFRAMES)
        max_keyframes = min(default if episodes is None else -(-episodes // num_envs), num_slots)
        layout = Layout.of(_without_obs(example))
        obs = Layout.of(example.obs)
        frame = Layout.of(checks.spec(jax.eval_shape(stacking.split, obs.example((1,))), skip=2))
        frame_slots = num_slots + stacking.size
        return cls(
            blocks=layout.zeros((num_slots, num_envs)),
            layout=layout,
            frames=Storage(frame.zeros((frame_slots, num_envs)), frame),
            links=jnp.zeros((frame_slots, num_envs, 2), jnp.int32),
            keyframes=frame.zeros((num_envs, max_keyframes * stacking.size)),
            keyframe_times=jnp.zeros((num_envs, max_keyframes + 1), jnp.int32),
            last_obs=zeros(example.obs, (num_envs,)),
            last_link=jnp.zeros((num_envs, 2), jnp.int32).at[:, 1].set(stacking.size + 1),
            last_keyframe=jnp.zeros((num_envs, 2), jnp.int32),
            num_keyframes=jnp.zeros(num_envs, jnp.int32),
            unstacked=jnp.zeros(num_envs, jnp.uint32),
            frame_cursor=Cursor(frame_slots, jnp.int32(0)),
            time=jnp.int32(0),
            obs_layout=obs,
            stacking=stacking,
            max_keyframes=max_keyframes,
        )

    def example(self, axes: chex.Shape = ()) -> PyTree:
        obs = self.obs_layout.example(axes)
        return dataclasses.replace(super().example(axes), obs=obs, next_obs=obs)

    def write(
        self, slot: jax.Array, step: PyTree, mask: Any, zero: jax.Array, follows: Any = None
    ) -> Self:
        stack = self.stacking.size
        wanted = jnp.bool_(True) if mask is None else mask
        number = self.last_link[:, 0]
        since = self.last_link[:, 1]
        continues = self.obs_layout.same_bits(step.obs, self.last_obs)
        is_keyframe = wanted & (~continues | (since > stack))
        since = jnp.where(is_keyframe, 0, jnp.minimum(since + 1, stack))
        before = self.stacking.split(step.obs)
        after = self.stacking.split(step.next_obs)
        kept = jax.tree.map(lambda x: x[:, 1:], before)
        moved = self.stacking.map(lambda axis, x, y: x if axis is None else y[:, :-1], kept, after)
        slides = self.frames.layout.same_bits(kept, moved)
        number += is_keyframe.astype(jnp.int32)
        link = jnp.stack([number, jnp.where(slides, since, stack + 1)], axis=1)
        newest_frame = jax.tree.map(lambda x: x[:, -1], after)
        added = wanted.astype(jnp.int32)

        frame_slot = self.frame_cursor.head + zero
        new = super().write(slot, _without_obs(step), mask, zero)
        noted = link
        if follows is not None:
            noted = link.at[:, 1].add(jnp.where(is_keyframe & follows, _FOLLOWS, 0))
        return new._write_keyframes(before, is_keyframe, zero).replace(
            frames=self.frames.write(frame_slot, newest_frame, mask, zero),
            links=ring.write(self.links, noted, frame_slot, mask),
            last_obs=step.next_obs if mask is None else select(mask, step.next_obs, self.last_obs),
            last_link=jnp.where(wanted, link, self.last_link),
            unstacked=count.saturating_add(self.unstacked, wanted & ~slides),
            frame_cursor=self.frame_cursor.advance(added),
            time=self.time + added,
        )

    def _write_keyframes(self, frames: PyTree, mask: jax.Array, zero: jax.Array) -> Self:
        """Stores `[N, S]` frames as keyframes, in the environments where `mask` is true."""
        stack = self.stacking.size
        # The heads of these two rings are the slots written last, so they advance first.
        cursor = Cursor(self.max_keyframes, self.last_keyframe[:, 0])
        times = Cursor(self.max_keyframes + 1, self.last_keyframe[:, 1], self.num_keyframes)
        cursor, times = (x.advance(mask.astype(jnp.int32)) for x in (cursor, times))
        time_slot = jnp.where(mask, times.head, times.num_slots) + zero  # past the end is dropped
        first = jnp.where(mask, cursor.head, cursor.num_slots) * stack + zero
        slots = first[:, None] + jnp.arange(stack, dtype=jnp.int32)[None]

        def whole_rows() -> Blocks:
            return jax.vmap(put)(self.keyframes, slots, self.frames.layout.pack(frames))

        def put_columns(block: jax.Array, at: jax.Array, piece: jax.Array, column: int) -> Any:
            place = block.at[at, column : column + piece.shape[-1]]
            return place.set(piece, mode="drop", wrap_negative_indices=False)

        def in_pieces() -> Blocks:
            blocks = list(self.keyframes)
            for i, column, piece in self.frames.layout.pieces(frames):
                blocks[i] = jax.vmap(put_columns, (0, 0, 0, None))(blocks[i], slots, piece, column)
            return tuple(blocks)

        now = jnp.broadcast_to(self.time, mask.shape)
        return self.replace(
            keyframes=platforms.choose(cpu=in_pieces, default=whole_rows),
            keyframe_times=jax.vmap(put)(self.keyframe_times, time_slot, now),
            last_keyframe=jnp.stack([cursor.head, times.head], axis=1),
            num_keyframes=times.size,
        )

    def held(self, size: jax.Array) -> jax.Array:
        """Leaves out the steps that need an overwritten keyframe, and all that are older."""

        def age_of(position: int) -> jax.Array:
            slot = (self.last_keyframe[..., 1:] + position) % (self.max_keyframes + 1)
            began = jnp.take_along_axis(self.keyframe_times, slot, -1)[..., 0]
            return (self.time[..., None] - began).astype(jnp.uint32)

        overwritten = age_of(1)
        oldest_kept = age_of(2)
        # A keyframe serves the first `S` steps from it on, unless the next one comes sooner.
        stack = self.stacking.size
        whole = jnp.maximum(jnp.maximum(overwritten, stack) - stack, oldest_kept)
        stored = jnp.asarray(size).astype(jnp.uint32)[..., None]
        whole = jnp.where(self.num_keyframes > self.max_keyframes, whole, stored)
        return jnp.minimum(whole, stored).min(-1).astype(jnp.int32)

    def repack(self, example: PyTree) -> Self:
        if not Layout.of(example.obs) == Layout.of(example.next_obs) == self.obs_layout:
            raise ValueError("A compact buffer cannot add fields to obs or next_obs.")
        return super().repack(_without_obs(example))

    def read(self, cursor: Cursor, age: jax.Array, env: jax.Array, fields: Fields) -> PyTree:
        steps = super().read(cursor, age, env, fields)
        obs, next_obs = (self._read_obs(age, env, successor) for successor in (False, True))
        return only_fields(dataclasses.replace(steps, obs=obs, next_obs=next_obs), fields)

    def _read_obs(self, age: jax.Array, env: jax.Array, successor: bool) -> PyTree:
        """Rebuilds `obs`, or with `successor`, `next_obs`, of steps that are readable."""
        stack = self.stacking.size
        place = jax.lax.broadcasted_iota(jnp.int32, (*age.shape, stack), age.ndim) + int(successor)
        envs = jnp.broadcast_to(env[..., None], place.shape)
        frames = self.frames.read(self.frame_cursor, age[..., None] + stack - place, envs, None)
        if stack > 1 or not successor:
            behind, since = (x[..., None] for x in self._link(age, env))
            needed = (since + place < stack) & (behind < self.max_keyframes)
            slot = Cursor(self.max_keyframes, self.last_keyframe[env, 0][..., None]).slot(behind)
            # Frames that need no keyframe all read the same one, which stays in the cache.
            at = tuple(jnp.where(needed, x, 0) for x in (envs, slot * stack + since + place))
            frames = select(needed, self.frames.layout.unpack(self.keyframes, at), frames)
        return self.stacking.join(frames, age.ndim)

    def readable(self, age: jax.Array, env: jax.Array, stored: jax.Array) -> jax.Array:
        return stored & (self._link(age, env)[1] <= self.stacking.size)

    def precedes_seam(self, age: jax.Array, env: jax.Array) -> jax.Array:
        """A keyframe is a seam, unless its step is known to follow the one before."""
        own, after = (self._raw_link(x, env) for x in (age, jnp.maximum(age - 1, 1)))
        return (own[..., 0] != after[..., 0]) & (after[..., 1] < _FOLLOWS)

    def _link(self, age: jax.Array, env: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns how many keyframes came after each step's own, and the steps since its own."""
        link = self._raw_link(age, env)
        return self.last_link[env, 0] - link[..., 0], link[..., 1] & (_FOLLOWS - 1)

    def _raw_link(self, age: jax.Array, env: jax.Array) -> jax.Array:
        return take(self.links, (self.frame_cursor.slot(age), env))

    def fault_counts(self) -> dict[str, jax.Array]:
        unstacked = "steps lost: next_obs is not obs moved on by one frame along frame_axis"
        return {unstacked: self.unstacked}

    def large_arrays(self) -> list[jax.Array]:
        return [*self.blocks, *self.frames.blocks, *self.keyframes, self.links]

    def _run_axes(self) -> int:
        return self.time.ndim

    def _settings(self) -> dict[str, Any]:
        stack = self.stacking.size
        axes = self.stacking.axes
        return {
            "compact": True,
            "frame_stack": stack if stack > 1 else None,
            "frame_axis": None if stack == 1 or set(axes) <= {-1} else list(axes),
            "episode_capacity": self.max_keyframes * self.num_envs,
        }

    def _retired(self) -> tuple[str, ...]:
        return ("compact/lost",)

    def _stored(self) -> dict[str, PyTree]:
        """A checkpoint calls a keyframe a start."""
        named = {
            "frames": self.frames.layout.stored(self.frames.blocks),
            "links": self.links,
            "starts": self.frames.layout.stored(self.keyframes),
            "start_times": self.keyframe_times,
            "last_obs": self.last_obs,
            "last_link": self.last_link,
            "last_start": self.last_keyframe,
            "num_starts": self.num_keyframes,
            "unstacked": self.unstacked,
            "time": self.time,
        }
        return super()._stored() | {"compact": named | state.stored(self.frame_cursor)}


def _without_obs(step: Transition) -> Transition:
    return dataclasses.replace(step, obs=None, next_obs=None)
