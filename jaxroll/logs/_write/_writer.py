"""Writes episode records as Stable-Baselines monitor logs."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxroll._io import paths
from jaxroll.logs import _cells, _flatten
from jaxroll.logs._write import _files, _records
from jaxroll.logs._write._files import CsvFile
from jaxroll.logs._write._sink import Sink
from jaxroll.monitor._records import Records

_NAME = "monitor.csv"
# A process may have as few as 256 descriptors. Locking the first files guards all the runs.
_MAX_OPEN_FILES = 32


class MonitorWriter(Sink):
    """Appends episodes to a `monitor.csv` that Stable-Baselines3 can read.

    Args:
        path: A name ending in `monitor.csv`; a folder that exists or ends in a slash; or else a
            prefix, giving `<prefix>.monitor.csv`.
        env_id: The environment's name, for the header.
        num_runs: For vmapped seeds. Run `i` gets the file `<i>.monitor.csv`, after any prefix.
        constants: Values repeated in every row, such as hyperparameters. With `num_runs`, a
            value may be a list or array with one entry per run.
        append: Continue a log that has rows.

    Raises:
        FileExistsError: If another writer has the log open. Without `append`, also if the path
            has episodes already, whatever `num_runs` they were written with.
        ValueError: If the existing file is not a monitor log of the same environment.

    Examples:
        >>> import tempfile
        >>> from jaxroll import Transition, logs, monitor
        >>> mon = monitor.add(monitor.init(), Transition(0.0, 0, 2.5, True, False, 0.0))
        >>> mon, records = monitor.drain(mon)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with logs.MonitorWriter(folder, constants={"lr": 0.01}) as writer:
        ...         writer.write(records)
        ...     logs.load_results(folder)[["r", "l", "lr"]]
             r  l    lr
        0  2.5  1  0.01
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        env_id: str | None = None,
        num_runs: int | None = None,
        constants: Mapping[str, Any] | None = None,
        append: bool = False,
    ) -> None:
        super().__init__()
        if num_runs is not None and num_runs < 1:
            raise ValueError(f"num_runs must be at least 1, got {num_runs}")
        header = "#" + json.dumps({"t_start": time.time(), "env_id": env_id})
        self._num_runs = num_runs
        self._logs: list[_RunLog] = []
        runs = [None] if num_runs is None else range(num_runs)
        cells = [_constant_cells(constants or {}, run, num_runs) for run in runs]
        if not append:
            _files.refuse_earlier(_logs_with_rows(path))
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            for run, run_cells in zip(runs, cells, strict=True):
                file = self._open(CsvFile, _file_path(path, run))
                self._logs.append(_RunLog(file, header, run_cells))
                if len(self._logs) > _MAX_OPEN_FILES:
                    file.close()
            on_error.pop_all()

    def write(self, records: Records, *, run: int | None = None, run_axis: int = 0) -> None:
        """Appends the valid episodes, stamps them with the time, and flushes.

        After an `OSError` no file has any of them, and the call can be repeated.

        Args:
            records: From `monitor.drain`. Leading axes are time, as a scan stacks them, except
                for `run_axis` if the writer has `num_runs`.
            run: Says that the records are those of this one run, and have no axis of runs.
            run_axis: 0 for a vmap around a scan, 1 for a scan around a vmap.
        """
        if run is not None and not 0 <= run < (self._num_runs or 0):
            raise ValueError(f"run is {run}, but this writer has num_runs={self._num_runs}")
        if self._num_runs is None and run_axis != 0:
            raise ValueError("run_axis is given, but this writer was made without num_runs")
        one_run = run is not None or self._num_runs is None
        logs = [self._logs[run or 0]] if one_run else self._logs
        runs = _records.runs(records, None if one_run else run_axis)
        if len(runs) != len(logs):
            raise ValueError(f"Expected {len(logs)} runs on axis {run_axis}, got {len(runs)}")
        with self._writing():
            pairs = zip(logs, runs, strict=True)
            _files.append({log.file: log.prepare(rows) for log, rows in pairs if len(rows["r"])})


class _RunLog:
    """One run's file and clock."""

    def __init__(self, file: CsvFile, header: str, constants: dict[str, str]) -> None:
        t_start = _t_start(file, header)
        file.start(["r", "l", "t"], preamble=[header])
        self.file = file
        self._constants = constants
        self._last_us = round(_latest_time(file) * 1e6)
        # The wall clock can be set back, or differ between machines. `t` must go on rising.
        elapsed_us = max(round((time.time() - t_start) * 1e6), self._last_us)
        self._clock_offset_us = elapsed_us - time.monotonic_ns() // 1000

    def prepare(self, episodes: dict[str, np.ndarray]) -> bytes:
        count = len(episodes["r"])
        # Rows are a microsecond apart because Stable-Baselines3's sort on `t` shuffles ties.
        first_us = max(time.monotonic_ns() // 1000 + self._clock_offset_us, self._last_us + 1)
        self._last_us = first_us + count - 1
        cells = [("t", [f"{us / 1e6:.6f}" for us in range(first_us, first_us + count)])]
        for name, column in episodes.items():
            if name == "step":  # The constants go between the info values and `step`.
                cells += [(key, [cell] * count) for key, cell in self._constants.items()]
            cells.append((name, _cells.encode_column(column)))
        return self.file.prepare(_flatten.unique(cells))


def _file_path(path: str | os.PathLike[str], run: int | None) -> Path:
    name = _NAME if run is None else f"{run}.{_NAME}"
    is_folder = os.fspath(path).endswith(("/", os.sep))
    path = paths.local(path)
    if is_folder or path.is_dir():
        return path / name
    if run is None and path.name.endswith(_NAME):
        return path
    prefix = path.name.removesuffix(_NAME).removesuffix(".")
    return path.with_name(f"{prefix}.{name}" if prefix else name)


def _logs_with_rows(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields the logs with episodes that any `num_runs` would have given this path."""
    single = _file_path(path, None)
    names = re.escape(single.name.removesuffix(_NAME)) + r"(\.?\d+\.)?monitor\.csv"
    for file in single.parent.glob(f"*{_NAME}"):
        if re.fullmatch(names, file.name) and _files.has_rows(file, header_lines=2):
            yield file


def _constant_cells(
    constants: Mapping[str, Any], run: int | None, num_runs: int | None
) -> dict[str, str]:
    def select_run(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: select_run(key, item) for key, item in value.items()}
        if run is None or not np.ndim(value):
            return value
        if len(value) != num_runs:
            raise ValueError(f"The constant {name!r} has {len(value)} values for {num_runs} runs")
        return value[run]

    values = _flatten.unique(_flatten.scalars(select_run("", constants)))
    taken = values.keys() & _flatten.RESERVED
    if taken:
        raise ValueError(f"The log has its own column {min(taken)!r}. Rename that constant.")
    if "" in values:
        raise ValueError("A constant cannot be named ''. Give it a name.")
    if run is not None:
        values["run"] = run
    return {name: _cells.encode(_cells.escape_surrogates(value)) for name, value in values.items()}


def _t_start(file: CsvFile, new_header: str) -> float:
    """Returns when the log began, having checked that it can be continued."""
    new = json.loads(new_header[1:])
    line = file.line(1)
    if not line.endswith("\n") and line[:1] in ("", "#"):  # It is new, or its header is torn.
        return new["t_start"]
    try:
        old = json.loads(line.strip().removeprefix("#"))
        t_start = float(old["t_start"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            f"Cannot append to {file.path}: line 1 is {line[:80]!r}, not a monitor header. "
            "Move the file, or use another path."
        ) from None
    env_id = old.get("env_id")
    if len({env_id, new["env_id"]} - {None, "None"}) > 1:
        raise ValueError(f"Cannot append {new['env_id']!r} to {file.path}, a log of {env_id!r}")
    return t_start


def _latest_time(file: CsvFile) -> float:
    times = [0.0]
    for line in file.tail():
        with contextlib.suppress(ValueError, IndexError):
            times.append(float(line.split(b",")[file.names.index("t")]))
    return max(filter(math.isfinite, times))
