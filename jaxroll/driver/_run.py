"""`run`: the host's loop over chunks of updates."""

import dataclasses
import datetime
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import chex
import jax

import jaxroll
from jaxroll._core import checks
from jaxroll._io import paths, stores
from jaxroll.checkpoint import _background
from jaxroll.driver import _host_resume, _inputs
from jaxroll.driver._bar import Bar
from jaxroll.driver._chunks import _chunk, _compiled, _eager
from jaxroll.driver._evaluation import Evaluate, Evaluations
from jaxroll.driver._out._bucket import BucketOut
from jaxroll.driver._out._checkpoints import Checkpoints
from jaxroll.driver._out._disk import Out
from jaxroll.driver._out._logs import Logs, monitor_folders
from jaxroll.driver._schedule import Schedule, next_length
from jaxroll.driver._signals import Signals
from jaxroll.driver._team import Team
from jaxroll.logs import _labels


@dataclasses.dataclass(frozen=True)
class Result:
    """Where a run has got to.

    Attributes:
        state: The state after a whole number of updates.
        num_updates: That number, counting from the very start.
        metrics: The latest update's metrics, on the host. None if no update ran.
        interrupted: Whether Ctrl-C or SIGTERM came during the run, even after the last update.
        evaluation: What `evaluate` last returned in this call, on the host, or None.
    """

    state: Any
    num_updates: int
    metrics: Any
    interrupted: bool
    evaluation: Any = None


def run(
    update: Callable[[Any, chex.PRNGKey], tuple[Any, Any]],
    state: Any,
    key: chex.PRNGKey,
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
    compile: bool = True,
    evaluate: Evaluate | None = None,
    evaluate_every: int | None = None,
    labels: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    save_in_background: bool | None = None,
) -> Result:
    """Repeats `update` in compiled chunks, and reports between them.

    Update `i` gets the key `jax.random.fold_in(key, i)`, and all chunks share one compiled
    program, so the result depends neither on their lengths nor on where a run was stopped and
    continued. Ctrl-C returns the state at the end of the current chunk; a second one raises.
    Whatever is raised between chunks has the latest `Result` as its `result`.

    With several processes, all make the same call and stop at the same update. The first writes
    the logs of all environments and shows the progress bar.

    Args:
        update: `update(state, key) -> (state, metrics)`, where `metrics` is a nested dict.
        state: Any pytree of arrays. Monitors within it are found and used.
        key: A key. For `jax.vmap(update)`, a key per seed, and each seed is logged as a run.
        num_updates: The number of updates at which to stop.
        start: The number of updates already done, to continue an earlier run and its logs.
        out: A folder for `progress.csv`, the monitor logs and `learning_curve.png`. It is locked
            against other runs. In a bucket, `gs://...`, the newest job takes the run over.
        env_id: The environment's name, for the monitor logs.
        outputs: As for `logs.Logger`. By default `["csv"]` with `out`, and none without.
        log_every: Log the metrics of every such update, and of the last. The rows' `step` is the
            number of updates done. By default there are at most 100 rows.
        checkpoint_every: A number of updates, or a time. The state is saved to `out/checkpoint`
            that often, at the start and the end, and on Ctrl-C or SIGTERM.
        resume: Continue from `out/checkpoint` if there is one, and cut the logs back to it. Pass
            the same fresh `state` and `key` as before. This too turns checkpoints on.
        chunk_size: A chunk ends at every multiple of this many updates, and sooner if the logs or
            a checkpoint need it. By default, chunks take half a second.
        progress: Whether to show a progress bar.
        check: Whether to call `jaxroll.check` on the state after every chunk.
        donate: Use up the arrays of `state`, which saves holding a second copy of it.
        callback: Called after every chunk. The state it is given is valid only during the call.
        compile: If false, `update` is called from Python as it is, so it may step environments on
            the host. Those cannot be restored: a resumed run starts them afresh, and ends the
            episodes that were running.
        evaluate: `evaluate(state, key) -> metrics`, a dict that is logged as `eval/NAME`. It is
            compiled if `update` is, and its keys are ones that no update gets.
        evaluate_every: Evaluate after every such number of updates, as well as after the last.
        labels: The settings of a sweep, by name: a number or a string for each run, or one for
            all. They become columns of the logs, by which plots and summaries group the runs.
        overwrite: Move an earlier run in `out` to `out/1.set-aside`, or the next free number.
        save_in_background: Where memory allows a copy of the state, go on training while a
            checkpoint is written. By default that is done unless there is a `callback`, which may
            count on finding the new checkpoint's files.

    Raises:
        FileExistsError: If another run is using `out`; or if it holds rows or a checkpoint from
            after `start`, and is neither resumed nor overwritten.
        OSError: If `out` cannot be written, or is in a bucket that this machine may not use.
        SystemExit: With status 143, after SIGTERM and the checkpoint that it asks for.
        TypeError: If `update` changes the structure, a shape or a dtype of the state.
        ValueError: If an integer in the state or the metrics does not fit in its dtype.

    Examples:
        >>> from jaxroll import driver
        >>> def update(total, key):
        ...     return total + 2, {"before": total}
        >>> result = driver.run(update, 0, jax.random.key(0), num_updates=1000, progress=False)
        >>> int(result.state), int(result.metrics["before"])
        (2000, 1998)
    """
    checks.key(key, batch=True)
    if evaluate is None and evaluate_every is not None:
        raise ValueError("evaluate_every needs a function, evaluate=")
    if overwrite and resume:
        raise ValueError("Pass resume=True to continue a run, or overwrite=True, but not both.")
    schedule = Schedule(start, num_updates, log_every, chunk_size, checkpoint_every, evaluate_every)
    labels = _labels.checked(labels, _inputs.key_shape(key))
    path = None if out is None else paths.locate(out)
    signals, saving = Signals(), checkpoint_every is not None or resume
    latest: Result | None = None
    with _result_on_errors(lambda: latest, signals), signals.deferred(saving), ExitStack() as stack:
        team = Team(state)
        background = callback is None if save_in_background is None else save_in_background
        checkpoints = Checkpoints(
            path, key, schedule, team, resume=resume, in_background=background
        )
        if not team.is_leader:
            outputs, progress = [], False
        folder = _reserve(stack, path, state, team, checkpoints, labels, overwrite=overwrite)
        update, runner = _inputs.checked(update), _compiled.runner if compile else _eager.Runner
        if compile:
            update = jax.jit(update)  # traced once, however often its shapes are asked for
            state = _inputs.for_compiling(update, state, key)
        else:
            update, state = signals.echo_as_error()(update), _eager.prepare(state, team)
        evaluations = Evaluations(evaluate, state, key, schedule, signals, compile=compile)
        with team.together():  # Only now, so that a mistake above leaves an earlier run alone.
            folder.take(stack, overwrite=overwrite, saving=saving)
        done = checkpoints.updates_done()  # Read again: a replaced job may have saved meanwhile.
        state = _inputs.own(state, key, donate=donate)
        if checkpoints.log_position is not None and not compile and _host_resume.is_needed(state):
            state = stack.enter_context(_host_resume.restored(checkpoints.restore, state, done))
        else:
            state = checkpoints.restore(state)
        run_chunk = runner(update, state, key, schedule.log_every, drain=out is not None)
        with team.together():
            options: dict[str, Any] = {"outputs": outputs, "env_id": env_id, "labels": labels}
            logs = Logs(stack, state, key, out=folder, evaluates=evaluate is not None, **options)
            logs.continue_from(checkpoints.log_position, done, state)
        bar = Bar(stack, state, start=done, total=schedule.num_updates) if progress else None
        save = stack.enter_context(checkpoints.saving(logs, folder, evaluations))
        if checkpoints.log_position is None:  # So that no row is ever without a checkpoint.
            save(state, done, wait=True)
        rows: dict[int, Any] = {}
        if checkpoints.missed_evaluation is not None:
            evaluations.add(rows, state, done, checkpoints.missed_evaluation)
            logs.write_metrics(rows)

        length, interrupted = 1, team.share(signals)
        while done < schedule.num_updates and not interrupted:
            try:
                state, chunk = run_chunk(state, done, schedule.next_stop(done, length))
            except Exception:  # A signal also kills the workers of an AsyncVectorEnv.
                if compile or not (signals.number and team.alone) or _inputs.is_deleted(state):
                    raise
                traceback.print_exc()
                save(state, done, wait=True)
                break
            done, rows = chunk.done, schedule.logged(chunk.metrics)
            latest = Result(state, done, chunk.metrics[done], False, evaluations.last)
            with team.together():
                try:
                    evaluations.add_if_due(rows, state, chunk)  # before any save at `done`
                    latest = dataclasses.replace(latest, evaluation=evaluations.last)
                finally:
                    logs.write_episodes(chunk.episodes)
                    logs.write_metrics(rows)
                checkpoints.keep_up(folder)
                if bar is not None:
                    bar.show(chunk)
                if check:
                    _check(state, chunk)
            wanted = next_length(chunk), checkpoints.due(done), signals.number
            length, due, interrupted = team.agree(*wanted)
            if due or interrupted:
                save(state, done, wait=bool(interrupted) or done == schedule.num_updates)
            if callback is not None:
                callback(dataclasses.replace(latest, interrupted=bool(interrupted)))

        team.share(signals)
        with team.together():
            if signals.number != signal.SIGTERM:
                logs.plot()
            stack.close()
        if team.share(signals) and team.is_leader:
            print(f"Interrupted after {done} of {schedule.num_updates} updates", file=sys.stderr)
    metrics = latest.metrics if latest else None
    return Result(state, done, metrics, bool(signals.number), evaluations.last)


def _reserve(
    stack: ExitStack,
    path: Path | None,
    state: Any,
    team: Team,
    checkpoints: Checkpoints,
    labels: _labels.Labels,
    *,
    overwrite: bool,
) -> Out:
    """Raises if `out` holds a run that this one may not continue. That run is left as it is."""
    _background.wait()
    subfolders = [] if path is None else list(monitor_folders(state).values())
    kind = (
        BucketOut if path and isinstance(stores.at(path), stores.Bucket) and team.is_leader else Out
    )
    folder = kind(path if team.is_leader else None, subfolders)
    with team.together():
        folder.lock(stack)  # before any read: an earlier job may still be about to save
        if path is not None:
            stores.at(path).check_access()
    if not overwrite:
        done = checkpoints.updates_done()
        with team.together():
            folder.check_logs(done, labels, resuming=checkpoints.log_position is not None)
    return folder


@contextmanager
def _result_on_errors(latest: Callable[[], Result | None], signals: Signals) -> Iterator[None]:
    """Puts the latest whole state on an error, so that a full disk does not cost the training."""
    try:
        yield
    except BaseException as error:
        result = latest()
        if result is None or hasattr(error, "result"):
            raise
        if not _inputs.is_deleted(result.state):
            vars(error)["result"] = dataclasses.replace(result, interrupted=bool(signals.number))
            error.add_note(
                f"The state after {result.num_updates} updates is in this error's `result.state`. "
                "In a notebook, the error is `sys.last_value`."
            )
        raise


def _check(state: Any, chunk: _chunk.Chunk) -> None:
    try:
        jaxroll.check(state)
    except jaxroll.FaultError as error:
        error.add_note(
            f"Found by driver.run after {chunk.done} updates; the chunk began at {chunk.begin}."
        )
        raise
