"""Aggregates, performance profiles and probabilities of improvement, with their intervals."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from jaxroll.compare import _samples
from jaxroll.compare._samples import Bounds, Samples

STATISTICS = {"iqm": "IQM", "mean": "Mean", "median": "Median", "optimality_gap": "Optimality gap"}
FLOORED = "counted as the task's low, or as the worst seed if that is lower"
_RESAMPLES = 5000
_BATCH_ELEMENTS = 2**20


def aggregate(scores: pd.DataFrame, *, normalize: Bounds | None = None) -> pd.DataFrame:
    """Returns each method's IQM, mean, median and optimality gap, with 95% intervals.

    Every task weighs the same, however many seeds it has. The IQM is the mean of the middle half
    of all runs. The mean and the median are those of the tasks' means. The optimality gap is how
    far a run falls short of 1, on average. Intervals come from resampling the runs of each task.

    Args:
        scores: A row for each run, with its `method`, `task` and `score`, as from
            `logs.load_scores`. A score of NaN is a run that diverged. It counts as its task's
            low, or as its worst fellow seed if that is lower, with a warning.
        normalize: Each task's `(low, high)` scores, which become 0 and 1. Without it, scores stay
            as they are, and the optimality gap is NaN if any is beyond 5 in size.

    Returns:
        Four rows for each method: `method`, `statistic` (`"iqm"`, `"mean"`, `"median"`,
        `"optimality_gap"`), `value`, `low` and `high`. The last two are NaN, with a warning, if
        the method has only one run of some task.

    Raises:
        ValueError: If a method lacks a task. Without `normalize`, also if a run diverged or the
            tasks' scores are on different scales.

    Examples:
        >>> from jaxroll import compare
        >>> scores = pd.DataFrame({"method": "ppo", "task": list("AABB"), "score": [2, 4, 50, 90]})
        >>> compare.aggregate(scores, normalize={"A": (0, 10), "B": (0, 100)})
          method       statistic  value   low  high
        0    ppo             iqm   0.45  0.35  0.65
        1    ppo            mean   0.50  0.35  0.65
        2    ppo          median   0.50  0.35  0.65
        3    ppo  optimality_gap   0.50  0.35  0.65
    """
    table = _samples.normalized(_samples.checked(scores), normalize)
    for note in _samples.note_diverged(table, FLOORED) + _samples.note_lone_seeds(table):
        warnings.warn(note, stacklevel=2)
    return aggregates(table, is_normalized=normalize is not None)


def improvement(scores: pd.DataFrame, a: Any, b: Any) -> tuple[float, float, float]:
    """Returns the probability that a run of `a` beats one of `b` on a random task.

    A tie counts half. Scores are only ranked within a task, so they need no normalizing.

    Args:
        scores: As for `aggregate`. A run that diverged loses to any that did not, with a warning.
        a: A method's name.
        b: Another's.

    Returns:
        The probability, and the ends of its 95% stratified bootstrap interval. Those are NaN,
        with a warning, if either method has only one run of some task.

    Raises:
        ValueError: If one of the two lacks a task that the other has.

    Examples:
        >>> from jaxroll import compare
        >>> scores = pd.DataFrame({"method": list("aabb"), "task": "A", "score": [2, 4, 1, 3]})
        >>> compare.improvement(scores, "a", "b")
        (0.75, 0.0, 1.0)
    """
    table = _samples.checked(scores, [a, b])
    for note in _samples.note_diverged(table, "ranked last") + _samples.note_lone_seeds(table):
        warnings.warn(note, stacklevel=2)
    samples = _samples.split(table)
    return chance_to_beat(samples[a], samples[b])


def aggregates(table: pd.DataFrame, *, is_normalized: bool) -> pd.DataFrame:
    """Returns the result of `aggregate`, for scores that are checked and on one scale."""
    has_target = is_normalized or _samples.has_unit_scale(table)
    rows = []
    for method, samples in _samples.split(table).items():
        figures = _estimate(_samples.floored(samples), _four_statistics)
        if not has_target:
            figures[:, -1] = np.nan
        rows += [(method, name, *x) for name, x in zip(STATISTICS, figures.T, strict=True)]
    return pd.DataFrame(rows, columns=["method", "statistic", "value", "low", "high"])


def chance_to_beat(a: Samples, b: Samples) -> tuple[float, float, float]:
    """Returns the result of `improvement`."""
    ours = []
    theirs = []
    for x, y in zip(a, b, strict=True):
        both = np.r_[x, y]
        ranks = stats.rankdata(np.where(np.isnan(both), -np.inf, both), "dense") - 1
        ours.append(ranks[: len(x)])
        theirs.append(ranks[len(x) :])
    value, low, high = _estimate(ours + theirs, _wins).tolist()
    return value, low, high


def profile(samples: Samples, thresholds: np.ndarray) -> np.ndarray:
    """Returns the share of runs above each of some rising thresholds, and its interval: [3, n]."""
    passed = [np.searchsorted(thresholds, x) for x in _samples.floored(samples)]
    statistic = functools.partial(_shares_above, count=len(thresholds))
    return _estimate(passed, statistic)


def _estimate(samples: Samples, statistic: Callable[[Samples], np.ndarray]) -> np.ndarray:
    """Stacks a statistic and the ends of its interval. It maps [draws, runs] to [..., draws]."""
    value = statistic([x[None] for x in samples])[..., 0]
    if min(map(len, samples)) < 2:  # Resampling one run would claim that it has no noise.
        return np.stack([value, value * np.nan, value * np.nan])
    # SciPy resamples each sample apart from the others, which is the stratified bootstrap.
    result = stats.bootstrap(
        samples,
        lambda *drawn, axis: statistic(list(drawn)),
        n_resamples=_RESAMPLES,
        batch=max(1, _BATCH_ELEMENTS // sum(map(len, samples))),
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return np.stack([value, *result.confidence_interval])


def _weights(tasks: Samples) -> np.ndarray:
    """Returns each run's weight. Those of a task add up to its equal share of 1."""
    counts = np.array([x.shape[1] for x in tasks])
    return np.repeat(1 / counts / len(counts), counts)


def _four_statistics(tasks: Samples) -> np.ndarray:
    runs = np.concatenate(tasks, axis=1)
    weights = _weights(tasks)
    means = np.array([x.mean(axis=1) for x in tasks])
    gap = np.maximum(1 - runs, 0) @ weights
    return np.stack([_iqm(runs, weights), means.mean(axis=0), np.median(means, axis=0), gap])


def _iqm(runs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if np.ptp(weights) == 0:
        return stats.trim_mean(runs, 0.25, axis=1)
    order = np.argsort(runs, axis=1)
    inside = np.diff(weights[order].cumsum(axis=1).clip(0.25, 0.75), axis=1, prepend=0.25)
    return 2 * np.sum(np.take_along_axis(runs, order, axis=1) * inside, axis=1)


def _histograms(ranks: np.ndarray, count: int, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """Returns the weight [draws, count] that each draw's runs put on each rank."""
    cells = ranks.astype(int) + count * np.arange(len(ranks))[:, None]
    spread = np.broadcast_to(weights, ranks.shape).ravel()
    return np.bincount(cells.ravel(), spread, len(ranks) * count).reshape(-1, count)


def _wins(ranks: Samples) -> np.ndarray:
    """Takes the first method's tasks, and then the second's."""
    half = len(ranks) // 2
    shares = []
    for ours, theirs in zip(ranks[:half], ranks[half:], strict=True):
        tied = _histograms(theirs, ours.shape[1] + theirs.shape[1])
        beaten = np.take_along_axis(tied.cumsum(axis=1) - tied / 2, ours.astype(int), axis=1)
        shares.append(beaten.mean(axis=1) / theirs.shape[1])
    return np.mean(shares, axis=0)


def _shares_above(passed: Samples, count: int) -> np.ndarray:
    """Takes how many of the `count` thresholds each run is above."""
    shares = _histograms(np.concatenate(passed, axis=1), count + 1, _weights(passed))
    return 1 - shares.cumsum(axis=1)[:, :-1].T
