"""Collects metrics into rows and sends each row to several outputs."""

import contextlib
import dataclasses
import functools
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxroll._core import paths
from jaxroll._core.count import Count
from jaxroll.logs import _flatten, _outputs
from jaxroll.logs._files import CsvFile, LineFile
from jaxroll.logs._sink import Sink

Output = Callable[[dict[str, Any], int], object]

_BUILT_IN = ("stdout", "csv", "jsonl", "tensorboard")


@dataclasses.dataclass(frozen=True)
class _Tally:
    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0
    low: float = np.inf
    high: float = -np.inf

    def plus(self, values: np.ndarray) -> "_Tally":
        if not values.size:
            return self
        values = values.astype(np.float64)
        count = self.count + values.size
        share = values.size / count
        with np.errstate(invalid="ignore", over="ignore"):
            mean = values.mean()
            between = (mean - self.mean) ** 2 * self.count * share
            return _Tally(
                count,
                self.mean * (1 - share) + mean * share,
                self.squared_deviations + values.var() * values.size + between,
                np.minimum(self.low, values.min()),
                np.maximum(self.high, values.max()),
            )

    def cells(self, name: str) -> list[tuple[str, float]]:
        std = (self.squared_deviations / max(self.count, 1)) ** 0.5
        values = {"mean": self.mean, "std": std, "min": self.low, "max": self.high}
        cells = [(f"{name}/{key}", float(x) if self.count else np.nan) for key, x in values.items()]
        return [*cells, (f"{name}/count", self.count)]


class Logger(Sink):
    """Writes rows of metrics to the terminal, to files and to any function.

    Metrics are nested dicts of arrays, counts, numbers and text. Names are joined with slashes,
    and an array takes a column per element. Every row is flushed, and existing files are continued.

    Args:
        directory: Where the files go. It may be None if no output is a file.
        outputs: Any of `"stdout"`, `"csv"` (`progress.csv`), `"jsonl"` (`progress.jsonl`),
            `"tensorboard"`, and functions `output(row, step)` such as `wandb.log` and
            `mlflow.log_metrics`, where `row` is a flat dict of Python scalars.

    Raises:
        FileExistsError: If another logger has the files open.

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
    ) -> None:
        super().__init__()
        outputs = [outputs] if isinstance(outputs, str) or callable(outputs) else list(outputs)
        for output in outputs:
            if not callable(output) and output not in _BUILT_IN:
                raise ValueError(f"Expected a function or one of {_BUILT_IN}, got {output!r}")
            if directory is None and output in _BUILT_IN[1:]:
                raise ValueError(f"The output {output!r} needs a directory")
        self._row: dict[str, Any] = {}
        self._tallies: dict[str, _Tally] = {}
        self._board: _outputs.TensorBoard | None = None
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            # Files come first, so that they have the row even if a user's function raises.
            self._outputs = [
                self._open(name, paths.local(directory or ""))
                for name in reversed(_BUILT_IN)
                if name in outputs
            ]
            self._outputs += [output for output in outputs if callable(output)]
            on_error.pop_all()

    def _open(self, name: str, directory: Path) -> Output:
        if name == "csv":
            self._own(table := CsvFile(directory / "progress.csv"))
            table.start(["step"])
            return functools.partial(_outputs.to_csv, table)
        if name == "jsonl":
            self._own(lines := LineFile(directory / "progress.jsonl"))
            lines.mend()
            return functools.partial(_outputs.to_json_lines, lines)
        if name == "tensorboard":
            self._board = _outputs.TensorBoard(directory)
            self._resources.callback(self._board.close)
            return self._board
        return _outputs.to_terminal

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Sets values in the next row. Setting one name twice in a row raises ValueError."""
        with self._writing():
            cells = [*self._row.items(), *_flatten.scalars(metrics)]
            _checked_row(cells, self._tallies)
            self._row = dict(cells)

    def accumulate(self, metrics: Mapping[str, Any]) -> None:
        """Adds every element of each value to statistics that go into the next row.

        The name `x` becomes `x/mean`, `x/std`, `x/min`, `x/max` and `x/count`.
        """
        if not isinstance(metrics, Mapping):
            raise TypeError(f"Expected a dict of values by name, got {type(metrics).__name__}")
        with self._writing():
            tallies = dict(self._tallies)
            for name, values in _flatten.arrays(metrics):
                if values.dtype.kind not in "biuf":
                    raise TypeError(f"Cannot accumulate {name!r}, which is text")
                tallies[name] = tallies.get(name, _Tally()).plus(values)
            _checked_row(self._row.items(), tallies)
            self._tallies = tallies

    def log(self, metrics: Mapping[str, Any], step: Any, *, run: Any = None) -> None:
        """Writes a row: `metrics`, and whatever was recorded or accumulated since the last row.

        Args:
            metrics: A nested dict, which may be empty.
            step: An integer or a Count.
            run: An integer that tells seeds apart. It becomes the column `run`, and a subfolder
                for TensorBoard.
        """
        step = _integer("step", step)
        tag = {} if run is None else {"run": _integer("run", run)}
        with self._writing():
            row = _checked_row([*self._row.items(), *_flatten.scalars(metrics)], self._tallies)
            self._row, self._tallies = {}, {}
            for output in self._outputs:
                output(tag | row, step)

    def rewind(self, position: Mapping[str, int]) -> None:
        """Goes back to an earlier `position`, to resume from a checkpoint.

        The rows written since then move to `<name>.set-aside`. TensorBoard's events stay in their
        file, and are hidden from the next logged step on. Functions are not told.
        """
        super().rewind(position)
        self._row, self._tallies = {}, {}
        if self._board is not None:
            self._board.rewind()

    def close(self) -> None:
        """Waits for streamed rows, then closes the files. Warns of values never logged."""
        super().close()
        unwritten, self._row, self._tallies = [*self._row, *self._tallies], {}, {}
        if unwritten:
            warnings.warn(f"{unwritten} never written: call log({{}}, step) first", stacklevel=2)


def _checked_row(cells: Iterable[tuple[str, Any]], tallies: Mapping[str, _Tally]) -> dict[str, Any]:
    statistics = [cell for name, tally in tallies.items() for cell in tally.cells(name)]
    row = _flatten.unique([*cells, *statistics])
    for name in ("step", "run", ""):
        if name in row:
            raise ValueError(f"A metric cannot be named {name!r}. Give it another name.")
    return row


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(np.asarray(value) if isinstance(value, Count) else value)
    except TypeError:
        raise TypeError(
            f"{name} must be one integer, got {value!r}. Inside jit, use logs.stream."
        ) from None
