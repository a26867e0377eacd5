"""What the host does with a chunk's output: the logs, the progress bar and the final plot."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxroll import logs
from jaxroll._core import trees
from jaxroll.driver import _chunk


class Logs:
    """A run's Logger, and a MonitorWriter for each monitor in its state."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        state: Any,
        *,
        out: Path | None,
        outputs: Iterable[Any],
        env_id: str | None,
        runs_shape: tuple[int, ...],
    ) -> None:
        self._out = out
        self._runs_shape = runs_shape
        self._logger = stack.enter_context(logs.Logger(out, outputs=outputs))
        self._has_outputs = bool(outputs)
        self._writers: dict[str, logs.MonitorWriter] = {}
        self._folders: dict[str, str] = {}
        self._resumed: Mapping[str, Mapping[str, int]] = {}
        self._warned: set[str] = set()
        monitors = _chunk.monitors(state) if out is not None else {}
        for name, mon in monitors.items():
            shape = _chunk.runs_shape(mon)
            folder = f"{out}/{name.replace('/', '_')}/" if len(monitors) > 1 else f"{out}/"
            self._folders[name] = folder
            self._writers[name] = stack.enter_context(
                logs.MonitorWriter(
                    folder, env_id=env_id, num_runs=math.prod(shape) if shape else None
                )
            )
        self._sinks = {"progress": self._logger} | {
            f"monitor {name}": writer for name, writer in self._writers.items()
        }

    def settle(self) -> dict[str, dict[str, int]]:
        """Returns the position of every log, once the rows up to it would survive a power cut."""
        for sink in self._sinks.values():
            sink._sync()
        return {
            name: {**self._resumed.get(name, {}), **sink.position}
            for name, sink in self._sinks.items()
        }

    def rewind(self, position: Mapping[str, Mapping[str, int]]) -> None:
        """Rewinds every log. One that is new, or has been removed, starts here."""
        self._resumed, wanted = position, {}
        for name, sink in self._sinks.items():
            wanted[name] = {file: position.get(name, {}).get(file, 0) for file in sink.position}
            for file, rows in sink.position.items():
                if rows < (saved := wanted[name][file]):
                    message = f"{file} in {self._out} had {saved} rows at the checkpoint"
                    if rows:
                        raise ValueError(
                            f"{message}, and has {rows}. Put the whole file back, or move it away "
                            "to go on without it."
                        )
                    self._warn(f"{message}. Without them, it starts from there.")
                    wanted[name][file] = 0
        for name, sink in self._sinks.items():
            sink.rewind(wanted[name])

    def refuse_rows_after(self, start: int, state: Any) -> None:
        """Keeps a run from being appended to logs that it does not continue."""
        rows = {name: sum(sink.position.values()) for name, sink in self._sinks.items()}
        if start == 0:
            ahead = any(rows.values())
        elif rows["progress"] and self._out is not None:
            table = self._out / next(file for file, n in self._logger.position.items() if n)
            ahead = logs.load_progress(table)["step"].max() > start
        else:
            ahead = any(
                rows.get(f"monitor {name}", 0) > np.asarray(mon._episodes).sum()
                for name, mon in _chunk.monitors(state).items()
                if mon._episodes._low.is_fully_addressable
            )
        if ahead:
            beyond = f", beyond update {start}" if start else ""
            raise FileExistsError(
                f"{self._out} holds the logs of an earlier run{beyond}. Use another folder or "
                "delete it."
            )

    def write_episodes(self, output: _chunk.Output) -> None:
        """Writes the records that a chunk drained."""
        for i, (name, writer) in enumerate(self._writers.items()):
            records, lacks = output.records[i], f"The monitor log in {self._folders[name]} lacks"
            if (axes := records.valid.ndim - 1) > 1:
                records = trees.merge_axes(records, axes)
            writer.write(records)
            if output.too_old[i]:
                self._warn(f"{lacks} episodes from before this call, which the monitor has let go.")
            if output.taken[i]:
                self._warn(
                    f"{lacks} the episodes that update drains. Leave draining to the driver."
                )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=4)

    def write_metrics(self, metrics: Any, step: int) -> None:
        """Writes one update's metrics, as a row for each run."""
        if not self._has_outputs or not metrics:
            return
        shape = self._runs_shape
        for run, index in enumerate(np.ndindex(shape)):
            row = jax.tree.map(
                lambda x, i=index: x[i] if x.shape[: len(i)] == shape else x, metrics
            )
            self._logger.log(row, step, run=run if shape else None)

    def plot(self) -> None:
        """Saves a learning curve for each monitor that has episodes."""
        names = [name for name, writer in self._writers.items() if any(writer.position.values())]
        if self._out is None or not names:
            return
        from matplotlib.figure import Figure

        from jaxroll import plot

        figure = Figure(layout="constrained")
        try:
            ax = figure.subplots()
            for name in names:
                label = name if len(self._writers) > 1 else None
                plot.learning_curve(self._folders[name], label=label, ax=ax)
            figure.savefig(self._out / "learning_curve.png", dpi=120)
        except (OSError, ValueError) as error:  # Not worth losing the trained state for.
            warnings.warn(f"Could not draw the learning curve: {error}", stacklevel=3)


class Bar:
    """A progress bar for terminals and notebooks, with the speed and each monitor's return."""

    def __init__(
        self, stack: contextlib.ExitStack, names: list[str], *, start: int, total: int
    ) -> None:
        with warnings.catch_warnings():  # Without ipywidgets, a notebook gets the text bar.
            warnings.filterwarnings("ignore", "IProgress not found")
            from tqdm.auto import tqdm

        self._bar = stack.enter_context(tqdm(initial=start, total=total, unit="update", miniters=1))
        self._labels = ["return"] if len(names) == 1 else [f"{name} return" for name in names]
        self._first: tuple[float, int] | None = None

    def show(self, output: _chunk.Output) -> None:
        """Moves the bar on."""
        if output.summaries:
            now = time.perf_counter()
            steps = max(int(np.asarray(summary["steps"]).sum()) for summary in output.summaries)
            # Timed from the end of the first chunk, which includes the compilation.
            self._first = then, steps_then = self._first or (now, steps)
            parts = []
            if now > then:
                parts.append(
                    f"{self._bar.format_sizeof((steps - steps_then) / (now - then))} steps/s"
                )
            for label, summary in zip(self._labels, output.summaries, strict=True):
                returns = np.asarray(summary["return_mean"])
                if (returns := returns[~np.isnan(returns)]).size:
                    parts.append(f"{label} {returns.mean():.4g}")
            self._bar.set_postfix_str(", ".join(parts), refresh=False)
        self._bar.update(int(output.done) - self._bar.n)
