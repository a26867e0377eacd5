"""Where each chunk ends, and which updates are logged and evaluated."""

import math
from datetime import timedelta
from typing import Any

from jaxroll._core import checks
from jaxroll.driver._chunks._chunk import MAX_ROWS, Chunk

# Long enough to make the host's work between chunks negligible, short enough to look live.
_CHUNK_SECONDS = 0.5
_MAX_GROWTH = 16
_DEFAULT_ROWS = 100
_DEFAULT_SAVES = timedelta(minutes=10)


class Schedule:
    """The arguments of `run` that count updates, checked."""

    def __init__(
        self,
        start: int,
        num_updates: int,
        log_every: int | None,
        chunk_size: int | None,
        checkpoint_every: int | timedelta | None,
        evaluate_every: int | None,
        keep: int | str,
    ) -> None:
        self.start = _int32("start", start, 0)
        self.num_updates = _int32("num_updates", num_updates, self.start)
        default = max(math.ceil(self.num_updates / _DEFAULT_ROWS), 1)
        self.log_every = default if log_every is None else _int32("log_every", log_every)
        self.chunk_size = None if chunk_size is None else _int32("chunk_size", chunk_size)
        self.asks_to_save = checkpoint_every is not None and checkpoint_every is not False
        self.checkpoint_every: int | timedelta | None = None  # None is never.
        if checkpoint_every is None or isinstance(checkpoint_every, timedelta):
            self.checkpoint_every = _DEFAULT_SAVES if checkpoint_every is None else checkpoint_every
        elif self.asks_to_save:
            self.checkpoint_every = _int32("checkpoint_every", checkpoint_every)
        if evaluate_every is not None:
            evaluate_every = _int32("evaluate_every", evaluate_every)
        self.evaluate_every = evaluate_every
        if isinstance(keep, str | bool) and keep != "all":  # True would count as 1, and keep none.
            raise ValueError(f'keep must be a number of checkpoints or "all", got {keep!r}')
        self.keep = 2**31 if isinstance(keep, str) else _int32("keep", keep)
        if self.keep > 1 and self.checkpoint_every is None:
            raise ValueError(f"keep={keep!r} has nothing to keep with checkpoint_every=False")

    def next_stop(self, done: int, length: int) -> int:
        """Returns where the next chunk ends. Without a `chunk_size`, `length` is its limit."""
        stops = [self.num_updates, (done // self.log_every + MAX_ROWS) * self.log_every]
        for every in (self.chunk_size, self.checkpoint_every, self.evaluate_every):
            if isinstance(every, int):
                stops.append((done // every + 1) * every)
        return min(stops) if self.chunk_size else min(*stops, done + length)

    def evaluates(self, done: int) -> bool:
        """Tells whether an evaluation is due after this many updates."""
        return done == self.num_updates or done % (self.evaluate_every or self.num_updates) == 0

    def keeps(self, done: int) -> bool:
        """Tells whether a checkpoint is kept. A stop must not push a planned one out."""
        every = self.checkpoint_every
        is_planned = not isinstance(every, int) or done % every == 0 or done == self.num_updates
        return self.keep > 1 and is_planned

    def logged(self, metrics: dict[int, Any]) -> dict[int, Any]:
        """Keeps the metrics of every `log_every`-th update, and of the last."""
        return {
            done: row
            for done, row in metrics.items()
            if done % self.log_every == 0 or done == self.num_updates
        }


def next_length(chunk: Chunk) -> int:
    """Sizes a chunk from the one before. Growth is limited because early updates can be cheap."""
    growth = min(_CHUNK_SECONDS / max(chunk.seconds, 1e-9), _MAX_GROWTH)
    return max(1, int((chunk.done - chunk.begin) * growth))


def _int32(name: str, value: int, minimum: int = 1) -> int:
    value = checks.integer(name, value, "an integer")
    if not minimum <= value < 2**31:
        raise ValueError(f"{name} must be at least {minimum} and below 2**31, got {value}")
    return value
