"""The table of finished episodes that monitors and evaluation return."""

from typing import Any

import jax
import numpy as np
from flax import struct

from jaxroll._core import checks, display
from jaxroll._core.count import Count
from jaxroll._core.trees import PyTree


class Records(display.Fields):
    """Episodes, oldest first. Only rows where `valid` is true hold an episode.

    Attributes:
        episode_return: `[K, ...]` undiscounted sum of rewards, with the reward's trailing axes.
        length: `[K]` number of steps.
        truncated: `[K]` whether the episode ended without terminating.
        env: `[K]` index of the environment that ran it.
        step: `[K]` steps taken by all environments together when it ended.
        info: `[K, ...]` the kept `info` values, or None: its last step's, unless the monitor or
            `evaluate` was given `reduce`.
        valid: `[K]` whether the row holds an episode. Other rows are zero, with a NaN return.
        complete: `[K]` whether the environment ended it, and not `evaluate`'s `max_steps`.
        logged_return: Which one return logs and plots show, as given to `monitor.init`. Not an
            array. For an evaluation, set it with `records.replace(logged_return=...)`.
    """

    episode_return: jax.Array
    length: jax.Array
    truncated: jax.Array
    env: jax.Array
    step: Count
    info: PyTree
    valid: jax.Array
    complete: jax.Array
    logged_return: str | int | None = struct.field(pytree_node=False, default=None)

    def _headline(self) -> list[str]:
        columns = self.valid, self.complete, self.episode_return, self.length
        valid, complete, returns, lengths = map(display.read, columns)
        if valid is None or complete is None or returns is None or lengths is None:
            return []
        # A tree of vmap axes is no table, and nor is one whose columns were reduced.
        shapes = {x.shape[: valid.ndim] for x in (valid, complete, returns, lengths)}
        if valid.dtype != bool or complete.dtype != bool or len(shapes) > 1:
            return []
        shown = [f"episodes={valid.sum()}"]
        if (valid & ~complete).any():
            shown.append(f"incomplete={(valid & ~complete).sum()}")
        if valid.any():
            with np.errstate(invalid="ignore"):
                means = {"mean_return": returns[valid], "mean_length": lengths[valid]}
                shown += display.items([(k, x.astype(float).mean(0)) for k, x in means.items()])
        return shown


def check_logged_return(choice: Any, reward_shape: tuple[int, ...]) -> str | int | None:
    """Checks a `logged_return` against the trailing axes of the rewards, and returns it."""
    if choice is None or (isinstance(choice, str) and choice in ("sum", "mean")):
        return choice
    if isinstance(choice, str):
        raise ValueError(
            f"logged_return must be 'sum', 'mean' or an agent's index, got {choice!r}."
        )
    index = checks.size("logged_return", choice, minimum=0)
    if len(reward_shape) != 1 or index >= reward_shape[0]:
        raise ValueError(
            f"logged_return={index} needs rewards with one trailing axis of more than {index} "
            f"agents, but one step's reward has shape {reward_shape}."
        )
    return index


def single_return(returns: Any, leading: int, choice: str | int | None) -> Any:
    """Reduces JAX or NumPy returns to their `leading` axes, as `logged_return` says."""
    choice = check_logged_return(choice, returns.shape[leading:])
    if isinstance(choice, int):
        return returns[..., choice]
    axes = tuple(range(leading, returns.ndim))
    return returns.mean(axes) if choice == "mean" else returns.sum(axes)
