"""The buffer's state: a storage, a sampler, the cursor of their ring, a tracker and an intake.

Each part declares its own settings, stored names and faults. The buffer presents them as its own.
"""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.sharding import SingleDeviceSharding

from jaxroll._core import checks, count, loops, state
from jaxroll._core.count import Count
from jaxroll._core.ring import Cursor
from jaxroll._core.state import State, field
from jaxroll._core.trees import PyTree
from jaxroll.replay._intake import Intake
from jaxroll.replay._samplers._sampler import Sampler
from jaxroll.replay._storage._plain import Storage
from jaxroll.replay._tracker import Tracker
from jaxroll.transition import Transition

# Every checkpoint lists these settings, as None where no part has them.
_OPTIONS = ("priority_exponent", "compact", "frame_stack", "frame_axis", "episode_capacity")


class Replay(State):
    """A ring of steps from `N` environments. Make one with `replay.init`."""

    _store: Storage
    _sampler: Sampler
    _cursor: Cursor  # a slot holds one time step of all environments
    _batched: bool = field(static=True)  # with `num_envs=None`, false, and the parts have N = 1
    _tracker: Tracker | None = None
    _intake: Intake | None = None  # for Transitions

    @property
    def size(self) -> jax.Array:
        """The number of stored steps, over all environments."""
        size = self._read_cursor.size
        axes = tuple(loops.varying(size) - loops.varying(self._cursor.size))
        if axes:
            size = jax.lax.pmin(size, axes)  # Every shard must give the same answer.
        return size * self._store.num_envs

    @property
    def _read_cursor(self) -> Cursor:
        """The cursor to read by. Short episodes may have shortened a compact buffer."""
        return self._cursor.replace(size=self._store.held(self._cursor.size))

    @property
    def num_added(self) -> Count:
        """The steps ever stored, over all environments. Exact for 2**32 laps of the ring."""
        laps = Count(jnp.zeros_like(self._cursor.laps), self._cursor.laps)
        return count.times(laps, self.capacity) + self._cursor.head * self._store.num_envs

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds, over all environments."""
        return self._cursor.num_slots * self._store.num_envs

    @property
    def num_envs(self) -> int | None:
        """The number of environments, or None if steps have no environment axis."""
        return self._store.num_envs if self._batched else None

    @property
    def _step_axes(self) -> tuple[int, ...]:
        return (self._store.num_envs,) if self._batched else ()

    @property
    def _parts(self) -> list[Storage | Sampler | Tracker | Intake]:
        parts = self._store, self._sampler, self._tracker, self._intake
        return [part for part in parts if part is not None]

    @property
    def _draws_can_fail(self) -> bool:
        """If false, a draw with replacement is invalid only in an empty, all-zero buffer."""
        return self._store.can_lose_steps or self._sampler.windows is not None

    def _example(self, axes: chex.Shape = ()) -> PyTree:
        return self._store.example(axes)

    def _truncate(self, chosen: jax.Array, zero: jax.Array | int = 0) -> "Replay":
        """See `replay.truncate`. `zero` is from `ring.zero_after`."""
        chosen = jnp.broadcast_to(chosen & (self._cursor.size > 0), (self._store.num_envs,))
        store = self._store.truncate(self._cursor.slot(1) + zero, chosen)
        tracker = None if self._tracker is None else self._tracker.truncate(chosen)
        intake = None if self._intake is None else self._intake.truncate(chosen)
        return self.replace(_store=store, _tracker=tracker, _intake=intake)

    def _end_episodes(self) -> "Replay":
        return self._truncate(jnp.bool_(True)) if isinstance(self._example(), Transition) else self

    def _run_axes(self) -> int:
        return len(self._cursor.head.shape)

    def _device(self) -> Any:
        head: Any = self._cursor.head
        concrete = isinstance(head, jax.Array) and not isinstance(head, jax.core.Tracer)
        alone = concrete and head.committed and isinstance(head.sharding, SingleDeviceSharding)
        return head.device if alone else None

    def faults(self) -> dict[str, Any]:
        """See `State.faults`."""
        own = {} if self._intake is None else self._intake.fault_counts()
        return self._sampler.fault_counts() | self._store.fault_counts() | own

    def _settings(self) -> dict[str, Any]:
        own = {"capacity": self.capacity, "num_envs": self.num_envs, **dict.fromkeys(_OPTIONS)}
        return own | {k: v for part in self._parts for k, v in state.settings(part).items()}

    def _stored(self) -> dict[str, PyTree]:
        parts = (*self._parts, self._cursor)
        return {name: x for part in parts for name, x in state.stored(part).items()}

    def _retired(self) -> tuple[str, ...]:
        return state.retired(self._store)

    def _storage(self) -> list[jax.Array]:
        return [x for part in self._parts for x in part.large_arrays()]

    def _split_problem(self, devices: int) -> str | None:
        if self.num_envs and self.num_envs % devices:
            return f"num_envs={self.num_envs} does not divide among {devices} devices."
        return None

    def _fill(self) -> tuple[Any, int]:
        return self.size, self.capacity

    def _contents(self) -> dict[str, PyTree]:
        cursor = self._cursor
        example = self._example((*cursor.head.shape, cursor.num_slots, *self._step_axes))
        if isinstance(example, Transition):
            return {f.name: getattr(example, f.name) for f in dataclasses.fields(example)}
        if isinstance(example, dict):
            return {str(name): value for name, value in example.items()}
        return {"data": example}


def check_buffer(buf: Replay) -> None:
    """Checks the first argument of a public function."""
    checks.instance("buf", buf, Replay, "replay.init makes one.")
    state.check_single("buf", buf)
