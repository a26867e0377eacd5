"""What a run returns, and what its errors carry."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from jaxroll.driver import _inputs
from jaxroll.driver._chunks._chunk import Chunk
from jaxroll.driver._evaluation import Evaluations
from jaxroll.driver._signals import Signals


@dataclasses.dataclass(frozen=True)
class Result:
    """Where a run has got to.

    Attributes:
        state: The state after a whole number of updates.
        num_updates: That number, counting from the very start.
        metrics: The latest update's metrics, on the host. None if no update ran.
        interrupted: Whether Ctrl-C or SIGTERM came during the run, even after the last update.
        evaluation: What `evaluate` last returned in this call, on the host, or None.
    """

    state: Any
    num_updates: int
    metrics: Any
    interrupted: bool
    evaluation: Any = None


class ResultTracker:
    """The state after the latest chunk, from which every `Result` is made."""

    def __init__(self, evaluations: Evaluations) -> None:
        self._evaluations = evaluations
        self._has_trained = False

    def set(self, state: Any, done: int, chunk: Chunk | None = None) -> None:
        """Notes where the run begins, or where a chunk has left it."""
        self._result = Result(state, done, None if chunk is None else chunk.metrics[done], False)
        self._has_trained = chunk is not None

    def result(self, signal: int) -> Result:
        """Returns where the run has got to, given the signal that stops it, or 0."""
        evaluation = self._evaluations.last
        return dataclasses.replace(self._result, interrupted=bool(signal), evaluation=evaluation)

    @contextlib.contextmanager
    def on_errors(self, signals: Signals) -> Iterator[None]:
        """Puts the result on any error, so that a full disk does not cost the training."""
        try:
            yield
        except BaseException as error:
            is_whole = self._has_trained and not _inputs.is_deleted(self._result.state)
            if is_whole and not hasattr(error, "result"):
                vars(error)["result"] = self.result(signals.number)
                error.add_note(
                    f"The state after {self._result.num_updates} updates is in this error's "
                    "`result.state`. In a notebook, the error is `sys.last_value`."
                )
            raise
