"""Where the episodes of a ring begin and end, for `track_episodes=True`.

Each step has the number of its episode, and each episode the slot of its first step, so that any
question takes a few reads. An environment holds at most `T` episodes, so numbers count modulo `T`.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxroll._core import trees
from jaxroll._core.ring import Cursor
from jaxroll._core.state import State, field, newer
from jaxroll._core.trees import PyTree
from jaxroll.replay._intake import previous
from jaxroll.replay._storage._layout import Layout
from jaxroll.replay._storage._stacking import check_alike
from jaxroll.transition import Transition


class Span(NamedTuple):
    """The stored part of an episode."""

    first: jax.Array  # the age of its oldest step
    last: jax.Array  # the age of its newest step
    begun: jax.Array  # whether its first step is still stored
    ended: jax.Array

    @property
    def length(self) -> jax.Array:
        return self.first - self.last + 1


class Tracker(State):
    """An episode ends at either flag, and at a seam.

    Between steps that have no ids, a seam is where `obs` is not the last `next_obs`.
    """

    numbers: jax.Array = field(env_axis=0)  # [N, T]: twice the episode's, plus 1 on its first step
    first_slots: jax.Array = field(env_axis=0)  # [N, T], by episode
    newest: jax.Array = field(env_axis=0)  # the number of the newest step's episode
    ended: jax.Array = field(env_axis=0)  # whether the newest step has a flag
    last_obs: PyTree = field(env_axis=0)  # its next_obs, or None if steps lack that or obs
    # The slot, in the first lap, of an episode whose end `from_steps` gave to the next environment.
    split: jax.Array = newer(-1, env_axis=0)

    @classmethod
    def empty(cls, example: Transition, num_slots: int, num_envs: int) -> Self:
        comparable = all(map(jax.tree.leaves, (example.obs, example.next_obs)))
        if comparable:
            check_alike("track_episodes", example)
        return cls(
            numbers=jnp.zeros((num_envs, num_slots), jnp.int32),
            first_slots=jnp.zeros((num_envs, num_slots), jnp.int32),
            newest=jnp.zeros(num_envs, jnp.int32),
            ended=jnp.ones(num_envs, bool),
            last_obs=trees.zeros(example.obs, (num_envs,)) if comparable else None,
            split=jnp.full(num_envs, -1, jnp.int32),
        )

    def extend(self, steps: Transition, wanted: Any, slots: jax.Array, follows: Any) -> Self:
        """Notes the `wanted` of `[K, N]` steps. Those with a slot past the end are not stored.

        `follows` marks those whose ids say that they follow the step before. Either may be None.
        """
        num_slots = self.numbers.shape[1]
        begins, ended = previous(self.ended, steps.done, wanted)
        last_obs = None
        if self.last_obs is not None:
            before, last_obs = previous(self.last_obs, steps.next_obs, wanted)
            layout = Layout.of(jax.tree.map(lambda x: x[0], last_obs))
            same = layout.same_bits(*trees.merge_axes((steps.obs, before))).reshape(begins.shape)
            begins |= ~same if follows is None else ~same & ~follows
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

    def split_episodes(self, cursor: Cursor, continued: jax.Array) -> Self:
        """Notes, after a first fill, which `[N]` environments' last episodes go on in the next."""
        env = jnp.arange(len(continued), dtype=jnp.int32)
        first = cursor.slot(self.span(cursor, self.newest, env).first)
        begins_late = jnp.roll(continued, 1).astype(jnp.int32)
        numbers = self.numbers.at[:, 0].set(self.numbers[:, 0] & ~begins_late)
        return self.replace(numbers=numbers, split=jnp.where(continued, first, -1))

    def split_number(self, cursor: Cursor, env: jax.Array) -> jax.Array:
        """The number of the `split` episode, or -1 once its first step is overwritten."""
        slot = trees.take(self.split, env)
        is_stored = slot >= 0
        is_stored &= (cursor.laps == 0) | ((cursor.laps == 1) & (cursor.head <= slot))
        return jnp.where(is_stored, trees.take(self.numbers, (env, jnp.maximum(slot, 0))) >> 1, -1)

    def precedes_first(self, cursor: Cursor, age: jax.Array, env: jax.Array) -> jax.Array:
        """Whether the step after each stored one begins an episode."""
        return (age > 1) & (self._entry(cursor, age - 1, env) & 1 == 1)

    def span_at(self, cursor: Cursor, age: jax.Array, env: jax.Array) -> Span:
        """Describes the episodes of stored steps."""
        return self.span(cursor, self._entry(cursor, age, env) >> 1, env)

    def span(self, cursor: Cursor, number: jax.Array, env: jax.Array) -> Span:
        """Describes stored episodes, by number."""
        size = jnp.maximum(cursor.size, 1)
        following = Cursor(cursor.num_slots, number).slot(-1)  # (number + 1) % T, with no division
        oldest = self._entry(cursor, size, env)
        is_oldest = number == oldest >> 1
        is_newest = number == trees.take(self.newest, env)
        own_first = cursor.age(trees.take(self.first_slots, (env, number)))
        next_first = cursor.age(trees.take(self.first_slots, (env, following)))
        first = jnp.where(is_oldest, size, own_first)
        last = jnp.where(is_newest, 1, next_first + 1)
        begun = ~is_oldest | (oldest & 1 == 1)
        ended = ~is_newest | trees.take(self.ended, env)
        return Span(first, last, begun, ended & (number != self.split_number(cursor, env)))

    def edges(self, cursor: Cursor) -> tuple[jax.Array, jax.Array, Span, Span]:
        """Returns the oldest episode's number, the count, and the oldest and newest, all `[N]`."""
        env = jnp.arange(len(self.newest), dtype=jnp.int32)
        oldest = self._entry(cursor, jnp.maximum(cursor.size, 1), env) >> 1
        count = jnp.where(cursor.size > 0, (self.newest - oldest) % cursor.num_slots + 1, 0)
        return oldest, count, self.span(cursor, oldest, env), self.span(cursor, self.newest, env)

    def _entry(self, cursor: Cursor, age: jax.Array, env: jax.Array) -> jax.Array:
        return trees.take(self.numbers, (env, jnp.broadcast_to(cursor.slot(age), env.shape)))

    def large_arrays(self) -> list[jax.Array]:
        return [self.numbers, self.first_slots]

    def _run_axes(self) -> int:
        return self.newest.ndim - 1

    def _settings(self) -> dict[str, Any]:
        return {"track_episodes": True}

    def _stored(self) -> dict[str, PyTree]:
        return {"episodes": super()._stored()}
