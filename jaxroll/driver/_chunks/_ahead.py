"""A chunk as calls of one update's program, which the host queues ahead of a GPU.

A GPU's host would wait for each test of a loop of unknown length, while the device stood idle. A
loop of fixed length would need a second copy of the update, which might round differently.
"""

import time
from typing import Any

import chex
import jax
import numpy as np

from jaxroll._core import trees
from jaxroll.driver import _inputs, _programs
from jaxroll.driver._chunks import _chunk
from jaxroll.driver._chunks._step import Progress, Step

MAX_BATCH = 16


class Runner:
    """Queues updates in batches. With one queued, it asks whether the one before filled a monitor.

    Args:
        step: The update.
        state: The first state.
        key: The run's.
        monitor_rows: The room that each monitor gets, or None if it is not drained.
        options: For XLA.
        batch: The number of updates in a batch. Half of each monitor's room must hold two batches.
            With 0, the host waits for each update instead.
    """

    def __init__(
        self,
        step: Step,
        state: Any,
        key: chex.PRNGKey,
        monitor_rows: list[int | None],
        options: _programs.CompilerOptions,
        batch: int,
    ) -> None:
        self._step = step
        self._rows = monitor_rows
        self._batch = batch
        self._monitors = _chunk.MonitorPrograms(state, drain=step.needs.drain)
        # Placed here, or every call would move it.
        self._key = _inputs.commit(_inputs.as_arrays(key), _inputs.replicated(state))
        self._structure: list[Any] = []  # of the state within a chunk
        structure = self._structure

        # It takes the state as a list, since flattening a tree would slow every call.
        def update(leaves: list[Any], progress: Progress, key: chex.PRNGKey) -> tuple[Any, ...]:
            state = structure[0].unflatten(leaves)
            state, progress, row = step(state, progress, _inputs.fold_in(key, progress.done))
            return jax.tree.leaves(state), progress, row

        shardings = _inputs.out_shardings(state)
        self._program = _programs.Program(
            update, options, donate=True, out_shardings=shardings and (*shardings, None)
        )

    def __call__(self, state: Any, begin: int, stop: int) -> tuple[Any, _chunk.Chunk]:
        clock = time.perf_counter()
        state, starts = self._monitors.begin(state, self._rows)
        self._structure[:] = [trees.structure(state)]
        leaves = jax.tree.leaves(state)
        progress = Progress.first(state, np.int32(begin), starts)
        rows = {}
        earlier = np.True_
        for done in range(begin + 1, stop + 1):
            leaves, progress, row = self._program(leaves, progress, self._key)
            if done % self._step.needs.log_every == 0:
                rows[done] = row
            if (done - begin) % max(self._batch, 1) == 0:
                # Every process reads the same flags, so all end the chunk at the same update.
                if not (earlier if self._batch else progress.can_wait):
                    break
                earlier = jax.copy_to_host_async(progress.can_wait)
        rows[done] = row
        state, reports = self._monitors.end(
            self._structure[0].unflatten(leaves), starts, progress.since_move
        )
        rows = _inputs.fetch(rows)
        jax.block_until_ready(progress)
        return state, self._step.chunk(state, begin, time.perf_counter() - clock, rows, reports)
