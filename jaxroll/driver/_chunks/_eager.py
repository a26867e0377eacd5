"""A chunk as a Python loop, for an update that cannot be compiled."""

import math
import time
import traceback
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll.driver import _inputs
from jaxroll.driver._chunks import _chunk
from jaxroll.driver._inputs import Update
from jaxroll.driver._team import Team
from jaxroll.monitor import _draining

# Nothing tells how long an update is before it has run. The first is taken for this many steps.
_FIRST_STEPS = 128
_FEW_ROWS = 2**13  # Copying so many costs an update that does not donate next to nothing.


def prepare(
    update: Update, state: Any, key: chex.PRNGKey, needs: _chunk.Needs, *, team: Team
) -> tuple[Any, _chunk.RunChunk, None]:
    """Returns the state as arrays, which stay on their own devices, and what runs a chunk."""
    state = _inputs.as_arrays(state)
    if not team.alone:
        state = _inputs.commit(state, _inputs.replicated(state))
    return state, _Runner(_inputs.checked(update), state, key, needs, team), None


class _Runner:
    """Calls `update` as it is.

    If an update fails, the chunk ends before it, so that what was done is logged and kept. The
    next call raises the error.
    """

    def __init__(
        self, update: Update, state: Any, key: chex.PRNGKey, needs: _chunk.Needs, team: Team
    ) -> None:
        self._update = update
        self._key = key
        self._needs = needs
        self._team = team
        self._errors: list[Exception] = []  # at most one, for the next call
        self._monitors = _chunk.MonitorPrograms(state, drain=needs.drain)
        self._rows: list[int | None] = []
        for mon in _chunk.monitors(state).values():
            rows = max(_draining.rows_for(mon, _FIRST_STEPS), _FEW_ROWS)
            self._rows.append(rows if needs.drain else None)

    def __call__(self, state: Any, begin: int, stop: int) -> tuple[Any, _chunk.Chunk | None]:
        try:
            if self._errors:
                raise self._errors.pop()
            return self._run(state, begin, stop)
        except Exception:
            if not self._team.may_blame_signal() or _inputs.is_deleted(state):
                raise
            traceback.print_exc()
            return state, None

    def _run(self, state: Any, begin: int, stop: int) -> tuple[Any, _chunk.Chunk]:
        """Runs at least one update, and stops short of `stop` when a monitor has to be drained."""
        clock = time.perf_counter()
        rows = {}
        metrics = None
        done = begin
        can_wait = True
        times = _inputs.fetch(_chunk.clocks(state)) if self._needs.drain else []
        state, starts = self._monitors.begin(state, self._rows)
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
        backlogs = [start.backlog for start in starts if start]
        while done < stop and can_wait:
            try:
                state, metrics = self._step(state, done, types)
            except Exception as error:
                # Other processes would not know that the chunk has ended.
                if done == begin or not self._team.alone or _inputs.is_deleted((state, metrics)):
                    raise
                self._errors.append(error)
                break
            done += 1
            if done % self._needs.log_every == 0:
                rows[done] = _inputs.fetch((metrics, self._needs.clocks(state)))
            for i, mon in enumerate(_chunk.monitors(state).values() if backlogs else ()):
                waits, backlogs[i] = _can_wait(mon, backlogs[i])
                can_wait &= bool(waits)
        rows[done] = _inputs.fetch((metrics, self._needs.clocks(state)))
        state, reports = self._monitors.end(state, starts, lambda _: None)
        by_path = _chunk.read(state, reports)
        jax.block_until_ready(state)
        self._fit_rows(state, times, done - begin)
        seconds = time.perf_counter() - clock
        metrics, clocks = ({end: row[i] for end, row in rows.items()} for i in (0, 1))
        return state, _chunk.Chunk(begin, done, seconds, metrics, by_path, clocks)

    def _fit_rows(self, state: Any, times: list[Any], updates: int) -> None:
        """Sizes the monitors for updates like the last. A new size compiles the user's again."""
        for i, (before, mon) in enumerate(
            zip(times, _chunk.monitors(state).values(), strict=False)
        ):
            gain = np.asarray(_inputs.fetch(_draining.time_steps(mon))) - np.asarray(before)
            needed = _draining.rows_for(mon, math.ceil(gain.max() / updates))
            rows = self._rows[i] or 0
            if rows < needed or (gain.any() and rows > max(8 * needed, _FEW_ROWS)):
                self._rows[i] = max(2 * needed, _FEW_ROWS)

    def _step(self, state: Any, index: int, types: Any) -> tuple[Any, Any]:
        state = jax.tree.map(lambda x: x, state)  # An update may change a dict, and then fail.
        key = _fold_in(self._key, np.int32(index))
        with self._team.signals.workers_interrupt_as_error():
            state, metrics = self._update(state, key)
        _chunk.check_metrics(metrics)
        _inputs.check_structure(types, state)
        state, _ = _chunk.on_monitors(self._with_room, state)
        return jax.tree.map_with_path(_conform, types, state), metrics

    def _with_room(self, number: int, mon: Any) -> tuple[Any, None]:
        """Enlarges a new monitor that the update has put in place of the old one."""
        rows = self._rows[number]
        has_room = rows in (None, _draining.whole(mon).capacity)
        return mon if has_room else self._monitors.begins[number](mon, rows)[0], None


def _conform(path: Any, before: jax.ShapeDtypeStruct, after: Any) -> jax.Array:
    after = after if isinstance(after, jax.Array) else jnp.array(after)
    if (after.shape, after.dtype) != (before.shape, before.dtype):
        raise _inputs.changed_type(path, before, after)
    return after


_fold_in = jax.jit(_inputs.fold_in)
_can_wait = jax.jit(_chunk.can_wait)
