"""Finds and reads monitor logs."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxroll._io import paths, stores
from jaxroll.logs._labels import Labels
from jaxroll.logs._pandas import pd
from jaxroll.logs._read import _runs, _table
from jaxroll.logs._read._source import Source, mention_events

SET_ASIDE = ".set-aside"  # ends the name of a folder with a run that has been overwritten
_SUFFIXES = ("monitor.csv", "monitor.json")
_WORKER_FILE = re.compile(r"monitor[._-]?[0-9]+\.csv")
_NUMBERED_FILE = re.compile(r"(.*\.|)([0-9]+)\.monitor\.csv")
_COLUMNS = {"r": _table.NUMBER, "l": _table.WHOLE, "t": _table.FINITE}
# Not json.loads: a spreadsheet splits the header into cells, quotes them and doubles the quotes.
_T_START = re.compile(r"""t_start["'“”]*\s*:\s*(-?[0-9]+(?:[.,][0-9]+)?(?:[eE][+-]?[0-9]+)?)""")
_ENV_ID = re.compile(r"""env_id["'“”]*\s*:\s*["'“”]+\s*(.*?)\s*["'“”]""")
_TABLE_ROW = re.compile(r'\W*(?:r|[0-9][0-9.e+-]*)"?\s*[,;\t|]|\s*\{"[rlt]"')


class LoadMonitorResultsError(ValueError):
    """There is no monitor log at a path, or one cannot be read."""


class _Log(NamedTuple):
    t_start: float  # infinite if it has no header yet
    task: str | None
    rows: pd.DataFrame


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
    stores.at(path).check_access()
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
    origin = _runs.origin(files[0].parent)
    # Not a comprehension: in Python 3.11 that is a frame, which the warnings would point at.
    logs = list(map(functools.partial(_read, strict=strict, labels=origin["labels"]), files))
    if len(files) == 1:
        origin["place"] = _place(files[0], logs[0].rows)
    return _merge(logs, origin)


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
    stores.at(root).check_access()
    runs = read_runs(root, log_folders(root), strict)
    if not runs:
        raise no_logs_error(root)
    return runs


def read_runs(
    root: Path, folders: list[Path], strict: bool, *, tell_workers: bool = False
) -> dict[str, pd.DataFrame]:
    """Reads the runs in the folders from `log_folders(root)`.

    With `tell_workers`, a run's files get a column `env`, and are one run only within a task.
    """
    runs: dict[str, list[_Log]] = {}
    origins = {}
    for folder in folders:
        name = Path(*folder.relative_to(root).parts)
        origin = _runs.origin(folder.parent if folder.is_file() else folder)
        found = {file: _read(file, strict, origin["labels"]) for file in _monitor_files(folder)}
        # A log without rows has no column `run`, but its number tells its labels and its fate.
        has_runs = any([origin["labels"], origin["diverged"]])
        has_runs |= any("run" in log.rows for log in found.values())
        several = len({_prefix(file.name) for file in found}) > 1
        by_task = tell_workers and len({log.task for log in found.values()} - {None}) > 1
        for file, log in found.items():
            prefix = _prefix(file.name) if several else (log.task or "") if by_task else ""
            parts = _split(log.rows, file.name, prefix) if has_runs else {prefix: (None, log.rows)}
            for run, (number, rows) in parts.items():
                key = (name / run).as_posix()
                runs.setdefault(key, []).append(log._replace(rows=rows))
                origins[key] = origin | {"place": _place(file, rows), "run": number}
    if tell_workers:
        runs = {name: _as_envs(logs) for name, logs in runs.items()}
    return {name: _merge(runs[name], origins[name]) for name in sorted(runs, key=natural_order)}


def _as_envs(logs: list[_Log]) -> list[_Log]:
    if len(logs) == 1 or any("env" in log.rows for log in logs):
        return logs
    # The empty ones come first, so that the highest `env` in the rows tells how many there are.
    logs = sorted(logs, key=lambda log: not log.rows.empty)
    return [log._replace(rows=log.rows.assign(env=i)) for i, log in enumerate(logs)]


def natural_order(name: str) -> str:
    """Returns a key that sorts 9 before 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def _place(file: Path, rows: pd.DataFrame) -> str:
    """Returns a log's folder and prefix, without the number that `num_runs=` adds."""
    numbered = _NUMBERED_FILE.fullmatch(file.name)
    is_seed = numbered and (rows.empty or "run" in rows)
    prefix = numbered[1].rstrip(".") if numbered and is_seed else _prefix(file.name)
    return str(file.parent / prefix if prefix else file.parent)


def _prefix(file: str) -> str:
    """Returns `train` for `train.monitor.csv`, and nothing for a worker's `0.monitor.csv`."""
    prefix = file.rpartition("monitor")[0].rstrip("._-")
    return prefix if prefix.strip("0123456789.") else ""


def _split(frame: pd.DataFrame, file: str, prefix: str) -> dict[str, tuple[Any, pd.DataFrame]]:
    """Returns each run's number and rows, named as `MonitorWriter` names files: `3`, or `ppo.3`."""
    numbered = _NUMBERED_FILE.fullmatch(file)
    if frame.empty and numbered:  # It has no `run` column yet.
        return {numbered[1] + numbered[2]: (int(numbered[2]), frame)}
    if frame.empty or "run" not in frame:
        return {prefix: (None, frame)}
    stem = f"{prefix}." if prefix else ""
    if numbered:
        stem = numbered[1]
    return {f"{stem}{run}": (run, rows) for run, rows in frame.groupby("run", dropna=False)}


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
        return _header(Source(file))[0] < np.inf
    except ValueError:
        return False


def no_logs_error(path: Path) -> LoadMonitorResultsError:
    if not path.exists():
        return LoadMonitorResultsError(f"No monitor logs at {path}: it does not exist")
    message = f"No monitor logs (*monitor.csv, *monitor.json) in {path}"
    return LoadMonitorResultsError(message + mention_events(path))


def _read(path: Path, strict: bool, labels: Labels) -> _Log:
    try:
        source = Source(path)
        t_start, task = _header(source)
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
    return _Log(t_start, task, frame)


def _header(source: Source) -> tuple[float, str | None]:
    """Returns `t_start` and `env_id`, skipping any title above them, but no row of the table."""
    first = line = source.next_line()
    if first is None:
        return np.inf, None
    number = source.line - 1
    while line is not None:
        match = _T_START.search(line)
        if match:
            task = next(iter(_ENV_ID.findall(line)), "")
            with contextlib.suppress(ValueError):
                task = json.loads(f'"{task}"')
            # Stable-Baselines3 writes "None" for an environment without an id.
            return float(match[1].replace(",", ".")), None if task in ("", "None") else task
        line = None if _TABLE_ROW.match(line) else source.next_line()
    raise source.error(number, f'expected a header like #{{"t_start": 0.0}}, found {first[:80]!r}')


def _sort_keys(t: np.ndarray, offset: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's latest time since the clock restarted, and the number of restarts.

    A fall by more than half is a restart. A smaller one is a clock that was set back.
    """
    restarts = np.r_[0, np.cumsum(t[1:] < np.minimum(t[:-1], t[:-1] / 2))]
    return pd.Series(t + offset).groupby(restarts).cummax().to_numpy(), restarts


def _merge(logs: Sequence[_Log], origin: dict[str, Any]) -> pd.DataFrame:
    first = min(log.t_start for log in logs)
    filled = [log for log in logs if len(log.rows)]
    frames = [
        rows if t_start == first else rows.assign(t=rows["t"] + (t_start - first))
        for t_start, _, rows in filled
    ]
    # Empty tables stay out of the concatenation, where they would change the others' dtypes.
    frame = frames[0] if len(frames) == 1 else pd.concat(frames or [log.rows for log in logs])
    if len(frames) > 1:
        # What was written after a restart of the clock follows all that was written before one.
        keys = [_sort_keys(rows["t"].to_numpy(), t_start - first) for t_start, _, rows in filled]
        frame = frame.take(np.lexsort(np.concatenate(keys, axis=1)))
    frame = frame.reset_index(names="level_0" if "index" in frame else "index")
    task = " + ".join(sorted({log.task for log in logs if log.task}))
    return _runs.noted(frame, **origin | {"task": task or origin["task"]})
