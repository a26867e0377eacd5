"""Finds and reads monitor logs."""

import functools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxroll._io import paths, stores
from jaxroll.logs import _labels
from jaxroll.logs._read import _table
from jaxroll.logs._read._source import Source

SET_ASIDE = ".set-aside"  # ends the name of a folder with a run that has been overwritten
_SUFFIXES = ("monitor.csv", "monitor.json")
_WORKER_FILE = re.compile(r"monitor[._-]?[0-9]+\.csv")
_NUMBERED_FILE = re.compile(r"(.*\.|)([0-9]+)\.monitor\.csv")
_COLUMNS = {"r": _table.NUMBER, "l": _table.WHOLE, "t": _table.FINITE}
# Not json.loads: a spreadsheet splits the header into cells, quotes them and doubles the quotes.
_T_START = re.compile(r"""t_start["'“”]*\s*:\s*(-?[0-9]+(?:[.,][0-9]+)?(?:[eE][+-]?[0-9]+)?)""")
_TABLE_ROW = re.compile(r'\W*(?:r|[0-9][0-9.e+-]*)"?\s*[,;\t|]|\s*\{"[rlt]"')


class LoadMonitorResultsError(ValueError):
    """There is no monitor log at a path, or one cannot be read."""


def get_monitor_files(path: str | os.PathLike[str]) -> list[str]:
    """Lists the monitor logs in a folder, without looking in its subfolders.

    Args:
        path: A folder, or one log.

    Returns:
        The sorted paths of the files whose names end in `monitor.csv` or `monitor.json`. If
        there are none, those of `monitor0.csv`, `monitor1.csv` and so on.

    Examples:
        >>> import tempfile
        >>> from jaxroll import logs
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     logs.MonitorWriter(folder, num_runs=2).close()
        ...     [Path(file).name for file in logs.get_monitor_files(folder)]
        ['0.monitor.csv', '1.monitor.csv']
    """
    path = paths.locate(path)
    with stores.at(path).reading():
        return list(map(str, _monitor_files(path)))


def _monitor_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() else []
    files = [p for p in path.iterdir() if "monitor" in p.name and p.is_file()]
    standard = [p for p in files if p.name.endswith(_SUFFIXES)]
    return sorted(standard or [p for p in files if _WORKER_FILE.fullmatch(p.name)], key=str)


def load_results(path: str | os.PathLike[str], *, strict: bool = False) -> pd.DataFrame:
    r"""Reads a folder's monitor logs into one table, ordered by wall time.

    The rows of one file keep their order. If `t` falls among them, there is a warning.

    Args:
        path: A folder, or one log.
        strict: Raise on a damaged row. Otherwise it is left out, with a warning.

    Returns:
        A row per episode, with the columns of Stable-Baselines3: `index` (the row within its own
        file), `r` (return), `l` (length), `t` (seconds since the earliest log began), and any
        others in the files.

    Raises:
        LoadMonitorResultsError: If there is no log, or one cannot be read.

    Examples:
        >>> import tempfile
        >>> from jaxroll import logs
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = Path(folder, "monitor.csv").write_text('#{"t_start": 0}\nr,l,t\n9.5,20,0.1\n')
        ...     logs.load_results(folder)
           index    r   l    t
        0      0  9.5  20  0.1
    """
    files = list(map(paths.locate, get_monitor_files(path)))
    if not files:
        raise no_logs_error(paths.locate(path))
    labels = _labels.names_for(files[0].parent)
    # Not a comprehension: in Python 3.11 that is a frame, which the warnings would point at.
    return _merge(list(map(functools.partial(_read, strict=strict, labels=labels), files)))


def load_runs(path: str | os.PathLike[str], *, strict: bool = False) -> dict[str, pd.DataFrame]:
    """Reads an experiment's monitor logs into a table for each run (seed).

    Each file prefix and each value of a `run` column is a run. Logs whose names differ only in a
    leading number, as `0.monitor.csv` and `1.monitor.csv` do, are the workers of one run unless
    they have that column. A folder with no logs of its own stands for the folders below it.

    Args:
        path: A folder, or one log.
        strict: Raise on a damaged row. Otherwise it is left out, with a warning.

    Returns:
        Tables like those of `load_results`, by name.

    Raises:
        LoadMonitorResultsError: If there is no log, or one cannot be read.

    Examples:
        >>> import tempfile
        >>> from jaxroll import logs
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     logs.MonitorWriter(Path(folder, "a", "monitor.csv")).close()
        ...     logs.MonitorWriter(Path(folder, "b", "monitor.csv")).close()
        ...     list(logs.load_runs(folder))
        ['a', 'b']
    """
    root = paths.locate(path)
    with stores.at(root).reading():
        runs = read_runs(root, log_folders(root), strict)
        if not runs:
            raise no_logs_error(root)
    return runs


def read_runs(root: Path, folders: list[Path], strict: bool) -> dict[str, pd.DataFrame]:
    """Reads the runs in the folders from `log_folders(root)`."""
    runs: dict[str, list[tuple[float, pd.DataFrame]]] = {}
    for folder in folders:
        name = Path(*folder.relative_to(root).parts)
        labels = _labels.names_for(folder.parent if folder.is_file() else folder)
        found = {file.name: _read(file, strict, labels) for file in _monitor_files(folder)}
        has_runs = any("run" in frame for _, frame in found.values())
        several = len(set(map(_prefix, found))) > 1
        for file, (t_start, frame) in found.items():
            prefix = _prefix(file) if several else ""
            parts = split_runs(frame, file, prefix) if has_runs else {prefix: frame}
            for run, rows in parts.items():
                runs.setdefault((name / run).as_posix(), []).append((t_start, rows))
    return in_natural_order({name: _merge(parts) for name, parts in runs.items()})


def in_natural_order(runs: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Sorts runs by name, with 9 before 10."""
    names = sorted(runs, key=lambda name: re.sub(r"[0-9]+", lambda n: n[0].zfill(20), name))
    return {name: runs[name] for name in names}


def _prefix(file: str) -> str:
    """Returns `train` for `train.monitor.csv`, and nothing for a worker's `0.monitor.csv`."""
    prefix = file.rpartition("monitor")[0].rstrip("._-")
    return prefix if prefix.strip("0123456789.") else ""


def split_runs(frame: pd.DataFrame, file: str = "", prefix: str = "") -> dict[str, pd.DataFrame]:
    """Splits a table by `run`. Runs are named as `MonitorWriter` names files: `3`, or `ppo.3`."""
    numbered = _NUMBERED_FILE.fullmatch(file)
    if frame.empty and numbered:  # It has no `run` column yet.
        return {numbered[1] + numbered[2]: frame}
    if frame.empty or "run" not in frame:
        return {prefix: frame}
    stem = f"{prefix}." if prefix else ""
    if numbered:
        stem = numbered[1]
    return {f"{stem}{run}": rows for run, rows in frame.groupby("run", dropna=False)}


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """`os.walk` in sorted order, on a disk or in a bucket, without arrays and overwritten runs."""
    below, names = stores.at(root).entries()
    below = sorted(x for x in below if not (x.endswith(SET_ASIDE) or "jaxroll-arrays-" in x))
    yield root, below, names
    for name in below:
        yield from walk(root / name)


def log_folders(root: Path) -> list[Path]:
    """Returns the topmost folders with `*monitor.csv` logs, and the others with `monitor0.csv`."""
    if root.is_file():
        return [root]
    standard = []
    by_worker = []
    for folder, below, names in walk(root):
        files = _monitor_files(folder) if any("monitor" in name for name in names) else []
        if files and files[0].name.endswith(_SUFFIXES):
            standard.append(folder)
            below.clear()
        elif files:
            by_worker.append(folder)
    others = [f for f in by_worker if not any(s.is_relative_to(f) for s in standard)]
    if standard:  # Then a `monitor0.csv` without a header is taken for another program's file.
        others = [f for f in others if all(map(_has_header, _monitor_files(f)))]
    return standard + others


def _has_header(file: Path) -> bool:
    try:
        return _t_start(Source(file)) is not None
    except ValueError:
        return False


def no_logs_error(path: Path) -> LoadMonitorResultsError:
    if not path.exists():
        return LoadMonitorResultsError(f"No monitor logs at {path}: it does not exist")
    return LoadMonitorResultsError(f"No monitor logs (*monitor.csv, *monitor.json) in {path}")


def _read(path: Path, strict: bool, labels: list[str]) -> tuple[float, pd.DataFrame]:
    """Returns a log's start time, infinite if it has no header yet, and its rows."""
    try:
        source = Source(path)
        t_start = _t_start(source)
        frame = _table.read(source, _COLUMNS, labels)
        source.report(strict=strict)
    except ValueError as error:
        raise LoadMonitorResultsError(str(error)) from None
    falls = np.flatnonzero(np.diff(frame["t"].to_numpy()) < 0)
    if len(falls):
        warnings.warn(
            f"{path}: t falls at episode {falls[0] + 2}, as when Stable-Baselines3 resumes a log. "
            "The episodes keep the file's order, but t is not the time since the log began.",
            stacklevel=3,
        )
    return np.inf if t_start is None else t_start, _labels.marked(frame, labels)


def _t_start(source: Source) -> float | None:
    """Returns the header's `t_start`, skipping any title above it but never a row of the table."""
    first = line = source.next_line()
    if first is None:
        return None
    number = source.line - 1
    while line is not None:
        match = _T_START.search(line)
        if match:
            return float(match[1].replace(",", "."))
        line = None if _TABLE_ROW.match(line) else source.next_line()
    raise source.error(number, f'expected a header like #{{"t_start": 0.0}}, found {first[:80]!r}')


def _sort_keys(t: np.ndarray, offset: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's latest time since the clock restarted, and the number of restarts.

    A fall by more than half is a restart. A smaller one is a clock that was set back.
    """
    restarts = np.r_[0, np.cumsum(t[1:] < np.minimum(t[:-1], t[:-1] / 2))]
    return pd.Series(t + offset).groupby(restarts).cummax().to_numpy(), restarts


def _merge(logs: Sequence[tuple[float, pd.DataFrame]]) -> pd.DataFrame:
    origin = min(t_start for t_start, _ in logs)
    frames = [rows.assign(t=rows["t"] + (t_start - origin)) for t_start, rows in logs if len(rows)]
    # Empty tables stay out of the concatenation, where they would change the others' dtypes.
    frame = pd.concat(frames or [rows for _, rows in logs])
    if len(frames) > 1:
        # What was written after a restart of the clock follows all that was written before one.
        keys = [_sort_keys(x["t"].to_numpy(), start - origin) for start, x in logs if len(x)]
        frame = frame.take(np.lexsort(np.concatenate(keys, axis=1)))
    return frame.reset_index(names="level_0" if "index" in frame else "index")
