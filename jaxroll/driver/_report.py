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
        for name, mon in _chunk.monitors(state).items() if out is not None else ():
            shape = _chunk.runs_shape(mon)
            folder = f"{out}/{name.replace('/', '_')}/" if self._writers else f"{out}/"
            self._writers[name] = stack.enter_context(
                logs.MonitorWriter(
                    folder, env_id=env_id, num_runs=math.prod(shape) if shape else None
                )
            )
        self._sinks = {"progress": self._logger} | {
            f"monitor {name}": writer for name, writer in self._writers.items()
        }

    @property
    def position(self) -> dict[str, dict[str, int]]:
        """The position of every log."""
        return {name: sink.position for name, sink in self._sinks.items()}

    def settle(self) -> dict[str, dict[str, int]]:
        """Returns the position, once the rows up to it would survive a power cut."""
        for sink in self._sinks.values():
            sink._sync()
        return self.position

    def rewind(self, position: Mapping[str, Mapping[str, int]]) -> None:
        """Rewinds every log."""
        for name, sink in self._sinks.items():
            sink.rewind(position.get(name, {}))

    def refuse_old_rows(self) -> None:
        """Keeps a new run from being appended to an old one, as if it continued it."""
        if any(rows for files in self.position.values() for rows in files.values()):
            raise FileExistsError(
                f"{self._out} holds the logs of an earlier run. Use another folder or delete it."
            )

    def write_episodes(self, output: _chunk.Output) -> None:
        """Writes the records that a chunk drained."""
        for writer, records in zip(self._writers.values(), output.records, strict=True):
            if (axes := records.valid.ndim - 1) > 1:
                records = trees.merge_axes(records, axes)
            writer.write(records)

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
        """Saves the learning curve of the first monitor, if it has any episodes."""
        first = next(iter(self._writers.values()), None)
        if self._out is None or first is None or not any(first.position.values()):
            return
        from matplotlib.figure import Figure

        from jaxroll import plot

        figure = Figure(layout="constrained")
        try:
            plot.learning_curve(self._out, ax=figure.subplots())
            figure.savefig(self._out / "learning_curve.png", dpi=120)
        except (OSError, ValueError) as error:  # Not worth losing the trained state for.
            warnings.warn(f"Could not draw the learning curve: {error}", stacklevel=3)


class Bar:
    """A progress bar for terminals and notebooks, with the first monitor's speed and return."""

    def __init__(self, stack: contextlib.ExitStack, *, start: int, total: int) -> None:
        with warnings.catch_warnings():  # Without ipywidgets, a notebook gets the text bar.
            warnings.filterwarnings("ignore", "IProgress not found")
            from tqdm.auto import tqdm

        self._bar = stack.enter_context(tqdm(initial=start, total=total, unit="update", miniters=1))
        self._first: tuple[float, int] | None = None

    def show(self, output: _chunk.Output) -> None:
        """Moves the bar on."""
        if output.summaries:
            summary, now = output.summaries[0], time.perf_counter()
            steps = int(np.asarray(summary["steps"]).sum())
            # Timed from the end of the first chunk, which includes the compilation.
            self._first = then, steps_then = self._first or (now, steps)
            returns = np.asarray(summary["return_mean"])
            returns = returns[~np.isnan(returns)]
            parts = []
            if now > then:
                parts.append(
                    f"{self._bar.format_sizeof((steps - steps_then) / (now - then))} steps/s"
                )
            if returns.size:
                parts.append(f"return {returns.mean():.4g}")
            self._bar.set_postfix_str(", ".join(parts), refresh=False)
        self._bar.update(int(output.done) - self._bar.n)
