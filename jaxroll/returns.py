"""Return and advantage estimators that are exact at episode boundaries.

All take time-major arrays. `reward` and the values share one shape `[T, ...]`, and the flags and
`log_ratio` have its leading axes, so rewards may have trailing axes for agents or objectives.
`next_value[t]` is the value of step `t`'s true successor, `V(next_obs[t])`. It is ignored where
`terminated`, and is the bootstrap where `truncated` and at the last step. Nothing crosses an
episode's end, not even NaN. Results are float32 or wider, and carry no gradient unless
`stop_gradient=False`.

Below, `g[t]` is `gamma`, or 0 where `terminated`, and a term in `t + 1` is dropped at an episode's
end and at the last step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxroll._core import checks, recurrence, trees
from jaxroll._core.jit import jit
from jaxroll._core.recurrence import Backup, backward, shift, times

__all__ = ["discounted", "gae", "lambda_returns", "n_step", "retrace", "vtrace"]


@jit("stop_gradient")
def gae(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    *,
    gamma: ArrayLike,
    lam: ArrayLike,
    stop_gradient: bool = True,
) -> jax.Array:
    """Generalized advantage estimation.

    `A[t] = reward[t] + g[t] * next_value[t] - value[t] + gamma * lam * A[t + 1]`

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxroll import returns
        >>> reward, value, next_value = jnp.ones(2), jnp.zeros(2), jnp.full(2, 10.0)
        >>> terminated, truncated = jnp.array([False, True]), jnp.array([True, False])
        >>> returns.gae(reward, value, next_value, terminated, truncated, gamma=0.9, lam=0.95)
        Array([10.,  1.], dtype=float32)
    """
    x = _prepare(reward, next_value, terminated, truncated, gamma, stop_gradient, value)
    return backward(Backup(x.one_step - x.value, x.gamma * x.scalar("lam", lam), x.cut))


@jit("stop_gradient")
def lambda_returns(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    *,
    gamma: ArrayLike,
    lam: ArrayLike,
    stop_gradient: bool = True,
) -> jax.Array:
    """Lambda returns. With `next_value = max Q` they are Peng's Q(lambda) targets.

    `G[t] = reward[t] + g[t] * next_value[t] + gamma * lam * (G[t + 1] - next_value[t])`
    """
    x = _prepare(reward, next_value, terminated, truncated, gamma, stop_gradient)
    lam = x.scalar("lam", lam)
    own = x.reward + times(x.gamma * jnp.where(x.cut, 1, 1 - lam), x.next_value)
    return backward(Backup(own, x.gamma * lam, x.cut))


@jit("stop_gradient")
def discounted(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    *,
    gamma: ArrayLike,
    stop_gradient: bool = True,
) -> jax.Array:
    """Discounted returns, bootstrapped only where `truncated` and at the last step.

    `G[t] = reward[t] + gamma * G[t + 1]`, or there `reward[t] + g[t] * next_value[t]`.
    Pass zeros as `next_value` for plain Monte Carlo returns.
    """
    x = _prepare(reward, next_value, terminated, truncated, gamma, stop_gradient)
    return backward(Backup(x.reward_and_bootstrap, x.gamma, x.cut))


@jit("n", "stop_gradient")
def n_step(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    *,
    gamma: ArrayLike,
    n: int,
    stop_gradient: bool = True,
) -> jax.Array:
    """N-step returns, over fewer steps where the episode or the data ends sooner.

    `G[n][t] = reward[t] + gamma * G[n - 1][t + 1]`, from
    `G[1][t] = reward[t] + g[t] * next_value[t]`.
    """
    x = _prepare(reward, next_value, terminated, truncated, gamma, stop_gradient)
    deeper = min(checks.size("n", n), len(x.reward)) - 1
    return recurrence.repeat(Backup(x.reward_and_bootstrap, x.gamma, x.cut), deeper, x.one_step)


@jit("stop_gradient")
def vtrace(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    log_ratio: jax.Array,
    *,
    gamma: ArrayLike,
    lam: ArrayLike = 1.0,
    clip_rho: ArrayLike = 1.0,
    clip_c: ArrayLike = 1.0,
    clip_pg_rho: ArrayLike = 1.0,
    stop_gradient: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """V-trace value targets and policy-gradient advantages.

    With `rho = exp(log_ratio)`, the target policy's probability of the action over the behaviour
    policy's, and `d[t] = reward[t] + g[t] * next_value[t] - value[t]`:

    - `e[t] = min(clip_rho, rho[t]) * d[t] + gamma * lam * min(clip_c, rho[t]) * e[t + 1]`
    - `target[t] = value[t] + e[t]`
    - `advantage[t] = min(clip_pg_rho, rho[t]) * (d[t] + gamma * lam * e[t + 1])`
    """
    x = _prepare(reward, next_value, terminated, truncated, gamma, stop_gradient, value, log_ratio)
    delta, decay = x.one_step - x.value, x.gamma * x.scalar("lam", lam)
    rho, c = x.ratio(x.scalar("clip_rho", clip_rho)), x.ratio(x.scalar("clip_c", clip_c))
    error = backward(Backup(times(rho, delta), times(decay, c), x.cut))
    advantage = Backup(delta, decay, x.cut).of(shift(error))
    return x.value + error, times(x.ratio(x.scalar("clip_pg_rho", clip_pg_rho)), advantage)


@jit("stop_gradient")
def retrace(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    log_ratio: jax.Array,
    *,
    gamma: ArrayLike,
    lam: ArrayLike = 1.0,
    stop_gradient: bool = True,
) -> jax.Array:
    """Retrace targets for action values.

    `value[t]` is `Q(obs[t], action[t])`, and `next_value[t]` the mean of `Q(next_obs[t], .)` under
    the target policy. With `c[t] = lam * min(1, exp(log_ratio[t]))`:

    `G[t] = reward[t] + g[t] * next_value[t] + gamma * c[t + 1] * (G[t + 1] - value[t + 1])`
    """
    x = _prepare(reward, next_value, terminated, truncated, gamma, stop_gradient, value, log_ratio)
    x = x._replace(log_ratio=jnp.where(x.cut, 0, shift(x.log_ratio)))
    decay = times(x.gamma * x.scalar("lam", lam), x.ratio(1.0))
    own = Backup(x.one_step, -decay, x.cut).of(shift(x.value))
    return backward(Backup(own, decay, x.cut))


class _Inputs(NamedTuple):
    """Checked arguments in one dtype. `cut` and `log_ratio` have the rank of `reward`."""

    reward: jax.Array
    value: jax.Array
    next_value: jax.Array  # zero where terminated
    cut: jax.Array  # an episode ends here, or the data does
    log_ratio: jax.Array
    gamma: jax.Array
    stop_gradient: bool

    @property
    def one_step(self) -> jax.Array:
        return self.reward + times(self.gamma, self.next_value)

    @property
    def reward_and_bootstrap(self) -> jax.Array:
        return self.reward + times(self.gamma, jnp.where(self.cut, self.next_value, 0))

    def scalar(self, name: str, value: ArrayLike) -> jax.Array:
        result = checks.scalar(name, value, self.reward.dtype)
        return jax.lax.stop_gradient(result) if self.stop_gradient else result

    def ratio(self, clip: ArrayLike) -> jax.Array:
        unknown = jnp.isnan(self.log_ratio)
        ratio = jnp.exp(jnp.minimum(jnp.where(unknown, 0, self.log_ratio), jnp.log(clip)))
        return jnp.where(unknown, jnp.nan, ratio)


def _prepare(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: ArrayLike,
    stop_gradient: bool,
    value: jax.Array | None = None,
    log_ratio: jax.Array | None = None,
) -> _Inputs:
    checks.instance("reward", reward, jax.Array)
    shape = reward.shape
    if not shape or not shape[0]:
        raise ValueError(f"reward: expected a time axis of one step or more, got shape {shape}.")
    value = jnp.zeros_like(reward) if value is None else value
    log_ratio = jnp.zeros(shape[:1], jnp.float32) if log_ratio is None else log_ratio
    for name, x in (("value", value), ("next_value", next_value)):
        if jnp.shape(x) != shape:
            raise ValueError(f"{name}: expected reward's shape {shape}, got {jnp.shape(x)}.")
    flag_shape = shape[: max(1, jnp.ndim(terminated))]
    ended = trees.align(checks.flags("terminated", terminated, flag_shape), len(shape))
    cut = ended | trees.align(checks.flags("truncated", truncated, flag_shape), len(shape))
    if not log_ratio.ndim or log_ratio.shape != shape[: log_ratio.ndim]:
        raise ValueError(f"log_ratio: expected leading axes of {shape}, got {log_ratio.shape}.")
    dtype = trees.wide_float(reward, value, next_value, log_ratio)
    floats = [x.astype(dtype) for x in (reward, value, next_value, log_ratio)]
    floats.append(checks.scalar("gamma", gamma, dtype))
    reward, value, next_value, ratio, discount = (
        jax.lax.stop_gradient(floats) if stop_gradient else floats
    )
    last = trees.align(jnp.arange(shape[0]) == shape[0] - 1, len(shape))
    next_value, ratio = jnp.where(ended, 0, next_value), trees.align(ratio, len(shape))
    return _Inputs(reward, value, next_value, cut | last, ratio, discount, stop_gradient)
