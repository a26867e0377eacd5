"""Ctrl-C and SIGTERM at every moment of `driver.run`."""

import contextlib
import signal
import subprocess
import sys

import jax
import pytest

from jaxroll import checkpoint, driver, logs
from jaxroll._io import files, processes
from jaxroll.checkpoint import _parts
from jaxroll.driver._out import _logs
from jaxroll.driver._team import Team

SIGINT, SIGTERM = signal.SIGINT, signal.SIGTERM


def count(n, key):
    return n + 1, {"n": n}


def run(out, update=count, **options):
    options = {"num_updates": 6, "chunk_size": 2, "resume": True, "progress": False, **options}
    return driver.run(update, 0, jax.random.key(0), out=out, **options)


def saved(out):
    return checkpoint.restore(out / "checkpoint", 0)


@pytest.fixture(autouse=True)
def missed():
    """Lists the SIGTERMs that the driver leaves alone, which would otherwise kill the tests."""
    numbers = []
    previous = signal.signal(SIGTERM, lambda number, _: numbers.append(number))
    handlers = [signal.getsignal(number) for number in (SIGINT, SIGTERM)]
    yield numbers
    assert [signal.getsignal(SIGINT), signal.signal(SIGTERM, previous)] == handlers


def sending(function, call, *numbers):
    """Returns `function`, with signals at the start of its `call`-th call."""
    calls = []

    def wrapped(*args, **kwargs):
        calls.append(None)
        for number in numbers if len(calls) == call else ():
            signal.raise_signal(number)
        return function(*args, **kwargs)

    return wrapped


# The function in which the signal comes, which call of it, and the updates that are then done, for
# a run that resumes at 2 and goes to 8 in chunks of 2.
MOMENTS = {
    "locking": (files, "lock", 1, 2),
    "tracing": (sys.modules[__name__], "count", 1, 2),
    "restoring": (checkpoint, "restore", 1, 2),
    "rewinding": (_logs.Logs, "rewind", 1, 2),
    "logging": (_logs.Logs, "write_episodes", 1, 4),
    "saving": (_parts, "write", 1, 6),
    "last chunk": (_logs.Logs, "write_episodes", 3, 8),
    "last save": (_parts, "write", 3, 8),
    "plotting": (_logs.Logs, "plot", 1, 8),
    "closing": (logs.Logger, "close", 1, 8),
}


@pytest.mark.parametrize("number", [SIGINT, SIGTERM])
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_signal_stops_the_run_and_saves_it(tmp_path, monkeypatch, moment, number):
    owner, name, call, done = MOMENTS[moment]
    run(tmp_path, num_updates=2)
    monkeypatch.setattr(owner, name, sending(getattr(owner, name), call, number))
    options = {"num_updates": 8, "checkpoint_every": 2}
    if number == SIGTERM:
        with pytest.raises(SystemExit) as stop:
            run(tmp_path, count, **options)
        assert stop.value.code == 143
    else:
        result = run(tmp_path, count, **options)
        assert (result.interrupted, result.num_updates, result.state) == (True, done, done)
    assert saved(tmp_path) == done
    assert logs.load_progress(tmp_path)["n"].tolist() == list(range(done))


def test_a_new_run_that_is_stopped_while_tracing_saves_its_start(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        run(tmp_path, sending(count, 1, SIGTERM))
    assert saved(tmp_path) == 0


@pytest.mark.parametrize(("call", "done"), [(1, 4), (3, 6)])
def test_ctrl_c_in_the_callback_of_a_run_without_a_folder(capsys, call, done):
    result = run(None, resume=False, callback=sending(lambda _: None, call, SIGINT))
    assert (result.interrupted, result.num_updates, result.state) == (True, done, done)
    assert f"Interrupted after {done} of 6" in capsys.readouterr().err


def test_the_callback_and_the_exit_tell_of_sigterm(tmp_path):
    seen = []
    callback = sending(lambda result: seen.append(result.interrupted), 1, SIGTERM, SIGTERM, SIGINT)
    with pytest.raises(SystemExit, match="143") as stop:
        run(tmp_path, callback=callback)
    assert seen == [False, True]
    assert stop.value.result.state == saved(tmp_path) == 4


def test_without_checkpoints_sigterm_keeps_its_handler(missed):
    result = run(None, resume=False, callback=sending(lambda _: None, 1, SIGTERM))
    assert (result.interrupted, result.num_updates, missed) == (False, 6, [SIGTERM])


def test_a_second_ctrl_c_in_a_save_keeps_the_state_and_the_old_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(_parts, "write", sending(_parts.write, 3, SIGINT, SIGINT))
    with pytest.raises(KeyboardInterrupt) as stop:
        run(tmp_path, checkpoint_every=2)
    assert (stop.value.result.state, saved(tmp_path)) == (4, 2)
    assert run(tmp_path).state == 6
    assert logs.load_progress(tmp_path)["n"].tolist() == list(range(6))


@pytest.mark.parametrize(("number", "raised"), [(SIGINT, OSError), (SIGTERM, SystemExit)])
def test_an_error_does_not_hide_a_signal(tmp_path, capsys, number, raised):
    def fail(*_):
        raise OSError("No space left on device")

    with pytest.raises(raised) as stop:
        run(tmp_path, outputs=[sending(fail, 1, number)])
    assert (stop.value.result.interrupted, stop.value.result.state) == (True, 2)
    assert "No space left" in capsys.readouterr().err + str(stop.value)


def test_a_second_ctrl_c_in_a_run_waits_for_no_other_process(monkeypatch):
    monkeypatch.setattr(processes, "where", lambda _: pytest.fail("It asked the others."))
    team = Team({})
    team.alone = False
    with pytest.raises(KeyboardInterrupt), team.together():
        raise KeyboardInterrupt


DISTRIBUTED = """
import itertools, signal, sys
import filelock, jax, jax.numpy as jnp, numpy as np, pytest
from jax.experimental import multihost_utils
from jaxroll import Transition, driver, monitor, sharding
from jaxroll.checkpoint import _manifest
from jaxroll.driver._out import _logs

out, rank, address = sys.argv[1], int(sys.argv[2]), "127.0.0.1:7021"
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address,
    heartbeat_timeout_seconds=600,
)
mesh = jax.sharding.Mesh(jax.devices(), ("env",))

def terminate(*_):
    if rank == 1:
        signal.raise_signal(signal.SIGTERM)

def count(n, key):
    return n + 1, {}

def traced(n, key):
    terminate()
    return count(n, key)

def run(update=count, **options):
    state = sharding.create(lambda: jnp.zeros((), "int32"), mesh=mesh)
    return driver.run(update, state, jax.random.key(0), num_updates=6, chunk_size=2, **options)

def stopped_after(*args, **options):
    with pytest.raises(SystemExit, match="143") as stop:
        run(*args, **options)
    return int(stop.value.result.state) if hasattr(stop.value, "result") else 0

assert stopped_after(traced) == 0
assert stopped_after(callback=terminate) == 4
assert stopped_after(traced, out=out, resume=True) == 0
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(_logs.Logs, "plot", terminate)
    assert stopped_after(out=out, resume=True) == 6

with filelock.FileLock(f"{out}/{'.other' if rank else '.lock'}"):
    with pytest.raises(RuntimeError if rank else FileExistsError, match="process 0|in use"):
        run(out=out, resume=True)
with pytest.MonkeyPatch.context() as patch:  # The second host does not see the checkpoint yet.
    patch.setattr(_manifest, "exists", lambda path: rank == 0)
    result = run(out=out, resume=True)
    assert (result.state, result.metrics) == (6, None)

def play(state, key):  # Each process holds one seed, and the second diverges.
    x = jnp.sqrt(state[0] - 1) + state[0] // 50 * 99
    return (x, monitor.add(state[1], Transition(None, None, 1.0, True, False, None))), {"x": x}

init = jax.vmap(lambda x: (x, monitor.init(capacity=4)))
seeds = jax.jit(init, out_shardings=jax.NamedSharding(mesh, jax.P("env")))(np.float32([99, 9]))
rows = []
with pytest.warns(UserWarning, match="Run 1 diverged.* in update 4"):
    result = driver.run(
        jax.vmap(play), seeds, jax.random.split(jax.random.key(0)), num_updates=6,
        out=f"{out}-seeds", evaluate=lambda state, _: {"x": state[0]},
        outputs=None if rank else ["csv", lambda row, step: rows.append(row)],
    )
assert result.diverged.tolist() == [False, True] and len(rows) == (0 if rank else 7 + 5)

terminate()  # JAX's handler is back: the process lives, and both hear of it.
next(step for step in itertools.count() if multihost_utils.reached_preemption_sync_point(step))
"""


@pytest.mark.slow
def test_several_processes_stop_together_and_get_jaxs_handler_back(tmp_path, loopback_only):
    with contextlib.ExitStack() as stack:
        children = []
        for rank in "01":
            command = [*loopback_only, sys.executable, "-c", DISTRIBUTED, tmp_path / "run", rank]
            log = stack.enter_context((tmp_path / rank).open("w"))
            children.append(stack.enter_context(subprocess.Popen(command, stderr=log)))
            stack.callback(children[-1].kill)
        statuses = [process.wait(600) for process in children]
    assert statuses == [0, 0], [(tmp_path / rank).read_text() for rank in "01"]
