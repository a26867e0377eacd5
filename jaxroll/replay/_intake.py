"""Checks on the Transitions that enter a buffer: jumps in their ids, bad rewards and padding."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxroll import _step_ids, transition
from jaxroll._core import count, trees
from jaxroll._core.state import State, newer
from jaxroll.transition import Transition

_PADDING = "steps were padding, and were stored. Leave them out with mask=."


class Intake(State):
    """Each environment's last id, and the faults of its steps."""

    # `[3, N]`, so that one kernel updates all: the last id, or none if its episode has ended, and
    # the counts of bad rewards and of padding.
    intake: jax.Array = newer(0, env_axis=-1)

    @classmethod
    def empty(cls, num_envs: int) -> Self:
        return cls(jnp.zeros((3, num_envs), jnp.uint32))

    def admit(
        self, steps: Transition, ids: jax.Array | None, wanted: jax.Array | None
    ) -> tuple[Self, Transition, jax.Array | None, jax.Array | None]:
        """Notes the `wanted` of `[K, N]` steps, and truncates each before a jump in the ids.

        With ids, also returns where they jump after the newest stored step, as `[N]`, and which
        new steps follow the one before them, as `[K, N]`.
        """
        last_id = self.intake[0]
        stored = None if wanted is None else wanted.reshape(-1, 1)
        bad_rewards = transition.has_bad_reward(steps.reward, stored)
        before, new_id = previous(last_id, transition.open_ids(ids, ~steps.done), wanted)
        if ids is None:
            return self._updated(new_id, bad_rewards), steps, None, None
        padding = ids == _step_ids.PADDING
        padding = (padding if stored is None else padding & stored).sum(0, dtype=jnp.uint32)
        # Backwards in time, the previous stored step is the next one.
        backwards = None if wanted is None else jnp.flip(wanted)
        after, first = previous(jnp.zeros_like(last_id), ids[::-1], backwards)
        steps = transition.cut(steps, _step_ids.jumps(ids, after[::-1]))
        jumps = _step_ids.jumps(last_id, first)
        follows = _step_ids.follows(before, ids)
        return self._updated(new_id, bad_rewards, padding), steps, jumps, follows

    def with_rewards(self, reward: Any, mask: jax.Array) -> Self:
        """Notes `[B]` rewards that replace stored ones. The first environment counts for all."""
        rows = jax.tree.map(lambda x: x[:, None], (reward, mask))
        bad = transition.has_bad_reward(*rows)
        is_first = jnp.arange(self.intake.shape[1]) == 0
        return self if bad is None else self._updated(self.intake[0], bad & is_first)

    def _updated(self, last_id: jax.Array, *faults: jax.Array | None) -> Self:
        row = jnp.arange(3)[:, None]
        new = jnp.where(row == 0, last_id[None], self.intake)
        for i, found in enumerate(faults, 1):
            if found is not None:
                new = jnp.where(row == i, count.saturating_add(self.intake, found[None]), new)
        return self.replace(intake=new)

    def truncate(self, mask: jax.Array) -> Self:
        """Notes that the newest episodes have ended, where the `[N]` mask is true."""
        return self._updated(trees.keep(~mask, self.intake[0]))

    def fault_counts(self) -> dict[str, jax.Array]:
        return {transition.BAD_REWARDS: self.intake[..., 1, :], _PADDING: self.intake[..., 2, :]}

    def large_arrays(self) -> list[jax.Array]:
        return []


def previous(last: Any, values: Any, wanted: jax.Array | None) -> tuple[Any, Any]:
    """Returns, for each of `[K]` values, the latest wanted one before it, and the latest of all.

    `last` comes before them all. `wanted` is `[K]`, one bool for all, or None.
    """
    if len(jax.tree.leaves(values)[0]) == 1:  # A CPU is slow to concatenate large values.
        before = jax.tree.map(lambda x: x[None], last)
    elif wanted is None or not wanted.ndim:
        before = jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest[:-1]]), last, values)
    else:
        joined = jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest]), last, values)
        place = jnp.where(wanted, jnp.arange(1, len(wanted) + 1, dtype=jnp.int32), 0)
        joined = trees.take(joined, jnp.pad(jax.lax.cummax(place), (1, 0)))
        return jax.tree.map(lambda x: x[:-1], joined), jax.tree.map(lambda x: x[-1], joined)
    newest = jax.tree.map(lambda x: x[-1], values)
    return before, newest if wanted is None else trees.select(wanted.reshape(()), newest, last)
