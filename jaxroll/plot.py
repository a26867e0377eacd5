"""Pictures of runs. Each function draws on matplotlib axes and returns them."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxroll import logs
from jaxroll.logs._read import _experiments, _groups, _progress, _results
from jaxroll.logs._read._experiments import numbers
from jaxroll.monitor._records import Records
from jaxroll.transition import Transition

__all__ = ["learning_curve", "rollout"]

_Source = str | os.PathLike[str] | Records | pd.DataFrame

_X_LABELS = {"steps": "environment steps", "episodes": "episodes", "time": "wall time (s)"}
_Y_LABELS = {"r": "episode return", "l": "episode length"}
_RESAMPLES = 2000
_MAX_LEGEND = 20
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
    """Draws a curve for each setting, averaging within each run first and then across runs.

    So a run with many short episodes counts no more than any other. A curve covers the range
    in which every run has episodes, and a run's empty bins within it are interpolated. With
    several runs, the band is a percentile bootstrap interval over runs.

    Args:
        source: A log folder (see `logs.load_runs`), a log, records, a table of episodes or of
            progress, or a list of these. A `run` column tells a table's runs apart.
        x: What to plot against. Records have no time, and progress tables only steps.
        y: The column to plot: `r`, `l`, an info value, or any column of the progress tables.
        estimator: Across runs, the mean or the interquartile mean (of the middle half).
        confidence: The coverage of the band.
        bins: The number of equal intervals of `x` to average within.
        run_axis: The axis of the records that is seeds, if any.
        label: The curve's name in the legend.
        ax: Where to draw. By default, a new figure.
        by: A label or other column, or several: each of their values gets a curve. By default,
            the labels from `driver.run` that differ among the logs, other than `seed`.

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
    found = _runs(source, x, y, run_axis)
    tables = [table for runs in found for table in runs.tables.values()]
    if by is None:
        by = _groups.varying(tables)
    by = [by] if isinstance(by, str) else list(by)
    y = found[0].column if found else y  # With only evaluations, `r` is their mean return.
    is_progress = x == "steps" and any(map(_progress.is_progress, tables))
    steps = _experiments.step_column(tables) if is_progress else ""

    _groups.check_names(tables, by)
    groups = _groups.gather(part for table in tables for part in _groups.split(table, by))
    curves = []
    empty = 0
    for values, group in groups.items():
        runs = [_points(table, steps or x, y) for table in group]
        points = [(xs, ys) for xs, ys in runs if len(xs)]
        empty += len(group) - len(points)
        if points:
            pairs = (f"{name}={value}" for name, value in zip(by, values, strict=True))
            name = ": ".join(filter(None, [label, ", ".join(pairs)]))
            curves.append((name, *_binned(points, bins, keep_few=is_progress)))
    kind = "row" if is_progress else "episode"
    if not curves:
        raise ValueError(f"There is no finished {kind} with a value of {y!r} to plot")
    if empty:
        warnings.warn(f"Left out {empty} run(s) with no {kind}s", stacklevel=2)

    ax = ax or _new_axes()
    most_markers = _MAX_MARKERS if is_progress else 2
    for i, (name, grid, means) in enumerate(curves):
        style = _style(i, len(curves), name)
        style["marker"] = "o" if len(grid) <= most_markers else ""
        (line,) = ax.plot(grid, _across_runs(means, estimator), markersize=4, **style)
        if len(means) > 1:
            band = _band(means, estimator, confidence)
            ax.fill_between(grid, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    unit = "step" if steps == "step" else _X_LABELS[x]
    if is_progress and {unit, ax.get_xlabel()} == {"step", _X_LABELS[x]}:
        warnings.warn(f"These axes now mix {ax.get_xlabel()!r} with {unit!r}", stacklevel=2)
    ax.set_xlabel(unit)
    ax.set_ylabel(_Y_LABELS.get(y, y), parse_math=False)
    if x != "time":
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.grid(alpha=0.3)
    if any(name for name, _, _ in curves):
        if len(ax.get_legend_handles_labels()[1]) > _MAX_LEGEND // 2:
            ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
        else:
            ax.legend()
    return ax


def _style(index: int, count: int, name: str) -> dict[str, Any]:
    """Gives each of many curves a colour of its own. Of very many, the legend names only some."""
    style: dict[str, Any] = {}
    if count > _MAX_LEGEND:
        style["color"] = colormaps["viridis"](index / (count - 1))
    elif count > _MAX_LEGEND // 2:
        style["color"] = colormaps["tab20"](index)
    if name and index in np.linspace(0, count - 1, min(count, _MAX_LEGEND)).round():
        # Escaped, or matplotlib would typeset $...$ and hide a label that starts with _.
        style["label"] = ("\u200b" if name.startswith("_") else "") + name.replace("$", r"\$")
    return style


def _band(means: np.ndarray, estimator: str, confidence: float) -> np.ndarray:
    """Returns the ends [2, B] of a percentile bootstrap interval over the runs [runs, B]."""
    draws = np.random.default_rng(0).integers(len(means), size=(len(means), _RESAMPLES))
    tails = [(1 - confidence) / 2, (1 + confidence) / 2]
    return np.array([np.quantile(_across_runs(x[draws], estimator), tails) for x in means.T]).T


def _new_axes() -> Axes:
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _runs(
    source: _Source | Sequence[_Source], x: str, y: str, run_axis: int | None
) -> list[_experiments.Runs]:
    if isinstance(source, _experiments.Runs):  # from the command line
        return [source]
    if isinstance(source, str | os.PathLike):
        return [_experiments.load(source, y, x)]
    if isinstance(source, Sequence):
        return [runs for part in source for runs in _runs(part, x, y, run_axis)]
    if isinstance(source, Records):
        source = logs.to_dataframe(source, run_axis=run_axis)
    if not isinstance(source, pd.DataFrame):
        raise TypeError(f"Expected a path, Records or a DataFrame, got {type(source).__name__}")
    if _progress.is_progress(source):  # In a table, NaN stands for a row without the column.
        source = source[~np.isnan(numbers(source, y))]
    return [_experiments.Runs(_results.split_runs(source), y)]


def _points(frame: pd.DataFrame, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each row of one run lies, and its value. `x` is a kind of axis, or a column."""
    if frame.empty:
        return np.empty(0), np.empty(0)
    if x == "episodes":
        xs = np.arange(1.0, len(frame) + 1)
    elif x != "steps":
        xs = numbers(frame, "t" if x == "time" else x)
    elif "step" in frame and frame["step"].is_monotonic_increasing:
        xs = numbers(frame, "step")
    else:
        xs = numbers(frame, "l").cumsum()
    ys = numbers(frame, y)
    _experiments.warn_if_cut_off("The curve", frame)
    if not np.isfinite(xs).all():
        raise ValueError(f"Cannot plot against x={x!r}: an episode has no finite value of it")
    finite = np.isfinite(ys)
    if not finite.all():
        kind = "row" if _progress.is_progress(frame) else "episode"
        warnings.warn(f"Left out {np.sum(~finite)} {kind}(s) with no finite {y!r}", stacklevel=3)
    return xs[finite], ys[finite]


def _binned(
    points: list[tuple[np.ndarray, np.ndarray]], bins: int, *, keep_few: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a common grid [B], and each run's mean on it [runs, B]."""
    first = points[0][0]
    if keep_few and len(first) <= bins and all(np.array_equal(xs, first) for xs, _ in points):
        return first, np.array([ys for _, ys in points])
    start = min(xs.min() for xs, _ in points)
    end = min(xs.max() for xs, _ in points)
    edges = np.linspace(start, end, bins + 1)
    means = []
    for xs, ys in points:
        # Bins go on past the end, so that a run can be interpolated right up to it.
        index = np.floor((xs - start) / (edges[1] - edges[0] or 1.0))
        index = np.where(xs <= end, np.minimum(index, bins - 1), np.maximum(index, bins))
        means.append(pd.DataFrame({"x": xs, "y": ys}).groupby(index).mean())
    centers = pd.concat(means).groupby(level=0)["x"].mean()
    shared = centers.loc[max(mean.index[0] for mean in means) : bins - 1]
    if shared.empty:
        raise ValueError("The runs have no range of x in common. Plot them one by one.")
    curves = [np.interp(shared.index, mean.index, mean["y"]) for mean in means]
    return shared.to_numpy(), np.array(curves)


def _across_runs(values: np.ndarray, estimator: str) -> np.ndarray:
    trim = len(values) // 4 if estimator == "iqm" else 0
    return np.sort(values, axis=0)[trim : len(values) - trim].mean(axis=0)


def rollout(steps: Transition, *, mask: ArrayLike | None = None, ax: Axes | None = None) -> Axes:
    """Draws each environment's rewards over time, marking terminations and truncations.

    Args:
        steps: Transitions of shape [T, N] or [T]. Trailing reward axes are summed.
        mask: Which steps are real, in the same shape. The others are grey and unmarked.
        ax: Where to draw. By default, a new figure.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxroll import Transition, plot
        >>> ends = np.array([False, True, False])
        >>> steps = Transition(None, None, np.ones(3), ends, np.zeros(3, bool), None)
        >>> plot.rollout(steps, ax=Figure().subplots()).get_xlabel()
        'time step'
    """
    shape = np.shape(steps.terminated)
    if len(shape) not in (1, 2) or 0 in shape:
        raise ValueError(f"Expected steps of shape [T, N] or [T], got {shape}")
    if mask is not None and np.shape(mask) != shape:
        raise ValueError(f"Expected a mask of shape {shape}, got {np.shape(mask)}")
    real, terminated, truncated = (
        np.asarray(flag, bool).reshape(shape[0], -1)
        for flag in (np.ones(shape) if mask is None else mask, steps.terminated, steps.truncated)
    )
    reward = np.asarray(steps.reward, np.float64).reshape(*real.shape, -1).sum(-1)

    ax = ax or _new_axes()
    image = ax.imshow(
        np.ma.masked_where(~real, reward).T,
        cmap=colormaps["Blues"].with_extremes(bad="0.75"),
        aspect="auto",
        interpolation="nearest",
    )
    ax.figure.colorbar(image, ax=ax, label="reward")
    for name, flag, marker, color in (
        ("terminated", terminated, "X", "tab:red"),
        ("truncated", truncated & ~terminated, "o", "gold"),
    ):
        time, env = np.nonzero(flag & real)
        ax.scatter(time, env, marker=marker, c=color, edgecolors="k", linewidths=0.5, label=name)
    ax.set(xlabel="time step", ylabel="environment")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    return ax
