"""On-policy storage: steps in, advantages and shuffled minibatches out."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxroll import returns, transition
from jaxroll._core import checks, count, loops, meshes, ring, shuffle, state, trees
from jaxroll._core.jit import jit
from jaxroll._core.trees import AxisName, PyTree
from jaxroll.transition import Transition

__all__ = [
    "Batch",
    "Rollout",
    "add",
    "finish",
    "from_steps",
    "init",
    "minibatches",
    "reset",
    "sample",
]


class Batch(struct.PyTreeNode):
    """A minibatch: `[B, ...]` steps, or `[L, B, ...]` sequences.

    Attributes:
        steps: The transitions.
        value: The values given to `finish`.
        advantage: Their generalized advantage estimates.
        target: `value + advantage`, for the critic.
        mask: Whether the step is real. Where it is false, everything else is zero.
    """

    steps: Transition
    value: jax.Array
    advantage: jax.Array
    target: jax.Array
    mask: jax.Array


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


@jit()
def from_steps(steps: Transition, *, mask: jax.Array | None = None) -> Rollout:
    """Returns a full rollout of `[T, N, ...]` or `[T, ...]` steps.

    Args:
        steps: Usually from `collector.collect`.
        mask: `[T, N]`, false for steps to leave out. The step before a gap is bootstrapped.
    """
    shape = transition.batch_shape("steps", steps, (1, 2))
    steps = trees.strong(steps)
    if mask is None:
        mask = jnp.ones_like(steps.terminated)
    else:
        mask = checks.flags("mask", mask, shape)
        steps = trees.keep(mask, steps)
    return Rollout(steps, mask, None, jnp.int32(shape[0]), jnp.uint32(0), len(shape) > 1)


@jit()
def add(buf: Rollout, step: Transition, *, mask: jax.Array | None = None) -> Rollout:
    """Adds one time step `[N, ...]`. If there is no room, it is dropped and counted.

    Args:
        buf: A rollout that is not finished.
        step: Shaped like the example, with the environment axis in front.
        mask: `[N]`, false for environments whose step is left out. The row is used up anyway.
    """
    shape = _shape(buf)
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
    _shape(buf)
    steps, mask, size = jax.tree.map(jnp.zeros_like, (buf._steps, buf._mask, buf._size))
    return Rollout(steps, mask, None, size, buf._dropped, buf._batched)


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
    _shape(buf)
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

    def call(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        time, result = loop
        rows = jnp.where(time < 0, length - 1, time)
        last = jax.vmap(trees.take, (1, 0))(steps, rows)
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


@jit("num_minibatches", "sequence_length", "axis_name")
def sample(
    buf: Rollout,
    key: jax.Array,
    index: ArrayLike,
    *,
    num_minibatches: int,
    sequence_length: int | None = None,
    axis_name: AxisName = None,
) -> Batch:
    """Returns minibatch `index` of the epoch that `key` shuffles, without making the others.

    An `index` outside `range(num_minibatches)` gives a batch whose `mask` is false throughout.
    The other arguments are those of `minibatches`.
    """
    total, size = _sizes(buf, num_minibatches, sequence_length)
    if jnp.ndim(index) or not jnp.issubdtype(jnp.asarray(index).dtype, jnp.integer):
        raise TypeError(f"index must be one integer, got {checks.describe(jnp.asarray(index))}.")
    index = jnp.asarray(index).astype(jnp.int32)
    inside = (index >= 0) & (index < num_minibatches)
    places = jnp.where(inside, index, 0) * size + jnp.arange(size, dtype=jnp.int32)
    checks.key(key)
    chosen = shuffle.permute(loops.shard_key(key, axis_name), places, total)
    return trees.keep(inside, _gather(buf, chosen, sequence_length))


@jit("num_minibatches", "num_epochs", "sequence_length", "axis_name")
def minibatches(
    buf: Rollout,
    key: jax.Array,
    *,
    num_minibatches: int,
    num_epochs: int = 1,
    sequence_length: int | None = None,
    axis_name: AxisName = None,
) -> Batch:
    """Returns `num_epochs * num_minibatches` minibatches, stacked on a first axis for a scan.

    Every step appears once in each epoch. Epoch `e` holds what `sample` gives for the key
    `jax.random.split(key, num_epochs)[e]`, or for `key` itself when there is one epoch.

    Args:
        buf: A finished rollout.
        key: Shuffles.
        num_minibatches: Per epoch. It must divide the number of steps, or of sequences.
        num_epochs: How many times to go through the rollout.
        sequence_length: Cuts each environment's steps into sequences of this length, which must
            divide `T`, and shuffles those. Minibatches are then `[L, B, ...]`.
        axis_name: Inside `shard_map`, makes each shard shuffle differently.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from jaxroll import Transition, rollout
        >>> x, no = jnp.zeros((8, 4)), jnp.zeros((8, 4), bool)
        >>> buf = rollout.from_steps(Transition(x, x, x, no, no, x))
        >>> buf = rollout.finish(buf, x, x, gamma=0.99, lam=0.95)
        >>> rollout.minibatches(buf, jax.random.key(0), num_minibatches=2, num_epochs=3).mask.shape
        (6, 16)
    """
    total, size = _sizes(buf, num_minibatches, sequence_length)
    num_epochs = checks.size("num_epochs", num_epochs)
    checks.key(key)
    keys = key[None] if num_epochs == 1 else jax.random.split(key, num_epochs)
    places = jnp.arange(total, dtype=jnp.int32)
    order = jax.vmap(lambda k: shuffle.permute(loops.shard_key(k, axis_name), places, total))(keys)
    return _gather(buf, order.reshape(-1, size), sequence_length)


def _shape(buf: Rollout) -> tuple[int, ...]:
    checks.instance("buf", buf, Rollout, "rollout.from_steps makes one of collected steps.")
    if buf._size.ndim:
        raise ValueError("This rollout is a batch of rollouts: use it under jax.vmap.")
    return buf._mask.shape


def _cut(buf: Rollout) -> jax.Array:
    """Where the next row does not continue the episode, although it did not terminate."""
    followed = jnp.concatenate([buf._mask[1:], jnp.zeros_like(buf._mask[:1])])
    return buf._steps.truncated | ~followed


def _sizes(buf: Rollout, num_minibatches: int, sequence_length: int | None) -> tuple[int, int]:
    """Returns how many things are shuffled, and how many of them make a minibatch."""
    shape = _shape(buf)
    total, what = math.prod(shape), "steps"
    if sequence_length is not None:
        if shape[0] % checks.size("sequence_length", sequence_length):
            raise ValueError(
                f"sequence_length={sequence_length} does not divide the {shape[0]} time steps."
            )
        total, what = total // sequence_length, "sequences"
    if total % checks.size("num_minibatches", num_minibatches):
        raise ValueError(f"num_minibatches={num_minibatches} does not divide the {total} {what}.")
    return total, total // num_minibatches


def _gather(buf: Rollout, chosen: jax.Array, sequence_length: int | None) -> Batch:
    if sequence_length is not None:
        num_envs = math.prod(buf._mask.shape[1:])
        first = chosen // num_envs * (sequence_length * num_envs) + chosen % num_envs
        offsets = jnp.arange(sequence_length, dtype=jnp.int32)[:, None] * num_envs
        chosen = first[..., None, :] + jax.lax.broadcast_to_rank(offsets, first.ndim + 1)
    whole = Batch(buf._steps, buf.value, buf.advantage, buf.target, buf._mask)
    return trees.take(trees.merge_axes(whole, buf._mask.ndim), chosen)
