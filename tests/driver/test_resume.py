import contextlib
import errno
import os
import shutil
import subprocess
import sys
from datetime import timedelta

import chex
import filelock
import jax
import pandas as pd
import pytest

from jaxroll import checkpoint, driver, logs
from tests.driver import keeping, resumable

KEY = jax.random.key(0)


def run(out, update=None, state=None, key=KEY, **options):
    options = {"num_updates": 30, "log_every": 1, "progress": False, **options}
    return driver.run(
        update or resumable.update, state or resumable.init(), key, out=out, **options
    )


def assert_same_logs(a, b):
    episodes = [logs.load_results(out)[["r", "l", "step", "env"]] for out in (a, b)]
    progress = [logs.load_progress(out) for out in (a, b)]
    pd.testing.assert_frame_equal(*episodes, check_exact=True)
    pd.testing.assert_frame_equal(*progress, check_exact=True)
    assert len(episodes[0]) == progress[0]["episodes"].iloc[-1] > 0
    assert not episodes[0].duplicated(["step", "env"]).any()


class Crash(Exception):
    pass


def crash_at(count):
    def callback(result):
        if result.num_updates >= count:
            raise Crash

    return callback


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("jaxroll.driver._out._logs.Logs.plot", lambda self: None)


@pytest.mark.parametrize("devices", [None, 4])
def test_a_crashed_run_resumes_to_the_same_state_and_logs(tmp_path, devices):
    program = resumable.sharded(jax.make_mesh((devices,), ("env",))) if devices else ()
    whole = run(tmp_path / "whole", *program)
    with pytest.raises(Crash):
        run(tmp_path / "cut", *program, checkpoint_every=10, chunk_size=3, callback=crash_at(15))
    assert logs.load_progress(tmp_path / "cut")["step"].max() > 10
    seen = []
    resumed = run(tmp_path / "cut", *program, resume=True, chunk_size=2, callback=seen.append)
    assert seen[0].num_updates == 12
    chex.assert_trees_all_equal(resumed.state, whole.state)
    chex.assert_trees_all_equal(
        checkpoint.restore(tmp_path / "cut/checkpoint", whole.state), whole.state
    )
    assert_same_logs(tmp_path / "cut", tmp_path / "whole")


def count(total, key):
    return {"n": total["n"] + 1}, {"n": total["n"]}


def saved(out):
    return checkpoint.restore(out / "checkpoint", {"n": 0})["n"]


@pytest.mark.parametrize("sharded", [False, True])
def test_keys_and_weak_numbers_are_resumed_as_they_were(tmp_path, sharded):
    def update(state, key):
        return {"key": key, "n": state["n"] + 1}, {}

    place = jax.NamedSharding(jax.make_mesh((2,), ("env",)), jax.P())
    state = {"key": jax.device_put(KEY, place) if sharded else KEY, "n": 0}
    first, second = (run(tmp_path, update, state, resume=True).state for _ in range(2))
    for name in state:
        assert first[name] == second[name]
        assert jax.typeof(first[name]) == jax.typeof(second[name])
        assert first[name].sharding == second[name].sharding


@pytest.mark.parametrize(("hours", "expected"), [(0, [2, 4, 5]), (1, [0, 0, 5])])
def test_an_interval_may_be_a_time(tmp_path, hours, expected):
    seen = []
    options = {"checkpoint_every": timedelta(hours=hours), "num_updates": 5, "chunk_size": 2}
    run(tmp_path, count, {"n": 0}, callback=lambda _: seen.append(saved(tmp_path)), **options)
    assert seen == expected


def test_a_run_is_neither_overwritten_nor_resumed_wrongly(tmp_path):
    run(tmp_path, count, {"n": 0}, checkpoint_every=100)
    before = (tmp_path / "progress.csv").read_bytes()
    with pytest.raises(FileExistsError, match="resume=True"):
        run(tmp_path, count, {"n": 0}, checkpoint_every=100)
    with pytest.raises(ValueError, match="another key"):
        run(tmp_path, count, {"n": 0}, jax.random.key(1), resume=True)
    with pytest.raises(ValueError, match="has done 30 updates"):
        run(tmp_path, count, {"n": 0}, resume=True, num_updates=20)
    with pytest.raises(ValueError, match=r"n was saved as int32\[\], but like has float32"):
        run(tmp_path, count, {"n": 0.0}, resume=True)
    with pytest.raises(ValueError, match="need a folder"):
        run(None, count, {"n": 0}, resume=True)
    assert int(run(tmp_path, count, {"n": 0}, resume=True).state["n"]) == 30
    shutil.rmtree(tmp_path / "checkpoint")
    with pytest.raises(FileExistsError, match="logs of an earlier run"):
        run(tmp_path, count, {"n": 0}, resume=True)
    checkpoint.save(tmp_path / "checkpoint", {"n": 0})
    with pytest.raises(ValueError, match=r"not saved by driver\.run"):
        run(tmp_path, count, {"n": 0}, resume=True)
    assert (tmp_path / "progress.csv").read_bytes() == before


def test_a_job_that_starts_before_the_old_one_ends_is_refused(tmp_path):
    """The new job's checkpoint would be replaced between its reading of the count and the state."""
    refused = []

    def new_job(*_):
        with pytest.raises(FileExistsError, match="in use by another run"):
            run(tmp_path, lambda *_: pytest.fail("traced"), {"n": 0}, resume=True)
        refused.append(True)

    def traced_as_a_job_starts(state, key):
        with jax.ensure_compile_time_eval():
            new_job()
        return count(state, key)

    options = {"resume": True, "chunk_size": 10, "outputs": [], "callback": new_job}
    run(tmp_path, traced_as_a_job_starts, {"n": 0}, num_updates=10, **options)
    assert len(refused) >= 2
    assert run(tmp_path, traced_as_a_job_starts, {"n": 0}, **options).state["n"] == 30


def test_the_folder_is_locked_before_the_checkpoint_is_read(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint/jaxroll-checkpoint.json").write_text("{")
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(FileExistsError, match="in use"):
        run(tmp_path, count, {"n": 0}, resume=True)


def test_a_run_that_fails_early_leaves_its_folder_free(tmp_path):
    with pytest.raises(TypeError, match="pair") as _kept_as_in_a_notebook:
        run(tmp_path, lambda s, _: s, {"n": 0})
    assert run(tmp_path, count, {"n": 0}).state["n"] == 30


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.warns(UserWarning, match="against a second run"):
        assert run(tmp_path, count, {"n": 0}, outputs=[]).state["n"] == 30


def test_start_does_not_replace_a_later_checkpoint(tmp_path):
    options = {"checkpoint_every": 100, "outputs": []}
    state = run(tmp_path, count, {"n": 0}, **options).state
    with pytest.raises(FileExistsError, match="resume=True"):
        run(tmp_path, count, {"n": 1}, start=1, **options)
    with pytest.raises(ValueError, match="another key"):
        run(tmp_path, count, state, jax.random.key(1), start=30, num_updates=40, **options)
    assert saved(tmp_path) == 30
    run(tmp_path, count, state, start=30, num_updates=40, **options)
    assert saved(tmp_path) == 40


def test_a_run_that_failed_before_its_first_row_can_be_started_again(tmp_path):
    with pytest.raises(ValueError, match="cannot be named 'step'"):
        run(tmp_path, lambda s, _: (s, {"step": 1}), {"n": 0}, checkpoint_every=100)
    run(tmp_path, count, {"n": 0}, checkpoint_every=100)
    assert saved(tmp_path) == 30


def test_logs_may_come_and_go_between_resumes(tmp_path):
    def resume(num_updates, *outputs):
        run(tmp_path, count, {"n": 0}, resume=True, num_updates=num_updates, outputs=outputs)

    def steps(name):
        return logs.load_progress(tmp_path / name)["step"].tolist()

    resume(2, "csv")
    resume(4, "jsonl")
    resume(6, "csv", "jsonl")
    assert (steps("progress.csv"), steps("progress.jsonl")) == ([1, 2, 5, 6], [3, 4, 5, 6])
    (tmp_path / "progress.csv").write_text("step,n\n1,0\n")
    with pytest.raises(ValueError, match="had 4 rows at the checkpoint, and has 1"):
        resume(8, "csv")
    (tmp_path / "progress.csv").unlink()
    with pytest.warns(UserWarning, match="had 4 rows") as seen:
        resume(8, "csv")
    assert seen[0].filename == __file__
    assert steps("progress.csv") == [7, 8]


@pytest.fixture
def start(tmp_path):
    """Starts the run as a program, and kills whatever is left of it afterwards."""
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "MPLBACKEND": "agg", "TMPDIR": str(tmp_path)}
    with contextlib.ExitStack() as stack:

        def start(name, *flags, prefix=()):
            out = name if "://" in name else tmp_path / name
            command = [*prefix, sys.executable, resumable.__file__, out, *flags]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = subprocess.Popen(list(map(str, command)), env=env, text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def wait_for(process, word):
    assert any(line.startswith(word) for line in process.stdout), process.stderr.read()


def finish(process, status=0):
    """Returns a program's digest and its standard error."""
    out, err = process.communicate("\n", timeout=600)
    assert process.returncode == status, err
    return out.partition("digest")[2].split()[:1], err


def assert_kept(out, updates):
    """The folder has these checkpoints and the best, each with the weight that was logged."""
    table = logs.load_progress(out).set_index("step")
    wanted = {"best": table["eval/return"].idxmax(), "checkpoint": updates[-1]}
    assert keeping.kept(out) == wanted | {f"checkpoint-{n}": n for n in updates}
    for name, step in keeping.kept(out).items():
        assert checkpoint.restore(out / name, 0.0, at="weight") == pytest.approx(table["w"][step])


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(tmp_path, start):
    flags = "--every", 10, "--keep"
    expected, _ = finish(start("whole", *flags))
    process = start("cut", *flags, "--wait-at", 11)
    wait_for(process, "waiting")
    with pytest.raises(FileExistsError, match="in use by another run"):
        run(tmp_path / "cut", resume=True)
    process.kill()
    process.wait()
    process = start("cut", *flags, "--wait-at", 25)
    wait_for(process, "waiting")
    process.terminate()
    assert "Interrupted after" in finish(process, 143)[1]
    assert finish(start("cut", *flags))[0] == expected != []
    assert_kept(tmp_path / "cut", [40, 50, 60])
    assert_same_logs(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.slow
def test_two_processes_stop_together_and_resume_bit_for_bit(tmp_path, start, loopback_only):
    def pair(name, port, *flags):
        shared = "--port", port, "--every", 20, "--keep", "--stop"  # Only the second stops.
        return [
            start(name, "--rank", rank, *shared, *flags * rank, prefix=loopback_only)
            for rank in (0, 1)
        ]

    whole = [finish(process) for process in pair("whole", 7001)]
    assert ["60/80" in err for _, err in whole] == [True, False]  # one progress bar
    first, second = pair("cut", 7002, "--wait-at", 25)
    wait_for(second, "waiting")
    second.terminate()  # only one of them is told
    finish(second, 143)
    assert "Interrupted after" in finish(first, 143)[1]
    assert [finish(process)[0] for process in pair("cut", 7003)] == [digest for digest, _ in whole]
    assert_same_logs(tmp_path / "cut", tmp_path / "whole")
    assert_kept(tmp_path / "cut", [20, 40, 60])
    assert set(logs.load_results(tmp_path / "cut")["env"]) == set(range(resumable.NUM_ENVS))

    # One process with four devices does the same arithmetic, and can take the run over.
    step, state = resumable.sharded(jax.make_mesh((4,), ("env",)))
    alone = run(tmp_path / "alone", step, state, num_updates=60).state
    taken_over = checkpoint.restore(tmp_path / "cut/checkpoint", state)
    chex.assert_trees_all_close(taken_over, alone, rtol=1e-4)
