"""The host's loop over chunks."""

import contextlib
import dataclasses
import datetime
import operator
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxroll
from jaxroll._core import checks, paths
from jaxroll.driver import _chunk, _report, _resume, _state, _stopping

# Long enough to make the host's work between chunks negligible, short enough to look live.
_CHUNK_SECONDS = 0.5
_MAX_GROWTH = 16
_DEFAULT_ROWS = 100


@dataclasses.dataclass(frozen=True)
class Result:
    """Where a run has got to.

    Attributes:
        state: The state after a whole number of updates.
        num_updates: That number, counting from the very start.
        metrics: The latest update's metrics, on the host. None if no update ran.
        interrupted: Whether Ctrl-C ended the run early.
    """

    state: Any
    num_updates: int
    metrics: Any
    interrupted: bool


def run(
    update: Callable[[Any, jax.Array], tuple[Any, Any]],
    state: Any,
    key: jax.Array,
    *,
    num_updates: int,
    start: int = 0,
    out: str | os.PathLike[str] | None = None,
    env_id: str | None = None,
    outputs: Sequence[str | Callable[[dict[str, Any], int], object]] | None = None,
    log_every: int | None = None,
    checkpoint_every: int | datetime.timedelta | None = None,
    resume: bool = False,
    chunk_size: int | None = None,
    progress: bool = True,
    check: bool = True,
    donate: bool = False,
    callback: Callable[[Result], object] | None = None,
) -> Result:
    """Repeats `update` in compiled chunks, and reports between them.

    Update `i` gets the key `jax.random.fold_in(key, i)`, and all chunks share one compiled
    program, so the result depends neither on their lengths nor on where a run was stopped and
    continued. Ctrl-C returns the state at the end of the current chunk; a second one raises.
    An error between chunks, from a check, a log or `callback`, has the `Result` as its `result`.

    With several processes, all make the same call and stop at the same update. The first writes
    the logs of all environments and shows the progress bar.

    Args:
        update: `update(state, key) -> (state, metrics)`, where `metrics` is a nested dict.
        state: Any pytree of arrays. Monitors within it are found and used.
        key: A key. For `jax.vmap(update)`, a key per seed, and each seed is logged as a run.
        num_updates: The number of updates at which to stop.
        start: The number of updates already done, to continue an earlier run and its logs.
        out: A folder for `progress.csv`, the monitor logs and `learning_curve.png`.
        env_id: The environment's name, for the monitor logs.
        outputs: As for `logs.Logger`. By default `["csv"]` with `out`, and none without.
        log_every: Log the metrics of every such update, and of the last. The rows' `step` is the
            number of updates done. By default there are at most 100 rows.
        checkpoint_every: A number of updates, or a time. The state is saved to `out/checkpoint`
            that often, at the start and the end, and on Ctrl-C or SIGTERM.
        resume: Continue from `out/checkpoint` if there is one, and cut the logs back to it. Pass
            the same fresh `state` and `key` as before. This too turns checkpoints on.
        chunk_size: The most updates in a chunk. By default, as many as take half a second.
        progress: Whether to show a progress bar.
        check: Whether to call `jaxroll.check` on the state after every chunk.
        donate: Use up the arrays of `state`, which saves holding a second copy of it.
        callback: Called after every chunk. The state it is given is valid only during the call.

    Raises:
        FileExistsError: If `out` holds rows or a checkpoint from after `start`, and is not being
            resumed.
        SystemExit: With status 143, once the checkpoint that SIGTERM asks for is saved.
        TypeError: If `update` changes the structure, a shape or a dtype of the state.

    Examples:
        >>> from jaxroll import driver
        >>> def update(total, key):
        ...     return total + 2, {"before": total}
        >>> result = driver.run(update, 0, jax.random.key(0), num_updates=1000, progress=False)
        >>> int(result.state), int(result.metrics["before"])
        (2000, 1998)
    """
    checks.key(key, batch=True)
    start = _count("start", start, 0)
    num_updates = _count("num_updates", num_updates, start)
    if log_every is None:
        log_every = max(-(-num_updates // _DEFAULT_ROWS), 1)
    log_every = _count("log_every", log_every, 1)
    chunk_size = None if chunk_size is None else _count("chunk_size", chunk_size, 1)
    if outputs is None:
        outputs = [] if out is None else ["csv"]

    folder = None if out is None else paths.local(out)
    saves = _checkpoints(folder, key, checkpoint_every, resume)
    team = _stopping.Team(state)
    if saves is not None and team.alone and jax.process_count() > 1:
        raise ValueError("With several processes, checkpoints need a state from sharding.create")
    position = None
    if saves is not None and saves.exists():
        if resume:
            start, position = saves.progress()
        else:
            saves.refuse_replacing(start)
    if start > num_updates:
        raise ValueError(f"The run in {out} has done {start} updates; num_updates is {num_updates}")

    update = jax.jit(update)  # Traced once, however often its shapes are asked for.
    first_key = _chunk.fold_in(key, start)
    state = _state.prepare(update, state, first_key, donate=donate, keep=key)
    if saves is not None and position is not None:
        state = saves.restore(state)
    chunk = _chunk.build(update, state, first_key, log_every=log_every, drain=out is not None)
    result = Result(state, start, None, interrupted=False)

    with _keeping(lambda: result, start), contextlib.ExitStack() as stack:
        with team.together():
            logs = _report.Logs(
                stack,
                state,
                out=folder if team.reports else None,
                outputs=outputs if team.reports else [],
                env_id=env_id,
                runs_shape=_chunk.key_shape(key),
            )
            if position is not None and team.reports:
                logs.rewind(position)
            elif position is None:
                logs.refuse_rows_after(start, state)
        bar = (
            _report.Bar(stack, list(_chunk.monitors(state)), start=start, total=num_updates)
            if progress and team.reports
            else None
        )
        signals = stack.enter_context(_stopping.deferred_signals(terminate=saves is not None))
        if saves is not None and position is None:  # So that no row is ever without a checkpoint.
            saves.save(state, start, logs.settle())
        vote = _stopping.Vote(length=chunk_size or 1, signal=0, save=False)
        while (begin := result.num_updates) < num_updates and not vote.signal:
            interval = begin // log_every
            stop = min(begin + vote.length, num_updates, (interval + _chunk.MAX_ROWS) * log_every)
            stop = stop if saves is None else min(stop, saves.next_stop(begin))
            clock = time.perf_counter()
            state, output = chunk(result.state, key, np.int32(begin), np.int32(stop))
            output = jax.device_get(output)
            done = int(output.done)
            length = chunk_size or _next_length(done - begin, time.perf_counter() - clock)
            last_slot = (done - 1) // log_every - interval
            rows = [jax.tree.map(operator.itemgetter(i), output.rows) for i in range(last_slot + 1)]
            result = Result(state, done, rows[-1], interrupted=False)

            with team.together():
                if team.reports:
                    logs.write_episodes(output)
                for slot, metrics in enumerate(rows):
                    if (step := min((interval + slot + 1) * log_every, num_updates)) <= done:
                        logs.write_metrics(metrics, step)
                if bar is not None:
                    bar.show(output)
                if check:
                    _check(state, begin, done)
            due = saves is not None and saves.due(done)
            vote = team.agree(_stopping.Vote(length, max(signals, default=0), due))
            if saves is not None and (vote.save or vote.signal or done == num_updates):
                saves.save(state, done, logs.settle())
            result = Result(state, done, rows[-1], bool(vote.signal) and done < num_updates)
            if callback is not None:
                callback(result)
        terminated = team.largest(max(signals, default=0))[0] == signal.SIGTERM
        if not terminated:
            logs.plot()
    if result.interrupted and team.reports:
        print(f"Interrupted after {result.num_updates} of {num_updates} updates", file=sys.stderr)
    if terminated:
        raise SystemExit(128 + signal.SIGTERM)
    return result


@contextlib.contextmanager
def _keeping(latest: Callable[[], Result], start: int) -> Iterator[None]:
    """Puts the latest whole state on an error, so that a full disk does not cost the training."""
    try:
        yield
    except Exception as error:
        result = latest()
        whole = not any(x.is_deleted() for x in jax.tree.leaves(result.state))
        if whole and result.num_updates > start and not hasattr(error, "result"):
            vars(error)["result"] = result
            error.add_note(
                f"The state after {result.num_updates} updates is in this error's `result.state`. "
                "In a notebook, the error is `sys.last_value`."
            )
        raise


def _checkpoints(
    out: Path | None, key: jax.Array, every: int | datetime.timedelta | None, resume: bool
) -> _resume.Checkpoints | None:
    if every is None and not resume:
        return None
    if out is None:
        raise ValueError("checkpoint_every and resume need a folder, out=")
    if every is not None and not isinstance(every, datetime.timedelta):
        every = _count("checkpoint_every", every, 1)
    return _resume.Checkpoints(out, key, every)


def _count(name: str, value: int, least: int) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not least <= value < 2**31:
        raise ValueError(f"{name} must be at least {least} and below 2**31, got {value}")
    return value


def _next_length(updates: int, seconds: float) -> int:
    """Sizes a chunk from the one before. Growth is limited because early updates can be cheap."""
    return max(1, min(int(updates * _CHUNK_SECONDS / max(seconds, 1e-9)), updates * _MAX_GROWTH))


def _check(state: Any, begin: int, done: int) -> None:
    try:
        jaxroll.check(state)
    except jaxroll.FaultError as error:
        error.add_note(f"Found by driver.run after {done} updates; the chunk began at {begin}.")
        raise
