"""The table of finished episodes that monitors and evaluation return."""

import jax
from flax import struct

from jaxroll._core.count import Count
from jaxroll._core.trees import PyTree


class Records(struct.PyTreeNode):
    """Episodes, oldest first. Only rows where `valid` is true hold an episode.

    Attributes:
        episode_return: `[K, ...]` undiscounted sum of rewards, with the reward's trailing axes.
        length: `[K]` number of steps.
        truncated: `[K]` whether the episode ended without terminating.
        env: `[K]` index of the environment that ran it.
        step: `[K]` steps taken by all environments together when it ended.
        info: `[K, ...]` the kept `info` values of its last step, or None.
        valid: `[K]` whether the row holds an episode. Other rows are zero.
        complete: `[K]` whether the environment ended it, and not `evaluate`'s `max_steps`.
    """

    episode_return: jax.Array
    length: jax.Array
    truncated: jax.Array
    env: jax.Array
    step: Count
    info: PyTree
    valid: jax.Array
    complete: jax.Array
