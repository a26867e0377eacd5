"""Splits rows into a series for each run, and one for the mean of each setting's runs."""

import abc
import math
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from jaxroll.logs._labels import Labels

MEAN = "mean"
MAX_NAME = 120  # A series and a metric must fit in MLflow's 250 characters together.


class SeriesOutput(abc.ABC):
    """An output that draws curves, and so must keep runs apart.

    A series is named `run_0`, `mean` or `mean_lr_0.1`. Rows with no run have the series "".
    """

    def __init__(self) -> None:
        self._waiting: dict[int, dict[int, dict[str, Any]]] = {}  # by step, then run
        self._begin(MEAN)

    def _begin(self, series: str) -> None:
        self._mean_series = series
        self._runs: set[int] = set()
        self._last_step: int | None = None
        self._in_step = True  # Whether all runs log one step before any logs the next.
        self._has_mean = False

    @abc.abstractmethod
    def send(self, rows: Mapping[str, Mapping[str, Any]], step: int) -> None:
        """Stores a row for each of some series."""

    def log_runs(
        self, rows: Mapping[int | None, Mapping[str, Any]], step: int, labels: Labels
    ) -> None:
        """Sends all the rows of a step, and their means."""
        swept = [name for name, x in labels.items() if name != "seed" and len(set(x)) > 1]
        series = {}
        groups: dict[str, list[dict[str, Any]]] = {}
        for run, row in rows.items():
            metrics = {name: x for name, x in row.items() if name not in labels}
            series[_series_of(run)] = metrics
            if run is not None:
                group = "_".join([MEAN, *(f"{name}_{labels[name][run]}" for name in swept)])
                groups.setdefault(group, []).append(metrics)
        for group, members in groups.items():
            is_plain = re.fullmatch(r"[\w.-]+", group) and len(group) <= MAX_NAME
            series[group if is_plain else plain_name(group)] = _means(members)
        self.send(series, step)

    def log(self, row: Mapping[str, Any], step: int, run: int | None) -> None:
        """Sends one run's row, and any mean that no further row is expected for."""
        if run is not None:
            self._gather(row, step, run)
        self.send({_series_of(run): row}, step)

    def _gather(self, row: Mapping[str, Any], step: int, run: int) -> None:
        last = step if self._last_step is None else self._last_step
        if step < last and self._has_mean and run not in self._runs:
            # A mean that has been sent cannot be taken back, so later runs get their own.
            self.flush()
            self._begin(f"{MEAN}_from_run_{run}")
        elif step < last:
            self._in_step = False
        elif step > last and self._in_step:
            self._send_mean(last)
        self._last_step = step
        self._runs.add(run)
        rows = self._waiting.setdefault(step, {})
        rows.setdefault(run, {}).update(row)
        # Until the first step is over, the number of runs is not known.
        has_all_runs = self._in_step and self._has_mean and len(rows) == len(self._runs)
        if has_all_runs and all(x.keys() == rows[run].keys() for x in rows.values()):
            self._send_mean(step)

    def _send_mean(self, step: int) -> None:
        # A lone run's row goes on waiting, since the other runs may follow when it has ended.
        if len(self._waiting.get(step, ())) > 1:
            self.send({self._mean_series: _means(self._waiting[step].values())}, step)
            del self._waiting[step]
            self._has_mean = True

    def expect_stream(self, ordered: bool) -> None:
        """Is called by the user's thread, before rows come from one of JAX's."""
        if not ordered:
            self._in_step = False

    def flush(self) -> None:
        """Sends the means that still wait."""
        for step in sorted(self._waiting):
            self._send_mean(step)
        self._waiting.clear()

    def rewind(self) -> None:
        """Prepares for steps that come again."""
        self.flush()
        self._last_step = None


def plain_name(name: str) -> str:
    """Returns a name that every tracker and file system takes. A checksum keeps names apart."""
    checksum = zlib.crc32(name.encode(errors="backslashreplace"))
    return re.sub(r"[^\w-]", "_", name)[:60] + f"-{checksum:08x}"


def _series_of(run: int | None) -> str:
    return "" if run is None else f"run_{run}"


def _means(rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Averages each number over the rows where it is finite, as the plots do."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if not isinstance(value, str):
                columns.setdefault(name, []).extend([value] if math.isfinite(value) else [])
    return {name: sum(x) / len(x) if x else math.nan for name, x in columns.items()}
