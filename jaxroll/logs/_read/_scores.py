"""Gives each run of several methods its final score."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxroll._io import paths as _paths
from jaxroll.logs._pandas import pd
from jaxroll.logs._read import _experiments, _groups, _methods, _progress, _runs, _sample
from jaxroll.logs._read._runs import DIVERGED, Run, listed

EPISODES = 100
_SHORTER = 0.9  # Rounding up to whole updates, or evaluating at other times, costs less than this.
_NO_TASK = "unknown task"


class Scores(NamedTuple):
    """The runs of a comparison."""

    table: pd.DataFrame  # as from `load_scores`
    runs: list[Run]  # one for each of its rows
    column: str
    x: str  # as `_curves.points` takes it: "steps" for episodes, or a progress column
    meaning: str  # a sentence on what a score is
    notes: list[str]  # what is amiss


def load_scores(
    *paths: str | os.PathLike[str],
    y: str | None = None,
    by: str | Sequence[str] | None = None,
    last: int | None = None,
    without: str | Sequence[str] = (),
) -> pd.DataFrame:
    r"""Reads the final score of every run of some methods, for `jaxroll.compare`.

    A method is one of the paths with one setting, and a task is an `env_id`. A score is what
    `jaxroll summary` prints. Runs that are shorter than others of their task get a warning.

    Args:
        *paths: A folder for each method, with its logs in or below it.
        y: A column of the monitor logs or of the progress tables, such as `"eval/return"`. By
            default, the return of the training episodes.
        by: The labels or names in the config that tell methods apart. By default, those that
            differ within a task, other than seeds.
        last: How many rows to average: by default the 100 episodes that began last, or the last
            progress row that has `y`.
        without: Tasks, methods or runs to leave out, by name.

    Returns:
        A row for each run: `method`, `task`, `run` and `score`, which is NaN if it diverged.

    Raises:
        ValueError: If a run has no score, or would be scored on another quantity than the others.

    Examples:
        >>> import tempfile
        >>> from jaxroll import logs
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Path(folder, "ppo").mkdir()
        ...     log = '#{"t_start": 0, "env_id": "Toy-v0"}\nr,l,t\n1,9,1\n4,9,2\n'
        ...     _ = Path(folder, "ppo", "monitor.csv").write_text(log)
        ...     logs.load_scores(Path(folder, "ppo")).drop(columns="run")
          method    task  score
        0    ppo  Toy-v0    2.5
    """
    found = load(paths, y, by, last, without)
    for note in found.notes:
        warnings.warn(note, stacklevel=2)
    return found.table


def load(
    paths: Sequence[str | os.PathLike[str]],
    y: str | None,
    by: str | Sequence[str] | None,
    last: int | None,
    without: str | Sequence[str],
    *,
    strict: bool = False,
) -> Scores:
    """As `load_scores`, but keeps the runs, and returns the warnings as notes."""
    if last is not None and last < 1:
        raise ValueError(f"last must be at least 1, got {last}")
    by = [by] if isinstance(by, str) else None if by is None else list(by)
    rows, column = _read(paths, y or "r", by, strict)
    without = [without] if isinstance(without, str) else list(without)
    unknown = set(without).difference(*(_names(*row) for row in rows))
    if unknown:
        raise ValueError(f"No task, method or run is named {listed(sorted(unknown))}")
    rows = [row for row in rows if set(_names(*row)).isdisjoint(without)]
    if not rows:
        raise ValueError(f"No run is left without {listed(without)}")
    nameless = [run.name for _, run in rows if not run.task]
    if 0 < len(nameless) < len(rows):
        raise ValueError(f"Without an env_id in their logs, these have no task: {listed(nameless)}")

    lacking = [run.name for _, run in rows if len(run.table) and column not in run.table]
    if lacking:
        raise ValueError(f"Other runs have {column!r}, but not {listed(lacking)}")
    runs = [_sample.checked(run, column, run.name) for _, run in rows]
    table = pd.DataFrame([_names(*row) for row in rows], columns=["method", "task", "run"])
    table["score"] = [_score(run, column, last) for run in runs]
    unscored = [
        f"{run.name} ({run.flaw or 'NaN or inf in its last rows'})"
        for run, score in zip(runs, table["score"], strict=True)
        if run.flaw != DIVERGED and not np.isfinite(score)
    ]
    if unscored:
        raise ValueError(
            f"These runs have no score: {listed(unscored)}. Run them further, or leave them out "
            "with `without`."
        )

    x = "steps"
    meaning = f"its mean {'return' if column == 'r' else column} in its last "
    meaning += f"{last or EPISODES} training episodes"
    if _progress.is_progress(runs[0].table):
        x = _experiments.step_column([run.table for run in runs])
        meaning = f"the mean of its last {last} {column}" if last else f"its last {column}"
    notes = [f"Left out: {listed(without)}."] if without else []
    notes += _shorter(runs, table, x)
    flawed = [run for run in runs if run.flaw != DIVERGED and _runs.flaws([run])]
    if flawed:
        details = (f"{run.name} ({run.flaw or _runs.flaws([run])[0]})" for run in flawed)
        notes.append(f"These scores may favour short episodes: {listed(details)}.")
    return Scores(table, runs, column, x, f"A run's score is {meaning}.", notes)


def _read(
    paths: Sequence[str | os.PathLike[str]], y: str, by: Sequence[str] | None, strict: bool
) -> tuple[list[tuple[str, Run]], str]:
    """Returns each run with its method, and the column that all of them are scored on."""
    if not paths:
        raise ValueError("Give a path for each method.")
    roots = list(map(_paths.locate, paths))
    places = [Path(os.path.normpath(Path.cwd() / str(root))) for root in roots]
    if len(set(places)) < len(places):
        raise ValueError(f"A path is given twice among {listed(paths)}")
    parent = os.path.commonpath([place.parent for place in places])
    rows: list[tuple[str, Run]] = []
    quantities = {}
    for root, place in zip(roots, places, strict=True):
        runs, column, _ = _experiments.load(root, y, "steps", strict=strict, whole=True)
        log = "progress table" if _progress.is_progress(runs[0].table) else "monitor log"
        quantities[column, log] = f"{root} has {column!r} in a {log}"
        # In a comparison of a sweep with a baseline, only the sweep has the labels.
        own = by and [x for x in by if any(x in run.settings or x in run.table for run in runs)]
        runs = _groups.split([run._replace(name=str(root / run.name)) for run in runs], own)
        stem = place.relative_to(parent).as_posix()
        methods = [f"{stem}: {name}" if name else stem for name in _methods.names(runs, own)]
        rows += zip(methods, runs, strict=True)
    if len(quantities) > 1:
        raise ValueError(
            f"The methods would be scored on different quantities: {listed(quantities.values())}. "
            "Choose a `y` that all have."
        )
    for name in by or ():
        if not any(name in run.settings for _, run in rows):
            raise ValueError(f"No run has a label or a name in its config that is {name!r}")
    return rows, column


def _names(method: str, run: Run) -> tuple[str, str, str]:
    return method, run.task or _NO_TASK, run.name


def is_final(run: Run, last: int | None) -> np.ndarray:
    """Marks the rows that a score averages.

    Episodes are the sample's that began last, with any that began together with them.
    """
    count = len(run.table)
    if not count or run.flaw == DIVERGED:  # Its last good score is not its result.
        return np.zeros(count, bool)
    if _progress.is_progress(run.table):
        return np.arange(count) >= count - (last or 1)
    began = _runs.numbers(run.table, _sample.BEGAN)
    return began >= np.sort(began[~np.isnan(began)])[-(last or EPISODES) :].min(initial=np.inf)


def _score(run: Run, column: str, last: int | None) -> float:
    final = is_final(run, last)
    return _runs.numbers(run.table, column)[final].mean() if final.any() else np.nan


def _shorter(runs: list[Run], table: pd.DataFrame, x: str) -> list[str]:
    """Returns a note of the runs that end before others of their task, or before their plan."""
    ends = np.full(len(runs), np.nan)
    running = np.zeros(len(runs))  # steps that may have gone into episodes that did not end
    for i, run in enumerate(runs):
        if run.flaw != DIVERGED and x == "steps":
            ended = _runs.numbers(run.table, _sample.ENDED)
            ends[i] = ended.max()
            running[i] = np.nanmax(ended - _runs.numbers(run.table, _sample.BEGAN))
        elif run.flaw != DIVERGED and x in run.table:
            ends[i] = _runs.numbers(run.table, x).max()
    # `step` counts updates, whose size differs between methods.
    peers = [table["task"], table["method"]] if x == "step" else [table["task"]]
    longest = pd.Series(ends).groupby(peers).transform("max").to_numpy()
    if x != "step":  # The examples record how long a run is meant to be.
        planned = (run.config.get("total_steps") for run in runs)
        longest = np.fmax(longest, [n if isinstance(n, int | float) else 0 for n in planned])
    short = np.flatnonzero(ends + running < _SHORTER * longest)
    details = [f"{runs[i].name} ({ends[i]:,.0f} of {longest[i]:,.0f} steps)" for i in short]
    note = f"Unfinished, or shorter than others, and scored where they end: {listed(details)}."
    return [note] if details else []
