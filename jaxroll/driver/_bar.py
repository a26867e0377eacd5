"""The progress bar."""

import contextlib
import time
import warnings
from typing import Any

import numpy as np

from jaxroll.driver._chunks import _chunk


class Bar:
    """A progress bar for terminals and notebooks, with the speed and each monitor's return."""

    def __init__(self, stack: contextlib.ExitStack, state: Any, *, start: int, total: int) -> None:
        with warnings.catch_warnings():  # Without ipywidgets, a notebook gets the text bar.
            warnings.filterwarnings("ignore", "IProgress not found")
            from tqdm.auto import tqdm

        self._bar = stack.enter_context(tqdm(initial=start, total=total, unit="update", miniters=1))
        names = list(map(_chunk.monitor_name, _chunk.monitors(state)))
        self._labels = ["return"] if len(names) == 1 else [f"{name} return" for name in names]
        self._first: tuple[float, int] | None = None

    def show(self, chunk: _chunk.Chunk) -> None:
        """Advances the bar."""
        if chunk.summaries:
            now = time.perf_counter()
            steps = max(int(np.asarray(summary["steps"]).sum()) for summary in chunk.summaries)
            # Timed from the end of the first chunk, which includes the compilation.
            self._first = then, steps_then = self._first or (now, steps)
            parts = []
            if now > then:
                speed = (steps - steps_then) / (now - then)
                parts.append(f"{self._bar.format_sizeof(speed)} steps/s")
            for label, summary in zip(self._labels, chunk.summaries, strict=True):
                returns = np.ravel(summary["return_mean"])
                if (returns := returns[~np.isnan(returns)]).size:
                    parts.append(f"{label} {returns.mean():.4g}")
            self._bar.set_postfix_str(", ".join(parts), refresh=False)
        self._bar.update(chunk.done - self._bar.n)
