"""Averages the rows of runs within bins of x."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np

from jaxroll.logs._pandas import pd
from jaxroll.logs._read import _progress, _sample
from jaxroll.logs._read._runs import numbers

_MAX_NEEDED = 400  # The noise in the mean of so many episodes is a twentieth of that in one.


class Points(NamedTuple):
    """One run's rows."""

    bin_at: np.ndarray  # the x that decides its bin: for an episode, where it began
    x: np.ndarray
    y: np.ndarray


def points(table: pd.DataFrame, x: str, y: str) -> Points:
    """Returns a run's finite values. `x` is a kind of axis, or a column of a progress table."""
    if table.empty:
        return Points(*np.empty((3, 0)))
    if x == "episodes":
        xs = np.arange(1.0, len(table) + 1)
    elif x == "steps":
        xs = numbers(table, _sample.ENDED if "l" in table or _sample.has_steps(table) else "l")
    else:
        xs = numbers(table, "t" if x == "time" else x)
    ys = numbers(table, y)
    if not np.isfinite(xs).all():
        raise ValueError(f"Cannot plot against x={x!r}: an episode has no finite value of it")
    kept = np.isfinite(ys)
    if not kept.all():
        kind = "row" if _progress.is_progress(table) else "episode"
        warnings.warn(f"Left out {np.sum(~kept)} {kind}(s) with no finite {y!r}", stacklevel=3)
    bin_at = xs
    if _sample.BEGAN in table:
        bin_at = numbers(table, _sample.BEGAN)
        kept &= ~np.isnan(bin_at)
        if x != "steps":  # Take the x of the last episode that had ended by then.
            bin_at = np.r_[0, xs][np.searchsorted(table[_sample.ENDED], bin_at, side="right")]
    return Points(bin_at[kept], xs[kept], ys[kept])


def binned(runs: list[Points], bins: int, *, are_episodes: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns a common grid [B], and each run's mean on it [runs, B]."""
    first = runs[0].x
    if not are_episodes and len(first) <= bins and all(np.array_equal(r.x, first) for r in runs):
        return first, np.array([run.y for run in runs])
    start = max(run.bin_at.min() for run in runs)
    end = min(run.bin_at.max() for run in runs)
    if start > end:
        raise ValueError("The runs have no range of x in common. Plot them one by one.")
    indices = []
    for run in runs:
        # Bins go on past both ends, so that a run can be interpolated right up to them.
        index = np.floor((run.bin_at - start) / ((end - start) / bins or 1.0)).astype(int)
        inside = run.bin_at <= end
        indices.append(np.where(inside, np.minimum(index, bins - 1), np.maximum(index, bins)))
    if are_episodes:
        indices = _merged(indices, [_needed(run, bins) for run in runs], bins)
    means = [_means(index, run.x, run.y) for run, index in zip(runs, indices, strict=True)]
    filled, grid = _means(*np.concatenate(means, axis=1)[:2])
    inside = (filled >= 0) & (filled < bins)
    curves = [np.interp(filled[inside], index, ys) for index, _, ys in means]
    # Where episodes quickly get shorter, those that began later may end earlier.
    return np.maximum.accumulate(grid[inside]), np.array(curves)


def _means(index: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """Stacks the bins that have rows, and each column's mean in them."""
    filled, inverse, counts = np.unique(index, return_inverse=True, return_counts=True)
    return np.stack([filled, *(np.bincount(inverse, x) / counts for x in columns)])


def _needed(run: Points, bins: int) -> float:
    """Returns how many episodes a point needs, so that chance does not look like learning."""
    count = len(run.y)
    # Episodes that began together are logged shortest first, which would hide their noise.
    ys = run.y[np.lexsort((np.random.default_rng(0).random(count), run.bin_at))]
    noise = np.sum(np.diff(ys) ** 2) / (2 * count)
    change = ys.var() - noise
    most = min(max(count // 8, min(count // 2, 30)), _MAX_NEEDED)
    # This brings the noise in a point down to a fifth of the curve's own standard deviation.
    wanted = 25 * noise / change if change > 0 else most if noise else 1
    return max(1, min(most, max(wanted, count / bins / 10)))


def _merged(indices: list[np.ndarray], needed: list[float], bins: int) -> list[np.ndarray]:
    """Joins each bin to the next until every run has the episodes that it needs there."""
    counts = np.array([np.bincount(x[(x >= 0) & (x < bins)], minlength=bins) for x in indices])
    starts = [0]
    for stop in range(1, bins + 1):
        if np.all(counts[:, starts[-1] : stop].sum(1) >= needed):
            starts.append(stop)
    cuts = starts[1:-1]  # What is left over joins the last point.
    return [np.where((x >= 0) & (x < bins), np.digitize(x, cuts), x) for x in indices]
