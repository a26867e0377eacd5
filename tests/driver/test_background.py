"""Checkpoints that are written while training goes on."""

import errno
import os
import signal
import threading
import types
from datetime import timedelta

import chex
import jax
import jax.numpy as jnp
import pytest

from jaxroll import checkpoint
from jaxroll.checkpoint import _background, _memory, _orbax, _parts
from tests.driver import resumable
from tests.driver.test_resume import Crash, assert_same_logs, count, no_plots, run, saved

__all__ = ["no_plots"]

EVERY_TEN = {"checkpoint_every": 10, "chunk_size": 1, "save_in_background": True}


@pytest.fixture(autouse=True)
def disk(monkeypatch):
    """A background write waits for `open`, and then raises `error` if that is set."""
    disk = types.SimpleNamespace(open=threading.Event(), error=None, background_parts=0)

    def save(path, arrays, original=_orbax.save):
        if threading.current_thread() is not threading.main_thread():
            disk.background_parts += 1
            assert disk.open.wait(120)
            if disk.error:
                raise disk.error
        original(path, arrays)

    monkeypatch.setattr("jaxroll._io.stores.Store.quick_bytes", 0)
    monkeypatch.setattr(_orbax, "save", save)
    yield disk
    disk.open.set()


def at(number, *actions):
    return lambda result: result.num_updates == number and [action() for action in actions]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [None, 4])
def test_the_checkpoint_is_of_its_own_update(tmp_path, disk, monkeypatch, devices):
    """Nothing is written until the state has been donated eight more times."""
    program = resumable.sharded(jax.make_mesh((devices,), ("env",))) if devices else ()
    ten = run(tmp_path / "ten", *program, num_updates=10).state
    whole = run(tmp_path / "whole", *program)
    for part_bytes in (2**26, 2**10):
        monkeypatch.setattr(_parts, "_PART_BYTES", part_bytes)
        cut, disk.background_parts = tmp_path / str(part_bytes), 0
        disk.open.clear()
        with pytest.raises(Crash):
            run(cut, *program, callback=at(18, disk.open.set, crash), **EVERY_TEN)
        assert disk.background_parts
        chex.assert_trees_all_equal(checkpoint.restore(cut / "checkpoint", ten), ten)
        chex.assert_trees_all_equal(run(cut, *program, resume=True).state, whole.state)
        assert_same_logs(cut, tmp_path / "whole")


def crash():
    raise Crash


@pytest.mark.parametrize("compile", [True, False])
def test_every_kind_of_leaf_is_copied(tmp_path, disk, compile):
    def update(state, key):
        numbers = {name: x + 1 for name, x in state["numbers"].items()}
        return {"key": key, "numbers": numbers, "empty": state["empty"]}, {}

    numbers = {kind: jnp.zeros(300, kind) for kind in ("bfloat16", "uint8", "complex64")}
    state = {"key": jax.random.key(1), "numbers": numbers | {"weak": 0}, "empty": jnp.zeros(0)}
    ten = run(None, update, state, num_updates=10, compile=compile).state
    callback = at(18, disk.open.set, crash)
    with pytest.raises(Crash):
        run(tmp_path, update, state, callback=callback, compile=compile, **EVERY_TEN)
    chex.assert_trees_all_equal(checkpoint.restore(tmp_path / "checkpoint", ten), ten)


def test_sigterm_during_a_write_ends_with_the_latest_state_saved(tmp_path, disk):
    callback = at(14, lambda: os.kill(os.getpid(), signal.SIGTERM), disk.open.set)
    with pytest.raises(SystemExit, match="143") as caught:
        run(tmp_path, count, {"n": 0}, callback=callback, **EVERY_TEN)
    assert saved(tmp_path) == caught.value.result.num_updates == 15
    assert disk.background_parts == 1


def test_a_second_ctrl_c_gives_the_write_up(tmp_path, disk, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    def cancel(self, original=_background.Writer.cancel):
        original(self)
        disk.open.set()

    monkeypatch.setattr(_background.Writer, "cancel", cancel)
    monkeypatch.setattr(_parts, "_PART_BYTES", 2**10)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, callback=at(14, interrupt), **EVERY_TEN)
    assert disk.background_parts <= 1
    assert checkpoint.restore(tmp_path / "checkpoint", resumable.init())["replay"].size == 0


def test_a_failed_write_stops_the_run_and_keeps_the_state(tmp_path, disk):
    disk.error = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(OSError, match="No space") as caught:
        run(
            tmp_path, count, {"n": 0}, callback=at(12, disk.open.set, _background.wait), **EVERY_TEN
        )
    assert (caught.value.result.state["n"], saved(tmp_path)) == (13, 0)


def test_a_failed_write_does_not_hide_another_error(tmp_path, disk):
    disk.error = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(Crash, match=r"did not finish.*No space"):
        run(tmp_path, count, {"n": 0}, callback=at(12, disk.open.set, crash), **EVERY_TEN)


def test_a_save_by_time_does_not_wait_for_the_one_before(tmp_path, disk):
    options = EVERY_TEN | {"checkpoint_every": timedelta(0)}
    run(tmp_path, count, {"n": 0}, callback=at(29, disk.open.set), **options)
    assert (disk.background_parts, saved(tmp_path)) == (1, 30)


def test_a_callback_reads_the_checkpoint_that_was_just_begun(tmp_path, disk):
    seen = []
    disk.open.set()
    run(
        tmp_path,
        count,
        {"n": 0},
        callback=at(10, lambda: seen.append(saved(tmp_path))),
        **EVERY_TEN,
    )
    assert (seen, disk.background_parts) == ([10], 2)


@pytest.mark.parametrize(
    ("free", "options", "background_parts"),
    [
        (8, {}, 2),
        (7, {}, 0),
        (8, {"save_in_background": False}, 0),
        (8, {"callback": lambda _: None}, 0),  # which may copy the checkpoint's files
    ],
)
def test_when_a_save_is_in_the_background(
    tmp_path, disk, monkeypatch, free, options, background_parts
):
    monkeypatch.setattr(_memory, "free_on_host", lambda: free)
    disk.open.set()
    run(tmp_path, count, {"n": 0}, checkpoint_every=10, **options)
    assert (saved(tmp_path), disk.background_parts) == (30, background_parts)


@pytest.mark.parametrize(
    ("line", "root", "limit", "used", "unlimited"),
    [
        ("0::/job/step", "", "memory.max", "anon", "max"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss", str(2**63 - 4096)),
    ],
)
def test_a_container_s_limit_counts(tmp_path, monkeypatch, line, root, limit, used, unlimited):
    (tmp_path / root / "job/step").mkdir(parents=True)
    for group, value in [("job", "1000"), ("job/step", unlimited)]:
        (tmp_path / root / group / limit).write_text(f"{value}\n")
        (tmp_path / root / group / "memory.stat").write_text(f"file 500\n{used} 200\n")
    (tmp_path / "membership").write_text(f"3:cpu,cpuacct:/other\n{line}\n")
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_memory, "_MEMBERSHIP", tmp_path / "membership")
    assert _background.is_possible(jnp.zeros(400, "uint8"))
    assert not _background.is_possible(jnp.zeros(401, "uint8"))
