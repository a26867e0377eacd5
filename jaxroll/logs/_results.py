"""Finds and reads monitor logs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxroll._core import paths
from jaxroll.logs import _table
from jaxroll.logs._source import Source

_SUFFIXES = ("monitor.csv", "monitor.json")
_NUMBERED = re.compile(r"(.*\.)?([0-9]+)\.monitor\.csv")
_COLUMNS = {"r": _table.NUMBER, "l": _table.WHOLE, "t": _table.FINITE}
# Not json.loads: a spreadsheet splits the header into cells, quotes them and doubles the quotes.
_T_START = re.compile(r"""t_start["'“”]*\s*:\s*(-?[0-9]+(?:[.,][0-9]+)?(?:[eE][+-]?[0-9]+)?)""")


class LoadMonitorResultsError(ValueError):
    """There is no monitor log at a path, or one cannot be read."""


def get_monitor_files(path: str | os.PathLike[str]) -> list[str]:
    """Lists the monitor logs in a folder, without looking in its subfolders.

    Args:
        path: A folder, or one log.

    Returns:
        The sorted paths of the files whose names end in `monitor.csv` or `monitor.json`.

    Examples:
        >>> import tempfile
        >>> from jaxroll import logs
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     logs.MonitorWriter(folder, num_runs=2).close()
        ...     [Path(file).name for file in logs.get_monitor_files(folder)]
        ['0.monitor.csv', '1.monitor.csv']
    """
    path = paths.local(path)
    if not path.is_dir():
        return [str(path)] if path.is_file() else []
    return sorted(str(p) for p in path.iterdir() if p.name.endswith(_SUFFIXES) and p.is_file())


def load_results(path: str | os.PathLike[str], *, strict: bool = False) -> pd.DataFrame:
    r"""Reads a folder's monitor logs into one table, ordered by wall time.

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
    files = get_monitor_files(path)
    if not files:
        raise _nothing_at(paths.local(path))
    return _merge([_read(Path(file), strict) for file in files], by_time=True)


def load_runs(path: str | os.PathLike[str], *, strict: bool = False) -> dict[str, pd.DataFrame]:
    """Reads an experiment's monitor logs into a table for each run (seed).

    The logs of one folder are one run, unless a `run` column tells them apart. A folder with no
    logs of its own stands for the runs in the folders below it.

    Args:
        path: A folder, or one log.
        strict: Raise on a damaged row. Otherwise it is left out, with a warning.

    Returns:
        Tables like those of `load_results`, by name. A run with a single log keeps its row order.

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
    root = paths.local(path)
    runs: dict[str, list[tuple[float, pd.DataFrame]]] = {}
    for folder in _log_folders(root):
        name = folder.relative_to(root)
        found = {Path(file).name: _read(Path(file), strict) for file in get_monitor_files(folder)}
        has_runs = any("run" in frame for _, frame in found.values())
        for file, (t_start, frame) in found.items():
            for run, rows in _runs_of(file, frame) if has_runs else [("", frame)]:
                runs.setdefault((name / run).as_posix(), []).append((t_start, rows))
    if not runs:
        raise _nothing_at(root)
    names = sorted(runs, key=lambda name: re.sub(r"[0-9]+", lambda n: n[0].zfill(20), name))
    return {name: _merge(runs[name], by_time=len(runs[name]) > 1) for name in names}


def _runs_of(file: str, frame: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Names the runs in a log as `MonitorWriter` names their files: `3`, or `ppo.3`."""
    numbered = _NUMBERED.fullmatch(file)
    prefix, number = numbered.groups("") if numbered else ("", "")
    if frame.empty:  # and so has no `run` column yet
        return [(prefix + number, frame)]
    if "run" not in frame:
        return [("", frame)]
    return [(f"{prefix}{run}", rows) for run, rows in frame.groupby("run", dropna=False)]


def _log_folders(root: Path) -> list[Path]:
    if get_monitor_files(root):
        return [root]
    found = []
    for folder, below, _ in os.walk(root):
        below.sort()
        if get_monitor_files(folder):
            found.append(Path(folder))
            below.clear()
    return found


def _nothing_at(path: Path) -> LoadMonitorResultsError:
    if not path.exists():
        return LoadMonitorResultsError(f"No monitor logs at {path}: it does not exist")
    return LoadMonitorResultsError(f"No monitor logs (*monitor.csv, *monitor.json) in {path}")


def _read(path: Path, strict: bool) -> tuple[float, pd.DataFrame]:
    """Returns a log's start time, infinite if it has no header yet, and its rows."""
    try:
        source = Source(path)
        header = source.next_line()
        t_start, frame = np.inf, _table.empty(_COLUMNS)
        if header is not None:
            match = _T_START.search(header)
            if not match:
                raise source.error(
                    source.line - 1,
                    f'expected a header like #{{"t_start": 0.0}}, found {header[:80]!r}',
                )
            t_start = float(match[1].replace(",", "."))
            read = _table.read_json_lines if path.suffix == ".json" else _table.read_csv
            frame = read(source, _COLUMNS)
        source.report(strict=strict)
    except ValueError as error:
        raise LoadMonitorResultsError(str(error)) from None
    return t_start, frame


def _merge(logs: Sequence[tuple[float, pd.DataFrame]], *, by_time: bool) -> pd.DataFrame:
    origin = min(t_start for t_start, _ in logs)
    frames = [rows.assign(t=rows["t"] + (t_start - origin)) for t_start, rows in logs if len(rows)]
    # Empty tables stay out of the concatenation, where they would change the others' dtypes.
    frame = pd.concat(frames or [rows for _, rows in logs])
    if by_time and not frame["t"].is_monotonic_increasing:
        frame = frame.sort_values("t", kind="stable")
    return frame.reset_index(names="level_0" if "index" in frame else "index")
