"""The `jaxroll` command: summaries and plots of logs."""

import argparse
import functools
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxroll._io import paths, stores
from jaxroll.logs import _labels
from jaxroll.logs._read import _experiments, _groups, _progress

_EPISODES = 100


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    args = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        try:
            args.command(args)
        except Exception as error:  # pandas and matplotlib raise many kinds for bad input.
            print("error:", "; ".join(str(error).splitlines()) or repr(error), file=sys.stderr)
            return 1
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "folders", nargs="+", metavar="DIR", help="a log, or a folder with logs in or below it"
    )
    common.add_argument("--strict", action="store_true", help="fail on a damaged row")
    common.add_argument(
        "--y", default="r", help="a column of the monitor or progress logs (default: r, the return)"
    )
    common.add_argument(
        "--by",
        action="append",
        metavar="LABEL",
        help="group runs by this label; may be repeated (default: all that differ, except seed)",
    )
    parser = argparse.ArgumentParser(prog="jaxroll", description="Look at the logs of runs.")
    commands = parser.add_subparsers(required=True)

    summary = commands.add_parser("summary", parents=[common], help="print a line for each run")
    summary.add_argument(
        "--last", type=_positive, help="rows to average (default: 100 episodes, or 1 progress row)"
    )
    summary.set_defaults(command=_summary)

    plot = commands.add_parser("plot", parents=[common], help="draw a learning curve for each DIR")
    plot.add_argument(
        "-o", "--out", default="learning_curve.png", help="a PNG, SVG or PDF (default: %(default)s)"
    )
    plot.add_argument("--x", choices=["steps", "episodes", "time"], default="steps")
    plot.add_argument("--estimator", choices=["mean", "iqm"], default="mean", help="across runs")
    plot.add_argument("--bins", type=_positive, default=50, help="points (default: %(default)s)")
    plot.set_defaults(command=_plot)
    return parser


def _summary(args: argparse.Namespace) -> None:
    tables: dict[str, tuple[pd.DataFrame, str, str]] = {}
    for folder in args.folders:
        runs = _experiments.load(folder, args.y, "steps", strict=args.strict)
        root = paths.locate(folder) if "://" in folder else Path(folder)
        tables |= {str(root / name): (x, runs.column, folder) for name, x in runs.tables.items()}
    frames = [table for table, *_ in tables.values()]
    by = args.by or _groups.varying(frames)
    shown = list(dict.fromkeys([*_labels.names_in(frames), *by]))
    _groups.check_names(frames, by)
    lines = []
    scores = []
    for run, (table, column, folder) in tables.items():
        for values, rows in _groups.split(table, shown):
            score, figures = _describe(run, rows, column, args.last)
            lines.append({"run": run} | _label_cells(shown, values) | figures)
            scores.append(((folder, *(values[shown.index(name)] for name in by)), score))
    _print(lines)
    if by:
        lines = []
        for (folder, *setting), group in _groups.gather(scores).items():
            # Each run counts once, however many episodes it has.
            statistics = pd.Series(group).agg(["mean", "std", "min", "max"], skipna=False)
            figures = {"runs": len(group), **statistics.add_suffix("_of_runs")}
            line = {"DIR": folder} if len(args.folders) > 1 else {}
            lines.append(line | _label_cells(by, setting) | figures)
        print()
        _print(lines)


def _describe(
    run: str, table: pd.DataFrame, column: str, last: int | None
) -> tuple[float, dict[str, Any]]:
    """Returns a run's mean over its last rows, and its line of the summary."""
    if _progress.is_progress(table):
        steps = _experiments.step_column([table])
        line = {"rows": len(table), steps: table[steps].max() if steps in table else None}
    else:
        _experiments.warn_if_cut_off(run, table)
        line = {"episodes": len(table), "steps": table["l"].sum(), "seconds": table["t"].max()}
        last = last or _EPISODES
    values = pd.Series(_experiments.numbers(table, column) if len(table) else [], dtype=float)
    recent = values.tail(last or 1)
    mean = recent.mean(skipna=False)
    name = "return" if column == "r" else column
    line |= {f"{name}_mean": mean, f"{name}_std": recent.std(ddof=0, skipna=False)}
    if column == "r":
        line |= {"return_best": values.max(), "length_mean": table["l"].tail(len(recent)).mean()}
    else:
        line |= {f"{name}_min": values.min(), f"{name}_max": values.max()}
    return mean, line


def _label_cells(names: Sequence[str], values: Sequence[Any]) -> dict[str, str]:
    """Returns labels as text, since two may agree in the six digits that figures are cut to."""
    # The "=", which `_print` removes, keeps a label apart from a figure of the same name.
    return {f"{name}=": str(value) for name, value in zip(names, values, strict=True)}


def _print(lines: list[dict[str, Any]]) -> None:
    table = pd.DataFrame(lines).rename(columns=lambda name: name.removesuffix("="))
    print(table.to_string(index=False, float_format="{:.6g}".format))


def _plot(args: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    from jaxroll import plot

    figure = Figure(layout="constrained")
    ax = figure.subplots()
    draw: Any = functools.partial(plot.learning_curve, x=args.x, estimator=args.estimator, ax=ax)
    found = [_experiments.load(x, args.y, args.x, strict=args.strict) for x in args.folders]
    _experiments.use_one_unit([table for runs in found for table in runs.tables.values()])
    for folder, runs in zip(args.folders, found, strict=True):
        tables = list(runs.tables.values())
        by = args.by or _groups.varying(tables)
        if by:
            label = folder if len(args.folders) > 1 else None
        else:
            label = folder if len(tables) == 1 else f"{folder} ({len(tables)} runs)"
        try:
            draw(runs, y=runs.column, bins=args.bins, by=by, label=label)
        except ValueError as error:
            raise ValueError(f"{folder}: {error}") from None
    known = Path(args.out).suffix[1:].lower() in figure.canvas.get_supported_filetypes()
    out = paths.locate(args.out if known else args.out + ".png")
    picture = io.BytesIO()
    figure.savefig(picture, dpi=150, format=out.suffix[1:].lower())
    stores.at(out).write(picture.getvalue())
    print(f"Wrote {out}")
