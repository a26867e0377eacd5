"""The one compiled program of a run: some updates, then what the host wants to see of them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxroll import monitor
from jaxroll._core.records import Records
from jaxroll._core.trees import is_key, structure
from jaxroll.driver import _state

# A chunk holds at most this many rows of metrics.
MAX_ROWS = 64
# Keys are derived this many at a time. One by one, they are a visible part of a small update.
_KEY_BLOCK = 256


class Output(NamedTuple):
    """What a chunk hands to the host. None of it is donated to the next chunk."""

    done: Any  # Updates finished, over the whole run.
    rows: Any  # Metrics [rows, ...] of the latest update in each logging interval it touched.
    summaries: list[dict[str, Any]]  # For each monitor.
    # The rest has an entry for each monitor, if draining.
    records: list[Records]
    too_old: list[Any]  # Whether episodes from before the run had left the monitor undrained.
    taken: list[Any]  # Whether `update` drained or replaced the monitor itself.


def _is_monitor(node: object) -> bool:
    return isinstance(node, monitor.Monitor)


def monitors(state: Any) -> dict[str, monitor.Monitor]:
    """Returns the monitors in a state, by their path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): node
        for path, node in jax.tree.leaves_with_path(state, is_leaf=_is_monitor)
        if _is_monitor(node)
    }


def _map_monitors(function: Callable[[monitor.Monitor], monitor.Monitor], state: Any) -> Any:
    return jax.tree.map(lambda x: function(x) if _is_monitor(x) else x, state, is_leaf=_is_monitor)


def runs_shape(mon: monitor.Monitor) -> tuple[int, ...]:
    """Returns the axes that vmap has put before a monitor's own, read from a scalar field."""
    return min((leaf.shape for leaf in jax.tree.leaves(mon)), key=len)


def _over_runs(function: Callable[..., Any], mon: monitor.Monitor) -> Any:
    for _ in runs_shape(mon):
        function = jax.vmap(function)
    return function(mon)


def fold_in(key: jax.Array, index: Any) -> jax.Array:
    """Returns the key of update `index`, for each key in a batch of typed or raw keys."""
    function = functools.partial(jax.random.fold_in, data=index)
    for _ in key_shape(key):
        function = jax.vmap(function)
    return function(key)


def key_shape(key: jax.Array) -> tuple[int, ...]:
    """Returns the batch shape of typed or raw keys."""
    return key.shape if is_key(key) else key.shape[:-1]


def _has_room(state: Any, before: list[jax.Array], after: list[jax.Array]) -> jax.Array:
    """Whether every monitor can safely take the episodes of one more update."""
    room = jnp.bool_(True)
    for mon, old, new in zip(monitors(state).values(), before, after, strict=True):
        envs_per_shard = mon._length.shape[-1] // mon._episodes.shape[-1]
        reserve = jnp.maximum(2 * (new - old), max(mon.capacity // 2, envs_per_shard))
        room &= (new == 0) | (new + reserve <= mon.capacity)
    return room


def build(
    update: _state.Update, state: Any, key: jax.Array, *, log_every: int, drain: bool
) -> Callable[[Any, jax.Array, Any, Any], tuple[Any, Output]]:
    """Returns `chunk(state, key, start, stop)`, which donates the state.

    The bounds are traced, so every length shares one compilation and one arithmetic. A chunk
    runs at least one update, and stops short of `stop` when a monitor has to be drained.
    """
    metrics = jax.eval_shape(update, state, key)[1]
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"update's metrics must be a dict, got {type(metrics).__name__}")
    nodes = jax.tree.leaves(metrics, is_leaf=lambda node: isinstance(node, Records))
    if any(isinstance(node, Records) for node in nodes):
        raise TypeError(
            "update's metrics hold Records. Keep the Monitor in the state, undrained: with out=, "
            "the driver drains it and writes every episode."
        )

    table = _Table(metrics)

    def logged(state: Any) -> list[monitor.Monitor]:
        return list(monitors(state).values()) if drain else []

    def waiting(state: Any) -> list[jax.Array]:
        """The number of undrained episodes in each monitor, in its fullest run and shard."""
        return [mon._drainable.max() for mon in logged(state)]

    def chunk(state: Any, key: jax.Array, start: jax.Array, stop: jax.Array) -> tuple[Any, Output]:
        def block(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            first = carry[0]
            keys = jax.vmap(fold_in, (None, 0))(key, first + jnp.arange(_KEY_BLOCK, dtype="int32"))
            end = first + jnp.minimum(stop - first, _KEY_BLOCK)

            def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
                i, room, state, rows, before = carry
                state, metrics = update(state, _at(keys, i - first))
                slot = jax.lax.div(i, jnp.int32(log_every)) - start // log_every
                rows = table.write(rows, slot, metrics)
                after = waiting(state)
                return i + 1, _has_room(state, before, after) if drain else room, state, rows, after

            return jax.lax.while_loop(lambda carry: (carry[0] < end) & carry[1], step, carry)

        too_old = [jnp.any(mon._overflow.to_float() > 0) for mon in logged(state)]
        state = _map_monitors(monitor.Monitor._without_overflow, state) if drain else state
        at_start = logged(state)
        carry = (start, jnp.bool_(True), state, table.empty(), waiting(state))
        done, _, state, rows, _ = jax.lax.while_loop(lambda c: (c[0] < stop) & c[1], block, carry)
        summaries = [_over_runs(monitor.summary, mon) for mon in monitors(state).values()]
        pairs = zip(at_start, logged(state), strict=True)
        taken = [jnp.any(old._drained != new._drained) for old, new in pairs]
        records: list[Records] = []

        def drained(mon: monitor.Monitor) -> monitor.Monitor:
            mon, new = _over_runs(monitor.drain, mon)
            records.append(new)
            return mon

        state = _map_monitors(drained, state) if drain else state
        return state, Output(done, table.read(rows), summaries, records, too_old, taken)

    # The output is replicated, so that the first process can read all of it.
    shardings = _state.shardings(state), _state.replicated(state)
    return jax.jit(chunk, donate_argnums=0, out_shardings=shardings)


class _Table:
    """Rows of metrics. Those of one type share an array: each write costs a GPU a kernel."""

    def __init__(self, metrics: Any) -> None:
        self.structure = structure(metrics)
        self.groups: dict[jax.ShapeDtypeStruct, list[int]] = {}
        for i, metric in enumerate(jax.tree.leaves(metrics)):
            self.groups.setdefault(metric, []).append(i)

    def empty(self) -> list[jax.Array]:
        return [_zeros((MAX_ROWS, len(group)), kind) for kind, group in self.groups.items()]

    def write(self, arrays: list[jax.Array], row: jax.Array, metrics: Any) -> list[jax.Array]:
        leaves = jax.tree.leaves(metrics)
        values = (jnp.stack([leaves[i] for i in group]) for group in self.groups.values())
        return [_set(array, row, value) for array, value in zip(arrays, values, strict=True)]

    def read(self, arrays: list[jax.Array]) -> Any:
        """Returns the metrics, each `[MAX_ROWS, ...]`."""
        pairs = zip(self.groups.values(), arrays, strict=True)
        columns = {i: array[:, j] for group, array in pairs for j, i in enumerate(group)}
        return self.structure.unflatten(columns[i] for i in sorted(columns))


def _zeros(axes: tuple[int, ...], metric: jax.ShapeDtypeStruct) -> jax.Array:
    sharding: Any = metric.sharding
    explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
    zeros = jnp.zeros(metric.shape, metric.dtype)
    return jax.lax.broadcast(jax.reshard(zeros, sharding) if explicit else zeros, axes)


def _at(array: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _set(array: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    value = jnp.asarray(value, array.dtype)
    return jax.lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)
