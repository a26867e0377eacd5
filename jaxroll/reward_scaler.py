"""Scaling rewards by the running standard deviation of the discounted return."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxroll import _step_ids, transition
from jaxroll._core import checks, count, shards, trees
from jaxroll._core.jit import jit, scoped
from jaxroll._core.shards import AUTO
from jaxroll._core.state import State, field, newer
from jaxroll._core.trees import AxisName
from jaxroll._math import moments, recurrence, reductions
from jaxroll.transition import Transition

__all__ = ["RewardScaler", "apply", "init"]

# While returns have hardly varied, as at the first sparse reward, their deviation is far too small.
_FLOOR = 0.1


class RewardScaler(State):
    """Each environment's discounted return so far, and the statistics of all such returns."""

    _return: jax.Array = field(env_axis=0)
    _statistics: moments.Running
    _largest: jax.Array = newer(0)  # of the rewards' absolute values
    _last_id: jax.Array = newer(_step_ids.UNKNOWN, env_axis=0)
    _strays: jax.Array = newer(0, env_axis=0)
    _batched: bool = field(static=True)

    @property
    def scale(self) -> jax.Array:
        """What rewards are divided by: the returns' standard deviation, or 1 until they vary.

        It is never under a tenth of the largest reward so far.
        """
        return jnp.maximum(moments.scale(self._statistics.moments), _FLOOR * self._largest)

    def _run_axes(self) -> int:
        return len(self._statistics.count.shape)

    def _end_episodes(self) -> "RewardScaler":
        running, last_id = jax.tree.map(jnp.zeros_like, (self._return, self._last_id))
        return self.replace(_return=running, _last_id=last_id)

    def _settings(self) -> dict[str, Any]:
        return {"num_envs": self._return.shape[self._run_axes()] if self._batched else None}

    def _stored(self) -> dict[str, Any]:
        others = {"largest": self._largest, "last_id": self._last_id, "strays": self._strays}
        return {"running_return": self._return, **self._statistics.stored(), **others}

    def faults(self) -> dict[str, Any]:
        """See `State.faults`."""
        refused = "returns were NaN, inf or huge, and were left out."
        return {refused: self._statistics.refused, transition.STRAYS: self._strays}

    def _contents(self) -> dict[str, Any]:
        return {"return": self._return, **self._statistics.contents()}


@scoped
def init(*, num_envs: int | None = None, example: Transition | None = None) -> RewardScaler:
    """Returns a scaler that has seen nothing.

    Args:
        num_envs: The number of environments, or None for steps with no environment axis.
        example: One step, if rewards have trailing axes. Each element gets its own scale.
    """
    reward = checks.spec(0.0) if example is None else transition.example_spec(example).reward
    envs = () if num_envs is None else (checks.size("num_envs", num_envs),)
    return trees.made(_new, reward, envs)


def _new(reward: Any, envs: tuple[int, ...]) -> RewardScaler:
    statistics = moments.empty(reward)
    like = statistics.part("mean")
    return RewardScaler(
        _return=trees.zeros(like, envs),
        _statistics=statistics,
        _largest=trees.zeros(like),
        _last_id=jnp.zeros(envs, jnp.uint32),
        _strays=jnp.zeros(envs, jnp.uint32),
        _batched=bool(envs),
    )


@jit("axis_name")
def apply(
    state: RewardScaler,
    steps: Transition,
    *,
    gamma: chex.Numeric,
    axis_name: AxisName = AUTO,
    clip: chex.Numeric | None = None,
) -> tuple[RewardScaler, Transition]:
    """Updates the statistics with `steps`, then divides all their rewards by the new scale.

    The mean is not subtracted, which would change the task. No scaled reward exceeds 10, and all
    keep their ratios. Give a monitor the unscaled steps.

    Args:
        state: The scaler.
        steps: A rollout `[T, N, ...]` or one step `[N, ...]`.
        gamma: The discount: a scalar, or one for each head, with all the axes of the rewards. That
            is `[1, 1, H]` for a rollout's `[T, N, H]`, as in `returns`, and `[1, H]` for one step.
        axis_name: Pools the returns of every shard along this axis. `sharding.data_parallel`
            sets it.
        clip: Limits the scaled rewards to `[-clip, clip]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxroll import Transition, reward_scaler
        >>> no = jnp.zeros(2, bool)
        >>> steps = Transition(None, None, jnp.array([8.0, 8.0]), no, no, None)
        >>> state, steps = reward_scaler.apply(reward_scaler.init(), steps, gamma=0.5)
        >>> steps.reward  # the returns are 8 and 12
        Array([4., 4.], dtype=float32)
    """
    checks.instance("state", state, RewardScaler)
    rank = 1 if state._batched else 0
    dtype = state._return.dtype
    shape = transition.batch_shape("steps", steps, (rank, rank + 1))
    time = shape[: len(shape) - rank]
    checks.instance("steps.reward", steps.reward, jax.Array)
    reward = checks.conform("steps.reward", steps.reward.astype(dtype), state._return, time)
    gamma = _discount(gamma, reward, len(shape))

    ids = transition.ids_of("steps", steps, shape)
    rows = jax.lax.stop_gradient(reward), steps.done, ids
    raw, done, ids = rows if time else jax.tree.map(lambda x: x[None], rows)
    state = _update(state, raw, done, ids, gamma, axis_name)
    scaled = reward / jax.lax.broadcast_to_rank(state.scale, reward.ndim)
    if clip is not None:
        clip = checks.scalar("clip", clip, dtype)
        scaled = jnp.clip(scaled, -clip, clip)
    return state, steps.replace(reward=scaled)


def _discount(gamma: chex.Numeric, reward: jax.Array, batch_axes: int) -> jax.Array:
    """Returns `gamma` as a scalar, or in the shape of one step's reward."""
    heads = reward.shape[batch_axes:]
    shape = (1,) * batch_axes + heads
    hint = "For [T, N, H] rewards, write gamma[None, None, :] by head."
    gamma = checks.by_axis("gamma", gamma, shape, reward.dtype, hint)
    return jnp.broadcast_to(gamma, shape).reshape(heads) if gamma.ndim else gamma


def _update(
    state: RewardScaler,
    reward: jax.Array,
    done: jax.Array,
    ids: jax.Array | None,
    gamma: jax.Array,
    axis_name: AxisName,
) -> RewardScaler:
    """Takes in `[T, N]` or `[T]` steps."""
    axis_name = shards.pooled(axis_name, reward)
    first = state._return
    real = jnp.ones_like(done)
    last_id = jnp.zeros_like(state._last_id)
    if ids is not None:
        if not state._batched:
            strays = _step_ids.count_strays(state._last_id, ids, done)
            state = state.replace(_strays=count.saturating_add(state._strays, strays))
        first = trees.keep(~_step_ids.jumps(state._last_id, ids[0]), first)
        done |= _step_ids.jumps_after(ids)
        real = ids != _step_ids.PADDING
        last_id = _step_ids.last(state._last_id, ids)
    accumulate = recurrence.running
    for _ in gamma.shape:  # It takes one discount, so each head has a recurrence of its own.
        accumulate = jax.vmap(accumulate, in_axes=(-1, -1, None, -1), out_axes=-1)
    (running,), (returns,) = accumulate((first,), (reward,), done, gamma)
    if ids is not None:  # A call with only padding must not discount the running return.
        running = trees.select(real[0] | real[-1], running, first)
    seen = moments.summarize(state._statistics, returns, real, axis_name)

    size = jnp.abs(reward)
    counted = trees.align(real, size.ndim) & (size <= moments.limit(size.dtype))
    largest = jnp.where(counted, size, 0).max(tuple(range(done.ndim)))
    if axis_name is not None:
        largest = jax.lax.pmax(largest, axis_name)
    return state.replace(
        _return=running,
        _statistics=reductions.fused(moments.merge(state._statistics, seen)),
        _largest=jnp.maximum(state._largest, largest),
        _last_id=last_id,
    )
