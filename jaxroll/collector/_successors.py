"""Giving `next_obs` the very bits of the following `obs`, while an episode goes on.

XLA may compute an observation twice, for the stack and for the next step, and round the two
differently. A barrier does not stop it, so this mends the stack after the loop.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxroll._core import jaxprs, platforms, trees
from jaxroll._core.trees import PyTree
from jaxroll.transition import Transition

_LARGE = 32  # From this many numbers in one observation, a third stack of them is worth avoiding.


def chained(steps: Transition, last_obs: PyTree, traced: Any) -> PyTree:
    """Returns the `next_obs` of `[T, N]` steps, after which the policy sees `last_obs`.

    `traced` is one step, which returns a Transition and an Outcome first.
    """
    if not _may_differ(traced):
        return steps.next_obs
    done = steps.done
    length = len(done)
    time = jnp.arange(length, dtype=jnp.int32)

    def by_selecting(next_obs: jax.Array, obs: jax.Array, last: jax.Array) -> jax.Array:
        later = trees.take(obs, jnp.minimum(time + 1, length - 1))
        following = trees.select(time == length - 1, trees.repeat(last, length), later)
        return trees.select(done, next_obs, following)

    def in_place(next_obs: jax.Array, obs: jax.Array, last: jax.Array) -> jax.Array:
        row = jnp.where(done, length, time[:, None])  # past the end is dropped
        before = jnp.concatenate([jnp.full_like(row[:1], length), row[:-1]])
        put = jax.vmap(trees.put, 1, 1)
        return put(put(next_obs, before, obs), row[-1:], last[None])

    def of_leaf(next_obs: jax.Array, obs: jax.Array, last: jax.Array) -> jax.Array:
        if math.prod(last.shape[1:]) < _LARGE:
            return by_selecting(next_obs, obs, last)
        # A GPU selects into a third stack. A CPU transposes both stacks to scatter.
        return platforms.choose(next_obs, obs, last, cpu=by_selecting, default=in_place)

    return jax.tree.map(of_leaf, steps.next_obs, steps.obs, last_obs)


def _may_differ(traced: Any) -> bool:
    """Whether an observation comes from float arithmetic, which most board games have none of."""
    transition, outcome, *_ = traced.out_info

    def roundings(*fields: str) -> int:
        chosen = jax.tree.map(lambda _: False, traced.out_info)
        true = {name: jax.tree.map(lambda _: True, getattr(transition, name)) for name in fields}
        results = jax.tree.leaves((chosen[0].replace(**true), chosen[1:]))
        return jaxprs.count_roundings(traced.jaxpr.jaxpr, results)

    resets_itself = outcome.obs is not None
    return resets_itself or roundings("action", "next_obs") > roundings("action")
