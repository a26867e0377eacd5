"""Where the episodes of a ring begin and end, for `track_episodes=True`.

Each step has the number of its episode, and each episode the slot of its first step, so that any
question takes a few reads. An environment holds at most `T` episodes, so numbers count modulo `T`.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxroll._core import trees
from jaxroll._core.ring import Cursor
from jaxroll._core.state import State, field
from jaxroll._core.trees import PyTree
from jaxroll.replay._layout import Layout
from jaxroll.replay._stacking import check_alike
from jaxroll.transition import Transition


class Span(NamedTuple):
    """The stored part of an episode."""

    first: jax.Array  # the age of its oldest step
    last: jax.Array  # the age of its newest step
    begun: jax.Array  # whether its first step is still stored
    ended: jax.Array

    @property
    def length(self) -> jax.Array:
        """How many steps are stored."""
        return self.first - self.last + 1


class Tracker(State):
    """An episode ends at either flag, and at a seam: where `obs` is not the last `next_obs`."""

    numbers: jax.Array = field(env_axis=0)  # [N, T]: twice the episode's, plus 1 on its first step
    first_slots: jax.Array = field(env_axis=0)  # [N, T], by episode
    newest: jax.Array = field(env_axis=0)  # the number of the newest step's episode
    ended: jax.Array = field(env_axis=0)  # whether the newest step has a flag
    last_obs: PyTree = field(env_axis=0)  # its next_obs, or None if steps lack that or obs

    @classmethod
    def empty(cls, example: Transition, num_slots: int, num_envs: int) -> Self:
        """Returns the tracker of an empty ring."""
        comparable = all(map(jax.tree.leaves, (example.obs, example.next_obs)))
        if comparable:
            check_alike("track_episodes", example)
        return cls(
            numbers=jnp.zeros((num_envs, num_slots), jnp.int32),
            first_slots=jnp.zeros((num_envs, num_slots), jnp.int32),
            newest=jnp.zeros(num_envs, jnp.int32),
            ended=jnp.ones(num_envs, bool),
            last_obs=trees.zeros(example.obs, (num_envs,)) if comparable else None,
        )

    def extend(self, steps: Transition, wanted: jax.Array | None, slots: jax.Array) -> Self:
        """Notes the `wanted` of `[K, N]` steps. Those with a slot past the end are not stored."""
        num_slots, last_obs = self.numbers.shape[1], None
        begins, ended = _previous(self.ended, steps.done, wanted)
        if self.last_obs is not None:
            previous, last_obs = _previous(self.last_obs, steps.next_obs, wanted)
            layout = Layout.of(jax.tree.map(lambda x: x[0], last_obs))
            follows = layout.same_bits(*trees.merge_axes((steps.obs, previous)))
            begins |= ~follows.reshape(begins.shape)
        begins = begins if wanted is None else begins & wanted[:, None]
        number = (self.newest[None] + jnp.cumsum(begins, 0, dtype=jnp.int32)) % num_slots
        slots = jnp.broadcast_to(slots[:, None], number.shape)
        new_episodes = jnp.where(begins & (slots < num_slots), number, num_slots)
        put = jax.vmap(trees.put, (0, 1, 1))
        return self.replace(
            numbers=put(self.numbers, slots, 2 * number + begins.astype(jnp.int32)),
            first_slots=put(self.first_slots, new_episodes, slots),
            newest=number[-1],
            ended=ended,
            last_obs=last_obs,
        )

    def truncate(self, mask: jax.Array) -> Self:
        """Ends the newest episodes, where the `[N]` mask is true."""
        return self.replace(ended=self.ended | mask)

    def precedes_first(self, cursor: Cursor, age: jax.Array, env: jax.Array) -> jax.Array:
        """Whether the step after each stored one begins an episode."""
        return (age > 1) & (self._entry(cursor, age - 1, env) & 1 == 1)

    def span_at(self, cursor: Cursor, age: jax.Array, env: jax.Array) -> Span:
        """Describes the episodes of stored steps."""
        return self.span(cursor, self._entry(cursor, age, env) >> 1, env)

    def span(self, cursor: Cursor, number: jax.Array, env: jax.Array) -> Span:
        """Describes stored episodes, by number."""
        size, following = jnp.maximum(cursor.size, 1), Cursor(cursor.num_slots, number).slot(-1)
        oldest = self._entry(cursor, size, env)
        is_oldest, is_newest = number == oldest >> 1, number == trees.take(self.newest, env)
        own, next_ = (
            cursor.age(trees.take(self.first_slots, (env, x))) for x in (number, following)
        )
        return Span(
            first=jnp.where(is_oldest, size, own),
            last=jnp.where(is_newest, 1, next_ + 1),
            begun=~is_oldest | (oldest & 1 == 1),
            ended=~is_newest | trees.take(self.ended, env),
        )

    def edges(self, cursor: Cursor) -> tuple[jax.Array, jax.Array, Span, Span]:
        """Describes each environment's episodes.

        Returns:
            The number of the oldest, how many there are, the oldest, and the newest.
        """
        env = jnp.arange(len(self.newest), dtype=jnp.int32)
        oldest = self._entry(cursor, jnp.maximum(cursor.size, 1), env) >> 1
        count = jnp.where(cursor.size > 0, (self.newest - oldest) % cursor.num_slots + 1, 0)
        return oldest, count, self.span(cursor, oldest, env), self.span(cursor, self.newest, env)

    def _entry(self, cursor: Cursor, age: jax.Array, env: jax.Array) -> jax.Array:
        return trees.take(self.numbers, (env, jnp.broadcast_to(cursor.slot(age), env.shape)))

    def large_arrays(self) -> list[jax.Array]:
        """The arrays that grow with the capacity, and must never be copied."""
        return [self.numbers, self.first_slots]

    def _run_axes(self) -> int:
        return self.newest.ndim - 1

    def _settings(self) -> dict[str, Any]:
        return {"track_episodes": True}

    def _stored(self) -> dict[str, PyTree]:
        return {"episodes": super()._stored()}


def _previous(last: PyTree, values: PyTree, wanted: jax.Array | None) -> tuple[PyTree, PyTree]:
    """Returns, for each of `[K]` values, the latest wanted one before it, and the latest of all."""
    if len(jax.tree.leaves(values)[0]) == 1:  # a CPU would join large values slowly
        new = jax.tree.map(lambda x: x[0], values)
        latest = new if wanted is None else trees.select(wanted[0], new, last)
        return jax.tree.map(lambda x: x[None], last), latest
    joined = jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest]), last, values)
    if wanted is not None:
        place = jnp.where(wanted, jnp.arange(1, len(wanted) + 1, dtype=jnp.int32), 0)
        joined = trees.take(joined, jnp.pad(jax.lax.cummax(place), (1, 0)))
    return jax.tree.map(lambda x: x[:-1], joined), jax.tree.map(lambda x: x[-1], joined)
