"""The figure that compares methods across tasks."""

import io
import math
import os
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxroll.compare import _report, _samples, _statistics
from jaxroll.compare._report import Report
from jaxroll.logs._read import _curves, _scores
from jaxroll.plot import _captions, _learning

_LITERAL: Any = {"parse_math": False, "usetex": False}
_BINS = 40
_THRESHOLDS = 200
_NAME_CHARACTERS = 32
# Inches. The layout is worked out here, since matplotlib's takes many seconds for 57 panels.
_CHARACTER = 0.08
_LINE = 0.17
_MARGIN = 0.9
_GAP = 0.65


class Comparison(Figure):
    """A figure that shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        """A notebook shows a figure that pyplot does not know only if it has this."""
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def compare(
    *paths: str | os.PathLike[str],
    y: str | None = None,
    normalize: _samples.Bounds | None = None,
    by: str | Sequence[str] | None = None,
    last: int | None = None,
    without: str | Sequence[str] = (),
) -> Figure:
    r"""Draws how methods compare across tasks.

    The figure has the learning curves of each task, the four statistics of `compare.aggregate`, a
    performance profile, and the probabilities of `compare.improvement`. What is amiss with the runs
    stands in its caption, and is a warning too.

    Args:
        *paths: A folder for each method, with its logs in or below it.
        y: What to draw and to score, as for `logs.load_scores`.
        normalize: Each task's `(low, high)` scores. Where `compare.aggregate` needs these and there
            are none, they are taken from the runs.
        by: As for `logs.load_scores`.
        last: As for `logs.load_scores`.
        without: As for `logs.load_scores`.

    Returns:
        A figure that pyplot does not know. Its axes are the tasks, the four statistics, the profile
        and, with several methods, the probabilities.

    Examples:
        >>> import pathlib, tempfile
        >>> from jaxroll import plot
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for seed in range(2):
        ...         log = f'#{{"t_start": 0, "env_id": "Toy-v0"}}\nr,l,t\n{seed},9,1\n'
        ...         _ = pathlib.Path(folder, f"seed{seed}.monitor.csv").write_text(log)
        ...     [ax.get_title() for ax in plot.compare(folder).axes]
        ['Toy-v0', 'IQM', 'Mean', 'Median', 'Optimality gap', 'Performance profile']
    """
    return draw(_report.of(_scores.load(paths, y, by, last, without), normalize))


def draw(report: Report) -> Figure:
    """Returns the figure of a report."""
    count = len(report.methods)
    palette = colormaps["tab10"].colors  # type: ignore[attr-defined]
    styles = [_captions.style(i, count, "") or {"color": palette[i]} for i in range(count)]
    colors = {name: style["color"] for name, style in zip(report.methods, styles, strict=True)}
    names = {name: textwrap.fill(name, _NAME_CHARACTERS) for name in report.methods}
    name_width = _CHARACTER * max(len(x) for name in names.values() for x in name.split("\n"))
    name_height = _LINE * _lines(*names.values()) + 0.1

    rows = math.ceil(len(report.tasks) / max(4, math.isqrt(len(report.tasks)) + 2))
    columns = math.ceil(len(report.tasks) / rows)
    width = max(12, 2.2 * columns + _MARGIN)
    title_characters = int((width - _MARGIN) / columns / _CHARACTER) - 4
    titles = [textwrap.fill(task, title_characters) for task in report.tasks]
    title_height = _LINE * _lines(*titles) + 0.1
    panel_height = 2.6 if rows == 1 else 1.8 if columns <= 4 else 1.3
    legend_columns = min(count, int((width - 0.5) / (name_width + 0.8)))
    curves = "Curves show the mean of seeds and its interval."
    if report.scores.table["score"].hasnans:
        curves += " A seed that diverged is dotted, up to a cross."
    notes = [f"{report.notes[0]} {curves}", *report.notes[1:]]
    caption = "\n".join(textwrap.fill(note, int((width - 1) / 0.07)) for note in notes)

    heights = [
        math.ceil(count / legend_columns) * name_height + 0.2 + title_height,  # the legend
        rows * panel_height + (rows - 1) * (0.35 + title_height),
        1.0,
        max(0.6, count * name_height),
        1.0,
        max(2.6, len(report.pairs) * name_height),
        0.8 + _LINE * _lines(caption),
    ]
    tops = 1 - np.r_[0, np.cumsum(heights)] / sum(heights)
    figure = Comparison(figsize=(width, sum(heights)))
    figure.set_layout_engine("none")  # whatever the user's rcParams say

    def cells(band: int, left: float, right: float, *shape: int, **spaces: float) -> Any:
        edges: Any = {"left": left / width, "right": right / width, **spaces}
        return figure.add_gridspec(*shape, top=tops[band], bottom=tops[band + 1], **edges)

    right = width - 0.3
    panel_width = (right - _MARGIN + _GAP) / columns - _GAP
    spaces = {"wspace": _GAP / panel_width, "hspace": (0.35 + title_height) / panel_height}
    grid = cells(1, _MARGIN, right, rows, columns, **spaces)
    for i, task in enumerate(report.tasks):
        ax = _panel(figure, grid[i], titles[i])
        _draw_task(ax, report, task, colors)
        if i % columns == 0:
            label = _learning.Y_LABELS.get(report.scores.column, report.scores.column)
            ax.set_ylabel(textwrap.fill(label, int(panel_height / _CHARACTER)), **_LITERAL)
        if i + columns >= len(report.tasks):
            ax.set_xlabel("step" if report.scores.x == "step" else "environment steps")

    unit = "score" if report.bounds is None else "normalized score"
    grid = cells(3, max(_MARGIN, name_width + 0.4), right, 1, 4, wspace=0.15)
    for i, (statistic, title) in enumerate(_statistics.STATISTICS.items()):
        ax = _panel(figure, grid[i], title)
        own = report.aggregates[report.aggregates["statistic"] == statistic].set_index("method")
        figures = own.loc[report.methods, ["value", "low", "high"]].to_numpy()
        _draw_intervals(ax, figures, list(colors.values()), list(names.values()) if i == 0 else [])
        ax.set_xlabel("lower is better" if statistic == "optimality_gap" else unit)

    middle = min(width / 2, right - 2 * name_width - 3.2) if report.pairs else right
    ax = _panel(figure, cells(5, _MARGIN, middle, 1, 1)[0], "Performance profile")
    _draw_profile(ax, report, colors, unit)
    if report.pairs:
        grid = cells(5, middle + name_width + 0.5, right - name_width, 1, 1)
        _draw_pairs(_panel(figure, grid[0], "Probability of improvement"), report, colors, names)

    handles = [Line2D([], [], color=color, linewidth=3) for color in colors.values()]
    legend = figure.legend(
        handles, ["-"] * count, loc="upper center", ncols=legend_columns, frameon=False, fontsize=10
    )
    for text, name in zip(legend.get_texts(), names.values(), strict=True):
        text.set(text=name, **_LITERAL)
    figure.text(0.5 / width, 0.15 / sum(heights), caption, color="0.3", fontsize=9, **_LITERAL)
    return figure


def _lines(*texts: str) -> int:
    return 1 + max(text.count("\n") for text in texts)


def _panel(figure: Figure, cell: Any, title: str) -> Axes:
    ax = figure.add_subplot(cell)
    ax.set_title(title, fontsize=10, y=1, **_LITERAL)  # With `y`, no tick is measured to place it.
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    ax.tick_params(labelsize=9)
    ax.grid(alpha=0.3)
    return ax


def _draw_task(ax: Axes, report: Report, task: str, colors: dict[str, Any]) -> None:
    table, runs, column, x, *_ = report.scores
    rows = table[table["task"] == task]
    for method, color in colors.items():
        own = [runs[i] for i in rows.index[rows["method"] == method]]
        try:
            seeds = [(run, _curves.points(run.table, x, column)) for run in own]
            _learning.draw(ax, method, seeds, {"color": color}, _BINS, "mean", 0.95, x != "steps")
        except ValueError as error:
            raise ValueError(f"{method} on {task}: {error}") from None
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
    if max(map(abs, ax.get_ylim())) >= 1e4:  # Long numbers would run into the next panel.
        ax.yaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_intervals(ax: Axes, figures: np.ndarray, colors: list[Any], names: list[str]) -> None:
    """Draws a row for each (value, low, high)."""
    value, low, high = figures.T
    rows = np.arange(len(figures))
    ax.use_sticky_edges = False
    ax.hlines(rows, low, high, colors=colors, linewidth=11, alpha=0.5)
    ax.scatter(value, rows, c=colors, edgecolors="k", linewidths=0.6, zorder=3)
    ax.set_yticks(rows[: len(names)], names, **_LITERAL)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.grid(False, axis="y")
    if np.isnan(value).all():
        ax.set_xticks([])
        ax.text(0.5, 0.5, "needs normalize", ha="center", va="center", transform=ax.transAxes)


def _span(report: Report) -> tuple[float, float]:
    """Returns the range of the scores, without far outliers that lie outside 0 to 1.

    A few huge scores, as Atari's normalized ones have, would squeeze the rest into a corner.
    """
    methods = (np.concatenate(_samples.floored(own)) for own in report.samples.values())
    low, first, third, high = np.array([np.quantile(x, [0, 0.25, 0.75, 1]) for x in methods]).T
    reach = np.where(third > first, 5 * (third - first), np.inf)
    lowest = np.min(first - reach, initial=0)
    highest = np.max(third + reach, initial=1)
    return max(low.min(), lowest), min(high.max(), highest)


def _draw_profile(ax: Axes, report: Report, colors: dict[str, Any], unit: str) -> None:
    low, high = _span(report)
    margin = 0.03 * (high - low) or 0.5
    thresholds = np.linspace(low - margin, high + margin, _THRESHOLDS)
    for method, color in colors.items():
        share, *band = _statistics.profile(report.samples[method], thresholds)
        ax.plot(thresholds, share, color=color)
        ax.fill_between(thresholds, *band, color=color, alpha=0.2, linewidth=0)
    ax.locator_params(axis="x", nbins=7)
    ax.set(xlabel=unit, ylabel="share of runs above it", ylim=(-0.03, 1.03), xmargin=0)


def _draw_pairs(ax: Axes, report: Report, colors: dict[str, Any], names: dict[str, str]) -> None:
    figures = np.array(list(report.pairs.values()))
    firsts = [a for a, _ in report.pairs]
    _draw_intervals(ax, figures, [colors[a] for a in firsts], [names[a] for a in firsts])
    beside: Any = {"transform": ax.get_yaxis_transform(), "va": "center", "fontsize": 9}
    for row, (_, b) in enumerate(report.pairs):
        ax.text(1.03, row, names[b], **beside, **_LITERAL)
    ax.axvline(0.5, color="0.3", linewidth=0.8, linestyle="--")
    ax.set(xlim=(-0.03, 1.03), xticks=[0, 0.5, 1], xlabel="P(left beats right)")
