"""What a run returns, and what its errors carry."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import display, statics
from jaxroll._core.count import Count
from jaxroll.driver import _inputs
from jaxroll.driver._chunks._chunk import Chunk
from jaxroll.driver._evaluation import Evaluations
from jaxroll.driver._signals import Signals
from jaxroll.logs._description import Divergence

_REPORTED = ("metrics", "evaluation", "best")
_NAMES_IN_TEXT = 16
_NUMBERS_IN_TEXT = 20


@dataclasses.dataclass(frozen=True)
class Result:
    """Where a run has got to.

    Attributes:
        state: The state after a whole number of updates.
        num_updates: That number, counting from the very start.
        metrics: The latest update's metrics, on the host. None if no update ran.
        interrupted: Whether Ctrl-C or SIGTERM came during the run, even after the last update.
        evaluation: What `evaluate` last returned in this call, on the host, or None.
        diverged: A NumPy bool for each key: whether that run has turned NaN. Its `state` is then
            its last finite one, and its `metrics` and `evaluation` are NaN.
        stopped: Whether the callback raised `Stop`.
        best: With `keep_best`, the `"score"` and the `"num_updates"` of the state in `out/best`,
            for each key. They are NaN and -1 for a run that has had no score. Otherwise None.
    """

    state: Any
    num_updates: int
    metrics: Any
    interrupted: bool
    evaluation: Any = None
    diverged: Any = np.False_
    stopped: bool = False
    best: dict[str, Any] | None = None

    def __repr__(self) -> str:
        groups = [_in_brief(name, getattr(self, name)) for name in _REPORTED]
        count = len(display.named("state", self.state))
        size = [f"state: {count} leaves in {display.size_of(self.state)}"]
        return display.paragraph("Result", self._headline(), *groups, size)

    def _repr_html_(self) -> str:
        caption = ["Result", *self._headline(), display.size_of(self.state)]
        fields = [display.named(name, getattr(self, name)) for name in (*_REPORTED, "state")]
        return display.leaf_table(caption, fields)

    def _headline(self) -> list[str]:
        shown = [f"num_updates={self.num_updates}"]
        shown += [f"{name}=True" for name in ("interrupted", "stopped") if getattr(self, name)]
        if np.any(self.diverged):
            shown.append(f"diverged={np.sum(self.diverged)} of {np.size(self.diverged)}")
        return shown


def _in_brief(name: str, tree: Any) -> list[str]:
    """Returns a tree's leaves after its name: with their values if those are few, else by name."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, Count))
    leaves = [(jax.tree_util.keystr(path, simple=True, separator="/"), x) for path, x in found]
    if len(leaves) < 2:
        return display.items(display.named(name, tree))
    if sum(math.prod(getattr(x, "shape", ())) for _, x in leaves) <= _NUMBERS_IN_TEXT:
        texts = display.items(leaves, _NAMES_IN_TEXT)
    else:
        texts = display.first([path for path, _ in leaves], _NAMES_IN_TEXT)
    return [f"{name}: {texts[0]}", *texts[1:]]


class DivergedRuns:
    """The runs that have turned NaN, among those of a key with this shape."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.entries: list[Divergence] = []

    @property
    def mask(self) -> np.ndarray:
        """A bool for each run."""
        return self.mask_with(())

    def mask_with(self, runs: Iterable[int]) -> np.ndarray:
        """Returns `mask`, with the runs of these numbers true as well."""
        mask = np.zeros(self.shape, bool)
        mask.flat[[*runs, *(entry.run or 0 for entry in self.entries)]] = True
        return mask

    def blank(self, tree: Any) -> Any:
        """Makes their floats NaN and their bools false, such as the `valid` of Records."""
        if not self.entries:
            return tree
        mask: Any = self.mask

        def of_leaf(x: np.ndarray) -> np.ndarray:
            is_float = jnp.issubdtype(x.dtype, jnp.floating)
            if x.shape[: mask.ndim] != mask.shape or not (is_float or x.dtype == bool):
                return x
            x = x.copy()
            x[mask] = np.nan if is_float else False
            return x

        return jax.tree.map(of_leaf, tree) if mask.ndim else tree


class ResultTracker:
    """The state after the latest chunk, from which every `Result` is made."""

    def __init__(
        self, evaluations: Evaluations, diverged: DivergedRuns, best: Callable[[], Any]
    ) -> None:
        self._best = best
        self._diverged = diverged
        self._evaluations = evaluations
        self._has_trained = False

    def set(self, state: Any, done: int, chunk: Chunk | None = None) -> None:
        """Notes where the run begins, or where a chunk has left it."""
        self._result = Result(state, done, None if chunk is None else chunk.metrics[done], False)
        self._has_trained = chunk is not None

    def replace_state(self, state: Any) -> None:
        """Notes a copy of the latest state, whose own arrays have been donated."""
        self._result = dataclasses.replace(self._result, state=state)
        self._has_trained = True

    def result(self, signal: int, *, stopped: bool = False) -> Result:
        """Returns where the run has got to, given the signal that stops it, or 0."""
        return dataclasses.replace(
            self._result,
            state=statics.thaw(self._result.state),
            interrupted=bool(signal),
            evaluation=self._diverged.blank(self._evaluations.last),
            diverged=self._diverged.mask,
            stopped=stopped,
            best=self._best(),
        )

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
