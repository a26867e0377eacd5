"""Finds the runs that have a column, in whichever of their logs, and their labels."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxroll._core import buckets, paths
from jaxroll.logs import _evaluations, _labels, _progress, _results

# Where Stable-Baselines3 and `driver.run`, Stable-Baselines and Spinning Up count steps.
_ENV_STEPS = (_evaluations.STEPS, "total_timesteps", "TotalEnvInteracts")


class Runs(NamedTuple):
    """The tables of the runs at a path."""

    tables: dict[str, pd.DataFrame]  # by name, relative to the path
    labels: list[str]
    column: str


def load(path: str | os.PathLike[str], column: str, *, strict: bool = False) -> Runs:
    """Reads monitor logs if they have the column, and otherwise progress tables.

    Where there are only Stable-Baselines3's evaluations, `r` stands for their mean return.
    """
    root = paths.locate(path)
    buckets.check_access(root)
    with buckets.accessing(root):
        is_file = root.is_file()
        is_progress = is_file and (root.suffix == ".npz" or root.name in _progress.NAMES)
        folders = [] if is_progress else _results.log_folders(root)
        tables = _results.read_runs(root, folders, strict)
        if any(column in table for table in tables.values()):
            return Runs(tables, _label_names([root.parent] if is_file else folders), column)

        known = dict.fromkeys(name for table in tables.values() for name in table)
        files = [root] if is_progress else [] if is_file else _progress_files(root)
        if column == "r":
            files, column = [x for x in files if x.suffix == ".npz"], _evaluations.RETURN
        tables, folders = {}, []
        for file in files:
            # Stable-Baselines3 logs an evaluation twice: in progress.csv, and beside or below it.
            if any(map(file.is_relative_to, folders)):
                continue
            known |= dict.fromkeys(table := _progress.read(file, strict))
            if column in table:
                name = Path(*file.relative_to(root).parts[:-1])
                tables |= {(name / run).as_posix(): x for run, x in split_runs(table).items()}
                folders.append(file.parent)
        if not known:
            raise _results.no_logs_error(root)
        if not tables:
            raise missing_column(f"The logs at {root} have", column, known)
        return Runs(_results.in_natural_order(tables), _label_names(folders), column)


def split_runs(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Splits a table by its column `run`, if it has one."""
    if "run" not in table:
        return {"": table}
    return {str(run): rows for run, rows in table.groupby("run", dropna=False)}


def rows_with(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Returns the rows of a progress table that have a value in a column."""
    return table[~np.isnan(numbers(table, column))]


def missing_column(subject: str, column: str, known: Iterable[object]) -> ValueError:
    """Returns the error for a column that is not among the `known`."""
    names = list(map(str, known))
    near = [x for x in names if x.endswith(f"/{column}")] + difflib.get_close_matches(column, names)
    hint = f". Did you mean {near[0]!r}?" if near else ""
    more = f" and {len(names) - 40} more" * (len(names) > 40)
    return ValueError(f"{subject} no column {column!r}, only {names[:40]}{more}{hint}")


def is_progress(table: pd.DataFrame) -> bool:
    """Tells a table of metrics from a table of episodes."""
    return "r" not in table and "l" not in table


def step_column(tables: Iterable[pd.DataFrame]) -> str:
    """Returns the column that places all these rows: environment steps, or else `step`."""
    tables = list(tables)
    complete = (x for x in _ENV_STEPS if all(x in t and t[x].notna().all() for t in tables))
    return next(complete, "step")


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


def _label_names(folders: Iterable[Path]) -> list[str]:
    """A monitor's logs may lie one folder below those of its run."""
    return [name for x in folders for name in _labels.load(x) or _labels.load(x.parent)]
