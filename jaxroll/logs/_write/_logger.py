"""Collects metrics into rows and sends each row to several outputs."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxroll._core import checks
from jaxroll._core.count import Count
from jaxroll._io import paths
from jaxroll.logs import _cells, _flatten
from jaxroll.logs._labels import Labels
from jaxroll.logs._write import _files, _outputs, _trackers
from jaxroll.logs._write._files import CsvFile, LineFile
from jaxroll.logs._write._series import SeriesOutput
from jaxroll.logs._write._sink import Sink

Output = Callable[[dict[str, Any], int], object]

_BUILT_IN = ("stdout", "csv", "jsonl", "tensorboard")


@dataclasses.dataclass(frozen=True)
class _Statistics:
    """Running statistics of the values accumulated under one name."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0
    low: float = np.inf
    high: float = -np.inf

    def merged_with(self, values: np.ndarray) -> "_Statistics":
        if not values.size:
            return self
        values = values.astype(np.float64)
        count = self.count + values.size
        share = values.size / count
        with np.errstate(invalid="ignore", over="ignore"):
            mean = values.mean()
            between = (mean - self.mean) ** 2 * self.count * share
            return _Statistics(
                count,
                self.mean * (1 - share) + mean * share,
                self.squared_deviations + values.var() * values.size + between,
                np.minimum(self.low, values.min()),
                np.maximum(self.high, values.max()),
            )


class Logger(Sink):
    """Writes rows of metrics to the terminal, to files and to any function.

    Metrics are nested dicts of arrays, counts, numbers and text. Names are joined with slashes,
    and an array takes a column per element. Every row is flushed.

    Args:
        directory: Where the files go. It may be None if no output is a file.
        outputs: Any of `"stdout"`, `"csv"` (`progress.csv`), `"jsonl"` (`progress.jsonl`),
            `"tensorboard"`, `wandb.log`, `mlflow.log_metrics`, and functions `output(row, step)`,
            where `row` is a flat dict of Python scalars.
        append: Continue files that have rows.

    Raises:
        FileExistsError: If another logger has the files open. Without `append`, also if they have
            rows already.

    Examples:
        >>> from jaxroll import logs
        >>> with logs.Logger(None, outputs=["stdout"]) as logger:
        ...     logger.log({"loss": {"value": 0.25}}, 10)
        ---------------------
        | step       |   10 |
        | loss/value | 0.25 |
        ---------------------
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None,
        *,
        outputs: Iterable[str | Output] = ("stdout", "csv"),
        append: bool = False,
    ) -> None:
        super().__init__()
        outputs = [outputs] if isinstance(outputs, str) or callable(outputs) else list(outputs)
        for output in outputs:
            if not callable(output) and output not in _BUILT_IN:
                raise ValueError(f"Expected a function or one of {_BUILT_IN}, got {output!r}")
            if directory is None and output in _BUILT_IN[1:]:
                raise ValueError(f"The output {output!r} needs a directory")
        self._clear_row()
        self._functions: list[Output] = [_outputs.to_terminal] if "stdout" in outputs else []
        self._trackers: list[SeriesOutput] = []
        for output in outputs:
            if callable(output):
                tracker = _trackers.recognize(output)
                if tracker is None:
                    self._functions.append(output)
                else:
                    self._trackers.append(tracker)
        self._csv = "csv" in outputs
        folder = Path() if all(map(callable, outputs)) else paths.local(directory or "")
        self._events = _outputs.TensorBoard(folder) if "tensorboard" in outputs else None
        self._series_outputs = [self._events, *self._trackers] if self._events else self._trackers
        if not append and (self._csv or "jsonl" in outputs):
            # Both, since readers would take one run's table for the other's.
            headers = {folder / "progress.csv": 1, folder / "progress.jsonl": 0}
            _files.refuse_earlier(x for x, lines in headers.items() if _files.has_rows(x, lines))
        if not append and self._events:
            _files.refuse_earlier(self._events.files_with_rows())
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            if "jsonl" in outputs:
                self._open(LineFile, folder / "progress.jsonl").repair()
            if self._csv:
                self._open(CsvFile, folder / "progress.csv").start(["step"])
            on_error.pop_all()

    def _clear_row(self) -> None:
        self._row: dict[str, Any] = {}
        self._statistics: dict[str, _Statistics] = {}
        self._names_in_row: set[str] = set()

    def _check_cells(self, cells: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Returns the cells as a dict, or raises if they cannot be added to the next row."""
        row = _flatten.unique(cells, self._names_in_row)
        for name in ("step", "run", ""):
            if name in row:
                raise ValueError(f"A metric cannot be named {name!r}. Give it another name.")
        if self._csv:
            for text in (*row, *map(_cells.escape_surrogates, row.values())):
                if isinstance(text, str):
                    _cells.check(text)
        return row

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Sets values in the next row. Setting one name twice in a row raises ValueError."""
        with self._writing():
            cells = self._check_cells(_flatten.scalars(metrics))
            self._row |= cells
            self._names_in_row.update(cells)

    def accumulate(self, metrics: Mapping[str, Any]) -> None:
        """Adds every element of each value to statistics that go into the next row.

        The name `x` becomes `x/mean`, `x/std`, `x/min`, `x/max` and `x/count`.
        """
        if not isinstance(metrics, Mapping):
            raise TypeError(f"Expected a dict of values by name, got {type(metrics).__name__}")
        with self._writing():
            updated = {}
            for name, values in _flatten.unique(_flatten.arrays(metrics)).items():
                if values.dtype.kind not in "biuf":
                    raise TypeError(f"Cannot accumulate {name!r}, which is text")
                updated[name] = self._statistics.get(name, _Statistics()).merged_with(values)
            new = {name: x for name, x in updated.items() if name not in self._statistics}
            self._names_in_row.update(self._check_cells(_cells_of(new)))
            self._statistics |= updated

    def log(self, metrics: Mapping[str, Any], step: Any, *, run: Any = None) -> None:
        """Writes a row: `metrics`, and whatever was recorded or accumulated since the last row.

        After an `OSError` from a file, no file has the row, and the call can be repeated.

        Args:
            metrics: A nested dict, which may be empty.
            step: An integer or a Count.
            run: An integer that tells seeds apart. It becomes the column `run`. TensorBoard and
                trackers get a series for each run, and one for their mean.
        """
        step = _integer("step", step)
        run = None if run is None else _integer("run", run)
        with self._writing():
            cells = self._write(metrics, step, run, self._events)
            for tracker in self._trackers:
                tracker.log(cells, step, run)

    def _write(
        self, metrics: Mapping[str, Any], step: int, run: int | None, events: SeriesOutput | None
    ) -> dict[str, Any]:
        """Gives a row to the files, `events` and the functions. Returns its cells."""
        cells = self._row | self._check_cells(_flatten.scalars(metrics))
        cells.update(_cells_of(self._statistics))
        row = cells if run is None else {"run": run} | cells
        try:
            lines = {file: _outputs.to_line(file, row, step) for file in self._files}
            _files.append(lines, then=lambda: events.log(cells, step, run) if events else None)
        except ValueError:  # Drop the values, or every later row would be refused too.
            self._clear_row()
            raise
        self._clear_row()
        self._row_in_files = True
        # These come last, so that the files have the row even if one of them raises.
        for function in self._functions:
            function(dict(row), step)
        return cells

    def rewind(self, position: Mapping[str, int]) -> None:
        """Goes back to an earlier `position`, to resume from a checkpoint.

        The rows written since then move to `<name>.set-aside`. TensorBoard's events stay in their
        file, and are hidden from the next logged step on. Trackers and functions keep theirs.
        """
        super().rewind(position)
        self._clear_row()
        for output in self._series_outputs:
            output.rewind()

    def _expect_stream(self, ordered: bool) -> None:
        super()._expect_stream(ordered)
        for output in self._series_outputs:
            output.expect_stream(ordered)

    def close(self) -> None:
        """Waits for streamed rows, sends the last means, and closes. Warns of unlogged values."""
        super().close()
        for output in self._series_outputs:
            output.flush()
        unwritten = [*self._row, *self._statistics]
        self._clear_row()
        if unwritten:
            warnings.warn(f"{unwritten} never written: call log({{}}, step) first", stacklevel=2)


def log_runs(
    logger: Logger,
    rows: Mapping[int | None, Mapping[str, Any]],
    step: int,
    *,
    env_steps: int | None,
    labels: Labels,
) -> None:
    """Logs one step's rows, by run number, or `{None: row}` for a single run.

    Args:
        logger: Where they go.
        rows: The metrics and labels of each run that has any at this step.
        step: The step for files and for functions of the user's own.
        env_steps: The step for TensorBoard and trackers, unless it is None.
        labels: Each label's values for all runs, so that a series keeps its name when some stop.
    """
    with logger._writing():
        flat = {run: logger._write(row, step, run, None) for run, row in rows.items()}
        for output in logger._series_outputs if flat else ():
            output.log_runs(flat, step if env_steps is None else env_steps, labels)


def _cells_of(statistics: Mapping[str, _Statistics]) -> Iterator[tuple[str, float]]:
    for name, x in statistics.items():
        std = (x.squared_deviations / max(x.count, 1)) ** 0.5
        for key, value in {"mean": x.mean, "std": std, "min": x.low, "max": x.high}.items():
            yield f"{name}/{key}", float(value) if x.count else np.nan
        yield f"{name}/count", x.count


def _integer(name: str, value: Any) -> int:
    value = np.asarray(value) if isinstance(value, Count) else value
    return checks.integer(name, value, "one integer", ". Inside jit, use logs.stream.")
