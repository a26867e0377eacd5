"""Finding the runs that turn NaN, and holding each at its last finite state.

A check in every update would slow small ones down. So the state is checked and copied between
chunks, and a chunk that ends in NaN is run again from the copy, in halves, to find the update.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import state as states
from jaxroll._core import trees
from jaxroll._core.faults import FaultError
from jaxroll.driver import _inputs, _snapshot, _warn
from jaxroll.driver._chunks import _chunk
from jaxroll.driver._chunks._chunk import Chunk, RunChunk
from jaxroll.driver._chunks._trace import Trace
from jaxroll.driver._result import DivergedRuns, ResultTracker
from jaxroll.logs._description import Divergence
from jaxroll.monitor import Monitor
from jaxroll.normalizer import Normalizer
from jaxroll.reward_scaler import RewardScaler


class Watch:
    """Runs chunks, and keeps NaN out of the states that they give.

    Args:
        run_chunk: What runs a chunk unwatched.
        trace: Of the update, if it is compiled.
        first: The state that the run was given.
        diverged: Is added to.
        latest: Gets the last finite state, for the error, once no run is left.
        is_on: If false, it finds nothing new, and only holds the runs that had diverged.
    """

    def __init__(
        self,
        run_chunk: RunChunk,
        trace: Trace | None,
        first: Any,
        diverged: DivergedRuns,
        latest: ResultTracker,
        *,
        is_on: bool,
    ) -> None:
        self._run_chunk = run_chunk
        # Effects would happen again in a chunk that is repeated, and hide what a leaf comes from.
        self._pure_trace = None if trace is None or trace.has_effects else trace
        self._diverged = diverged
        self._latest = latest
        self._structure = trees.structure(first)
        leaves = _snapshot.flatten(first)
        learned = _inputs.own_leaves(first)
        self._names = {
            i: name for i, name in learned.items() if jnp.issubdtype(leaves[i].dtype, jnp.inexact)
        }
        if not is_on:
            self._names = {}
        elif diverged.shape:
            self._names |= _nan_counters(first)
        self._snapshots = _snapshot.Snapshots(leaves, learned, self._names, diverged.shape)
        self._can_repeat = self._pure_trace is not None and self._snapshots.is_whole
        self._copy: _snapshot.Leaves | None = None
        self._lacked_episodes = True  # as the chunk began, for all that is known
        self._summaries: set[int] = set()  # the leaves that were found to hold one
        self._bad_by = 0  # A chunk that was thrown away had NaN after so many updates.

    def run_chunk(self, state: Any, begin: int, stop: int) -> tuple[Any, Chunk | None]:
        """Runs a chunk, which ends early at an update that makes a run NaN."""
        if not self._names and not self._diverged.entries:
            return self._run_chunk(state, begin, stop)
        if self._copy is None:
            self._copy, _ = self._snapshots.take(_snapshot.flatten(state))
        if begin < self._bad_by:
            stop = min(stop, begin + max((self._bad_by - begin) // 2, 1))
        state, chunk = self._run_chunk(state, begin, stop)
        if chunk is None:
            return state, None
        leaves = _snapshot.put_back(_snapshot.flatten(state), self._copy, self._diverged.mask)
        copy, found = self._snapshots.take(leaves)
        culprits = self._culprits(found, leaves, chunk)
        if culprits:
            is_exact = chunk.done == begin + 1
            if not is_exact and self._can_repeat:
                self._bad_by = chunk.done
                leaves = _snapshot.put_back(leaves, self._copy, np.array(True))
                return self.run_chunk(self._structure.unflatten(leaves.values()), begin, stop)
            self._bad_by = 0
            leaves = _snapshot.put_back(leaves, self._copy, self._diverged.mask_with(culprits))
            copy, _ = self._snapshots.take(leaves)
            when = "in update " if is_exact else f"in one of the updates {begin + 1} to "
            self._mark(culprits, self._structure.unflatten(leaves.values()), chunk.done, when)
        self._copy = copy
        self._lacked_episodes = self._lacks_episodes(chunk)
        metrics, reports = self._diverged.blank((chunk.metrics, chunk.reports))
        chunk = chunk._replace(metrics=metrics, reports=reports)
        return self._structure.unflatten(leaves.values()), chunk

    def check_rest(self, state: Any, chunk: Chunk) -> None:
        """Checks the arrays that are too large to read after every chunk."""
        leaves = _snapshot.flatten(state)
        culprits = self._culprits(self._snapshots.search_rest(leaves), leaves, chunk)
        if culprits:
            self._mark(culprits, state, chunk.done, "by update ")

    def _culprits(
        self, found: _snapshot.Found, leaves: _snapshot.Leaves, chunk: Chunk
    ) -> dict[int, str]:
        """Names the first leaf with NaN of each run, by its number, that had not yet diverged."""
        culprits: dict[int, str] = {}
        shape = self._diverged.shape
        for i, runs in sorted(found.items(), key=lambda x: (x[1].shape != shape, x[0])):
            # What the runs share, such as a mean over them, may have its NaN from just one.
            is_explained = runs.shape != shape and (culprits or self._diverged.entries)
            if not is_explained and not self._may_be_summary(i, leaves[i], chunk):
                for run in np.flatnonzero(runs & ~self._diverged.mask).tolist():
                    culprits.setdefault(run, self._names[i])
        return culprits

    def _may_be_summary(self, place: int, leaf: jax.Array, chunk: Chunk) -> bool:
        """Tells whether a leaf may be a monitor's statistic, which is NaN without episodes."""
        axes = leaf.ndim - len(self._diverged.shape)
        if not chunk.summaries or axes > 1 or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return False
        # If the chunk can be repeated in parts, go by the update that made the NaN.
        goes_by_start = not self._can_repeat or chunk.done == chunk.begin + 1
        is_timely = self._lacks_episodes(chunk) or (goes_by_start and self._lacked_episodes)
        if self._pure_trace is None:
            return is_timely
        if is_timely and place not in self._summaries and self._pure_trace.reads_episodes(place):
            self._summaries.add(place)
        return place in self._summaries

    def _lacks_episodes(self, chunk: Chunk) -> bool:
        """Tells whether a summary is NaN after a chunk. Only runs that are alive can say."""
        alive = ~self._diverged.mask
        empty = (np.isnan(x["return_mean"]) for x in chunk.summaries.values())
        return any((x & alive if x.shape == alive.shape else x).any() for x in empty)

    def _mark(self, culprits: dict[int, str], state: Any, done: int, when: str) -> None:
        shape = self._diverged.shape
        steps = _chunk.env_steps(state, shape)
        reports = []
        for run, leaf in sorted(culprits.items()):
            at = None if steps is None else int(np.broadcast_to(steps, shape).flat[run])
            self._diverged.entries.append(Divergence(run if shape else None, done, at, leaf))
            subject = f"Run {run}" if shape else "The run"
            reports.append(f"{subject} diverged: {leaf} turned NaN {when}{done}.")
        if self._diverged.mask.all():
            self._latest.replace_state(state)
            raise FaultError("\n".join(reports))
        _warn.at_caller("\n".join([*reports, "The other runs go on."]))


def _nan_counters(state: Any) -> dict[Any, str]:
    """Names the leaves that count NaN inputs. For those of one run, `check` would end them all."""
    return {
        place: f"a value given to state{jax.tree_util.keystr(path)}"
        for path, node in states.find(trees.numbered(state))
        if isinstance(node, Monitor | Normalizer | RewardScaler)
        for fault, place in node.faults().items()
        if "NaN" in fault
    }
