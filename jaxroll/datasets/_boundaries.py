"""Finds where episodes end in flat `[M]` NumPy steps, and drops the steps with no successor."""

import dataclasses
import warnings

import jax
import numpy as np

from jaxroll import transition
from jaxroll.transition import Transition

_NUMBERS_AT_ONCE = 2**20  # bounds the temporary arrays when images are compared


def same_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compares row by row. NaN equals itself, and floats are compared in the narrower dtype."""
    floats = a.dtype.kind == b.dtype.kind == "f"
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize) if floats else None
    same = np.empty(len(a), bool)
    rows = max(1, _NUMBERS_AT_ONCE // max(1, a[:1].size))
    for start in range(0, len(a), rows):
        x, y = (np.asarray(z[start : start + rows], dtype) for z in (a, b))
        equal = (x == y) | ((x != x) & (y != y))
        same[start : start + rows] = equal.all(tuple(range(1, a.ndim)))
    return same


def continues(steps: Transition) -> np.ndarray:
    """Returns whether each step's `next_obs` is the `obs` of the row after it."""
    shapes = [jax.tree.map(np.shape, tree) for tree in (steps.obs, steps.next_obs)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"obs has shape {shapes[0]}, but next_obs has {shapes[1]}.")
    same = np.ones(len(steps.terminated), bool)
    same[-1:] = False
    for x, y in zip(jax.tree.leaves(steps.obs), jax.tree.leaves(steps.next_obs), strict=True):
        same[:-1] &= same_rows(x[1:], y[:-1])
    return same


def warn_of_resets(steps: Transition, chained: np.ndarray, last: np.ndarray, advice: str) -> None:
    """Warns if the stored `next_obs` seems to be taken after an automatic reset."""
    ends = (steps.terminated | steps.truncated) & ~last
    if ends.any() and chained[ends].all():
        warnings.warn(
            f"At all {ends.sum()} episode ends, the stored next observation is the first of the "
            f"next episode. If it was recorded after a reset it is not the successor: {advice}.",
            stacklevel=3,
        )


def last_rows(num_steps: int, num_envs: int = 1) -> np.ndarray:
    """Marks each environment's last step, with the environments one after another."""
    return np.tile(np.arange(num_steps) == num_steps - 1, num_envs)


def with_successors(
    steps: Transition, keep_terminated: bool | None, lacking: np.ndarray | None = None
) -> Transition:
    """Drops the steps whose successor is unknown, and truncates the steps before them.

    Args:
        steps: If `next_obs` is None, it is taken from the next row.
        keep_terminated: As for `from_d4rl`.
        lacking: The steps with an unknown successor. By default, all that have a flag set.
    """
    terminated = np.asarray(steps.terminated)
    if lacking is None:
        lacking = terminated | np.asarray(steps.truncated)
    lost = lacking & terminated
    if keep_terminated is None and lost.any():
        warnings.warn(
            f"Dropped {lost.sum()} terminated step(s), and their rewards, because the data lacks "
            "their final observations. On a sparse task those may be all the rewards. Pass "
            "keep_terminated=True to keep them with next_obs=obs, or False to drop them quietly.",
            stacklevel=3,
        )
    drop = lacking & ~terminated if keep_terminated else lacking
    rows = np.flatnonzero(~drop)
    kept = jax.tree.map(lambda x: x[rows], transition.cut(steps, np.roll(drop, -1)))
    if steps.next_obs is None:
        successors = np.where(lacking[rows], rows, rows + 1)
        return dataclasses.replace(kept, next_obs=jax.tree.map(lambda x: x[successors], steps.obs))
    unknown = lacking[rows]
    for x, y in zip(jax.tree.leaves(kept.obs), jax.tree.leaves(kept.next_obs), strict=True):
        y[unknown] = x[unknown]
    return kept
