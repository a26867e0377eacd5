"""A copy of the state between chunks, and the search for NaN that goes with making it."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import meshes, trees
from jaxroll.driver import _inputs

# How much is copied, on each device. An update's work grows with its networks, so copying those
# stays a small part of a chunk. That does not hold for a buffer, which may also fill the device.
_LEARNED_BYTES = 512 * 2**20
_LEAF_BYTES = 16 * 2**20  # for each run on a CPU, where copying a user's own buffer would show
_DATA_BYTES = 16 * 2**20
_NUMPY_BYTES = 16 * 2**20  # NumPy searches this much in a few milliseconds.

Leaves = dict[int, jax.Array]  # by their place in the flattened state
Found = dict[int, np.ndarray]  # For each leaf that has new NaN, the runs in which it has.


class Snapshots:
    """Copies as much of a state as is cheap, and searches some of its leaves.

    Args:
        first: The first state. Whatever is NaN in it may stay so.
        learned: The leaves that are not data in a buffer, a collector or a monitor.
        watched: The leaves to search. An integer one is a counter, which is bad above zero.
        runs_shape: The axes of the runs.

    Attributes:
        is_whole: Whether every leaf is copied.
    """

    def __init__(
        self,
        first: Leaves,
        learned: Collection[int],
        watched: Collection[int],
        runs_shape: tuple[int, ...],
    ) -> None:
        limit = _LEAF_BYTES * math.prod(runs_shape)
        small = [
            i for i in learned if _local_bytes(first[i]) <= limit or not meshes.on_cpu(first[i])
        ]
        data = first.keys() - set(learned)
        self._copied = _smallest(first, small, _LEARNED_BYTES) | _smallest(first, data, _DATA_BYTES)
        self.is_whole = len(self._copied) == len(first)
        self._watched = set(watched)
        self._shape = runs_shape
        self._allowed: Leaves = {}
        found = self.take(first)[1] | self.search_rest(first) if watched else {}
        self._allowed = {i: _is_bad(first[i]) for i in found}

    def take(self, leaves: Leaves) -> tuple[Leaves, Found]:
        """Returns a copy, and what was found in it."""
        return self._scan(leaves, self._copied, copy=True)

    def search_rest(self, leaves: Leaves) -> Found:
        """Searches the leaves that are too large to copy."""
        return self._scan(leaves, self._watched - self._copied, copy=False)[1]

    def _scan(self, leaves: Leaves, places: set[int], *, copy: bool) -> tuple[Leaves, Found]:
        # Without compilation, the leaves may be on devices that no one program spans.
        groups: dict[Any, Leaves] = defaultdict(dict)
        for i in sorted(places):
            x = leaves[i]
            groups[frozenset(x.sharding.device_set) if x.committed else None][i] = x
        copies: Leaves = {}
        found: Found = {}
        for group in groups.values():
            allowed = {i: self._allowed.get(i) for i in group if i in self._watched}
            if copy and _is_quick_to_read([group[i] for i in allowed]):
                # Compiling the search takes as long as NumPy does over hundreds of chunks. It reads
                # the copy, because an array that NumPy has seen on a CPU is no longer donated.
                copies |= _copied(group)
                flags = {
                    i: _new_nan(np.asarray(copies[i]), jax.device_get(before), self._shape)
                    for i, before in allowed.items()
                }
            else:
                new, flags, is_any = _scan(group, allowed, self._shape, copy)
                copies |= new
                flags = _inputs.fetch(flags) if _inputs.on_host(is_any) else {}
            found |= {i: np.asarray(runs) for i, runs in flags.items() if runs.any()}
        return copies, found


def flatten(state: Any) -> Leaves:
    """Numbers the leaves of a state."""
    return dict(enumerate(jax.tree.leaves(state)))


def put_back(leaves: Leaves, copy: Leaves, runs: np.ndarray) -> Leaves:
    """Gives some runs the values of a copy. What the runs share goes back only if they all do."""
    if not runs.any():
        return leaves
    if runs.all():
        old = {i: _inputs.copy(x) for i, x in copy.items()}
    else:
        own = (i for i, x in copy.items() if x.shape[: runs.ndim] == runs.shape)
        old = {i: _select(runs, copy[i], leaves[i]) for i in own}
    return (
        leaves | old | {i: meshes.put(x, leaves[i].sharding) for i, x in old.items() if x.committed}
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _scan(
    leaves: Leaves, allowed: dict[int, Any], runs_shape: tuple[int, ...], copy: bool
) -> tuple[Leaves, Leaves, Any]:
    flags = {i: _new_nan(leaves[i], before, runs_shape) for i, before in allowed.items()}
    is_any = jnp.array([x.any() for x in flags.values()], bool).any()
    return _copied(leaves) if copy else {}, flags, is_any


@jax.jit
def _copied(leaves: Leaves) -> Leaves:
    return jax.tree.map(jnp.copy, leaves)


def _is_quick_to_read(arrays: list[jax.Array]) -> bool:
    is_local = all(meshes.on_cpu(x) and x.is_fully_addressable for x in arrays)
    return is_local and trees.nbytes(arrays) <= _NUMPY_BYTES


def _new_nan(x: Any, before: Any, runs_shape: tuple[int, ...]) -> Any:
    """Tells for each run, or for all if they share `x`. It takes NumPy's arrays as well."""
    bad = _is_bad(x) if before is None else _is_bad(x) & ~before
    own_axes = len(runs_shape) if bad.shape[: len(runs_shape)] == runs_shape else 0
    return bad.any(tuple(range(own_axes, bad.ndim)))


def _is_bad(x: Any) -> Any:
    return x != x if jnp.issubdtype(x.dtype, jnp.inexact) else x > 0


@jax.jit
def _select(runs: Any, old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.where(trees.align(runs, new.ndim), old, new)


def _local_bytes(x: jax.Array) -> int:
    return math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize


def _smallest(leaves: Leaves, places: Iterable[int], budget: int) -> set[int]:
    sizes = sorted((_local_bytes(leaves[i]), i) for i in places)
    totals = np.cumsum([size for size, _ in sizes])
    return {i for (_, i), total in zip(sizes, totals, strict=True) if total <= budget}
