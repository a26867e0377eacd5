"""The lock and the atomic replace that logs, checkpoints and the driver share."""

import errno
import types

import pytest

from jaxroll._io import files

BUSY = FileExistsError("in use")


@pytest.mark.parametrize("platform", ["linux", "win32"])
@pytest.mark.parametrize("name", [".lock", "file", "folder", "folder.lock"])
def test_a_lock_has_one_holder(tmp_path, monkeypatch, platform, name):
    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform=platform))
    (tmp_path / "file").write_text("kept")
    (tmp_path / ("folder.lock" if name == "folder.lock" else "folder")).mkdir()
    for _ in range(2):
        with files.lock(tmp_path / name, busy=BUSY), pytest.raises(FileExistsError, match="in use"):
            files.lock(tmp_path / name, busy=BUSY)
    assert (tmp_path / "file").read_text() == "kept"
    assert (tmp_path / f"{name}.lock").exists() == (platform == "win32" and name != ".lock")


def test_a_file_replaced_since_it_was_opened_counts_as_locked(tmp_path):
    path = tmp_path / "file"
    with path.open("w") as old:
        with files.replacing(path) as temporary:
            temporary.touch()
        with pytest.raises(FileExistsError):
            files.lock(path, busy=BUSY, descriptor=old.fileno())


@pytest.mark.parametrize("name", [".lock", "."])
def test_a_file_system_without_locks(tmp_path, monkeypatch, name):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks")

    monkeypatch.setattr("fcntl.flock", flock)
    files.lock(tmp_path / name, busy=BUSY).close()
    with pytest.warns(UserWarning, match="Cannot lock: .*No locks"):
        files.lock(tmp_path / name, busy=BUSY, warning="Cannot lock").close()


def test_a_replace_is_all_or_nothing_and_keeps_the_mode(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    path.chmod(0o640)
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as temporary:
        temporary.write_text("ne")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    with files.replacing(path) as temporary:
        temporary.write_text("new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]
    assert path.stat().st_mode & 0o777 == 0o640
