"""Finds the runs that have a column, in whichever of their logs, and their labels."""

import os
import warnings
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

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
        is_file = root.is_file()
        is_progress = is_file and (root.suffix == ".npz" or root.name in _progress.NAMES)
        folders = [] if is_progress else _results.log_folders(root)
        tables = _results.read_runs(root, folders, strict)
        if any(column in table for table in tables.values()):
            return Runs(_with_monitors(tables, root, [] if is_file else folders), column)

        files = [root] if is_progress else [] if is_file else _progress_files(root)
        if column == "r":
            files, column = [file for file in files if file.suffix == ".npz"], _evaluations.RETURN
        known = dict.fromkeys(name for table in tables.values() for name in table)
        runs = _read_progress(root, files, column, known, strict)
    if x != "steps":
        raise ValueError(f"{column!r} is a progress column, which has steps and no {x}")
    return runs


def _with_monitors(
    tables: dict[str, pd.DataFrame], root: Path, folders: list[Path]
) -> dict[str, pd.DataFrame]:
    """Labels the tables of runs with several monitors, which are not seeds."""
    own = {Path(*x.relative_to(root).parts) for x in folders if _labels.run_folder(x) != x}
    if len({folder.name for folder in own}) > 1:
        for name, table in tables.items():
            if folder := next((x for x in (Path(name), Path(name).parent) if x in own), None):
                table[_labels.MONITOR] = folder.name
                _labels.marked(table, [*_labels.names_in([table]), _labels.MONITOR])
    return tables


def _read_progress(
    root: Path, files: list[Path], column: str, known: dict[Hashable, Any], strict: bool
) -> Runs:
    tables: dict[str, pd.DataFrame] = {}
    used: list[Path] = []
    for file in files:
        # Stable-Baselines3 logs an evaluation twice: in progress.csv, and beside or below it.
        if any(map(file.is_relative_to, used)):
            continue
        known |= dict.fromkeys(table := _progress.read(file, strict, column))
        if column in table:
            name = Path(*file.relative_to(root).parts[:-1])
            tables |= {(name / run).as_posix(): x for run, x in split_runs(table).items()}
            used.append(file.parent)
    if not known:
        raise _results.no_logs_error(root)
    if not used:
        raise missing_column(f"The logs at {root} have", column, known)
    folders = dict.fromkeys(file.parent for file in files)
    others = [x for x in folders if not any(x.is_relative_to(y) or x in y.parents for y in used)]
    if others:
        message = f"Left out {len(others)} folder(s) with no {column!r}, such as {others[0]}"
        warnings.warn(message, stacklevel=5)
    return Runs(_results.in_natural_order(tables), column)


def of_table(table: pd.DataFrame, column: str) -> Runs:
    """Splits a user's table. In one of progress, NaN is taken for a row without the column."""
    if _progress.is_progress(table):
        table = table[~np.isnan(numbers(table, column))]
    return Runs(split_runs(table), column)


def split_runs(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Splits a table by its column `run`, if it has one."""
    if "run" not in table or table.empty:
        return {"": table}
    return {str(run): rows for run, rows in table.groupby("run", dropna=False)}


def missing_column(subject: str, column: str, known: Iterable[object]) -> ValueError:
    """Returns the error for a column that is not among the `known`."""
    names = list(map(str, known))
    hint = f". {question}" if (question := checks.suggestion(column, names)) else ""
    more = f" and {len(names) - 40} more" * (len(names) > 40)
    return ValueError(f"{subject} no column {column!r}, only {names[:40]}{more}{hint}")


def step_column(tables: Iterable[pd.DataFrame]) -> str:
    """Returns the column that places all these rows: environment steps, or else `step`."""
    tables = list(tables)
    complete = (x for x in _ENV_STEPS if all(x in t and t[x].notna().all() for t in tables))
    return next(complete, "step")


def use_one_unit(tables: list[pd.DataFrame]) -> None:
    """If only `step` places all these progress tables, keeps each from being placed otherwise."""
    have_step = all(_progress.is_progress(table) and "step" in table for table in tables)
    if have_step and step_column(tables) == "step":
        for table in tables:
            for name in table.columns.intersection(list(_ENV_STEPS)):
                del table[name]


def numbers(table: pd.DataFrame, name: str) -> np.ndarray:
    """Returns a column as floats."""
    if name not in table:
        raise missing_column("The logs have", name, table)
    try:
        return table[name].to_numpy(np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"The column {name!r} holds text, not numbers") from None


def _progress_files(root: Path) -> list[Path]:
    found = _results.walk(root)
    return [
        folder / name for folder, _, names in found for name in _progress.NAMES if name in names
    ]
