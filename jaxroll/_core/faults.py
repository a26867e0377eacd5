"""Reporting on the host what states refused or lost at run time."""

from typing import Any

import jax
import numpy as np

from jaxroll._core.count import Count
from jaxroll._core.state import is_state
from jaxroll._core.trees import PyTree


class FaultError(RuntimeError):
    """Raised by `check` when a state has refused or lost data."""


def check(tree: PyTree) -> None:
    """Raises if any state within `tree` has counted a fault.

    Compiled code cannot raise, so states count what they refuse or lose. Call this outside `jit`,
    now and then. It sums over vmapped runs. With several processes, each checks its own shards.

    Raises:
        FaultError: Names every fault, its count and the place of its state in `tree`.

    Example:
        >>> import jaxroll
        >>> jaxroll.check({"monitor": jaxroll.monitor.init(num_envs=4)})
    """
    lines = []
    for path, state in jax.tree.leaves_with_path(tree, is_leaf=is_state):
        if is_state(state):
            place = f" at {jax.tree_util.keystr(path)}" if path else ""
            for text, counter in state._faults().items():
                if count := _host_sum(counter):
                    lines.append(f"{type(state).__name__}{place}: {count:,} {text}")
    if lines:
        raise FaultError("\n".join(lines))


def _host_sum(counter: Any) -> int:
    if isinstance(counter, Count):
        return _host_sum(counter._high) * 2**32 + _host_sum(counter._low)
    if isinstance(counter, jax.core.Tracer):
        raise TypeError("jaxroll.check needs values: call it outside jit, scan and vmap.")
    parts = [counter]
    if isinstance(counter, jax.Array) and not counter.is_fully_addressable:
        parts = list({str(s.index): s.data for s in counter.addressable_shards}.values())
    return sum(int(np.asarray(part).sum(dtype=np.int64)) for part in parts)
