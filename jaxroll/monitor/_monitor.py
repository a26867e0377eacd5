"""The monitor's state, and writing to it."""

from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxroll import transition
from jaxroll._core import checks, count, records, recurrence, state, trees
from jaxroll._core.count import Count
from jaxroll._core.jit import jit
from jaxroll._core.trees import PyTree
from jaxroll.monitor import _reduce, _window
from jaxroll.monitor._reduce import RunningInfo
from jaxroll.monitor._window import Windows
from jaxroll.transition import Transition

_ONE_ARRAY = "Stack agents or objectives on a trailing axis."
_LOST = "episodes were lost between drains. Drain more often, or raise capacity."
_WRAPPED = "environments had a sum of integer info values overflow. Report them as floats."


class Monitor(state.State):
    """Running returns and lengths, and the episodes that finished last."""

    _return: jax.Array = state.field(env_axis=0)
    _length: jax.Array = state.field(env_axis=0)
    _best: jax.Array = state.field(env_axis=0)
    _per_env: Windows | None = state.field(env_axis=0)
    # These have one entry per shard, so that no device needs another's episodes.
    _recent: Windows = state.field(env_axis=0)
    _episodes: Count = state.field(env_axis=0)
    _undrained: Count = state.field(env_axis=0)
    _lost: Count = state.field(env_axis=0)
    _time_steps: Count
    # False with `num_envs=None`. The arrays then have an environment axis of size one.
    _batched: bool = state.field(static=True)
    _info: RunningInfo | None = state.field(env_axis=0, default=None)
    _logged_return: str | int | None = state.field(static=True, default=None)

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
        return self._return if self._batched else self._return.squeeze(self._run_axes())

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
        """The undrained episodes that are still kept, on each shard."""
        high, low = count.words(self._undrained)
        fitting = jnp.minimum(low, self.capacity)
        return jnp.where(high > 0, self.capacity, fitting).astype(jnp.int32)

    @property
    def _overflow(self) -> Count:
        """The undrained episodes that newer ones have overwritten, on each shard."""
        (high, low), kept = count.words(self._undrained), self._drainable.astype(jnp.uint32)
        return Count(high - (low < kept).astype(jnp.uint32), low - kept)

    def _end_episodes(self) -> "Monitor":
        return abandon(self, jnp.ones(env_shape(self), bool))

    def _for_devices(self, devices: int) -> "Monitor":
        """Turns one shard into one for each device. The first keeps the episodes so far."""
        if not self.num_envs or self.num_envs % devices or self._episodes.shape[-1] > 1:
            return self

        def pad(x: jax.Array) -> jax.Array:
            axis = self._run_axes()
            extra = jnp.zeros((*x.shape[:axis], devices - 1, *x.shape[axis + 1 :]), x.dtype)
            return jnp.concatenate([x, extra], axis)

        names = ("_recent", "_episodes", "_undrained", "_lost")
        return self.replace(**{n: jax.tree.map(pad, getattr(self, n)) for n in names})

    def _split_problem(self, devices: int) -> str | None:
        shards = self._episodes.shape[-1]
        if self.num_envs and self.num_envs % devices == 0 and shards % devices:
            return (
                f"shards={shards} does not divide among {devices} devices. Make it with "
                "sharding.create and without shards=."
            )
        return super()._split_problem(devices)

    def _run_axes(self) -> int:
        return len(self._time_steps.shape)

    def _settings(self) -> dict[str, Any]:
        chosen = {
            "reduce": self._info and self._info.named_rules(),
            "logged_return": self._logged_return,
        }
        return {
            "num_envs": self.num_envs,
            "capacity": self.capacity,
            "per_env": 0 if self._per_env is None else self._per_env.rows.length.shape[-1],
            "shards": self._episodes.shape[-1],
            **{name: value for name, value in chosen.items() if value is not None},
        }

    def _stored(self) -> dict[str, PyTree]:
        info = self._info and {"running_info": self._info.values, "wrapped": self._info.wrapped}
        return {
            "running_return": self._return,
            "running_length": self._length,
            "best_return": self._best,
            "recent": _window.stored(self._recent),
            "per_env": self._per_env and _window.stored(self._per_env),
            "episodes": self._episodes,
            "undrained": self._undrained,
            "lost": self._lost,
            "time": self._time_steps,
            **(info or {}),
        }

    def faults(self) -> dict[str, Any]:
        """See `State.faults`."""
        return {_LOST: self._lost} | ({_WRAPPED: self._info.wrapped} if self._info else {})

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
    reduce: str | Mapping[str, Any] | None = None,
    logged_return: str | int | None = None,
) -> Monitor:
    """Returns a monitor that has seen nothing.

    Args:
        num_envs: The number of environments, or None for steps with no environment axis.
        capacity: How many finished episodes to keep, for `summary`, `recent` and `drain`.
        per_env: How many finished episodes to keep for each environment, for `per_env`.
        example: One step, if rewards have trailing axes or `info` is to be kept. Each episode
            keeps the entries of `example.info`.
        shards: Keeps a window for each of this many equal groups of environments, so that the
            monitor can be split over as many devices. `sharding.create` sets it for you.
        reduce: What an episode keeps of an info value: its `"sum"`, its `"max"` or, by default,
            its `"last"`. A dict gives rules by name, as in `{"success": "max", "cost": "sum"}`,
            and may be nested. A rule covers all the values below its name.
        logged_return: For rewards with trailing axes, the one return that `summary`, logs and
            plots show: the agents' `"sum"`, their `"mean"`, or one agent's, by its index. By
            default `summary` is per agent, and the others show the sum.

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
    running_info, info = _reduce.init(reduce, info, size)
    logged_return = records.check_logged_return(logged_return, reward.shape)
    best_shape = reward.shape if logged_return is None else ()
    return Monitor(
        trees.zeros(reward, (size,)),
        jnp.zeros(size, jnp.int32),
        jnp.full((size, *best_shape), jnp.nan, reward.dtype),
        _window.empty(reward, info, size, per_env) if per_env else None,
        _window.empty(reward, info, shards, checks.size("capacity", capacity)),
        count.zeros((shards,)),
        count.zeros((shards,)),
        count.zeros((shards,)),
        count.zeros(),
        num_envs is not None,
        running_info,
        logged_return,
    )


def _stored_dtypes(mon: Monitor) -> Transition:
    unused: Any = None
    return Transition(None, None, mon._return, unused, unused, None, info=mon._recent.rows.info)


@jit(stores=(Monitor, _stored_dtypes))
def add(mon: Monitor, step: Transition, *, mask: jax.Array | None = None) -> Monitor:
    """Records one time step `[N, ...]`.

    Args:
        mon: The monitor.
        step: With the raw reward. Only that, the flags and the kept `info` are read.
        mask: `[N]`, false for steps that belong to no episode, such as padding. They still count
            in the total of steps.
    """
    return _record(mon, "step", step, (), mask)


@jit(stores=(Monitor, _stored_dtypes))
def extend(mon: Monitor, steps: Transition, *, mask: jax.Array | None = None) -> Monitor:
    """Records a whole rollout `[T, N, ...]`, as `T` calls of `add` would."""
    shape = transition.batch_shape("steps", steps, (1 + len(env_shape(mon)),))
    return _record(mon, "steps", steps, shape[:1], mask) if shape[0] else mon


@jit()
def abandon(mon: Monitor, mask: ArrayLike | None) -> Monitor:
    """Forgets the episodes in progress where `mask` `[N]` is true, as after an early reset.

    They leave no record. Their steps stay in the total. One bool, or None, stands for all.
    """
    continuing = ~checks.mask(mask, env_shape(mon)).reshape(-1)
    running, length = trees.keep(continuing, (mon._return, mon._length))
    info = mon._info and mon._info.restart(~continuing)
    return mon.replace(_return=running, _length=length, _info=info)


@jit()
def clear(
    mon: Monitor, *, recent: bool | jax.Array = True, per_env: bool | jax.Array = True
) -> Monitor:
    """Empties the windows, so that they show only the episodes that finish from now on.

    Running episodes, the totals and `return_best` stay, and `drain` still gives every episode.

    Args:
        mon: The monitor.
        recent: Empties the window that `summary` and `recent` read. It may be traced.
        per_env: Empties the windows that `per_env` reads: all, or with `[N]` bools, some.

    Example:
        >>> from jaxroll import Transition, monitor
        >>> step = Transition(None, None, 10.0, terminated=True, truncated=False, next_obs=None)
        >>> mon = monitor.clear(monitor.add(monitor.init(), step))
        >>> summary = monitor.summary(monitor.add(mon, step.replace(reward=2.0)))
        >>> float(summary["return_mean"]), int(summary["episodes"])
        (2.0, 2)
    """
    chosen = checks.mask(per_env, env_shape(mon), "per_env")
    all_recent = checks.flags("recent", recent, ())
    return mon.replace(
        _recent=_window.clear(mon._recent, all_recent),
        _per_env=mon._per_env and _window.clear(mon._per_env, chosen),
    )


def env_shape(mon: Monitor) -> tuple[int, ...]:
    """Checks that `mon` is one monitor, and returns the leading axes of a step."""
    checks.instance("mon", mon, Monitor)
    state.check_single("mon", mon)
    return mon._length.shape if mon._batched else ()


def _record(
    mon: Monitor, name: str, steps: Transition, time: tuple[int, ...], mask: jax.Array | None
) -> Monitor:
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
    info = _select_info(steps.info, kept)
    info = mon._info.count_bools(info, kept) if mon._info else info
    info = checks.conform(f"{name}.info", info, kept, axes)
    mask = None if mask is None else checks.flags("mask", mask, axes)
    num_steps, num_envs = time[0] if time else 1, len(mon._length)
    reward, done, terminated, info, mask = jax.tree.map(
        lambda x: x.reshape(num_steps, num_envs, *x.shape[len(axes) :]),
        (reward, done, terminated, info, mask),
    )

    gains = reward, jnp.ones_like(done, jnp.int32)
    if mask is not None:
        gains, done = trees.keep(mask, gains), done & mask
    running, (returns, lengths) = recurrence.running((mon._return, mon._length), gains, done)
    running_info, info = mon._info.extend(info, done, mask) if mon._info else (None, info)
    values = (returns, lengths, ~terminated, info)
    chex.assert_tree_shape_prefix(values, (num_steps, num_envs))
    if mon._logged_return is not None:
        returns = records.single_return(returns, 2, mon._logged_return)
    finished = jnp.where(trees.align(done, returns.ndim), returns, jnp.nan)
    recent, ended = _window.push(mon._recent, values, done, mon._time_steps)
    return mon.replace(
        _return=running[0],
        _length=running[1],
        _info=running_info,
        _best=jnp.fmax(mon._best, jnp.nanmax(finished, 0)),
        _per_env=mon._per_env and _window.push(mon._per_env, values, done, mon._time_steps)[0],
        _recent=recent,
        _episodes=mon._episodes + ended,
        _undrained=mon._undrained + ended,
        _time_steps=mon._time_steps + num_steps,
    )


def _select_info(info: PyTree, kept: PyTree) -> PyTree:
    """Leaves out the entries of `info` that the monitor does not keep."""
    if isinstance(kept, Mapping) and isinstance(info, Mapping):
        return {key: _select_info(info[key], kept[key]) for key in kept if key in info}
    return info if jax.tree.leaves(kept) else kept
