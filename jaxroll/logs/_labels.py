"""The labels of a sweep's runs.

Each is a column of the logs. `labels.json`, beside them, says which columns those are.
"""

import json
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from jaxroll._core import buckets, files, paths
from jaxroll.logs import _cells, _flatten, _records

FILE = "labels.json"
LOCK = ".lock"  # which `driver.run` leaves in its folder
MONITOR = "monitor"  # the label that tells a run's monitors apart
_KEY = "jaxroll_labels"
_MAX_BYTES = 64 * 2**20

Labels = dict[str, list[Any]]  # A Python scalar for each run.
Setting = tuple[Any, ...]  # The values of some labels.
T = TypeVar("T")


def checked(labels: Mapping[str, Any] | None, runs_shape: tuple[int, ...]) -> Labels:
    """Returns a user's labels with one value for each run, in the order of the runs' numbers."""
    if not isinstance(labels, Mapping | None):
        raise TypeError(f'labels must be a dict, such as {{"lr": rates}}, got {labels!r:.80}')
    result = {}
    for name, given in (labels or {}).items():
        if not isinstance(name, str) or name in ("", MONITOR, *_records.RESERVED):
            raise ValueError(f"A label cannot be named {name!r}. Give it another name.")
        result[name] = [_scalar(name, x) for x in _per_run(name, given, runs_shape)]
        for text in (name, *result[name]):
            _cells.check(str(text))
        if len(set(map(str, result[name]))) < len(set(result[name])):
            raise ValueError(f"The label {name!r} has one value as a number and as a string.")
    return result


def _per_run(name: str, given: Any, shape: tuple[int, ...]) -> list[Any]:
    # As objects, a list's numbers stay numbers beside its text.
    values = np.array(given, object) if isinstance(given, list | tuple) else np.asarray(given)
    fits = values.ndim == len(shape) and all(map(lambda a, b: a in (1, b), values.shape, shape))
    if values.ndim == 0 or fits:
        return list(np.broadcast_to(values, shape).flat)
    if values.shape == (math.prod(shape),):
        return list(values)
    runs = f"key has the shape {shape}" if shape else "there is one key, and so one run"
    raise ValueError(
        f"The label {name!r} has the shape {values.shape}, but {runs}. Give a key and a number or "
        "a string for each run."
    )


def _scalar(name: str, value: Any) -> Any:
    cells = _flatten.scalars({name: value})
    if [column for column, _ in cells] != [name] or cells[0][1] != cells[0][1] or cells[0][1] == "":
        raise ValueError(f"The label {name!r} has the value {value!r}. Use a number or a string.")
    return cells[0][1]


def store(folder: Path, labels: Labels) -> None:
    """Records a run's labels, in place of any that were recorded."""
    if labels == load(folder):
        return
    if (folder / FILE).exists() and not load(folder):
        raise FileExistsError(f"{folder / FILE} is not jaxroll's. Move it, or use another folder.")
    if labels:
        with files.replacing(folder / FILE) as temporary:
            temporary.write_text(json.dumps({_KEY: labels}) + "\n", encoding="ascii")
    else:
        (folder / FILE).unlink()


def load(folder: Path) -> Labels:
    """Returns the labels that are recorded in a folder, if any."""
    if not (file := folder / FILE).is_file() or paths.size(file) > _MAX_BYTES:
        return {}
    if not (data := paths.read(file)):
        warnings.warn(f"{file} is empty, so it names no labels to group runs by", stacklevel=2)
    if _KEY.encode() not in data.replace(b"\0", b""):  # Another program's file.
        return {}
    try:
        return {name: list(values) for name, values in json.loads(data)[_KEY].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{file} is damaged ({error}). Mend or delete it.") from None


def run_folder(folder: Path) -> Path:
    """Returns the folder above one that holds one of a run's monitors, and otherwise `folder`."""
    both = folder, buckets.parent(folder)
    return next((x for x in both if (x / LOCK).is_file() or (x / FILE).is_file()), folder)


def names_for(folder: Path) -> list[str]:
    """Returns the names of the labels in a folder's logs."""
    with buckets.accessing(folder):
        return list(load(run_folder(folder)))


def marked(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Notes on a table which of its columns are labels. Its slices inherit the note."""
    if names:
        table.attrs[_KEY] = names
    return table


def names_in(tables: Iterable[pd.DataFrame]) -> list[str]:
    """Returns the labels that `marked` has noted."""
    return list(dict.fromkeys(name for table in tables for name in table.attrs.get(_KEY, ())))


def varying(tables: Sequence[pd.DataFrame]) -> list[str]:
    """Returns the labels that tell settings apart: those with several values, other than `seed`."""
    tables = [table for table in tables if len(table)]

    def count(name: str) -> int:
        values = (x[name].drop_duplicates() if name in x else pd.Series([None]) for x in tables)
        return pd.concat([x.astype(object) for x in values]).nunique(dropna=False)

    return [name for name in names_in(tables) if name != "seed" and count(name) > 1]


def check_names(tables: Sequence[pd.DataFrame], by: Iterable[str]) -> None:
    """Refuses a name that is a column of none of the runs that have rows."""
    known = dict.fromkeys(name for table in tables if len(table) for name in table)
    for name in by:
        if known and name not in known:
            raise ValueError(f"There is no label {name!r}. The columns are {list(known)[:40]}")


def split(table: pd.DataFrame, by: Sequence[str]) -> list[tuple[Setting, pd.DataFrame]]:
    """Returns a run's rows for each value that it has in some columns. A missing one is None."""
    if table.empty or not by:
        return [((None,) * len(by), table)]
    table = table.assign(**{name: np.nan for name in by if name not in table})
    parts = table.groupby(list(by), dropna=False, sort=False)
    return [(tuple(None if pd.isna(x) else x for x in values), rows) for values, rows in parts]


def gather(pairs: Iterable[tuple[Setting, T]]) -> dict[Setting, list[T]]:
    """Groups items by setting: numbers in rising order, then text, then None."""
    found: dict[Setting, list[T]] = {}
    for values, item in pairs:
        found.setdefault(values, []).append(item)
    order = sorted(found, key=lambda values: [(x is None, isinstance(x, str), x) for x in values])
    return {values: found[values] for values in order}
