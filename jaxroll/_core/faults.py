"""Reporting on the host what states refused or lost at run time."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxroll._core import count, state
from jaxroll._core.count import Count
from jaxroll._core.trees import PyTree


class FaultError(RuntimeError):
    """Raised by `check` when a state has refused or lost data."""


def check(tree: PyTree) -> None:
    """Raises if any state within `tree`, or within another state there, has counted a fault.

    Compiled code cannot raise, so states count what they refuse or lose. Call this outside `jit`,
    now and then. It sums over vmapped runs. With several processes, each checks its own shards.

    Raises:
        FaultError: Names every fault, its count and the place of its state in `tree`.

    Examples:
        >>> import jaxroll
        >>> jaxroll.check({"monitor": jaxroll.monitor.init(num_envs=4)})
    """
    lines = []
    for path, node in state.find(tree):
        where = state.label(path, node)
        faults = node.faults()
        if not isinstance(faults, Mapping):
            raise TypeError(f"{where}: faults() must return a dict, got {type(faults).__name__}.")
        for text, counter in faults.items():
            total = _host_sum(f"{where}: the fault {text!r}", counter)
            if total:
                lines.append(f"{where}: {total:,} {text}")
    if lines:
        raise FaultError("\n".join(lines))


def _host_sum(name: str, counter: Any) -> int:
    if isinstance(counter, Count):
        high, low = count.words(counter)
        return _host_sum(name, high) * 2**32 + _host_sum(name, low)
    if isinstance(counter, jax.core.Tracer):
        raise TypeError("jaxroll.check needs values: call it outside jit, scan and vmap.")
    parts = [counter]
    if isinstance(counter, jax.Array) and not counter.is_fully_addressable:
        # Replicas have the same index, and count once.
        parts = list({str(s.index): s.data for s in counter.addressable_shards}.values())
    arrays = [np.asarray(part) for part in parts]
    if any(x.dtype.kind not in "biu" or (x < 0).any() for x in arrays):
        raise TypeError(f"{name} must hold bools, or integers that are not negative.")
    return sum(int(x.sum(dtype=np.uint64)) for x in arrays)
