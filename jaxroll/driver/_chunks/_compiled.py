"""Tracing an update, and choosing how its chunks are run."""

from typing import Any

import chex
import jax

from jaxroll._core import platforms, statics
from jaxroll._core import state as states
from jaxroll.driver import _inputs, _programs
from jaxroll.driver._chunks import _ahead, _chunk, _looped, _weak_types
from jaxroll.driver._chunks._step import Step
from jaxroll.driver._chunks._trace import Trace
from jaxroll.monitor import _draining

# A batch of updates that may end more episodes is shortened, since the host reads all of the room.
_BATCH_EPISODES = 2**14


def prepare(
    update: _inputs.Update,
    state: Any,
    key: chex.PRNGKey,
    needs: _chunk.Needs,
    *,
    options: _programs.CompilerOptions,
) -> tuple[Any, _chunk.RunChunk, Trace]:
    """Returns the state, the function that runs a chunk and waits for it, and the trace.

    The state is placed and typed as a chunk leaves it, or the second chunk would compile again.
    """
    update = jax.jit(_inputs.checked(update))  # traced once, however often its shapes are asked for
    state = statics.settle(lambda x: _weak_types.resolve(update, _placed(x), key), state)
    trace = Trace(update, state, key)
    step = Step(update, state, trace.metrics, needs)
    is_on_gpu = _is_on_gpu(state)
    rows: list[Any] = [None] * len(_chunk.monitors(state))
    batch = _ahead.MAX_BATCH
    if needs.drain and rows:
        rows, batch = _room(state, trace, is_ahead=is_on_gpu)
        if not _takes_room(update, state, key, rows):
            rows = [mon.capacity for mon in _chunk.monitors(state).values()]
            batch = 0
    if is_on_gpu:
        return state, _ahead.Runner(step, state, key, rows, options, batch), trace
    return state, _looped.runner(step, state, key, rows, options), trace


def _placed(state: Any) -> Any:
    state = _inputs.as_arrays(state)
    _inputs.refuse_host_buffers(state)
    committed = (x.sharding for x in jax.tree.leaves(state) if x.committed)
    return _inputs.commit(state, _inputs.replicated(state) or next(committed, None))


def _is_on_gpu(state: Any) -> bool:
    # `platforms.choose` picks within a program, but this decides what the host does.
    found = {device.platform for x in jax.tree.leaves(state) for device in x.sharding.device_set}
    return bool(({platforms.forced.value} if platforms.forced.value else found) - {"cpu", "tpu"})


def _room(state: Any, trace: Trace, *, is_ahead: bool) -> tuple[list[int], int]:
    """Returns the rows with which no monitor loses an episode, and the batch that they allow."""
    monitors = _chunk.monitors(state)
    fed = [(monitors[path], steps) for path, steps in trace.time_steps().items()]
    if is_ahead:
        # The most episodes that one update can end, in one shard.
        most = [n * (mon.num_envs or 1) // states.settings(mon)["shards"] for mon, n in fed]
        batch = min(max(_BATCH_EPISODES // max(*most, 1), 1), _ahead.MAX_BATCH)
        rows = [_draining.rows_for(mon, 2 * batch * steps) for mon, steps in fed]
        if all(x >= 4 * batch * y for x, y in zip(rows, most, strict=True)):
            # A run's first chunk may begin with a full monitor.
            return [x + mon.capacity for x, (mon, _) in zip(rows, fed, strict=True)], batch
    return [_draining.rows_for(mon, steps) for mon, steps in fed], 0


def _takes_room(update: _inputs.Update, state: Any, key: chex.PRNGKey, rows: list[int]) -> bool:
    """Tells whether the update works on monitors with so many rows."""

    def enlarged(state: Any) -> None:
        state, _ = _chunk.on_monitors(lambda i, mon: _chunk.begin(mon, rows[i]), state)
        chex.assert_trees_all_equal_shapes(update(state, key)[0], state)

    try:
        jax.eval_shape(enlarged, state)
    except (TypeError, ValueError, AssertionError):  # as when it puts a new monitor in its place
        return False
    return True
