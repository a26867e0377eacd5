"""The progress bar."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxroll.driver._chunks import _chunk


@contextlib.contextmanager
def opened(done: int, total: int, *, visible: bool) -> Iterator[Callable[[_chunk.Chunk], None]]:
    """Yields the function that advances a bar, for terminals and notebooks, by a chunk."""
    if not visible:
        yield lambda chunk: None
        return
    with warnings.catch_warnings():  # Without ipywidgets, a notebook gets the text bar.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    with tqdm(initial=done, total=total, unit="update", miniters=1) as bar:
        yield _Bar(bar).show


class _Bar:
    """Shows the speed and each monitor's return."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar
        self._first: tuple[float, int] | None = None  # the time and steps after the first chunk

    def show(self, chunk: _chunk.Chunk) -> None:
        if chunk.summaries:
            parts = [*self._speed(chunk), *_returns(chunk)]
            self._bar.set_postfix_str(", ".join(parts), refresh=False)
        self._bar.update(chunk.done - self._bar.n)

    def _speed(self, chunk: _chunk.Chunk) -> Iterator[str]:
        now = time.perf_counter()
        steps = max(int(np.asarray(summary["steps"]).sum()) for summary in chunk.summaries.values())
        # Timed from the end of the first chunk, which includes the compilation.
        if self._first is None:
            self._first = now, steps
        then, steps_then = self._first
        if now > then:
            yield f"{self._bar.format_sizeof((steps - steps_then) / (now - then))} steps/s"


def _returns(chunk: _chunk.Chunk) -> Iterator[str]:
    for path, summary in chunk.summaries.items():
        label = "return" if len(chunk.summaries) == 1 else f"{_chunk.monitor_name(path)} return"
        returns = np.ravel(summary["return_mean"])
        returns = returns[~np.isnan(returns)]
        if returns.size:
            yield f"{label} {returns.mean():.4g}"
