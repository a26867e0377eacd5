"""Interrupts, failed writes, limited mounts and oversized manifests, in one process."""

import errno
import itertools
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore

from jaxroll import checkpoint
from jaxroll.checkpoint import _api, _manifest

MANIFEST = "jaxroll-checkpoint.json"


def tree(n):
    return {"host": np.full(3, n), "device": jnp.full(3, n)}


def saved_number(path):
    [n] = {int(x) for leaf in checkpoint.restore(path, tree(0)).values() for x in leaf}
    return n


def assert_saves_again(path):
    checkpoint.save(path, tree(9))
    assert saved_number(path) == 9
    assert len(list(path.iterdir())) == 2


def fail(number):
    def call(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return call


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("method", ["save", "finalize", "restore"])
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_orbax_unless_repeated(tmp_path, monkeypatch, method, presses):
    original, finished = getattr(ocp.PyTreeCheckpointHandler, method), []

    def interrupted(*args, **kwargs):
        for _ in range(presses):
            press_ctrl_c()
        finished.append(original(*args, **kwargs))

    checkpoint.save(tmp_path, tree(1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ocp.PyTreeCheckpointHandler, method, interrupted)
        (checkpoint.restore if method == "restore" else checkpoint.save)(tmp_path, tree(2))
    assert len(finished) == (presses == 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert saved_number(tmp_path) == 1
    assert_saves_again(tmp_path)


def test_a_writer_that_outlives_its_save_harms_nothing(tmp_path, monkeypatch):
    abandoned = []

    def interrupted(self, path, args):
        abandoned.append(Path(path))
        raise KeyboardInterrupt

    checkpoint.save(tmp_path, tree(1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ocp.PyTreeCheckpointHandler, "save", interrupted)
        patch.setattr(os, "rmdir", fail(errno.ENOTEMPTY))
        checkpoint.save(tmp_path, tree(2))
    assert_saves_again(tmp_path)
    abandoned[0].mkdir(parents=True)
    (abandoned[0] / "manifest.ocdbt").write_text("late")
    assert saved_number(tmp_path) == 9


@pytest.mark.parametrize(
    ("fault", "kind"), [(press_ctrl_c, KeyboardInterrupt), (fail(errno.EIO), OSError)]
)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_fault_at_each_step_leaves_one_whole_checkpoint(
    tmp_path, monkeypatch, fault, kind, is_first
):
    steps = [(os, "mkdir"), (os, "replace"), (Path, "touch"), (Path, "unlink")]
    steps += [(Path, "write_bytes"), (shutil, "rmtree")]

    def faulty(original):
        def call(*args, **kwargs):
            result = original(*args, **kwargs)
            if threading.current_thread() is threading.main_thread() and next(calls) == moment:
                fault()
            return result

        return call

    outcomes = []
    for moment in itertools.count():
        path, calls = tmp_path / str(moment), itertools.count()
        if not is_first:
            checkpoint.save(path, tree(1))
        with monkeypatch.context() as patch:
            for owner, name in steps:
                patch.setattr(owner, name, faulty(getattr(owner, name)))
            try:
                checkpoint.save(path, tree(2))
            except kind:
                pass
            else:
                if next(calls) <= moment:
                    break
                assert kind is OSError  # Path.mkdir ignores it if the folder is there
                continue
        outcomes.append(saved_number(path) if _manifest.exists(path) else 0)
        assert_saves_again(path)
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0 if is_first else 1, 2}


DISK_FULL = """
import errno, resource, sys
import jax.numpy as jnp, numpy as np
from jaxroll import checkpoint

path, rng = sys.argv[1], np.random.default_rng(0)
large = [kind(rng.random(30_000)) for kind in [np.asarray, jnp.asarray] * 20]
checkpoint.save(path, 1)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
for limit in (0, 300, 50_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        checkpoint.save(path, large)
    except OSError as error:
        print(errno.errorcode[error.errno], checkpoint.restore(path, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
checkpoint.save(path, large)
print(np.array_equal(checkpoint.restore(path, large), large))
"""


@pytest.mark.slow
def test_a_write_that_the_system_refuses_is_one_quiet_oserror(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", DISK_FULL, tmp_path], capture_output=True, text=True
    )
    assert done.stdout == "EFBIG 1\n" * 3 + "True\n", done.stderr
    assert "Traceback" not in done.stderr and "ERROR" not in done.stderr


def test_a_failed_read_is_not_called_damage(tmp_path, monkeypatch):
    def restore(*args, **kwargs):
        raise ValueError("Error reading local file: Input/output error [os_error_code='5']")

    checkpoint.save(tmp_path, 1)
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", restore)
    with pytest.raises(OSError, match=r"Errno 5.*jaxroll-arrays-0"):
        checkpoint.restore(tmp_path, 0)


def refuse_folders(monkeypatch, name, number):
    original = getattr(os, name)

    def call(target, *args, **kwargs):
        is_folder = stat.S_ISDIR(os.stat(target).st_mode)  # noqa: PTH116 (may be a descriptor)
        return (fail(number) if is_folder else original)(target, *args, **kwargs)

    monkeypatch.setattr(os, name, call)


def test_a_mount_that_cannot_rename_or_sync_folders_or_chmod(tmp_path, monkeypatch):
    def context(settings):  # TensorStore's own syncs are out of a mock's reach
        syncs.append(settings.get("file_io_sync", True))
        return original(settings)

    syncs, original = [], tensorstore.Context
    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "fsync"):
            refuse_folders(patch, name, errno.EINVAL)
        for name in ("chmod", "fchmod"):
            patch.setattr(os, name, fail(errno.EPERM))
        checkpoint.save(tmp_path, tree(1))
        patch.setattr(tensorstore, "Context", context)
        checkpoint.save(tmp_path, tree(2))
    assert set(syncs) == {False}
    assert saved_number(tmp_path) == 2
    assert ocp.type_handlers.get_ts_context()["file_io_sync"].to_json() is True


def test_a_sync_that_fails_is_not_taken_for_one_that_is_unsupported(tmp_path, monkeypatch):
    checkpoint.save(tmp_path, tree(1))
    refuse_folders(monkeypatch, "fsync", errno.EIO)
    with pytest.raises(OSError, match="Errno 5"):
        checkpoint.save(tmp_path, tree(2))
    assert saved_number(tmp_path) == 1


@pytest.mark.parametrize("function", [checkpoint.save, checkpoint.restore])
def test_a_manifest_past_the_limits_is_not_read(tmp_path, function):
    file = tmp_path / MANIFEST
    for depth in (101, 10**6):
        file.write_text("[" * depth + "]" * depth)
        with pytest.raises(ValueError, match=f"{MANIFEST} is nested deeper .* limit of 100"):
            function(tmp_path, 1)
    os.truncate(file, 6 * 10**9)
    with pytest.raises(ValueError, match=f"{MANIFEST} takes 6,000,000,000 .* is 268,435,456"):
        function(tmp_path, 1)
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(ValueError, match=f"{MANIFEST} is not a file"):
        function(tmp_path, 1)


def test_a_manifest_past_the_limits_is_not_written(tmp_path, monkeypatch):
    def nested(depth):
        return {"x": json.loads("[" * depth + "]" * depth)}

    _api.save_with_notes(tmp_path, 1, nested(98))
    with pytest.raises(ValueError, match="limit of 100 levels"):
        _api.save_with_notes(tmp_path, 2, nested(99))
    monkeypatch.setattr(_manifest, "_MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match="limit is 10,000"):
        checkpoint.save(tmp_path, {"x" * 10_000: 2})
    assert checkpoint.restore(tmp_path, 0) == 1
