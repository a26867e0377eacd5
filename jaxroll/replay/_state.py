"""The buffer's state, and how it is made."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxroll._core import checks, priority_tree
from jaxroll._core.jit import jit
from jaxroll._core.state import State, per_env, static
from jaxroll._core.trees import PyTree
from jaxroll.replay import _frames
from jaxroll.replay._layout import Blocks, Layout
from jaxroll.transition import Transition, example_spec

_MAX_CAPACITY = 2**30  # an int32 index must tell a step from the one that overwrites it
# The shortest mean episode that the default room for starts allows, without and with frame stacks.
_DEFAULT_EPISODE, _DEFAULT_STACKED_EPISODE = 12, 20
_MIN_DEFAULT_ROOM = 4


class Priorities(State):
    """What a prioritized buffer holds beside its steps."""

    forest: jax.Array = per_env(1)  # of |priority| ** exponent
    largest: jax.Array = per_env(0)  # what new steps get
    out_of_range: jax.Array = per_env(0)
    not_finite: jax.Array = per_env(0)
    exponent: jax.Array


class Replay(State):
    """A ring of steps from `N` environments. Make one with `replay.init`."""

    # With num_envs=None the arrays still have an environment axis, of size one.
    _blocks: Blocks = per_env(1)  # [T, N, ...]
    _frames: _frames.Frames | None  # obs and next_obs, in a compact buffer
    _priorities: Priorities | None
    _head: jax.Array  # the row written next
    _used: jax.Array  # rows that hold steps
    _laps: jax.Array  # how often the head has wrapped; the top bit stays set once it is reached
    _layout: Layout = static()  # of what is in the blocks
    _length: int = static()
    _batched: bool = static()

    @property
    def size(self) -> jax.Array:
        """The number of stored steps, over all environments."""
        return self._used * self._width

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds, over all environments."""
        return self._length * self._width

    @property
    def num_envs(self) -> int | None:
        """The number of environments, or None if steps have no environment axis."""
        return self._width if self._batched else None

    @property
    def _width(self) -> int:
        return self._blocks[0].shape[-2]

    @property
    def _step_axes(self) -> tuple[int, ...]:
        return (self._width,) if self._batched else ()

    def _example(self, axes: tuple[int, ...] = ()) -> PyTree:
        """Describes a whole step, with these leading axes."""
        example = self._layout.example(axes)
        if self._frames is None:
            return example
        obs = self._frames.whole.example(axes)
        return dataclasses.replace(example, obs=obs, next_obs=obs)

    def _storage(self) -> list[jax.Array]:
        """The arrays that grow with the capacity, and so must never be copied."""
        arrays = list(self._blocks)
        if self._frames is not None:
            arrays += [*self._frames.frames, *self._frames.starts, self._frames.links]
        if self._priorities is not None:
            arrays.append(self._priorities.forest)
        return arrays

    def _run_axes(self) -> int:
        return self._head.ndim

    def _settings(self) -> dict[str, Any]:
        frames = self._frames
        return {
            "capacity": self.capacity,
            "num_envs": self.num_envs,
            "priority_exponent": None if self._priorities is None else "set",
            "compact": None if frames is None else True,
            "frame_stack": frames.stack if frames is not None and frames.stack > 1 else None,
            "episode_capacity": None if frames is None else frames.room * self._width,
        }

    def _faults(self) -> dict[str, Any]:
        faults = {}
        if (priorities := self._priorities) is not None:
            faults["priority updates dropped: index out of range"] = priorities.out_of_range
            faults["priority updates dropped: not finite, or too large"] = priorities.not_finite
        if (frames := self._frames) is not None:
            faults["steps lost: no room for so many episodes; raise episode_capacity"] = frames.lost
            text = "steps lost: next_obs is not obs moved on by one frame along the last axis"
            faults[text] = frames.unstacked
        return faults

    def _fill(self) -> tuple[Any, int]:
        return self.size, self.capacity

    def _contents(self) -> dict[str, PyTree]:
        example = self._example((*self._head.shape, self._length, *self._step_axes))
        if isinstance(example, Transition):
            return {f.name: getattr(example, f.name) for f in dataclasses.fields(example)}
        if isinstance(example, dict):
            return {str(name): value for name, value in example.items()}
        return {"data": example}

    def _env_axes(self) -> Self:
        def axes(part: Any) -> Any:
            if part is None:
                return None
            marks = {
                f.name: jax.tree.map(
                    lambda _, f=f: f.metadata.get("env_axis", -1) if self._batched else -1,
                    getattr(part, f.name),
                )
                for f in dataclasses.fields(part)
                if f.metadata.get("pytree_node", True)
            }
            return dataclasses.replace(part, **marks)

        parts = {"_frames": axes(self._frames), "_priorities": axes(self._priorities)}
        return dataclasses.replace(super()._env_axes(), **parts)


def init(
    example: PyTree,
    *,
    capacity: int,
    num_envs: int | None = None,
    priority_exponent: ArrayLike | None = None,
    compact: bool = False,
    frame_stack: int | None = None,
    episode_capacity: int | None = None,
) -> Replay:
    """Returns an empty buffer.

    Args:
        example: One step of one environment: any pytree of arrays or `ShapeDtypeStruct`s. N-step
            sampling and compact storage need a `Transition`.
        capacity: Steps held over all environments, rounded down to a multiple of `num_envs`.
        num_envs: The size of the environment axis of added steps, or None if they have none.
        priority_exponent: If given, steps are drawn in proportion to `|priority| ** exponent`.
            May be traced.
        compact: Store an observation once, and not as both `next_obs` and `obs`.
        frame_stack: The number of frames that each observation holds along its last axis, oldest
            first. Each frame is then stored once. Implies `compact`.
        episode_capacity: How many episodes may start among the stored steps of a compact buffer,
            over all environments, which get equal shares. By default one per 12 steps, or one per
            20 with `frame_stack`.

    Example:
        >>> from jaxroll import replay
        >>> buf = replay.init({"x": 0.0}, capacity=1000, num_envs=4)
        >>> int(buf.size), buf.capacity
        (0, 1000)
    """
    example = example_spec(example) if isinstance(example, Transition) else checks.spec(example)
    if not any(x.size for x in jax.tree.leaves(example)):
        raise ValueError("example holds no data: give it at least one array that is not empty.")
    width = 1 if num_envs is None else checks.size("num_envs", num_envs)
    if checks.size("capacity", capacity) < width:
        raise ValueError(
            f"capacity counts steps over all environments, so it must be at least "
            f"num_envs={width}, got {capacity}."
        )
    if capacity > _MAX_CAPACITY:
        raise ValueError(f"capacity must be at most 2**30, got {capacity}.")
    length = int(capacity) // width
    checks.instance("compact", compact, bool)
    stack = room = 0
    if compact or frame_stack is not None:
        stack = 1 if frame_stack is None else checks.size("frame_stack", frame_stack)
        _check_observations(example, stack)
        if episode_capacity is None:
            episode = _DEFAULT_EPISODE if stack == 1 else _DEFAULT_STACKED_EPISODE
            room = max(-(-length // episode), _MIN_DEFAULT_ROOM)
        else:
            room = -(-checks.size("episode_capacity", episode_capacity) // width)
        room = min(room, length)
    elif episode_capacity is not None:
        raise ValueError("episode_capacity only applies with compact=True or frame_stack.")
    exponent = None if priority_exponent is None else _check_exponent(priority_exponent)
    return _empty(exponent, Layout.of(example), length, width, num_envs is not None, stack, room)


@jit("layout", "length", "width", "batched", "stack", "room")
def _empty(
    exponent: jax.Array | None,
    layout: Layout,
    length: int,
    width: int,
    batched: bool,
    stack: int,
    room: int,
) -> Replay:
    frames = priorities = None
    if stack:
        frames = _frames.init(layout.example().obs, length, width, stack, room)
        layout = Layout.of(without_observations(layout.example()))
    if exponent is not None:
        priorities = Priorities(
            forest=priority_tree.init(length, width),
            largest=jnp.ones(width, jnp.float32),
            out_of_range=jnp.zeros(width, jnp.uint32),
            not_finite=jnp.zeros(width, jnp.uint32),
            exponent=exponent,
        )
    return Replay(
        _blocks=layout.zeros((length, width)),
        _frames=frames,
        _priorities=priorities,
        _head=jnp.int32(0),
        _used=jnp.int32(0),
        _laps=jnp.uint32(0),
        _layout=layout,
        _length=length,
        _batched=batched,
    )


def without_observations(step: Transition) -> Transition:
    """Returns the part of a step that a compact buffer keeps in its blocks."""
    return dataclasses.replace(step, obs=None, next_obs=None)


def check_buffer(buf: Replay) -> None:
    """Checks the first argument of a public function."""
    checks.instance("buf", buf, Replay, "replay.init makes one.")
    if jnp.ndim(buf._head):
        raise ValueError(
            f"buf is a batch of buffers, of shape {buf._head.shape}. Call this under jax.vmap."
        )


def _check_exponent(exponent: Any) -> jax.Array:
    value = checks.scalar("priority_exponent", exponent, jnp.float32)
    if not isinstance(exponent, jax.core.Tracer) and not 0 <= np.asarray(exponent) < np.inf:
        raise ValueError(f"priority_exponent must be finite and at least 0, got {exponent}.")
    return value


def _check_observations(example: PyTree, stack: int) -> None:
    checks.instance("example", example, Transition, "Compact storage needs obs and next_obs.")
    if Layout.of(example.obs) != Layout.of(example.next_obs):
        raise ValueError(
            "Compact storage needs example.obs and example.next_obs to be alike, got "
            f"{jax.tree.map(checks.describe, example.obs)} and "
            f"{jax.tree.map(checks.describe, example.next_obs)}."
        )
    for path, x in jax.tree.leaves_with_path(example.obs):
        if stack > 1 and (not x.size or not x.shape or x.shape[-1] % stack):
            raise ValueError(
                f"example.obs{jax.tree_util.keystr(path)}: frame_stack={stack} needs a last axis "
                f"that is a multiple of {stack}, got shape {x.shape}."
            )
