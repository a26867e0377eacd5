"""What the trace of an update tells of the states that it is given."""

from typing import Any

import chex
import jax
from jax.tree_util import KeyPath

from jaxroll._core import fragile, jaxprs, trees
from jaxroll._core import state as states
from jaxroll.collector import Collector
from jaxroll.driver._chunks import _chunk
from jaxroll.monitor import Monitor, _draining


class Trace:
    """A jitted update, traced on a state.

    Attributes:
        closed: The program. Its arguments and its results each begin with the state's leaves.
        metrics: The shapes of the metrics.
        num_leaves: Of the state.
    """

    def __init__(self, update: Any, state: Any, key: chex.PRNGKey) -> None:
        self.closed = update.trace(state, key).jaxpr
        self.metrics = jax.eval_shape(update, state, key)[1]
        _chunk.check_metrics(self.metrics)
        self.num_leaves = len(jax.tree.leaves(state))
        self._numbered = trees.numbered(state)

    @property
    def has_effects(self) -> bool:
        """Whether the update does more than return its results, as with `logs.stream`."""
        return fragile.has_effects(self.closed.jaxpr)

    def time_steps(self) -> dict[KeyPath, int]:
        """Returns how many time steps one update may give each monitor."""
        clocks = {
            path: jax.tree.leaves(_draining.time_steps(mon))
            for path, mon in _chunk.monitors(self._numbered).items()
        }
        return {
            path: jaxprs.sum_marks(jaxprs.needed_for(self.closed.jaxpr, leaves))
            for path, leaves in clocks.items()
        }

    def reads_episodes(self, result: int) -> bool:
        """Tells whether a leaf of the new state comes from a monitor, and not just its clock."""
        monitors = list(_chunk.monitors(self._numbered).values())
        clocks = jax.tree.leaves(list(map(_draining.time_steps, monitors)))
        return self._reads({result}, set(jax.tree.leaves(monitors)) - set(clocks))

    def refuse_dropped_states(self) -> None:
        """Raises if the update steps a Collector or a Monitor, and returns the old one."""
        jaxpr = self.closed.jaxpr
        origins = jaxprs.origins(jaxpr)
        given = jaxpr.invars[-self.num_leaves - 1 :]
        found = [x for x in states.find(self._numbered) if isinstance(x[1], Collector | Monitor)]
        unchanged = [
            (path, node)
            for path, node in found
            if all(origins[i] is given[i] for i in jax.tree.leaves(node))
        ]
        for path, node in unchanged:
            # One that the update leaves alone is fine, as in a phase of offline training.
            if isinstance(node, Collector):
                own = set(jax.tree.leaves(node))
                is_dropped = self._reads(set(range(len(origins))) - own, own)
                cure = "collector.collect returns, or every update collects from the same place"
            else:
                kept = sum(self.time_steps().values())
                is_forgotten = not kept and len(unchanged) < len(found)
                is_dropped = is_forgotten or jaxprs.sum_marks(jaxpr) > kept
                cure = "monitor.extend or monitor.add returns, or no episode is ever recorded"
            if is_dropped:
                raise ValueError(
                    f"update returns the {states.label(path, node)} that it was given. Return the "
                    f"one that {cure}. If it is meant to stay as it is, keep it out of the state."
                )

    def _reads(self, results: set[int], leaves: set[int]) -> bool:
        used = fragile.used_arguments(self.closed.jaxpr, self.num_leaves + 1, results)
        return any(used[i] for i in leaves)
