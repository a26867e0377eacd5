"""Each environment's latest episodes, from which `summary` gives all environments equal weight.

Taking the latest episodes overall would favour the environments, or outcomes, that end together.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxroll._core import trees
from jaxroll._core.trees import PyTree
from jaxroll._math import flags, reductions
from jaxroll.monitor._records import Records

EPISODES = 100  # over all environments, rounded up to an equal number for each


class Latest(NamedTuple):
    """`[N, K, ...]` episodes, newest first. A length of zero marks an empty place."""

    episode_return: jax.Array
    length: jax.Array
    info: PyTree = None  # the values that `summary` averages, in the returns' dtype
    has_info: Any = None  # An older checkpoint has the info of only the episodes in `recent`.


def of(returns: jax.Array, lengths: jax.Array, info: PyTree) -> Latest:
    """Returns these episodes with the info values that are one number, or one for each agent."""

    def averaged(x: jax.Array) -> jax.Array | None:
        is_real = any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, bool))
        if not is_real or x.shape not in (lengths.shape, returns.shape):
            return None
        return x.astype(returns.dtype)

    info = jax.tree.map(averaged, info)
    if not jax.tree.leaves(info):
        return Latest(returns, lengths)
    return Latest(returns, lengths, info, lengths > 0)


def empty(reward: jax.Array, info: PyTree, num_envs: int, capacity: int) -> Latest:
    """Returns places for `EPISODES`, or for a monitor's `capacity` if that is less."""
    each = -(-min(EPISODES, capacity) // num_envs)
    return trees.zeros(of(*trees.zeros((reward, jnp.int32(0), info))), (num_envs, each))


def resized(latest: Latest, capacity: int) -> Latest:
    """Moves the episodes to the places of a monitor with this capacity."""
    one = jax.tree.map(lambda x: x[0, 0], latest)
    new = empty(one.episode_return, one.info, len(latest.length), capacity)
    kept = min(new.length.shape[1], latest.length.shape[1])
    return jax.tree.map(lambda x, old: x.at[:, :kept].set(old[:, :kept]), new, latest)


def push(old: Latest, values: Latest, done: jax.Array) -> Latest:
    """Adds the episodes that end at `done` `[T, N]`, whose `values` are `[T, N, ...]`."""
    size = old.length.shape[1]
    place = jnp.arange(size, dtype=jnp.int32)[None]
    time, ended = _last_times(done, size)
    new = jax.vmap(trees.take, (1, 0))(values, jnp.maximum(time, 0))
    if size > 1:
        old = jax.vmap(trees.take)(old, jnp.maximum(place - ended[:, None], 0))
    return reductions.fused(trees.select(time >= 0, new, old))


def _last_times(done: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the `[N, size]` times of each environment's last ends, newest first, and then -1.

    Also counts the ends, up to `size` at least.
    """
    if size > 2 or len(done) > 2**24:  # float32 holds no later time exactly
        total, ended = flags.counts(done)
        wanted = total[:, None] - jnp.arange(size, dtype=jnp.int32)[None]
        earlier = (ended[..., None] < wanted[None]).astype(jnp.int32)
        reached = ((ended[..., None] == wanted[None]) & done[..., None]).astype(jnp.int32)
        time, exists = reductions.in_one_kernel((0,), ("sum", earlier), ("sum", reached))
        return time + exists - 1, total
    # On a CPU, a maximum of floats is far faster than one of integers, or than a cumulative sum.
    times = jnp.where(done, jnp.arange(len(done), dtype=jnp.float32)[:, None], -1)
    found = [times.max(0)]
    if size == 2:
        found.append(jnp.where(times < found[0][None], times, -1).max(0))
    last = [x.astype(jnp.int32) for x in found]
    return jnp.stack(last, 1), functools.reduce(jnp.add, (jnp.minimum(x + 1, 1) for x in last))


def from_records(like: Latest, records: Records) -> Latest:
    """Picks each environment's latest from `[K]` records, in which its own are oldest first."""
    records = jax.tree.map(lambda x: x[::-1], records)
    env = jnp.where(records.valid, records.env, len(like.length))
    order = jnp.argsort(env, stable=True)
    env = env[order]
    place = jnp.arange(len(env), dtype=jnp.int32) - jnp.searchsorted(env, env).astype(jnp.int32)
    values = trees.take(of(records.episode_return, records.length, records.info), order)
    return jax.tree.map(lambda x, new: x.at[env, place].set(new, mode="drop"), like, values)


def weights(held: jax.Array) -> jax.Array:
    """Weighs the `[N, K]` places that are held, so that each environment's sum to one. Flat."""
    held = held.astype(jnp.float32)
    return (held / jnp.maximum(held.sum(1, keepdims=True), 1)).ravel()
