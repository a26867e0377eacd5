"""Advantages and targets, with as few calls of the critic as exactness allows."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxroll import returns
from jaxroll._core import checks, loops, meshes, trees
from jaxroll._core.jit import jit
from jaxroll.rollout._state import Rollout, checked_shape
from jaxroll.transition import Transition


def finish(
    buf: Rollout,
    value: jax.Array,
    bootstrap: jax.Array | Callable[[Transition], jax.Array],
    *,
    gamma: ArrayLike,
    lam: ArrayLike,
) -> Rollout:
    """Computes advantages and targets with GAE. They carry no gradient.

    Args:
        buf: The rollout, full or not.
        value: `[T, N, ...]` `V(obs)`, shaped like the rewards.
        bootstrap: `V(next_obs)`, as an array like `value`, or as a function from a batch of
            Transitions `[N, ...]` to it. The function sees only truncated steps and each
            environment's last ones; elsewhere `value[t + 1]` serves. It is traced at every
            call, so it may close over parameters, and belongs inside your `jit`.
        gamma: The discount.
        lam: GAE's lambda.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxroll import Transition, rollout
        >>> step = Transition(0.0, 0, 1.0, terminated=False, truncated=True, next_obs=10.0)
        >>> buf = rollout.add(rollout.init(step, num_steps=2), step)
        >>> rollout.finish(buf, jnp.zeros(2), lambda s: s.next_obs, gamma=0.9, lam=0.95).target
        Array([10.,  0.], dtype=float32)
    """
    checked_shape(buf)
    reward = buf._steps.reward
    if not hasattr(reward, "shape"):
        raise TypeError("Rewards must be one array: stack agents or objectives on a trailing axis.")
    arrays = {"value": value} if callable(bootstrap) else {"value": value, "bootstrap": bootstrap}
    for name, x in arrays.items():
        if jnp.shape(x) != reward.shape:
            raise ValueError(
                f"{name}: expected the rewards' shape {reward.shape}, got {jnp.shape(x)}."
            )
    if callable(bootstrap):
        critic = meshes.with_callers_axes(bootstrap, buf._mask)
        return _finish_with_critic(buf, value, critic, gamma, lam)
    return _finish(buf, value, bootstrap, gamma, lam)


def _finish_with_critic(
    buf: Rollout,
    value: jax.Array,
    critic: Callable[[Transition], jax.Array],
    gamma: ArrayLike,
    lam: ArrayLike,
) -> Rollout:
    # A new function each time: a cache keyed on `critic` would freeze what it closes over.
    @jit()
    def run(buf: Rollout, value: jax.Array, gamma: ArrayLike, lam: ArrayLike) -> Rollout:
        needed = buf._mask & ~buf._steps.terminated & _cut(buf)
        args = jax.lax.stop_gradient((buf._steps, needed, value))
        if not buf._batched:
            args = jax.tree.map(lambda x: x[:, None], args)
        return _finish(buf, value, _next_values(*args, critic).reshape(value.shape), gamma, lam)

    return run(buf, value, gamma, lam)


def _next_values(
    steps: Transition,
    needed: jax.Array,
    value: jax.Array,
    critic: Callable[[Transition], jax.Array],
) -> jax.Array:
    """Calls the critic on one needed step of each environment at a time, latest first."""
    length, num_envs = needed.shape
    times = jnp.where(needed, jnp.arange(length, dtype=jnp.int32)[:, None], -1)
    value = value.astype(trees.wide_float(value))
    steps, restore = trees.as_rows(steps, 2)

    def call(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        time, result = loop
        rows = jnp.where(time < 0, length - 1, time)
        last = restore(jax.vmap(trees.take, (1, 0))(steps, rows))
        with checks.calling("bootstrap is given Transitions [N, ...]: pass their next_obs on."):
            new = jax.lax.stop_gradient(critic(last))
        if jnp.shape(new) != value.shape[1:]:
            raise ValueError(
                f"bootstrap: expected shape {value.shape[1:]} for a batch of {num_envs} steps, "
                f"got {jnp.shape(new)}."
            )
        write = jax.vmap(trees.put, (1, 0, 0), 1)
        result = write(result, jnp.where(time < 0, length, time), new.astype(value.dtype))
        return jnp.where(times < time[None], times, -1).max(0), result

    start = times.max(0), jnp.roll(value, -1, 0)
    return loops.while_loop(lambda loop: loops.largest(loop[0].max() >= 0), call, start)[1]


@jit()
def _finish(
    buf: Rollout, value: jax.Array, next_value: jax.Array, gamma: ArrayLike, lam: ArrayLike
) -> Rollout:
    steps, mask = buf._steps, buf._mask
    advantage = returns.gae(
        steps.reward, value, next_value, steps.terminated, _cut(buf), gamma=gamma, lam=lam
    )
    value = jax.lax.stop_gradient(value).astype(advantage.dtype)
    estimates = {"value": value, "advantage": advantage, "target": value + advantage}
    return dataclasses.replace(buf, _estimates=trees.keep(mask, estimates))


def _cut(buf: Rollout) -> jax.Array:
    """Where the next row does not continue the episode, although it did not terminate."""
    followed = jnp.concatenate([buf._mask[1:], jnp.zeros_like(buf._mask[:1])])
    return buf._steps.truncated | ~followed
