"""A write that fails leaves every log as it was, and the next one works."""

import contextlib
import csv
import errno
import itertools
import json
import os
import resource
import sys

import jax
import jax.numpy as jnp
import pytest

from jaxroll import logs
from jaxroll._io import files
from jaxroll.logs._write import _files


@contextlib.contextmanager
def full_at(size):
    """No file may grow past `size` bytes: a write is cut short there, and the next one fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def refuse(*_, **__):
    raise OSError(errno.EPERM, "Refused")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def column(path, name):
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    rows = list(csv.DictReader(lines))
    assert all(None not in row and None not in row.values() for row in rows)
    return [float(row[name]) for row in rows]


@pytest.mark.parametrize("free", [0, 2, 45])
def test_no_run_keeps_part_of_a_failed_write(tmp_path, records_of, free):
    records = jax.vmap(records_of)(jnp.array([[500.0, 1.0], [500.0, 2.0]]))
    with logs.MonitorWriter(tmp_path, num_runs=2, constants={"note": ["a", "b" * 200]}) as writer:
        writer.write(records)
        before = contents(tmp_path)
        with full_at(len(before["1.monitor.csv"]) + free), pytest.raises(OSError, match="large"):
            writer.write(records)
        assert contents(tmp_path) == before
        assert writer.position == dict.fromkeys(before, 2)
        writer.write(records)
        assert writer.position == dict.fromkeys(before, 4)
    for run in range(2):
        assert column(tmp_path / f"{run}.monitor.csv", "r") == [500, run + 1] * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("size", [0, 20, 60, 150])
def test_a_failed_row_can_be_logged_again_with_what_was_recorded(tmp_path, size):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with logs.Logger(tmp_path, outputs=["csv", "jsonl", "tensorboard"]) as logger:
        logger.log({"x": 1}, 1)
        logger.record({"y": 5})
        logger.accumulate({"z": 7})
        with full_at(size), pytest.raises(OSError, match="large"):
            logger.log({"x": 2}, 2)
        assert set(logger.position.values()) == {1}
        logger.log({"x": 2}, 2)
        assert set(logger.position.values()) == {2}
    assert column(tmp_path / "progress.csv", "x") == [1, 2]
    _, row = map(json.loads, (tmp_path / "progress.jsonl").read_text().splitlines())
    assert (row["x"], row["y"], row["z/mean"], row["z/count"]) == (2, 5, 7, 1)
    assert [e.value for e in EventAccumulator(str(tmp_path)).Reload().Scalars("x")] == [1, 2]
    assert len(contents(tmp_path)) == 3


def test_a_failed_header_or_wider_copy_leaves_nothing_behind(tmp_path, records_of):
    records = records_of([1.0, 2.0])
    with full_at(20), pytest.raises(OSError, match="large"):
        logs.MonitorWriter(tmp_path)
    assert contents(tmp_path) == {"monitor.csv": b""}
    with logs.MonitorWriter(tmp_path) as writer:
        before = contents(tmp_path)
        with full_at(20), pytest.raises(OSError, match="large"):
            writer.write(records)
        assert contents(tmp_path) == before
        writer.write(records)
    assert column(tmp_path / "monitor.csv", "r") == [1, 2]


def test_a_failed_rewind_keeps_the_rows_and_their_count(tmp_path):
    with logs.Logger(tmp_path, outputs=["csv"]) as logger:
        for step in (100, 200, 300):
            logger.log({}, step)
        logger.rewind({"progress.csv": 2})
        with full_at(6), pytest.raises(OSError, match="large"):
            logger.rewind({"progress.csv": 1})
        assert logger.position == {"progress.csv": 2}
        logger.rewind({"progress.csv": 1})
    assert contents(tmp_path) == {
        "progress.csv": b"step\n100\n",
        "progress.csv.set-aside": b"300\n200\n",
    }


@pytest.mark.parametrize("later", [[], [3]], ids=["close", "write"])
def test_a_torn_row_that_cannot_be_cut_at_once_is_cut_later(tmp_path, monkeypatch, later):
    with logs.Logger(tmp_path, outputs=["csv"]) as logger:
        with monkeypatch.context() as patch, full_at(7), pytest.raises(OSError, match="large"):
            patch.setattr(os, "ftruncate", refuse)
            logger.log({}, 1000)
        for step in later:
            logger.log({}, step)
    assert column(tmp_path / "progress.csv", "step") == later


def interrupted(line, function, *args):
    """Calls with Ctrl-C at that line of all those run in the file code. Tells whether it came."""
    count = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (_files.__file__, files.__file__):
            return None
        if event == "line" and next(count) == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_ctrl_c_at_any_line_of_a_write_that_adds_a_column(tmp_path):
    for line in itertools.count():
        folder = tmp_path / str(line)
        with logs.Logger(folder, outputs=["csv", "jsonl"]) as logger:
            logger.log({}, 1)
            if not interrupted(line, logger.log, {"new": 0}, 2):
                break
            logger.log({"new": 0}, 3)
            assert logger.position == {"progress.csv": 2, "progress.jsonl": 2}
        assert (folder / "progress.csv").read_text() == "step,new\n1,\n3,0\n"
        assert (folder / "progress.jsonl").read_text() == '{"step": 1}\n{"step": 3, "new": 0}\n'
    assert line > 50


def test_streamed_rows_wait_for_space(tmp_path, caplog):
    @jax.jit
    def send(x):
        jax.lax.map(lambda i: logs.stream(logger, {"x": x + i}, i), jnp.arange(2))

    with logs.Logger(tmp_path, outputs=["csv"]) as logger:
        send(10)
        assert logger.position == {"progress.csv": 2}
        with full_at(0), pytest.raises(OSError, match="2 streamed write"):
            send(20)
            _ = logger.position
        send(30)
        assert logger.position == {"progress.csv": 6}
    assert column(tmp_path / "progress.csv", "x") == [10, 11, 20, 21, 30, 31]
    assert caplog.text.count("wait in memory") == 1


def test_a_waiting_row_is_not_written_twice_when_a_function_fails(tmp_path):
    with logs.Logger(tmp_path, outputs=["csv", refuse]) as logger:
        send = jax.jit(lambda: logs.stream(logger, {}, 1)).lower().compile()
        with full_at(0), pytest.raises(OSError, match="large"):
            send()
            _ = logger.position
        with pytest.raises(OSError, match="Refused"):
            _ = logger.position
    assert column(tmp_path / "progress.csv", "step") == [1]


def test_a_mount_without_modes_or_syncing_of_folders(tmp_path, monkeypatch, records_of):
    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fsync", lambda fd: os.path.isdir(fd) and refuse())  # noqa: PTH112
    with logs.MonitorWriter(tmp_path) as writer, logs.Logger(tmp_path, outputs=["csv"]) as logger:
        writer.write(records_of([1.0, 2.0]))
        logger.log({"a": 1}, 1)
        logger.log({"b": 1}, 2)
    assert column(tmp_path / "monitor.csv", "r") == [1, 2]
    assert column(tmp_path / "progress.csv", "step") == [1, 2]


def test_a_deleted_log_comes_back_whole_with_a_new_column(tmp_path):
    with logs.Logger(tmp_path, outputs=["csv"]) as logger:
        logger.log({"a": 1}, 1)
        (tmp_path / "progress.csv").unlink()
        logger.log({"a": 2, "b": 3}, 2)
    assert contents(tmp_path) == {"progress.csv": b"step,a,b\n1,1,\n2,2,3\n"}
