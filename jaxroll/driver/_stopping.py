"""Ending a run between chunks: on a signal or an error, and in all processes at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils


class Vote(NamedTuple):
    """What one process wants after a chunk. Clocks and signals differ between them."""

    length: int  # of the next chunk
    signal: int  # received, or 0
    save: bool


class Team:
    """The processes that share a state. A state that one process holds whole is its own affair."""

    def __init__(self, state: Any) -> None:
        arrays = (x for x in jax.tree.leaves(state) if isinstance(x, jax.Array))
        self.alone = all(x.is_fully_addressable for x in arrays)
        self.reports = self.alone or jax.process_index() == 0

    def largest(self, *values: int) -> list[int]:
        """Returns the largest of each value over all processes."""
        if self.alone:
            return list(values)
        with jax.set_mesh(None):
            return np.max(multihost_utils.process_allgather(np.array(values, np.int32)), 0).tolist()

    def agree(self, vote: Vote) -> Vote:
        """Returns the same vote in all processes."""
        length, number, save = self.largest(*vote)
        return Vote(length, number, bool(save))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raises in all processes if the block raises in one. The rest would wait for it."""
        try:
            yield
        except Exception:
            self.largest(jax.process_index() + 1)
            raise
        if failed := self.largest(0)[0]:
            raise RuntimeError(f"The run failed in process {failed - 1}. Its output says why.")


@contextlib.contextmanager
def deferred_signals(*, terminate: bool) -> Iterator[list[int]]:
    """Lists Ctrl-C, and SIGTERM if asked. Acted on mid-chunk, they would lose the donated state.

    A second Ctrl-C is not deferred. A second SIGTERM is, since launchers often pass on their own.
    """
    received: list[int] = []
    previous: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        if callable(handler := signal.getsignal(signal.SIGINT)):
            previous[signal.SIGINT] = handler
        if terminate:
            previous[signal.SIGTERM] = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def defer(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, previous[number])

    for number in previous:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
