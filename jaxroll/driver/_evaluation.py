"""Evaluating between chunks, with keys that no update gets."""

import functools
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import numpy as np

from jaxroll.driver import _inputs
from jaxroll.driver._chunks import _chunk
from jaxroll.driver._chunks._chunk import Chunk
from jaxroll.driver._schedule import Schedule
from jaxroll.driver._signals import Signals
from jaxroll.driver._team import Team
from jaxroll.logs import _flatten
from jaxroll.logs._read._evaluations import STEPS

Evaluate = Callable[[Any, chex.PRNGKey], Mapping[str, Any]]

_STREAM = np.uint32(2**32 - 1)  # An update's index is below 2**31.


class Evaluations:
    """Adds each evaluation that is due to the row of its update.

    Attributes:
        last: The latest result.
        missed: If a signal broke off the latest one, the cells that were to go with it, as JSON.
    """

    def __init__(
        self,
        evaluate: Evaluate | None,
        state: Any,
        key: chex.PRNGKey,
        schedule: Schedule,
        signals: Signals,
        *,
        compile: bool,
    ) -> None:
        self._evaluate = evaluate and _prepare(evaluate, state, key, compile=compile)
        self._schedule, self._signals, self._alone = schedule, signals, Team(state).alone
        self._runs_shape = _inputs.key_shape(key)
        self.last: dict[str, Any] | None = None
        self.missed: dict[str, Any] | None = None

    def add_if_due(self, rows: dict[int, Any], state: Any, chunk: Chunk) -> None:
        """Evaluates at the end of a chunk, and notes the environment steps that place it."""
        if self._evaluate is not None and self._schedule.evaluates(chunk.done):
            counts = [np.asarray(summary["steps"]) for summary in chunk.summaries]
            counts = [x if x.shape == self._runs_shape else x.max() for x in counts]
            steps = {STEPS: functools.reduce(np.maximum, counts).tolist()} if counts else {}
            self.add(rows, state, chunk.done, steps)

    def add(self, rows: dict[int, Any], state: Any, done: int, cells: dict[str, Any]) -> None:
        """Evaluates, and puts the result and `cells` into the row for `done`."""
        if self._evaluate is None:
            return
        try:
            self.last = self._signals.echo_as_error()(self._evaluate)(state, done)
        except Exception:  # A signal also kills the workers of an AsyncVectorEnv.
            if not (self._signals.number and self._alone):
                raise
            traceback.print_exc()
            self.missed = cells
            return
        added = {f"eval/{name}": value for name, value in self.last.items()}
        row = _flatten.unique([*_flatten.arrays(rows.get(done) or {}), *_flatten.arrays(added)])
        rows[done] = {name: np.asarray(value) for name, value in cells.items()} | row


def _prepare(
    evaluate: Evaluate, state: Any, key: chex.PRNGKey, *, compile: bool
) -> Callable[[Any, int], dict[str, Any]]:
    """Returns `(state, updates done) -> metrics on the host`. What it can check, it checks now."""

    @functools.wraps(evaluate, updated=())  # so that JAX's errors name it
    def call(state: Any, key: chex.PRNGKey) -> dict[str, Any]:
        metrics = evaluate(jax.tree.map(lambda x: x, state), key)  # It may change a dict.
        _check(metrics)
        return dict(metrics)

    function: Any = jax.jit(call) if compile else call
    if compile:
        jax.eval_shape(function, state, _key(key, 0))
    return lambda state, done: _inputs.fetch(function(state, _key(key, done)))


def _key(key: chex.PRNGKey, done: int) -> chex.PRNGKey:
    return _inputs.fold_in(_inputs.fold_in(key, _STREAM), np.uint32(done))


def _check(metrics: Any) -> None:
    if _chunk.holds_records(metrics):
        raise TypeError(
            "evaluate returned Records. Reduce them to a dict of numbers, such as "
            '{"return": records.episode_return.mean()}.'
        )
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"evaluate must return a dict of metrics, and no state, got {type(metrics).__name__}"
        )
    _inputs.refuse_wide_integers("evaluate's metrics", metrics)
