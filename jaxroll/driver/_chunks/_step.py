"""One compiled update, and the notes that a chunk takes of it."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core.trees import structure
from jaxroll.driver import _inputs
from jaxroll.driver._chunks import _chunk
from jaxroll.monitor import _draining


class Progress(NamedTuple):
    """How far a chunk has got. The lists have an entry for each monitor, if draining."""

    done: Any  # updates, over the whole run
    can_wait: Any  # False once a monitor has to be drained
    backlogs: list[Any]
    since_moves: list[Any]  # as in `Drained`, or None for the monitor of a single run

    @classmethod
    def first(cls, state: Any, begin: Any, starts: list[_chunk.Start | None]) -> "Progress":
        """Returns it for the start of a chunk."""
        drained = [x for x in zip(_chunk.monitors(state).values(), starts, strict=True) if x[1]]
        backlogs = [start.backlog for _, start in drained if start]
        moves = [np.int32(0) if _draining.runs_shape(mon) else None for mon, _ in drained]
        return cls(begin, np.True_, backlogs, moves)

    def since_move(self, number: int) -> Any:
        """Returns what `_chunk.end` takes for a monitor."""
        return self.since_moves[number] if self.since_moves else None


class Step:
    """Runs an update, and packs its row of metrics.

    Those of one shape and dtype share an array, which saves kernels and compilation.

    Attributes:
        kinds: For each such array, the type of its metrics and their places in the flat row.
    """

    def __init__(
        self, update: _inputs.Update, state: Any, metrics: Any, needs: _chunk.Needs
    ) -> None:
        row = (metrics, jax.eval_shape(needs.clocks, state) if needs.env_steps else [])
        self.needs = needs
        self.kinds: dict[jax.ShapeDtypeStruct, list[int]] = {}
        for i, metric in enumerate(jax.tree.leaves(row)):
            self.kinds.setdefault(metric, []).append(i)
        self._update = update
        self._structure = structure(row)

    def __call__(
        self, state: Any, progress: Progress, key: chex.PRNGKey
    ) -> tuple[Any, Progress, list[jax.Array]]:
        state, metrics = self._update(state, key)
        leaves = jax.tree.leaves((metrics, self.needs.clocks(state)))
        row = [jnp.stack([leaves[i] for i in places]) for places in self.kinds.values()]
        can_wait = progress.can_wait
        backlogs = list(progress.backlogs)
        since_moves = list(progress.since_moves)
        for i, mon in enumerate(_chunk.monitors(state).values() if self.needs.drain else ()):
            waits, backlogs[i] = _chunk.can_wait(mon, backlogs[i])
            can_wait &= waits
            if since_moves[i] is not None:  # Counted here, since a second swap undoes the first.
                has_moved = _draining.has_moved(mon) | (since_moves[i] > 0)
                since_moves[i] += has_moved.astype("int32")
        return state, Progress(progress.done + 1, can_wait, backlogs, since_moves), row

    def chunk(
        self,
        state: Any,
        begin: int,
        seconds: float,
        rows: dict[int, list[np.ndarray]],
        reports: list[_chunk.Report],
    ) -> _chunk.Chunk:
        """Unpacks what has come to the host. `rows` is by the number of updates done."""
        metrics = {}
        clocks = {}
        for done, row in rows.items():
            pairs = zip(self.kinds.values(), row, strict=True)
            cells = {i: array[j] for places, array in pairs for j, i in enumerate(places)}
            metrics[done], clocks[done] = self._structure.unflatten(map(cells.get, sorted(cells)))
        by_path = _chunk.read(state, reports)
        return _chunk.Chunk(begin, max(rows), seconds, metrics, by_path, clocks)
