"""Shuffled minibatches of steps or sequences."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxroll._core import checks, loops, shuffle, trees
from jaxroll._core.jit import jit
from jaxroll._core.trees import AxisName
from jaxroll.rollout._state import Rollout, checked_shape
from jaxroll.transition import Transition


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


def _sizes(buf: Rollout, num_minibatches: int, sequence_length: int | None) -> tuple[int, int]:
    """Returns how many things are shuffled, and how many of them make a minibatch."""
    shape = checked_shape(buf)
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
