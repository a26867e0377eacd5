"""Cutting first episodes short, so that environments do not reach their time limit together.

Each environment has a `phase`, the share of its limit that its first episode loses, and a
countdown `cut_in` to that episode's last step. The countdown is 0 once the episode has ended.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll import _step_ids, transition
from jaxroll._math import bits
from jaxroll.transition import Transition

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def phases(index: jax.Array, total: int) -> jax.Array:
    """Returns evenly spread shares, in units of 2**-32, for these of `total` environments."""
    # In this order, a shard's environments, or those that share a `per_env` value, are spread too.
    rank = (np.arange(total) * _GOLDEN_RATIO % 1).argsort().argsort().astype(np.int64)
    return jnp.asarray(-(-rank * 2**32 // total), jnp.uint32)[index]


def countdowns(phase: jax.Array, limit: Any) -> jax.Array:
    """Returns the length of each first episode, or 0 if it has the whole limit and needs no cut."""
    # A suite's limit may have any dtype, and may be huge to stand for "none".
    limit = jnp.ceil(jnp.asarray(limit).astype(jnp.float32))
    limit = jnp.clip(limit, 1, _step_ids.LONGEST_WARM_UP).astype(jnp.int32)
    lost = bits.below(jnp.stack([phase, jnp.zeros_like(phase)]), limit)
    return jnp.where(lost > 0, limit - lost, 0)


def count_down(step: Transition, cut_in: jax.Array) -> tuple[Transition, jax.Array]:
    """Truncates a step `[N]` where its cut is due. Also returns the countdowns after it."""
    step = transition.cut(step, cut_in == 1)
    return step, jnp.where(step.done, 0, jnp.maximum(cut_in - 1, 0))
