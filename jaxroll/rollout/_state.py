"""The rollout's state, and filling it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxroll import transition
from jaxroll._core import checks, count, ring, state, trees
from jaxroll._core.jit import jit, storing
from jaxroll._core.trees import PyTree
from jaxroll.transition import Transition


class Rollout(state.State):
    """Room for `T` steps of `N` environments and, after `finish`, their advantages."""

    _steps: Transition = state.per_env(1)
    _mask: jax.Array = state.per_env(1)
    _estimates: dict[str, jax.Array] | None = state.per_env(1)
    _size: jax.Array
    _dropped: jax.Array
    _batched: bool = state.static()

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
        """`[T, N, ...]` the steps, zero where `mask` is false."""
        return self._steps

    @property
    def mask(self) -> jax.Array:
        """`[T, N]` whether a step has been added there and was not masked."""
        return self._mask

    @property
    def value(self) -> jax.Array:
        """`[T, N, ...]` the values given to `finish`."""
        return self._finished()["value"]

    @property
    def advantage(self) -> jax.Array:
        """`[T, N, ...]` the generalized advantage estimates."""
        return self._finished()["advantage"]

    @property
    def target(self) -> jax.Array:
        """`[T, N, ...]` `value + advantage`."""
        return self._finished()["target"]

    def _finished(self) -> dict[str, jax.Array]:
        if self._estimates is None:
            raise ValueError("This rollout has no advantages yet: call rollout.finish first.")
        return self._estimates

    def _run_axes(self) -> int:
        return self._size.ndim

    def _settings(self) -> dict[str, Any]:
        return {
            "num_steps": self.capacity,
            "num_envs": self._mask.shape[-1] if self._batched else None,
            "finished": self._estimates is not None,
        }

    def _faults(self) -> dict[str, Any]:
        return {"adds came when it was full, and were dropped. Call rollout.reset.": self._dropped}

    def _fill(self) -> tuple[Any, int]:
        return self._size, self.capacity

    def _contents(self) -> dict[str, PyTree]:
        return {**vars(self._steps), "mask": self._mask, **(self._estimates or {})}


def init(example: Transition, *, num_steps: int, num_envs: int | None = None) -> Rollout:
    """Returns an empty rollout, to be filled by `add`.

    Args:
        example: One step of one environment, which fixes shapes and dtypes.
        num_steps: How many time steps fit.
        num_envs: The number of environments, or None for no environment axis.
    """
    shape: tuple[int, ...] = (checks.size("num_steps", num_steps),)
    if num_envs is not None:
        shape += (checks.size("num_envs", num_envs),)
    steps = trees.zeros(transition.example_spec(example), shape)
    return Rollout(steps, jnp.zeros(shape, bool), None, jnp.int32(0), jnp.uint32(0), len(shape) > 1)


def from_steps(steps: Transition, *, mask: jax.Array | None = None) -> Rollout:
    """Returns a full rollout of `[T, N, ...]` or `[T, ...]` steps.

    Args:
        steps: Usually from `collector.collect`.
        mask: `[T, N]`, false for steps to leave out. The step before a gap is bootstrapped.
    """
    checks.host_numbers("steps", steps, lambda: checks.spec(steps, name="steps"))
    return _from_steps(steps, mask)


@jit()
def _from_steps(steps: Transition, mask: jax.Array | None) -> Rollout:
    shape = transition.batch_shape("steps", steps, (1, 2))
    steps = trees.strong(steps)
    if mask is None:
        mask = jnp.ones_like(steps.terminated)
    else:
        mask = checks.flags("mask", mask, shape)
        steps = trees.keep(mask, steps)
    return Rollout(steps, mask, None, jnp.int32(shape[0]), jnp.uint32(0), len(shape) > 1)


@storing(Rollout, lambda buf: buf._steps)
def add(buf: Rollout, step: Transition, *, mask: jax.Array | None = None) -> Rollout:
    """Adds one time step `[N, ...]`. If there is no room, it is dropped and counted.

    Args:
        buf: A rollout that is not finished.
        step: Shaped like the example, with the environment axis in front.
        mask: `[N]`, false for environments whose step is left out. The row is used up anyway.
    """
    shape = checked_shape(buf)
    if buf._estimates is not None:
        raise ValueError("This rollout is finished: call rollout.reset before adding to it.")
    step = checks.conform("step", step, checks.spec(buf._steps, skip=len(shape)), shape[1:])
    fits = buf._size < shape[0]
    real = jnp.ones(shape[1:], bool) if mask is None else checks.flags("mask", mask, shape[1:])
    steps, written = ring.write((buf._steps, buf._mask), (step, real), buf._size, real & fits)
    size, dropped = buf._size + fits.astype(jnp.int32), count.saturating_add(buf._dropped, ~fits)
    return Rollout(steps, written, None, size, dropped, buf._batched)


@jit()
def reset(buf: Rollout) -> Rollout:
    """Returns the rollout empty and unfinished. Counted faults stay."""
    checked_shape(buf)
    steps, mask, size = jax.tree.map(jnp.zeros_like, (buf._steps, buf._mask, buf._size))
    return Rollout(steps, mask, None, size, buf._dropped, buf._batched)


def checked_shape(buf: Rollout) -> tuple[int, ...]:
    """Checks that `buf` is one rollout, and returns its leading axes."""
    checks.instance("buf", buf, Rollout, "rollout.from_steps makes one of collected steps.")
    if buf._size.ndim:
        raise ValueError("This rollout is a batch of rollouts: use it under jax.vmap.")
    return buf._mask.shape
