"""Finds the runs that have a column, in whichever of their logs, and their labels."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxroll._core import checks
from jaxroll._io import paths, stores
from jaxroll.logs import _labels
from jaxroll.logs._read import _evaluations, _progress, _results

# Where Stable-Baselines3 and `driver.run`, Stable-Baselines and Spinning Up count steps.
_ENV_STEPS = (_evaluations.STEPS, "total_timesteps", "TotalEnvInteracts")


class Runs(NamedTuple):
    """The tables of the runs at a path."""

    tables: dict[str, pd.DataFrame]  # by name, relative to the path
    column: str


def load(path: str | os.PathLike[str], column: str, x: str, *, strict: bool = False) -> Runs:
    """Reads monitor logs if they have the column, and otherwise the progress rows that give it.

    Where there are only Stable-Baselines3's evaluations, `r` stands for their mean return.
    """
    root = paths.locate(path)
    with stores.at(root).reading():
        is_progress = root.is_file() and (root.suffix == ".npz" or root.name in _progress.NAMES)
        folders = [] if is_progress else _results.log_folders(root)
        tables = _results.read_runs(root, folders, strict)
        if any(column in table for table in tables.values()):
            if not root.is_file():
                _label_monitors(tables, root, folders)
            return Runs(tables, column)

        files = [root] if is_progress else _progress_files(root)
        if column == "r":
            files = [file for file in files if file.suffix == ".npz"]
            column = _evaluations.RETURN
        known = [name for table in tables.values() for name in table]
        runs = _read_progress(root, files, column, known, strict)
    if x != "steps":
        raise ValueError(f"{column!r} is a progress column, which has steps and no {x}")
    return runs


def _label_monitors(tables: dict[str, pd.DataFrame], root: Path, folders: list[Path]) -> None:
    """Labels each of a run's monitors with its name, so that they are not taken for seeds."""
    monitors = {Path(*x.relative_to(root).parts) for x in folders if _labels.run_folder(x) != x}
    if len({folder.name for folder in monitors}) > 1:
        for name, table in tables.items():
            folder = Path(name) if Path(name) in monitors else Path(name).parent
            if folder in monitors:
                table[_labels.MONITOR] = folder.name
                _labels.marked(table, [*_labels.names_in([table]), _labels.MONITOR])


def _read_progress(root: Path, files: list[Path], column: str, known: list, strict: bool) -> Runs:
    """Reads the files that have the column. The error for none lists theirs, after `known`."""
    tables: dict[str, pd.DataFrame] = {}
    used: list[Path] = []
    for file in files:
        # Stable-Baselines3 logs an evaluation twice: in progress.csv, and beside or below it.
        if any(map(file.is_relative_to, used)):
            continue
        table = _progress.read(file, strict, column)
        known.extend(table)
        if column in table:
            name = Path(*file.relative_to(root).parts[:-1])
            tables |= {(name / run).as_posix(): x for run, x in _results.split_runs(table).items()}
            used.append(file.parent)
    if not known:
        raise _results.no_logs_error(root)
    if not used:
        raise _missing_column(f"The logs at {root} have", column, dict.fromkeys(known))
    folders = dict.fromkeys(file.parent for file in files)
    others = [x for x in folders if not any(x.is_relative_to(y) or x in y.parents for y in used)]
    if others:
        message = f"Left out {len(others)} folder(s) with no {column!r}, such as {others[0]}"
        warnings.warn(message, stacklevel=5)
    return Runs(_results.in_natural_order(tables), column)


def _missing_column(subject: str, column: str, known: Iterable[object]) -> ValueError:
    names = list(map(str, known))
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    message = f"{subject} no column {column!r}, only {names[:40]}{more}"
    return ValueError(f"{message}. {checks.suggestion(column, names)}".removesuffix(". "))


def step_column(tables: Sequence[pd.DataFrame]) -> str:
    """Returns the x axis for these tables: environment steps if every row has them, or `step`."""
    complete = (x for x in _ENV_STEPS if all(x in t and t[x].notna().all() for t in tables))
    return next(complete, "step")


def use_one_unit(tables: list[pd.DataFrame]) -> None:
    """Deletes the environment steps if only some tables have them, so that all use `step`."""
    have_step = all(_progress.is_progress(table) and "step" in table for table in tables)
    if have_step and step_column(tables) == "step":
        for table in tables:
            for name in table.columns.intersection(list(_ENV_STEPS)):
                del table[name]


def numbers(table: pd.DataFrame, name: str) -> np.ndarray:
    """Returns a column as floats."""
    if name not in table:
        raise _missing_column("The logs have", name, table)
    try:
        return table[name].to_numpy(np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"The column {name!r} holds text, not numbers") from None


def warn_if_cut_off(subject: str, table: pd.DataFrame) -> None:
    """Warns of the episodes that `max_steps` cut off, which `subject` counts like any other."""
    count = table["complete"].isin([False]).sum() if "complete" in table else 0
    if count:
        warnings.warn(f"{subject} counts {count} episode(s) that were cut off", stacklevel=4)


def _progress_files(root: Path) -> list[Path]:
    found = [] if root.is_file() else _results.walk(root)
    return [x / name for x, _, names in found for name in _progress.NAMES if name in names]
