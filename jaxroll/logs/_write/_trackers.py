"""Recognizes `wandb.log` and `mlflow.log_metrics`, and calls each as its tracker needs.

Neither package is imported here. Whoever passes one of those functions has imported it already.
"""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from jaxroll.logs._write._series import MAX_NAME, MEAN, SeriesOutput, plain_name


def recognize(output: Callable[..., object]) -> SeriesOutput | None:
    """Returns the tracker that a function logs to, or None for a function of the user's own."""
    partial = functools.partial(output)  # This merges with a partial that the user has made.
    package = str(getattr(partial.func, "__module__", "")).partition(".")[0]
    if package == "wandb":
        return _Wandb(partial)
    if package == "mlflow" and getattr(partial.func, "__name__", "") == "log_metrics":
        return _MLflow(partial)
    return None


class _Wandb(SeriesOutput):
    """Logs the step as a metric, and makes that the x axis.

    wandb's own step will not do: it drops a row whose step is below the last, as after a resume,
    and overwrites one whose step is the same.
    """

    def __init__(self, log: functools.partial) -> None:
        super().__init__()
        self._log = log
        self._defined: set[tuple[str, str]] = set()  # by wandb's run and the metric

    def send(self, rows: Mapping[str, Mapping[str, Any]], step: int) -> None:
        wandb = sys.modules["wandb"]
        log = self._log
        # Before `wandb.init`, `wandb.log` is a stand-in that only raises, and goes on doing so.
        if getattr(log.func, "__globals__", {}).get("__name__") == "wandb.sdk.lib.preinit":
            log = functools.partial(wandb.log, **log.keywords)
        run = getattr(log.func, "__self__", wandb.run)
        cells = {}
        for series, row in rows.items():
            for name, value in row.items():
                is_special = "*" in name or name in ("_step", "_runtime", "_timestamp")
                key = _key(series, plain_name(name) if is_special else name)
                cells[key] = int(value) if isinstance(value, bool) else value
                if run is not None and (run.id, key) not in self._defined:
                    run.define_metric(key, step_metric="step")
                    self._defined.add((run.id, key))
        log(cells | {"step": step}, commit=True)


class _MLflow(SeriesOutput):
    """Logs the numbers, under names that MLflow takes."""

    def __init__(self, log: functools.partial) -> None:
        super().__init__()
        self._log = log
        self._names: dict[str, str] = {}
        self._run_id: str | None = None
        self._note_run()

    def _note_run(self) -> None:
        """MLflow's active run belongs to one thread. On another, logging would start a new run."""
        run = sys.modules["mlflow"].active_run()
        if run is not None:
            self._run_id = run.info.run_id

    def expect_stream(self, ordered: bool) -> None:
        super().expect_stream(ordered)
        self._note_run()

    def send(self, rows: Mapping[str, Mapping[str, Any]], step: int) -> None:
        self._note_run()
        cells = {
            _key(series, self._allowed(name)): float(value)
            for series, row in rows.items()
            for name, value in row.items()
            if not isinstance(value, str)
        }
        self._log(cells, step=step, run_id=self._log.keywords.get("run_id") or self._run_id)

    def _allowed(self, name: str) -> str:
        if name not in self._names:
            is_valid = all(re.fullmatch(r"(?!\.)[\w.: -]+", part) for part in name.split("/"))
            # A file store keeps each metric in a file, so `loss` cannot stand beside `loss/value`.
            taken = self._names.values()
            is_nested = any(x.startswith(f"{name}/") or name.startswith(f"{x}/") for x in taken)
            fits = is_valid and not is_nested and len(name) <= MAX_NAME
            self._names[name] = name if fits else plain_name(name)
        return self._names[name]


def _key(series: str, name: str) -> str:
    """Gives the mean the metric's own name, so that it shares a chart with single runs."""
    return name if series in ("", MEAN) else f"{series}/{name}"
