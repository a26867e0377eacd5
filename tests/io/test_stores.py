"""How figures, tables and videos get onto a disk."""

import errno
from pathlib import Path

import pytest

from jaxroll._io import stores


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def write_half(path, data, write=Path.write_bytes):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    file = tmp_path / "figures" / "play.gif"
    stores.at(file).write(b"old")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="No space"):
        stores.at(file).write(b"a new one")
    assert {x.name: x.read_bytes() for x in file.parent.iterdir()} == {"play.gif": b"old"}


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link.png").symlink_to(tmp_path / "paper.png")
    stores.at(tmp_path / "link.png").write(b"new")
    assert (tmp_path / "paper.png").read_bytes() == b"new"
    assert (tmp_path / "link.png").is_symlink()
