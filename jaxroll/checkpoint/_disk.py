"""Replacing a checkpoint on a disk in one step.

Each save writes its arrays to a new subfolder and then renames a manifest that points there. So
whenever a save is killed, the manifest describes whole arrays.
"""

import contextlib
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxroll._io import files, processes
from jaxroll.checkpoint import _hosts, _manifest


@contextlib.contextmanager
def replacing(path: Path, manifest: dict[str, Any], guard: _manifest.Guard) -> Iterator[Path]:
    """Yields a folder for arrays. If the block ends well, they and `manifest` take over.

    `guard` is not needed, since a run on a disk holds a lock.
    """
    with contextlib.ExitStack() as stack:
        marker = path / processes.from_first(lambda: _begin(path, stack))
        with processes.together():
            _hosts.wait_to_see(path, marker.exists)
        yield marker.parent
        processes.from_first(lambda: _commit(path, marker, manifest))


def copy(source: Path, path: Path, notes: dict[str, Any]) -> None:
    """Replaces a checkpoint with another that gets these notes. Only one process calls it."""
    manifest = _manifest.read(source)
    with contextlib.ExitStack() as stack:
        marker = path / _begin(path, stack)
        marker.unlink()
        folder = marker.parent
        for name in manifest["files"]:
            files.link(source / manifest["folder"] / name, folder / name)
        _sync(folder)
        _store(path, manifest | {"folder": folder.name, "notes": notes})
        _delete_old_arrays(path, keep=folder.name)


def delete(path: Path) -> None:
    """Deletes a checkpoint, which is first marked as unfinished. Other files in its folder stay."""
    _store(path, {"folder": None})
    _delete_old_arrays(path, keep=None)
    if [x.name for x in path.iterdir()] == [_manifest.MANIFEST]:
        (path / _manifest.MANIFEST).unlink()
        path.rmdir()


def tidy(path: Path) -> None:
    """Deletes what a killed save has left beside a whole checkpoint."""
    _delete_old_arrays(path, keep=_manifest.read(path)["folder"])
    (path / (_manifest.MANIFEST + files.TEMPORARY_SUFFIX)).unlink(missing_ok=True)


def verify(path: Path, manifest: dict[str, Any]) -> None:
    """Checks that the files are as they were written. Orbax does not notice flipped bits."""
    listed = {path / manifest["folder"] / name: saved for name, saved in manifest["files"].items()}
    processes.from_first(lambda: _verify(path, listed))
    with processes.together():
        if not processes.is_first():
            _hosts.wait_to_see(path, lambda: all(file.is_file() for file in listed))
            _verify(path, listed)


def _begin(path: Path, stack: contextlib.ExitStack) -> str:
    """Makes the folder for a save. Returns a file in it that only shared storage can show."""
    _manifest.current(path)
    stack.enter_context(_locked(path))
    if not (path / _manifest.MANIFEST).exists():
        _store(path, {"folder": None})  # marks the folder as ours, in case this save is killed
    saved = _manifest.load(path).get("folder")
    # No name is used twice: Orbax's threads may still be writing the arrays of a failed save.
    used = filter(
        None, map(_manifest.ARRAYS.fullmatch, [str(saved), *(x.name for x in path.iterdir())])
    )
    folder = path / f"jaxroll-arrays-{max((int(name[1]) for name in used), default=-1) + 1}"
    _delete_old_arrays(path, keep=saved)
    stack.callback(_empty_if_unfinished, folder)
    folder.mkdir()
    marker = folder / uuid.uuid4().hex
    marker.touch()
    return marker.relative_to(path).as_posix()


def _commit(path: Path, marker: Path, manifest: dict[str, Any]) -> None:
    marker.unlink()
    folder = marker.parent
    _store(path, {"folder": folder.name, **manifest, "files": _sync_and_describe(folder)})
    _delete_old_arrays(path, keep=folder.name)


def _empty_if_unfinished(folder: Path) -> None:
    """Frees the space of a failed save, without hiding why it failed. Its name stays taken."""
    with contextlib.suppress(OSError, ValueError):
        if _manifest.load(folder.parent).get("folder") != folder.name:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)


def _delete_old_arrays(path: Path, *, keep: str | None) -> None:
    """Deletes the arrays of replaced and of unfinished saves. What is in use stays until later."""
    for entry in path.iterdir():
        if _manifest.ARRAYS.fullmatch(entry.name) and entry.name != keep:
            shutil.rmtree(entry, ignore_errors=True)


def _verify(path: Path, listed: dict[Path, Any]) -> None:
    for file, saved in listed.items():
        if not file.is_file():
            raise _manifest.damaged(path, f"{file} is missing")
        if file.stat().st_size != saved["bytes"]:
            raise _manifest.damaged(
                path, f"{file} has {file.stat().st_size} bytes, not {saved['bytes']}"
            )
        if saved["crc32"] is not None and _checksum(file) not in (None, saved["crc32"]):
            raise _manifest.damaged(path, f"{file} fails its checksum")


def _store(path: Path, manifest: dict[str, Any]) -> None:
    data = _manifest.encode(path, manifest)
    with files.replacing(path / _manifest.MANIFEST) as temporary:
        temporary.write_bytes(data)


def _sync(folder: Path) -> list[Path]:
    """Forces everything in a folder onto the disk, and lists it."""
    entries = sorted(folder.rglob("*"))
    for entry in (*entries, folder):
        files.sync(entry)
    return entries


def _sync_and_describe(folder: Path) -> dict[str, Any]:
    return {
        x.relative_to(folder).as_posix(): {"bytes": x.stat().st_size, "crc32": _checksum(x)}
        for x in _sync(folder)
        if x.is_file()
    }


def _checksum(file: Path) -> int | None:
    """None with several processes, where no one of them should have to read every shard."""
    if jax.process_count() > 1:
        return None
    value = 0
    with file.open("rb") as stream:
        for block in iter(lambda: stream.read(2**20), b""):
            value = zlib.crc32(block, value)
    return value


def _locked(path: Path) -> contextlib.ExitStack:
    """Makes the folder, and keeps out a second save, which would delete this one's arrays."""
    path.mkdir(parents=True, exist_ok=True)
    return files.lock(path, busy=FileExistsError(f"Another save to {path} is in progress."))
