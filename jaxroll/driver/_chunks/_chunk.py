"""What a chunk of updates shows the host, and what it does with the monitors in a state."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxroll import monitor
from jaxroll._core import trees
from jaxroll._core.count import Count
from jaxroll.driver import _inputs
from jaxroll.driver._chunks import _summary
from jaxroll.monitor import Monitor, _draining
from jaxroll.monitor._records import Records

# A chunk holds at most this many rows of metrics.
MAX_ROWS = 64


class Needs(NamedTuple):
    """What the logs need of a chunk."""

    log_every: int
    drain: bool  # the monitors' episodes
    env_steps: bool  # at every row, for the x axis of a tracker

    def clocks(self, state: Any) -> list[Count]:
        """Returns what goes with a row of metrics."""
        return clocks(state) if self.env_steps else []


class Start(NamedTuple):
    """What a monitor that is to be drained was like as a chunk began."""

    backlog: Any
    overflowed: Any
    taken: Any  # by earlier drains


class Drained(NamedTuple):
    """What was drained from one monitor."""

    records: Records
    overflowed: chex.Array  # It had lost undrained episodes before the chunk.
    drained_by_update: chex.Array
    # If an update has given a run the monitor of another, the updates from that one on. Or else 0.
    since_move: chex.Array


Report = tuple[dict[str, Any], Drained | None]  # of one monitor


class Chunk(NamedTuple):
    """What the host learns of a chunk, which took the run from `begin` updates to `done`."""

    begin: int
    done: int
    seconds: float
    metrics: dict[int, Any]  # By updates done: at each multiple of `log_every`, and at `done`.
    reports: dict[KeyPath, Report]  # By the path of each monitor.
    clocks: dict[int, list[Count]]  # As `metrics`, if the outputs need them.

    @property
    def summaries(self) -> dict[KeyPath, dict[str, Any]]:
        """For each monitor."""
        return {path: summary for path, (summary, _) in self.reports.items()}

    @property
    def drained(self) -> dict[KeyPath, Drained]:
        """For each monitor, if draining."""
        return {path: x for path, (_, x) in self.reports.items() if x is not None}


# `run_chunk(state, begin, stop)`. It gives no chunk if a signal broke off its first update.
RunChunk = Callable[[Any, int, int], tuple[Any, Chunk | None]]


def monitor_name(path: KeyPath) -> str:
    """Names the monitor at a path in the state."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def holds_records(tree: Any) -> bool:
    """Tells whether there are Records in a tree."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Records))
    return any(isinstance(node, Records) for node in nodes)


def check_metrics(metrics: Any) -> None:
    """Refuses metrics that cannot be logged."""
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"update's metrics must be a dict, got {type(metrics).__name__}")
    if holds_records(metrics):
        raise TypeError(
            "update's metrics hold Records. Keep the Monitor in the state, undrained: with out=, "
            "the driver drains it and writes every episode."
        )


def monitors(state: Any) -> dict[KeyPath, Monitor]:
    """Returns the monitors in a state, by their path."""
    nodes = jax.tree.leaves_with_path(state, is_leaf=_is_monitor)
    return {path: node for path, node in nodes if _is_monitor(node)}


def on_monitors(function: Callable[[int, Monitor], Any], state: Any) -> tuple[Any, list[Any]]:
    """Replaces each monitor by `function(number, mon)[0]`. Also returns the second results."""
    pairs = [function(i, mon) for i, mon in enumerate(monitors(state).values())]
    new = (mon for mon, _ in pairs)
    state = jax.tree.map(lambda x: next(new) if _is_monitor(x) else x, state, is_leaf=_is_monitor)
    return state, [result for _, result in pairs]


def clocks(state: Any) -> list[Count]:
    """Returns the time of each monitor."""
    return list(map(_draining.time_steps, monitors(state).values()))


def env_steps(
    state: Any, runs_shape: tuple[int, ...], times: list[Count] | None = None
) -> np.ndarray | None:
    """Returns the most steps that any monitor has counted, by run if it can, now or at `times`."""
    pairs = zip(monitors(state).values(), times or _inputs.fetch(clocks(state)), strict=True)
    counts = [np.asarray(time) * (mon.num_envs or 1) for mon, time in pairs]
    counts = [x if x.shape == runs_shape else x.max() for x in counts]
    return functools.reduce(np.maximum, counts) if counts else None


def begin(mon: Monitor, rows: int | None) -> tuple[Monitor, Start | None]:
    """Prepares a monitor for a chunk. One that is to be drained gets room for so many episodes."""
    if rows is None:
        return mon, None
    new = _draining.forget_overflow(mon)
    new = _draining.numbered(_draining.with_rows(new, rows=rows), True)
    return new, Start(_draining.backlog(new), _draining.has_overflowed(mon), _draining.taken(new))


def can_wait(mon: Monitor, before: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Tells whether draining can wait for another update, and returns the new backlog."""
    after = _draining.backlog(mon)
    return _draining.can_wait(mon, before, after) & ~_draining.has_moved(mon), after


def end(mon: Monitor, start: Start | None, since_move: Any) -> tuple[Monitor, Report]:
    """Reports on a monitor, for `read`, and, with a `start`, drains it and undoes `begin`.

    `since_move` may be None if the chunk ended as soon as the monitor could not wait.
    """
    summary = _summary.inputs(mon)
    if start is None:
        return mon, (summary, None)
    drained_by_update = jnp.any(start.taken != _draining.taken(mon))
    new, records = _each_run(monitor.drain, _draining.whole(mon))
    new = _draining.numbered(_draining.with_capacity(new, mon.capacity), False)
    if since_move is None:
        since_move = _draining.has_moved(mon).astype("int32")
    return new, (summary, Drained(records, start.overflowed, drained_by_update, since_move))


def read(state: Any, reports: list[Report]) -> dict[KeyPath, Report]:
    """Brings the reports of `end` to the host, and completes their summaries."""
    pairs = zip(monitors(state).items(), jax.device_get(reports), strict=True)
    return {path: (_summary.on_host(mon, x), drained) for (path, mon), (x, drained) in pairs}


class MonitorPrograms:
    """`begin` and `end`, compiled apart for each monitor, since it may have its own devices."""

    def __init__(self, state: Any, *, drain: bool) -> None:
        self.begins: list[Any] = []
        self._ends: list[Any] = []
        for mon in monitors(state).values():
            # On a mesh, the monitor keeps its sharding. The rest is replicated for the leader.
            kept, rest = _inputs.out_shardings(mon) or (None, None)
            start = Start(rest, rest, rest) if drain else None
            compiled = jax.jit(begin, static_argnums=1, out_shardings=(kept, start))
            self.begins.append(compiled if drain else begin)
            self._ends.append(jax.jit(end, out_shardings=(kept, rest)))

    def begin(self, state: Any, rows: list[int | None]) -> tuple[Any, list[Start | None]]:
        """Prepares the monitors of a state."""
        return on_monitors(lambda i, mon: self.begins[i](mon, rows[i]), state)

    def end(
        self, state: Any, starts: list[Start | None], since_move: Callable[[int], Any]
    ) -> tuple[Any, list[Report]]:
        """Reports on them. `since_move` takes the number of a monitor."""
        return on_monitors(lambda i, mon: self._ends[i](mon, starts[i], since_move(i)), state)


def _is_monitor(node: object) -> bool:
    return isinstance(node, Monitor)


def _each_run(function: Callable[[Monitor], Any], mon: Monitor) -> Any:
    return trees.vmap(function, len(_draining.runs_shape(mon)))(mon)
