"""Return and advantage estimators that are exact at episode boundaries.

All take time-major arrays. `reward` and the values share one shape `[T, ...]`, and the flags and
`log_ratio` have its leading axes, so rewards may have trailing axes for agents or objectives.
`next_value[t]` is the value of step `t`'s true successor. It is ignored where `terminated`, and is
the bootstrap where `truncated` and at the last step. Nothing crosses an episode's end, not even
NaN. Results are float32 or wider. For `[T, N, A]` rewards, each flag is `[T, N]` or `[T, N, A]`.

`gamma` and `lam` are scalars, or have as many axes as `reward`, each of the same size or 1. For
`[T, N, H]` rewards, `[T, N, 1]` is a number for each step and `[1, 1, H]` one for each head.
`gamma[t]` discounts all that follows step `t`. It may be negative, as for two players who take
turns. `lam[t]` weighs going on into step `t + 1` against bootstrapping from `next_value[t]`.

In the equations, `gamma` and `lam` are those of step `t`. `next_value[t]` is 0 where `terminated`,
and a term with `t + 1` in it is dropped at an episode's end and at the last step.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import checks, trees
from jaxroll._core.jit import jit
from jaxroll._math.recurrence import Backup, backward, repeat, shift, times

__all__ = ["discounted", "gae", "lambda_returns", "n_step", "retrace", "vtrace"]

_BY_STEP = ("gamma", "lam")


@jit("stop_gradient")
def gae(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    *,
    gamma: chex.Numeric,
    lam: chex.Numeric,
    stop_gradient: bool = True,
) -> jax.Array:
    """Generalized advantage estimation.

    `A[t] = reward[t] + gamma * next_value[t] - value[t] + gamma * lam * A[t + 1]`

    Schulman et al., [High-Dimensional Continuous Control Using Generalized Advantage
    Estimation](https://arxiv.org/abs/1506.02438).

    Args:
        reward: `[T, ...]`.
        value: `V(obs)`.
        next_value: `V(next_obs)`.
        terminated: The task ended, so nothing is bootstrapped.
        truncated: The episode was cut short.
        gamma: The discount, a scalar or an array: see the module's description.
        lam: From 0, the one-step TD error, to 1, the whole return less `value`. Like `gamma`, it
            may be an array.
        stop_gradient: The result carries no gradient.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxroll import returns
        >>> reward, value, next_value = jnp.ones(2), jnp.zeros(2), jnp.full(2, 10.0)
        >>> terminated, truncated = jnp.array([False, True]), jnp.array([True, False])
        >>> returns.gae(reward, value, next_value, terminated, truncated, gamma=0.9, lam=0.95)
        Array([10.,  1.], dtype=float32)
    """
    reward, value, next_value, gamma, lam = _floats(
        stop_gradient, reward, value=value, next_value=next_value, gamma=gamma, lam=lam
    )
    next_value, gamma, cut = _episode_ends(next_value, gamma, terminated, truncated)
    td_error = reward + times(gamma, next_value) - value
    return backward(Backup(td_error, times(gamma, _within(lam, cut)), cut))


@jit("stop_gradient")
def lambda_returns(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    *,
    gamma: chex.Numeric,
    lam: chex.Numeric,
    stop_gradient: bool = True,
) -> jax.Array:
    """Lambda returns.

    `G[t] = reward[t] + gamma * next_value[t] + gamma * lam * (G[t + 1] - next_value[t])`

    Sutton and Barto, Reinforcement Learning: An Introduction, on eligibility traces.

    Args:
        reward: `[T, ...]`.
        next_value: `V(next_obs)`, or `max Q(next_obs, .)` for Peng's Q(lambda) targets.
        terminated: The task ended, so nothing is bootstrapped.
        truncated: The episode was cut short.
        gamma: The discount, a scalar or an array: see the module's description.
        lam: From 0, the one-step TD target, to 1, the discounted return. Like `gamma`, it may be
            an array: for Watkins's Q(lambda), 0 where the next step's action is not greedy.
        stop_gradient: The result carries no gradient.
    """
    reward, next_value, gamma, lam = _floats(
        stop_gradient, reward, next_value=next_value, gamma=gamma, lam=lam
    )
    next_value, gamma, cut = _episode_ends(next_value, gamma, terminated, truncated)
    bootstrap = times(times(gamma, jnp.where(cut, 1, 1 - lam)), next_value)
    return backward(Backup(reward + bootstrap, times(gamma, _within(lam, cut)), cut))


@jit("stop_gradient")
def discounted(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    *,
    gamma: chex.Numeric,
    stop_gradient: bool = True,
) -> jax.Array:
    """Discounted returns, bootstrapped only where `truncated` and at the last step.

    `G[t] = reward[t] + gamma * G[t + 1]`, or there `reward[t] + gamma * next_value[t]`.

    Sutton and Barto, Reinforcement Learning: An Introduction, on Monte Carlo methods.

    Args:
        reward: `[T, ...]`.
        next_value: `V(next_obs)`, or zeros for plain Monte Carlo returns.
        terminated: The task ended, so nothing is bootstrapped.
        truncated: The episode was cut short.
        gamma: The discount, a scalar or an array: see the module's description.
        stop_gradient: The result carries no gradient.
    """
    reward, next_value, gamma = _floats(stop_gradient, reward, next_value=next_value, gamma=gamma)
    next_value, gamma, cut = _episode_ends(next_value, gamma, terminated, truncated)
    bootstrap = times(gamma, jnp.where(cut, next_value, 0))
    return backward(Backup(reward + bootstrap, gamma, cut))


@jit("n", "stop_gradient")
def n_step(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    *,
    gamma: chex.Numeric,
    n: int,
    stop_gradient: bool = True,
) -> jax.Array:
    """N-step returns, over fewer steps where the episode or the data ends sooner.

    `G[n][t] = reward[t] + gamma * G[n - 1][t + 1]`, from
    `G[1][t] = reward[t] + gamma * next_value[t]`.

    Sutton and Barto, Reinforcement Learning: An Introduction, on n-step bootstrapping.

    Args:
        reward: `[T, ...]`.
        next_value: `V(next_obs)`.
        terminated: The task ended, so nothing is bootstrapped.
        truncated: The episode was cut short.
        gamma: The discount, a scalar or an array: see the module's description.
        n: How many rewards to sum before bootstrapping.
        stop_gradient: The result carries no gradient.
    """
    reward, next_value, gamma = _floats(stop_gradient, reward, next_value=next_value, gamma=gamma)
    next_value, gamma, cut = _episode_ends(next_value, gamma, terminated, truncated)
    n = min(checks.size("n", n), len(reward))
    bootstrap = times(gamma, jnp.where(cut, next_value, 0))
    return repeat(Backup(reward + bootstrap, gamma, cut), n - 1, reward + times(gamma, next_value))


@jit("stop_gradient")
def vtrace(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    log_ratio: jax.Array,
    *,
    gamma: chex.Numeric,
    lam: chex.Numeric = 1.0,
    clip_rho: chex.Numeric = 1.0,
    clip_c: chex.Numeric = 1.0,
    clip_pg_rho: chex.Numeric = 1.0,
    stop_gradient: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """V-trace value targets and policy-gradient advantages.

    With `rho = exp(log_ratio)` and `d[t] = reward[t] + gamma * next_value[t] - value[t]`:

    - `e[t] = min(clip_rho, rho[t]) * d[t] + gamma * lam * min(clip_c, rho[t]) * e[t + 1]`
    - `target[t] = value[t] + e[t]`
    - `advantage[t] = min(clip_pg_rho, rho[t]) * (d[t] + gamma * lam * e[t + 1])`

    Espeholt et al., [IMPALA: Scalable Distributed Deep-RL with Importance Weighted Actor-Learner
    Architectures](https://arxiv.org/abs/1802.01561).

    Args:
        reward: `[T, ...]`.
        value: `V(obs)`.
        next_value: `V(next_obs)`.
        terminated: The task ended, so nothing is bootstrapped.
        truncated: The episode was cut short.
        log_ratio: The action's log-probability under the target policy, less that under the
            behaviour policy.
        gamma: The discount, a scalar or an array: see the module's description.
        lam: Shortens the trace, as in GAE. Like `gamma`, it may be an array.
        clip_rho: The largest importance weight of a TD error.
        clip_c: The largest importance weight in the trace.
        clip_pg_rho: The largest importance weight of an advantage.
        stop_gradient: The results carry no gradient.

    Returns:
        `(target, advantage)`.
    """
    arrays = {"value": value, "next_value": next_value, "log_ratio": log_ratio}
    limits = {"clip_rho": clip_rho, "clip_c": clip_c, "clip_pg_rho": clip_pg_rho}
    reward, value, next_value, log_ratio, gamma, lam, *clips = _floats(
        stop_gradient, reward, **arrays, gamma=gamma, lam=lam, **limits
    )
    next_value, gamma, cut = _episode_ends(next_value, gamma, terminated, truncated)
    rho, c, pg_rho = (_clipped_ratio(log_ratio, clip) for clip in clips)
    td_error = reward + times(gamma, next_value) - value
    decay = times(gamma, _within(lam, cut))
    error = backward(Backup(times(rho, td_error), times(decay, c), cut))
    advantage = Backup(td_error, decay, cut).of(shift(error))
    return value + error, times(pg_rho, advantage)


@jit("stop_gradient")
def retrace(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    log_ratio: jax.Array,
    *,
    gamma: chex.Numeric,
    lam: chex.Numeric = 1.0,
    stop_gradient: bool = True,
) -> jax.Array:
    """Retrace targets for action values.

    With `c[t] = min(1, exp(log_ratio[t]))`:

    `G[t] = reward[t] + gamma * next_value[t] + gamma * lam * c[t + 1] * (G[t + 1] - value[t + 1])`

    Munos et al., [Safe and Efficient Off-Policy Reinforcement
    Learning](https://arxiv.org/abs/1606.02647).

    Args:
        reward: `[T, ...]`.
        value: `Q(obs, action)`.
        next_value: The mean of `Q(next_obs, .)` under the target policy.
        terminated: The task ended, so nothing is bootstrapped.
        truncated: The episode was cut short.
        log_ratio: The action's log-probability under the target policy, less that under the
            behaviour policy.
        gamma: The discount, a scalar or an array: see the module's description.
        lam: Shortens the trace. Like `gamma`, it may be an array.
        stop_gradient: The result carries no gradient.
    """
    arrays = {"value": value, "next_value": next_value, "log_ratio": log_ratio}
    reward, value, next_value, log_ratio, gamma, lam = _floats(
        stop_gradient, reward, **arrays, gamma=gamma, lam=lam
    )
    next_value, gamma, cut = _episode_ends(next_value, gamma, terminated, truncated)
    c = _clipped_ratio(jnp.where(cut, 0, shift(log_ratio)), 1.0)
    decay = times(times(gamma, _within(lam, cut)), c)
    own = Backup(reward + times(gamma, next_value), -decay, cut).of(shift(value))
    return backward(Backup(own, decay, cut))


def _floats(stop_gradient: bool, reward: jax.Array, **named: Any) -> list[Any]:
    """Checks the arrays and then the hyperparameters, and returns them in one float dtype."""
    checks.instance("reward", reward, jax.Array)
    shape = reward.shape
    if not shape or not shape[0]:
        raise ValueError(f"reward: expected a time axis of one step or more, got shape {shape}.")
    arrays = {name: named[name] for name in ("value", "next_value", "log_ratio") if name in named}
    for name, x in arrays.items():
        got = jnp.shape(x)
        is_value = name != "log_ratio"
        if got != (shape if is_value else shape[: max(1, len(got))]):
            wanted = "reward's shape" if is_value else "leading axes of"
            hint = checks.swap_hint(got, shape)
            raise ValueError(f"{name}: expected {wanted} {shape}, got {got}.{hint}")
    dtype = trees.wide_float(reward, *arrays.values())
    floats = [trees.align(x.astype(dtype), len(shape)) for x in (reward, *arrays.values())]
    floats += [
        _by_step(name, x, shape, dtype) if name in _BY_STEP else checks.scalar(name, x, dtype)
        for name, x in named.items()
        if name not in arrays
    ]
    return jax.lax.stop_gradient(floats) if stop_gradient else floats


def _by_step(name: str, x: chex.Numeric, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    hint = f"For [T, N, H] rewards, write {name}[:, :, None] by step and {name}[None, None, :] "
    return checks.by_axis(name, x, shape, dtype, hint + "by head.")


def _within(lam: jax.Array, cut: jax.Array) -> jax.Array:
    """Zeroes an array of lambdas at the cuts, where no step follows and they may be anything."""
    return jnp.where(cut, 0, lam) if lam.ndim else lam


def _episode_ends(
    next_value: jax.Array, gamma: jax.Array, terminated: jax.Array, truncated: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Zeroes `next_value` and any array of discounts where `terminated`, and returns the cuts.

    A cut is where an episode or the data ends.
    """
    length = len(next_value)
    rank = next_value.ndim
    shape = next_value.shape[: max(1, jnp.ndim(terminated))]
    terminated = trees.align(checks.flags("terminated", terminated, shape), rank)
    if min(len(shape), jnp.ndim(truncated)) >= 2:  # only one of them need be per agent
        shape = next_value.shape[: jnp.ndim(truncated)]
    done = terminated | trees.align(checks.flags("truncated", truncated, shape), rank)
    last = trees.align(jnp.arange(length) == length - 1, rank)
    gamma = jnp.where(terminated, 0, gamma) if gamma.ndim else gamma
    return jnp.where(terminated, 0, next_value), gamma, done | last


def _clipped_ratio(log_ratio: jax.Array, clip: chex.Numeric) -> jax.Array:
    """`min(exp(log_ratio), clip)`, which neither overflows nor gives `clip` a NaN gradient."""
    unknown = jnp.isnan(log_ratio)
    ratio = jnp.exp(jnp.minimum(jnp.where(unknown, 0, log_ratio), jnp.log(clip)))
    return jnp.where(unknown, jnp.nan, ratio)
