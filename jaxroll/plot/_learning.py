"""Learning curves."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from jaxroll import logs
from jaxroll.logs._read import _curves, _experiments, _groups, _progress, _runs, _sample
from jaxroll.logs._read._experiments import Experiment
from jaxroll.logs._read._runs import DIVERGED, Run
from jaxroll.monitor._records import Records
from jaxroll.plot import _captions, _panels

_Source = str | os.PathLike[str] | Records | pd.DataFrame

_X_LABELS = {"steps": "environment steps", "episodes": "episodes", "time": "wall time (s)"}
Y_LABELS = {"r": "episode return", "l": "episode length"}
_RESAMPLES = 2000
_MAX_MARKERS = 25


def learning_curve(
    source: _Source | Sequence[_Source],
    *,
    x: Literal["steps", "episodes", "time"] = "steps",
    y: str = "r",
    estimator: Literal["mean", "iqm"] = "mean",
    confidence: float = 0.95,
    bins: int = 50,
    run_axis: int | None = None,
    label: str | None = None,
    ax: Axes | None = None,
    by: str | Sequence[str] | None = None,
) -> Axes:
    """Draws a curve for each task, folder and setting, averaging within each seed and then across.

    A point is the mean of episodes that began together, and lies where they ended on average.
    A curve covers the range in which every seed's log has all such episodes. The band is a
    percentile bootstrap interval over seeds. A seed that diverged is drawn apart, up to a cross.

    Args:
        source: A log folder (see `logs.load_runs`), a log, records, a table of episodes or of
            progress, or a list of these. A `run` column tells a table's runs apart.
        x: What to plot against. Records have no time, and progress tables only steps.
        y: The column to plot: `r`, `l`, an info value, or any column of the progress tables.
        estimator: Across runs, the mean or the interquartile mean (of the middle half).
        confidence: The coverage of the band.
        bins: The number of equal intervals of `x` to average within. Those with too few
            episodes are joined.
        run_axis: The axis of the records that is seeds, if any.
        label: The curve's name in the legend.
        ax: Where to draw. By default, a new figure.
        by: A label, a name in the config or a column, or several: each of their values gets a
            curve. By default, the labels and settings that differ, other than `seed`.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxroll import plot
        >>> episodes = pd.DataFrame({"r": [1.0, 3.0, 5.0, 7.0], "l": 10})
        >>> ax = plot.learning_curve(episodes, bins=2, ax=Figure().subplots())
        >>> ax.lines[0].get_ydata().tolist()
        [2.0, 6.0]
    """
    if x not in _X_LABELS:
        raise ValueError(f"x must be one of {list(_X_LABELS)}, got {x!r}")
    if estimator not in ("mean", "iqm"):
        raise ValueError(f"estimator must be 'mean' or 'iqm', got {estimator!r}")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, got {confidence}")
    if bins < 1:
        raise ValueError(f"bins must be at least 1, got {bins}")
    by = [by] if isinstance(by, str) else None if by is None else list(by)
    found = _load(source, x, y, run_axis)
    y = found[0].column if found else y  # With only evaluations, `r` is their mean return.
    runs = _experiments.joined(found)
    is_progress = x == "steps" and any(_progress.is_progress(run.table) for run in runs)
    steps = _experiments.step_column([run.table for run in runs]) if is_progress else ""
    kind = "row" if is_progress else "episode"

    curves = []
    has_values = False
    for title, group in _groups.gather(_groups.split(runs, by), by):
        names = [key + value if key.endswith("=") else value for key, value in title.items()]
        name = ": ".join(filter(None, [label, ", ".join(filter(None, names))]))
        seeds = []
        for run in group:
            run = _sample.checked(run, y, "The curve")
            points = _curves.points(run.table, steps or x, y)
            flaw = run.flaw or ("" if len(points.x) else _sample.TOO_SHORT)
            has_values |= len(points.x) > 0 or flaw in (DIVERGED, _sample.TOO_SHORT)
            seeds.append((run._replace(flaw=flaw), points))
        curves.append((name, seeds))
    if not has_values:
        raise ValueError(f"There is no finished {kind} with a value of {y!r} to plot")

    ax = ax or _panels.new_axes()
    for i, (name, seeds) in enumerate(curves):
        style = _captions.style(i, len(curves), name)
        draw(ax, name, seeds, style, bins, estimator, confidence, is_progress)
    unit = "step" if steps == "step" else _X_LABELS[x]
    if is_progress and {unit, ax.get_xlabel()} == {"step", _X_LABELS[x]}:
        warnings.warn(f"These axes now mix {ax.get_xlabel()!r} with {unit!r}", stacklevel=2)
    ax.set_xlabel(unit)
    ax.set_ylabel(Y_LABELS.get(y, y), parse_math=False)
    if x != "time":
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.grid(alpha=0.3)
    _captions.explain(ax)
    return ax


def draw(
    ax: Axes,
    name: str,
    seeds: list[tuple[Run, _curves.Points]],
    style: dict[str, Any],
    bins: int,
    estimator: str,
    confidence: float,
    is_progress: bool,
) -> None:
    """Draws one curve, its band, and its seeds that diverged."""
    drawn = [(run, points) for run, points in seeds if len(points.x)]
    sound = [points for run, points in drawn if run.flaw != DIVERGED or len(seeds) == 1]
    grid = mean = means = np.empty(0)
    if sound:
        grid, means = _curves.binned(sound, bins, are_episodes=not is_progress)
        mean = _across_runs(means, estimator)
    marker = "o" if len(grid) <= (_MAX_MARKERS if is_progress else 2) else ""
    (line,) = ax.plot(grid, mean, marker=marker, markersize=4, **style)
    color = line.get_color()
    meanings = []
    if len(sound) > 1:
        band = _band(means, estimator, confidence)
        ax.fill_between(grid, *band, color=color, alpha=0.2, linewidth=0)
        if len(grid) == 1:  # The band has no width.
            ax.vlines(grid, *band, color=color, alpha=0.2, linewidth=8)
        middle = "mean" if estimator == "mean" else "interquartile mean"
        meanings = [
            f"Line: {middle} of seeds.",
            f"Band: its {100 * confidence:g}% bootstrap interval.",
        ]
    for run, points in drawn:
        if run.flaw == DIVERGED:
            xs, [ys] = _curves.binned([points], bins, are_episodes=not is_progress)
            ax.plot([*xs, points.x.max()], [*ys, ys[-1]], ":", color=color, linewidth=1)
            ax.plot(points.x.max(), ys[-1], "X", color=color, markeredgecolor="k", markersize=8)
    runs = [run for run, _ in seeds]
    if any(run.flaw == DIVERGED for run, _ in drawn):
        meanings.append("Cross: the last value of a seed that diverged, which is not averaged in.")
    note = _captions.Note(name, runs[0].task, len(runs), _runs.flaws(runs), meanings)
    vars(line)[_captions.NOTE] = note


def _band(means: np.ndarray, estimator: str, confidence: float) -> np.ndarray:
    """Returns the ends [2, B] of a percentile bootstrap interval over the runs [runs, B]."""
    draws = np.random.default_rng(0).integers(len(means), size=(len(means), _RESAMPLES))
    tails = [(1 - confidence) / 2, (1 + confidence) / 2]
    resampled = np.array([_across_runs(x[draws], estimator) for x in means.T])
    return np.quantile(np.sort(resampled), tails, axis=1)  # NumPy sorts faster than it selects.


def _load(
    source: _Source | Sequence[_Source], x: str, y: str, run_axis: int | None
) -> list[Experiment]:
    if isinstance(source, Experiment):  # from the command line
        return [source]
    if isinstance(source, str | os.PathLike):
        return [_experiments.load(source, y, x)]
    if isinstance(source, Sequence):
        return [experiment for part in source for experiment in _load(part, x, y, run_axis)]
    if isinstance(source, Records):
        source = logs.to_dataframe(source, run_axis=run_axis)
    if not isinstance(source, pd.DataFrame):
        raise TypeError(f"Expected a path, Records or a DataFrame, got {type(source).__name__}")
    return [Experiment(_runs.of(source), y, is_table=True)]


def _across_runs(values: np.ndarray, estimator: str) -> np.ndarray:
    if estimator == "mean":
        return values.mean(axis=0)
    trim = len(values) // 4
    return np.sort(values, axis=0)[trim : len(values) - trim].mean(axis=0)
