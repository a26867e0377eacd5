"""Shuffled minibatches of steps or sequences."""

import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxroll._core import checks, display, platforms, shards, statics, trees
from jaxroll._core.codecs import ABSENT
from jaxroll._core.jit import jit, scoped
from jaxroll._core.shards import AUTO
from jaxroll._core.trees import AxisName, PyTree
from jaxroll._math import shuffle, threefry
from jaxroll.rollout._state import Rollout, checked_shape, new_rollout
from jaxroll.transition import Transition

_SMALL_STEP_BYTES = 16  # A small leaf takes at most this for one step,
_SMALL_LEAF_BYTES = 4 * 2**20  # and this for all epochs.


class Batch(display.Fields):
    """A minibatch: `[B, ...]` steps, or `[L, B, ...]` sequences.

    Attributes:
        steps: The transitions.
        value: The values given to `finish`, or what was given to `with_targets`.
        advantage: Their generalized advantage estimates, or the same.
        target: `value + advantage`, for the critic, or the same.
        mask: Whether the step is real, for each agent if the rollout's mask is. Where it is false
            for all agents, everything above is zero.
        index: `(t, env)`, where each step is in the rollout, or `(t,)` if that has no environment
            axis. So `x[batch.index]` gathers the batch from any array `x` of `[T, N, ...]`.
    """

    steps: Transition
    value: PyTree
    advantage: PyTree
    target: PyTree
    mask: jax.Array
    index: tuple[jax.Array, ...] | None = struct.field(default=None, metadata={ABSENT: 0})


@jit("num_minibatches", "sequence_length", "axis_name", "pool_envs")
def sample(
    buf: Rollout,
    key: chex.PRNGKey,
    index: chex.Numeric,
    *,
    num_minibatches: int,
    sequence_length: int | None = None,
    axis_name: AxisName = AUTO,
    pool_envs: bool = False,
) -> Batch:
    """Returns minibatch `index` of the epoch that `key` shuffles, without making the others.

    An `index` outside `range(num_minibatches)` gives a batch whose `mask` is false throughout.
    The other arguments are those of `minibatches`.
    """
    buf = _pooled(buf) if pool_envs else buf
    total, size = _sizes(buf, num_minibatches, sequence_length)
    given = jnp.asarray(index)
    if given.ndim or not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"index must be one integer, got {checks.describe(given)}.")
    index = given.astype(jnp.int32)
    inside = (index >= 0) & (index < num_minibatches) & (index.astype(given.dtype) == given)
    positions = jnp.where(inside, index, 0) * size + jnp.arange(size, dtype=jnp.int32)
    checks.key(key)
    chosen = shuffle.permute(shards.own_key(key, axis_name), positions, total)
    return trees.keep(inside, _gather(buf, chosen, sequence_length))


@jit("num_minibatches", "num_epochs", "sequence_length", "axis_name", "pool_envs")
def minibatches(
    buf: Rollout,
    key: chex.PRNGKey,
    *,
    num_minibatches: int,
    num_epochs: int = 1,
    sequence_length: int | None = None,
    axis_name: AxisName = AUTO,
    pool_envs: bool = False,
) -> Batch:
    """Returns `num_epochs * num_minibatches` minibatches, stacked on a first axis.

    Every step appears once in each epoch. Epoch `e` holds what `sample` gives for the key
    `jax.random.split(key, num_epochs)[e]`, or for `key` itself when there is one epoch. All
    epochs are in memory at once; `scan` holds one minibatch.

    Args:
        buf: A finished rollout.
        key: Shuffles.
        num_minibatches: Per epoch. It must divide the number of steps, or of sequences.
        num_epochs: How many times to go through the rollout.
        sequence_length: Cuts each environment's steps into sequences of this length, which must
            divide `T`, and shuffles those. Minibatches are then `[L, B, ...]`.
        axis_name: Inside `shard_map`, makes each shard shuffle differently.
            `sharding.data_parallel` sets it.
        pool_envs: `buf` is a batch of rollouts with `num_envs=None`, from a `vmap` across
            environments. Shuffles them together, as one `[T, N]` rollout.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxroll import Transition, rollout
        >>> x, no = jnp.zeros((8, 4)), jnp.zeros((8, 4), bool)
        >>> buf = rollout.from_steps(Transition(x, x, x, no, no, x))
        >>> buf = rollout.finish(buf, x, x, gamma=0.99, lam=0.95)
        >>> rollout.minibatches(buf, jax.random.key(0), num_minibatches=2, num_epochs=3).mask.shape
        (6, 16)
    """
    buf = _pooled(buf) if pool_envs else buf
    order = _order(buf, key, num_minibatches, num_epochs, sequence_length, axis_name)
    return _gather(buf, order, sequence_length)


@scoped
def scan(
    buf: Rollout,
    key: chex.PRNGKey,
    fn: Callable[[PyTree, Batch], tuple[PyTree, PyTree]],
    carry: PyTree,
    *,
    num_minibatches: int,
    num_epochs: int = 1,
    sequence_length: int | None = None,
    axis_name: AxisName = AUTO,
    pool_envs: bool = False,
) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan(fn, carry, minibatches(...))`, with one minibatch in memory at a time.

    Only a CPU gathers more: all epochs of a field of at most 16 bytes a step and 4 MiB in all.

    Args:
        buf: A finished rollout.
        key: Shuffles.
        fn: `fn(carry, batch) -> (carry, output)`, usually a gradient step. It is traced at every
            call, so it may close over parameters, and belongs inside your `jit`.
        carry: What `fn` is given first. It may hold Equinox or NNX models.
        num_minibatches: As for `minibatches`.
        num_epochs: As for `minibatches`.
        sequence_length: As for `minibatches`.
        axis_name: As for `minibatches`.
        pool_envs: As for `minibatches`.

    Returns:
        The last carry, and the outputs stacked as `[num_epochs * num_minibatches, ...]`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxroll import Transition, rollout
        >>> x, no = jnp.ones((8, 4)), jnp.zeros((8, 4), bool)
        >>> buf = rollout.from_steps(Transition(x, x, x, no, no, x))
        >>> buf = rollout.finish(buf, x, x, gamma=0.99, lam=0.95)
        >>> add = lambda total, batch: (total + batch.steps.reward.sum(), total)
        >>> rollout.scan(buf, jax.random.key(0), add, 0.0, num_minibatches=2)[1].tolist()
        [0.0, 16.0]
    """
    buf = _pooled(buf) if pool_envs else buf
    checked_shape(buf)
    if not callable(fn):
        raise TypeError(f"fn must be a function of (carry, batch), got {type(fn).__name__}.")
    order = _order(buf, key, num_minibatches, num_epochs, sequence_length, axis_name)

    def step(carry: PyTree, row: tuple[jax.Array, list[Any]]) -> tuple[PyTree, PyTree]:
        out = fn(carry, _gather_rest(buf, *row, sequence_length))
        if not isinstance(out, tuple | list) or len(out) != 2:
            raise TypeError("fn must return a pair, (carry, output). output may be None.")
        return out[0], out[1]

    rows = order, _gather_small(buf, order, sequence_length)
    body = statics.around(step, "fn", "carry")
    first = statics.for_training("carry", carry)
    last, outputs = statics.settle(lambda x: jax.lax.scan(body, x, rows), first)
    return statics.thaw(last), outputs


@jit()
def _pooled(bufs: Rollout) -> Rollout:
    """Joins rollouts that were filled under `vmap`, one per environment, into one `[T, N]`."""
    checks.instance("buf", bufs, Rollout)
    if bufs._batched:
        raise ValueError(
            "pool_envs=True is for rollouts with num_envs=None, but this one has an environment "
            "axis. Leave it out, and use a batch of seeds under jax.vmap."
        )
    if bufs._size.ndim != 1:
        raise ValueError(
            "pool_envs=True needs a batch of rollouts with one axis, of environments, got shape "
            f"{bufs._size.shape}. Call it outside their jax.vmap, and inside any over seeds."
        )
    per_step = bufs._steps, bufs._mask, bufs._estimates
    steps, mask, estimates = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), per_step)
    return new_rollout(steps, mask, len(mask), estimates)


@jit("sequence_length")
def _gather_small(buf: Rollout, order: jax.Array, sequence_length: int | None) -> list[Any]:
    """On a CPU, gathers the small leaves of all minibatches now, while they are in its cache."""
    batches = _gather(buf, order, sequence_length)
    most = min(_SMALL_STEP_BYTES * batches.steps.terminated.size, _SMALL_LEAF_BYTES)
    small = [x if trees.nbytes(x) <= most else None for x in jax.tree.leaves(batches)]
    return platforms.choose(
        small, cpu=lambda small: small, default=lambda small: jax.tree.map(jnp.zeros_like, small)
    )


@jit("sequence_length")
def _gather_rest(
    buf: Rollout, chosen: jax.Array, small: list[Any], sequence_length: int | None
) -> Batch:
    """Gathers one minibatch. A CPU takes the leaves that `_gather_small` has already."""
    leaves, tree = jax.tree.flatten(_gather(buf, chosen, sequence_length))
    mixed = [x if early is None else early for x, early in zip(leaves, small, strict=True)]
    return jax.tree.unflatten(tree, platforms.choose(cpu=lambda: mixed, default=lambda: leaves))


@jit("num_minibatches", "num_epochs", "sequence_length", "axis_name")
def _order(
    buf: Rollout,
    key: chex.PRNGKey,
    num_minibatches: int,
    num_epochs: int,
    sequence_length: int | None,
    axis_name: AxisName,
) -> jax.Array:
    """Returns a row for each minibatch, with the numbers of its steps or sequences."""
    total, size = _sizes(buf, num_minibatches, sequence_length)
    num_epochs = checks.size("num_epochs", num_epochs)
    checks.key(key)
    keys = key[None] if num_epochs == 1 else threefry.split(key, num_epochs)
    permute = jax.vmap(lambda k: shuffle.permute(shards.own_key(k, axis_name), None, total))
    return permute(keys).reshape(-1, size)


def _sizes(buf: Rollout, num_minibatches: int, sequence_length: int | None) -> tuple[int, int]:
    """Returns how many steps or sequences are shuffled, and how many of them make a minibatch."""
    shape = checked_shape(buf)
    total = math.prod(shape)
    if sequence_length is not None:
        if shape[0] % checks.size("sequence_length", sequence_length):
            raise ValueError(
                f"sequence_length={sequence_length} does not divide the {shape[0]} time steps."
            )
        total //= sequence_length
    if total % checks.size("num_minibatches", num_minibatches):
        what = "steps" if sequence_length is None else "sequences"
        raise ValueError(f"num_minibatches={num_minibatches} does not divide the {total} {what}.")
    return total, total // num_minibatches


@jit("sequence_length")
def _gather(buf: Rollout, chosen: jax.Array, sequence_length: int | None) -> Batch:
    shape = checked_shape(buf)
    num_envs = math.prod(shape[1:])
    if sequence_length is not None:
        first = chosen // num_envs * (sequence_length * num_envs) + chosen % num_envs
        offsets = jnp.arange(sequence_length, dtype=jnp.int32)[:, None] * num_envs
        chosen = first[..., None, :] + jax.lax.broadcast_to_rank(offsets, first.ndim + 1)
    whole = Batch(buf._steps, buf.value, buf.advantage, buf.target, buf._mask)
    rows, restore = trees.as_rows(whole, len(shape))
    batch = restore(trees.take(trees.merge_axes(rows, len(shape)), chosen))
    width = np.asarray(num_envs, chosen.dtype)
    index = (jax.lax.div(chosen, width), jax.lax.rem(chosen, width))
    return batch.replace(index=index[: len(shape)])
