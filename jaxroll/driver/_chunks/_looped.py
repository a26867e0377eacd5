"""A chunk as one program with a loop, for devices that test a loop's condition themselves."""

import functools
import time
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core.trees import is_key
from jaxroll._math import threefry
from jaxroll.driver import _inputs, _programs
from jaxroll.driver._chunks import _chunk
from jaxroll.driver._chunks._step import Progress, Step

# Keys and rows are derived this many at a time. One by one, they show in a small update's time.
_KEY_BLOCK = 256

_Carry = tuple[Progress, Any, list[jax.Array]]  # with the state, and the table of metrics


def runner(
    step: Step,
    state: Any,
    key: chex.PRNGKey,
    monitor_rows: list[int | None],
    options: _programs.CompilerOptions,
) -> _chunk.RunChunk:
    """Returns what runs at least one update, and stops early if a monitor has to be drained."""
    # The output is replicated, so that the first process can read all of it.
    shardings = _inputs.out_shardings(state)
    chunk = _chunk_function(step, monitor_rows)
    program = _programs.Program(chunk, options, donate=True, out_shardings=shardings)
    log_every = step.needs.log_every

    def run_chunk(state: Any, begin: int, stop: int) -> tuple[Any, _chunk.Chunk]:
        clock = time.perf_counter()
        numbers = (begin, stop, log_every, begin // log_every)
        state, output = program(state, key, list(map(np.int32, numbers)))
        done, table, reports = jax.device_get(output)
        seconds = time.perf_counter() - clock
        ends = [*range((begin // log_every + 1) * log_every, done, log_every), int(done)]
        rows = {end: [array[i] for array in table] for i, end in enumerate(ends)}
        return state, step.chunk(state, begin, seconds, rows, reports)

    return run_chunk


def _chunk_function(step: Step, monitor_rows: list[int | None]) -> Callable[..., Any]:
    # The numbers are traced, so every length shares one compilation and one arithmetic.
    def chunk(state: Any, key: chex.PRNGKey, numbers: list[jax.Array]) -> Any:
        begin, stop, log_every, first_row = numbers

        def block(carry: _Carry) -> _Carry:
            first = carry[0].done
            key_of = _block_keys(key, first)
            places = jax.lax.div(_indices(first), log_every) - first_row

            def one(carry: _Carry) -> _Carry:
                before, state, table = carry
                state, progress, row = step(state, before, key_of(before.done))
                place = _get(places, before.done - first)
                return progress, state, [_put(*x, place) for x in zip(table, row, strict=True)]

            return _loop(one, carry, first + jnp.minimum(stop - first, _KEY_BLOCK))

        state, starts = _chunk.on_monitors(lambda i, m: _chunk.begin(m, monitor_rows[i]), state)
        table = [_zeros((_chunk.MAX_ROWS, len(x)), kind) for kind, x in step.kinds.items()]
        carry = (Progress.first(state, begin, starts), state, table)
        progress, state, table = _loop(block, carry, stop)
        state, reports = _chunk.on_monitors(
            lambda i, mon: _chunk.end(mon, starts[i], progress.since_move(i)), state
        )
        return state, (progress.done, table, reports)

    return chunk


def _loop(body: Callable[[_Carry], _Carry], carry: _Carry, stop: jax.Array) -> _Carry:
    return jax.lax.while_loop(lambda c: (c[0].done < stop) & c[0].can_wait, body, carry)


def _block_keys(key: chex.PRNGKey, first: jax.Array) -> Callable[[jax.Array], chex.PRNGKey]:
    """Returns the function from an update's index to its key, for the block starting at `first`."""
    fold_in = functools.partial(_inputs.fold_in, key)
    typed = key if is_key(key) else jax.random.wrap_key_data(key)
    if typed.dtype == jax.random.key_dtype("unsafe_rbg"):
        return fold_in  # Under vmap, it would derive every key from the first index.
    keys = threefry.unrolled(jax.vmap(fold_in))(_indices(first))
    return lambda i: _get(keys, i - first)


def _indices(first: jax.Array) -> jax.Array:
    return first + jnp.arange(_KEY_BLOCK, dtype="int32")


def _get(array: jax.Array, place: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, place, keepdims=False, allow_negative_indices=False)


def _put(array: jax.Array, row: jax.Array, place: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(array, row, place, 0, allow_negative_indices=False)


def _zeros(axes: tuple[int, ...], metric: jax.ShapeDtypeStruct) -> jax.Array:
    sharding: Any = metric.sharding
    explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
    zeros = jnp.zeros(metric.shape, metric.dtype)
    return jax.lax.broadcast(jax.reshard(zeros, sharding) if explicit else zeros, axes)
