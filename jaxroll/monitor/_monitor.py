"""The monitor's state, and writing to it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxroll import transition
from jaxroll._core import checks, count, recurrence, state, trees
from jaxroll._core.count import Count
from jaxroll._core.jit import jit, storing
from jaxroll._core.trees import PyTree
from jaxroll.monitor import _window
from jaxroll.monitor._window import Windows
from jaxroll.transition import Transition


class Monitor(state.State):
    """Running returns and lengths, and the episodes that finished last."""

    _return: jax.Array = state.per_env(0)
    _length: jax.Array = state.per_env(0)
    _best: jax.Array = state.per_env(0)
    _per_env: Windows | None = state.per_env(0)
    # These have one entry per shard, so that no device needs another's episodes.
    _recent: Windows = state.per_env(0)
    _episodes: Count = state.per_env(0)
    _undrained: Count = state.per_env(0)
    _lost: Count = state.per_env(0)
    _ticks: Count
    _batched: bool = state.static()  # if not, there is still an environment axis, of size one

    @property
    def num_envs(self) -> int | None:
        """The number of environments, or None if steps have no environment axis."""
        return self._length.shape[-1] if self._batched else None

    @property
    def capacity(self) -> int:
        """How many finished episodes are kept, on each shard."""
        return self._recent.rows.length.shape[-1]

    @property
    def running_return(self) -> jax.Array:
        """`[N, ...]` the return so far of each episode in progress."""
        return self._return if self._batched else self._return.squeeze(len(self._ticks.shape))

    @property
    def running_length(self) -> jax.Array:
        """`[N]` the length so far of each episode in progress."""
        return self._length if self._batched else self._length.squeeze(-1)

    @property
    def lost(self) -> Count:
        """How many episodes were pushed out of the window before a `drain` took them."""
        return count.total(self._lost + self._overflow, -1)

    @property
    def _drainable(self) -> jax.Array:
        waiting = self._undrained
        fitting = jnp.minimum(waiting._low, self.capacity)
        return jnp.where(waiting._high > 0, self.capacity, fitting).astype(jnp.int32)

    @property
    def _overflow(self) -> Count:
        waiting, taken = self._undrained, self._drainable.astype(jnp.uint32)
        return Count(
            waiting._high - (waiting._low < taken).astype(jnp.uint32), waiting._low - taken
        )

    @property
    def _drained(self) -> jax.Array:
        """The episodes that drains have dealt with, modulo 2**32."""
        return self._episodes._low - self._undrained._low

    def _without_overflow(self) -> "Monitor":
        """Gives up the undrained episodes that no longer fit, without counting them as lost."""
        kept = self._drainable.astype(jnp.uint32)
        waiting = Count(kept * 0, kept)  # zeros_like can drop an Explicit sharding
        return dataclasses.replace(self, _undrained=waiting)

    def _with_shards(self, shards: int) -> "Monitor":
        """Adds empty windows after a monitor's only one, which keeps any episodes it has."""

        def pad(x: jax.Array) -> jax.Array:
            axis = self._run_axes()
            extra = jnp.zeros((*x.shape[:axis], shards - 1, *x.shape[axis + 1 :]), x.dtype)
            return jnp.concatenate([x, extra], axis)

        names = ("_recent", "_episodes", "_undrained", "_lost")
        return dataclasses.replace(self, **{n: jax.tree.map(pad, getattr(self, n)) for n in names})

    def _run_axes(self) -> int:
        return len(self._ticks.shape)

    def _settings(self) -> dict[str, Any]:
        return {
            "num_envs": self.num_envs,
            "capacity": self.capacity,
            "per_env": 0 if self._per_env is None else self._per_env.rows.length.shape[-1],
            "shards": self._episodes.shape[-1],
        }

    def _faults(self) -> dict[str, Any]:
        return {
            "episodes were lost between drains. Drain more often, or raise capacity.": self._lost
        }

    def _fill(self) -> tuple[Any, int]:
        return self._recent.size, self.capacity

    def _contents(self) -> dict[str, PyTree]:
        return {
            "running_return": self._return,
            "running_length": self._length,
            "recent": self._recent.rows,
            "per_env": self._per_env and self._per_env.rows,
        }


def init(
    *,
    num_envs: int | None = None,
    capacity: int = 1024,
    per_env: int = 0,
    example: Transition | None = None,
    shards: int = 1,
) -> Monitor:
    """Returns a monitor that has seen nothing.

    Args:
        num_envs: The number of environments, or None for steps with no environment axis.
        capacity: How many finished episodes to keep, for `summary`, `recent` and `drain`.
        per_env: How many finished episodes to keep for each environment, for `per_env`.
        example: One step, if rewards have trailing axes or `info` is to be kept. Each episode
            keeps the `example.info` entries of its last step.
        shards: Keeps a window for each of this many equal groups of environments, so that the
            monitor can be split over as many devices. `sharding.create` sets it for you.

    Example:
        >>> from jaxroll import Transition, monitor
        >>> step = Transition(None, None, 10.0, terminated=False, truncated=True, next_obs=None)
        >>> summary = monitor.summary(monitor.add(monitor.add(monitor.init(), step), step))
        >>> float(summary["return_mean"]), int(summary["episodes"])
        (10.0, 2)
    """
    size = 1 if num_envs is None else checks.size("num_envs", num_envs)
    if size % checks.size("shards", shards):
        raise ValueError(f"shards={shards} does not divide num_envs={num_envs}.")
    reward, info = jnp.zeros(()), None
    if example is not None:
        spec = transition.example_spec(example)
        checks.instance("example.reward", spec.reward, jax.ShapeDtypeStruct, _ONE_ARRAY)
        reward, info = trees.zeros(spec.reward), spec.info
        reward = reward.astype(trees.wide_float(reward))
    per_env = checks.size("per_env", per_env, minimum=0)
    return Monitor(
        trees.zeros(reward, (size,)),
        jnp.zeros(size, jnp.int32),
        jnp.full((size, *reward.shape), jnp.nan, reward.dtype),
        _window.empty(reward, info, size, per_env) if per_env else None,
        _window.empty(reward, info, shards, checks.size("capacity", capacity)),
        count.zeros((shards,)),
        count.zeros((shards,)),
        count.zeros((shards,)),
        count.zeros(),
        num_envs is not None,
    )


def _stored(mon: Monitor) -> Transition:
    unread: Any = None
    return Transition(None, None, mon._return, unread, unread, None, info=mon._recent.rows.info)


@storing(Monitor, _stored)
def add(mon: Monitor, step: Transition) -> Monitor:
    """Records one time step `[N, ...]`."""
    return _record(mon, "step", step, ())


@storing(Monitor, _stored)
def extend(mon: Monitor, steps: Transition) -> Monitor:
    """Records a whole rollout `[T, N, ...]`, as `T` calls of `add` would."""
    shape = transition.batch_shape("steps", steps, (1 + len(env_shape(mon)),))
    return _record(mon, "steps", steps, shape[:1]) if shape[0] else mon


@jit()
def abandon(mon: Monitor, mask: jax.Array) -> Monitor:
    """Forgets the episodes in progress where `mask` `[N]` is true, as after an early reset.

    They leave no record. Their steps stay in the total.
    """
    going_on = ~checks.flags("mask", mask, env_shape(mon)).reshape(-1)
    running, length = trees.keep(going_on, (mon._return, mon._length))
    return dataclasses.replace(mon, _return=running, _length=length)


def env_shape(mon: Monitor) -> tuple[int, ...]:
    """Checks that `mon` is one monitor, and returns the leading axes of a step."""
    checks.instance("mon", mon, Monitor)
    if mon._ticks.shape:
        raise ValueError("This monitor is a batch of monitors: use it under jax.vmap.")
    return mon._length.shape if mon._batched else ()


_ONE_ARRAY = "Stack agents or objectives on a trailing axis."


def _record(mon: Monitor, name: str, steps: Transition, time: tuple[int, ...]) -> Monitor:
    axes = time + env_shape(mon)
    checks.instance(name, steps, Transition)
    checks.instance(f"{name}.reward", steps.reward, jax.Array, _ONE_ARRAY)
    terminated = checks.flags(f"{name}.terminated", steps.terminated, axes)
    done = terminated | checks.flags(f"{name}.truncated", steps.truncated, axes)
    if steps.reward.ndim > len(axes) and mon._return.ndim == 1:
        raise ValueError(
            f"{name}.reward: expected shape {axes}, got {steps.reward.shape}. For rewards with "
            "trailing axes, give monitor.init an example."
        )
    reward = jax.lax.stop_gradient(steps.reward).astype(mon._return.dtype)
    reward = checks.conform(f"{name}.reward", reward, checks.spec(mon._return, skip=1), axes)
    kept = checks.spec(mon._recent.rows.info, skip=2)
    info = checks.conform(f"{name}.info", _chosen(steps.info, kept), kept, axes)
    grid = (time[0] if time else 1, len(mon._length))
    reward, done, terminated, info = jax.tree.map(
        lambda x: x.reshape(grid + x.shape[len(axes) :]), (reward, done, terminated, info)
    )

    running, (returns, lengths) = recurrence.running(
        (mon._return, mon._length), (reward, jnp.ones_like(done, jnp.int32)), done
    )
    values = (returns, lengths, ~terminated, info)
    finished = jnp.where(trees.align(done, returns.ndim), returns, jnp.nan)
    ended = done.reshape(grid[0], *mon._episodes.shape, -1).sum((0, 2), dtype=jnp.uint32)
    return dataclasses.replace(
        mon,
        _return=running[0],
        _length=running[1],
        _best=jnp.fmax(mon._best, jnp.nanmax(finished, 0)),
        _per_env=mon._per_env and _window.push(mon._per_env, values, done, mon._ticks),
        _recent=_window.push(mon._recent, values, done, mon._ticks),
        _episodes=mon._episodes + ended,
        _undrained=mon._undrained + ended,
        _ticks=mon._ticks + grid[0],
    )


def _chosen(info: PyTree, kept: PyTree) -> PyTree:
    """Leaves out the entries of `info` that the monitor does not keep."""
    if isinstance(kept, Mapping) and isinstance(info, Mapping):
        return {key: _chosen(info[key], kept[key]) for key in kept if key in info}
    return info if jax.tree.leaves(kept) else kept
