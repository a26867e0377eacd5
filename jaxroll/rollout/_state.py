"""The rollout's state."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxroll import _step_ids, transition
from jaxroll._core import checks, state, trees
from jaxroll._core.trees import PyTree
from jaxroll.transition import Transition

_POOL_HINT = (
    " If it is a batch of environments, and not of seeds, draw minibatches with pool_envs=True."
)


class Rollout(state.State):
    """Up to `T` steps of `N` environments and, after `finish` or `with_targets`, their targets."""

    _steps: Transition = state.field(env_axis=1)
    _mask: jax.Array = state.field(env_axis=1)
    _estimates: dict[str, PyTree] | None = state.field(env_axis=1)
    _size: jax.Array
    _dropped: jax.Array
    _last_id: jax.Array = state.newer(_step_ids.UNKNOWN, env_axis=0)
    _bad_rewards: jax.Array = state.newer(0, env_axis=0)
    _batched: bool = state.field(static=True)

    @property
    def size(self) -> jax.Array:
        """How many time steps have been added."""
        return self._size

    @property
    def capacity(self) -> int:
        """How many time steps fit."""
        return self._mask.shape[self._size.ndim]

    @property
    def steps(self) -> Transition:
        """`[T, N, ...]` the steps, zero where `mask` is false for all agents."""
        return self._steps

    @property
    def mask(self) -> jax.Array:
        """`[T, N]`, or `[T, N, A]` per agent: whether a step was added there and not masked."""
        return self._mask

    @property
    def value(self) -> PyTree:
        """`[T, N, ...]` the values given to `finish` or `with_targets`."""
        return self._finished()["value"]

    @property
    def advantage(self) -> PyTree:
        """`[T, N, ...]` the generalized advantage estimates, or those given to `with_targets`."""
        return self._finished()["advantage"]

    @property
    def target(self) -> PyTree:
        """`[T, N, ...]` `value + advantage`, or the targets given to `with_targets`."""
        return self._finished()["target"]

    def _finished(self) -> dict[str, PyTree]:
        if self._estimates is None:
            raise ValueError(
                "This rollout has no advantages yet: call rollout.finish or rollout.with_targets "
                "first."
            )
        return self._estimates

    def _run_axes(self) -> int:
        return self._size.ndim

    def _end_episodes(self) -> "Rollout":
        if self._estimates is not None:
            return self
        real = any_agent(self._mask, self._steps.truncated.ndim)
        newest = trees.align(jnp.arange(1, len(real) + 1) == self._size, real.ndim) & real
        return self.replace(_steps=self._steps.replace(truncated=self._steps.truncated | newest))

    def _settings(self) -> dict[str, Any]:
        shape = self._steps.terminated.shape
        settings = {
            "num_steps": self.capacity,
            "num_envs": shape[-1] if self._batched else None,
            "finished": self._estimates is not None,
        }
        if self._mask.ndim > len(shape):
            settings["num_agents"] = self._mask.shape[-1]
        return settings

    def _stored(self) -> dict[str, PyTree]:
        names = ("steps", "mask", "size", "dropped", "last_id", "bad_rewards")
        return {name: getattr(self, f"_{name}") for name in names} | (self._estimates or {})

    def faults(self) -> dict[str, Any]:
        """See `State.faults`."""
        dropped = "adds came when it was full, and were dropped. Call rollout.reset."
        return {dropped: self._dropped, transition.BAD_REWARDS: self._bad_rewards}

    def _fill(self) -> tuple[Any, int]:
        return self._size, self.capacity

    def _contents(self) -> dict[str, PyTree]:
        return {**vars(self._steps), "mask": self._mask, **(self._estimates or {})}


def new_rollout(steps: Transition, mask: jax.Array, size: int, estimates: Any = None) -> Rollout:
    """Returns a rollout of these arrays that has counted no fault."""
    last_id = jnp.zeros_like(steps.terminated[0], jnp.uint32)
    bad_rewards = jnp.zeros_like(steps.terminated[0], jnp.uint32)
    counters = jnp.int32(size), jnp.uint32(0), last_id, bad_rewards
    return Rollout(steps, mask, estimates, *counters, _batched=steps.terminated.ndim > 1)


def checked_shape(buf: Rollout) -> tuple[int, ...]:
    """Checks that `buf` is one rollout, and returns its leading axes."""
    checks.instance("buf", buf, Rollout, "rollout.from_steps makes one of collected steps.")
    state.check_single("buf", buf, "" if buf._batched else _POOL_HINT)
    return buf._steps.terminated.shape


def any_agent(flags: jax.Array, rank: int) -> jax.Array:
    """Reduces flags that may be per agent to their first `rank` axes."""
    return flags.any(tuple(range(rank, flags.ndim))) if flags.ndim > rank else flags


def per_agent_flags(name: str, flags: jax.Array, axes: tuple[int, ...], full: tuple) -> jax.Array:
    """Checks that `flags` has the shape `axes`, or that and the next axis of `full`, of agents."""
    agents = full[len(axes) : len(axes) + 1] if jnp.ndim(flags) > len(axes) else ()
    return checks.flags(name, flags, axes + agents)
