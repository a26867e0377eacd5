"""Evaluating between chunks, with keys that no update gets."""

import functools
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import numpy as np

from jaxroll._core import statics
from jaxroll.driver import _inputs, _programs
from jaxroll.driver._chunks import _chunk
from jaxroll.driver._schedule import Schedule
from jaxroll.driver._team import Team
from jaxroll.logs import _flatten
from jaxroll.logs._read._evaluations import STEPS

Evaluate = Callable[[Any, chex.PRNGKey], Mapping[str, Any]]

_STREAM = np.uint32(2**32 - 1)  # An update's index is below 2**31.


class Evaluations:
    """Adds each evaluation that is due to the row of its update.

    Attributes:
        is_wanted: Whether the run has an `evaluate`.
        last: The latest result.
        last_at: The number of updates at which the latest logged one was made.
        missed: If one is owed, as when a signal broke it off, the cells to go with it, as JSON.
    """

    def __init__(
        self,
        evaluate: Evaluate | None,
        key: chex.PRNGKey,
        schedule: Schedule,
        team: Team,
        *,
        compile: bool,
        options: _programs.CompilerOptions,
    ) -> None:
        if evaluate is None and schedule.evaluate_every is not None:
            raise ValueError("evaluate_every needs a function, evaluate=")
        self._evaluate = None if evaluate is None else _checked(evaluate, compile=compile)
        self._run = self._evaluate
        if self._evaluate is not None and compile:
            self._run = _compiled(self._evaluate, options)
        self._key = key
        self._schedule = schedule
        self._team = team
        self._compile = compile
        self._early: dict[int, dict[str, Any]] = {}  # by the number of updates
        self.is_wanted = evaluate is not None
        self.last: dict[str, Any] | None = None
        self.last_at: int | None = None
        self.missed: dict[str, Any] | None = None

    def check(self, state: Any) -> dict[str, Any]:
        """Traces a compiled `evaluate`, so that its mistakes show early. Returns its shapes."""
        if self._evaluate is None or not self._compile:
            return {}
        return jax.eval_shape(self._evaluate, state, self._key)

    def call_early(self, state: Any, *, is_first: bool) -> dict[str, Any]:
        """Evaluates the state passed in, since an eager `evaluate` tells its names in no other way.

        If the run starts from that state, `is_first`, the result serves as its first evaluation.
        """
        start = self._schedule.start
        result = self._call(state, start)
        self._early = {start: result} if is_first else {}
        return result

    def add_if_due(self, rows: dict[int, Any], state: Any, done: int) -> None:
        """Evaluates at the end of a chunk."""
        if self.is_wanted and self._schedule.evaluates(done):
            self.add(rows, state, done, self.cells(state))

    def cells(self, state: Any) -> dict[str, Any]:
        """Returns the environment steps that place an evaluation of this state, as JSON."""
        steps = _chunk.env_steps(state, _inputs.key_shape(self._key))
        return {} if steps is None else {STEPS: steps.tolist()}

    def add(self, rows: dict[int, Any], state: Any, done: int, cells: dict[str, Any]) -> None:
        """Evaluates, and puts the result and `cells` into the row for `done`."""
        if not self.is_wanted:
            return
        try:
            with self._team.signals.workers_interrupt_as_error():
                self.last = self._early.pop(done, None) or self._call(state, done)
        except Exception:
            if not self._team.may_blame_signal():
                raise
            traceback.print_exc()
            self.missed = cells
            return
        self.last_at = done
        row = joined(rows.get(done), self.last)
        rows[done] = {name: np.asarray(value) for name, value in cells.items()} | row

    def _call(self, state: Any, done: int) -> dict[str, Any]:
        key = _inputs.fold_in(_inputs.fold_in(self._key, _STREAM), np.uint32(done))
        return _inputs.fetch(self._run(state, key)) if self._run else {}


def joined(metrics: Any, evaluation: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns an update's metrics and an evaluation as one flat row."""
    added = {f"eval/{name}": value for name, value in evaluation.items()}
    return _flatten.unique([*_flatten.arrays(metrics or {}), *_flatten.arrays(added)])


def _checked(evaluate: Evaluate, *, compile: bool) -> Callable[..., dict[str, Any]]:
    @functools.wraps(evaluate, updated=())  # so that JAX's errors name it
    def call(state: Any, key: chex.PRNGKey) -> dict[str, Any]:
        metrics = evaluate(statics.thaw(state), key)  # a copy, since it may change a dict
        _check(metrics)
        return dict(metrics)

    return jax.jit(call) if compile else call


def _compiled(
    jitted: Callable[..., dict[str, Any]], options: _programs.CompilerOptions
) -> Callable[..., dict[str, Any]]:
    def evaluate(state: Any, key: chex.PRNGKey) -> tuple[dict[str, Any]]:
        return (jitted(state, key),)

    program = _programs.Program(evaluate, options)
    return lambda state, key: program(state, key)[0]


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
