"""The picture of a finished run: its training curve, and its evaluations beside it."""

from collections.abc import Mapping
from pathlib import Path

from jaxroll import logs
from jaxroll.logs._pandas import pd
from jaxroll.logs._read._table import is_text

_MAX_EVALUATIONS = 5


def draw(target: Path, monitors: Mapping[str, list[str]], progress: Path | None) -> None:
    """Saves the picture, if there is anything to draw.

    Args:
        target: The picture's file.
        monitors: The logs of each monitor that has episodes, by its name in the legend, if any.
        progress: The progress table, if it may hold evaluations.
    """
    table = pd.DataFrame() if progress is None else logs.load_progress(progress)
    given = table.filter(regex="^eval/").dropna(axis=1, how="all")
    columns = [name for name in given.columns if not is_text(given[name])]
    columns = sorted(columns, key=lambda name: "return" not in name)[:_MAX_EVALUATIONS]
    first = 1 if monitors else 0  # The training curve has the panel before the evaluations.
    count = first + len(columns)
    if not count:
        return
    from jaxroll import plot
    from jaxroll.plot import _panels

    figure, axes = _panels.new(count)
    for name, files in monitors.items():
        plot.learning_curve(files, label=name or None, ax=axes[0])
    for column, ax in zip(columns, axes[first:], strict=True):
        plot.learning_curve(table, y=column, ax=ax).set_title("evaluation")
    if monitors:
        axes[0].set_title("training")
    figure.savefig(target, dpi=120)
