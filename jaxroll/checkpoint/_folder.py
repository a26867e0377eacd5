"""A checkpoint's folder: its manifest, and replacing its contents in one step.

Each save writes its arrays to a new subfolder and then renames a manifest that points there. So
whenever a save is killed, the manifest describes whole arrays.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils

from jaxroll._core import paths

FORMAT = 1
MANIFEST = "jaxroll-checkpoint.json"
_DRAFT = MANIFEST + ".draft"
_ARRAYS = re.compile(r"jaxroll-arrays-(\d+)")
_FIELDS = {"folder": str, "files": dict, "states": dict, "arrays": dict, "notes": dict}


def locate(path: str | os.PathLike[str]) -> Path:
    """Returns the absolute path, which Orbax needs."""
    return paths.local(path).resolve()


def exists(path: Path) -> bool:
    """Tells whether a save to `path` has ever finished."""
    return (path / MANIFEST).exists() and _load(path).get("folder") is not None


def read(path: Path) -> dict[str, Any]:
    """Returns the manifest."""
    if not (path / MANIFEST).exists():
        _refuse_foreign(path)
    if not exists(path):
        raise FileNotFoundError(f"There is no checkpoint at {path}: no save to it has finished.")
    manifest = _load(path)
    for field, kind in _FIELDS.items():
        if not isinstance(manifest.get(field), kind):
            raise damaged(path, f"{MANIFEST} has no valid {field!r}")
    if not _ARRAYS.fullmatch(manifest["folder"]):
        raise damaged(path, f"{MANIFEST} has no valid 'folder'")
    return manifest


def verify(path: Path, manifest: dict[str, Any]) -> None:
    """Checks that the files are as they were written. Orbax reads flipped bits without a word."""
    for name, saved in manifest["files"].items():
        file = path / manifest["folder"] / name
        if not file.is_file():
            raise damaged(path, f"{file} is missing")
        if file.stat().st_size != saved["bytes"]:
            raise damaged(path, f"{file} has {file.stat().st_size} bytes, not {saved['bytes']}")
        if saved["crc32"] is not None and _checksum(file) not in (None, saved["crc32"]):
            raise damaged(path, f"{file} fails its checksum")


def damaged(path: Path, cause: str) -> ValueError:
    """Returns the error for a checkpoint that cannot be read."""
    return ValueError(f"The checkpoint at {path} is damaged: {cause}.")


@contextlib.contextmanager
def replacing(path: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yields a folder for arrays. If the block ends well, they and `manifest` take over."""
    if (path / MANIFEST).exists():
        _load(path)
    else:
        _refuse_foreign(path)
    _barrier("checked")
    first = jax.process_index() == 0
    with _locked(path) if first else contextlib.nullcontext():
        if first:
            if not (path / MANIFEST).exists():
                _store(path, {"folder": None})  # claims the folder, for the save after a kill
            _tidy(path)
        _barrier("claimed")
        old = _ARRAYS.fullmatch(str(_load(path).get("folder")))
        folder = path / f"jaxroll-arrays-{int(old[1]) + 1 if old else 0}"
        folder.mkdir(exist_ok=True)
        try:
            yield folder
            _barrier("written")
            if first:
                _store(path, {"folder": folder.name, **manifest, "files": _settle(folder)})
        finally:
            if first:
                _tidy(path)
    _barrier("replaced")


def _refuse_foreign(path: Path) -> None:
    if path.is_file() or (path.is_dir() and any(x.name != _DRAFT for x in path.iterdir())):
        inner = path / "checkpoint"
        hint = f" Did you mean {inner}?" if (inner / MANIFEST).is_file() else ""
        raise ValueError(f"{path} is not a jaxroll checkpoint: it has no {MANIFEST}.{hint}")


def _load(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except ValueError as error:
        raise damaged(path, f"{MANIFEST} is not JSON ({error})") from None
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if not isinstance(version, int) or version < 1:
        raise damaged(path, f"{MANIFEST} has no format number")
    if version > FORMAT:
        raise ValueError(
            f"The checkpoint at {path} has format {version}, and this jaxroll reads up to format "
            f"{FORMAT}. Upgrade jaxroll."
        )
    if manifest.get("crc32") != _seal(manifest):
        raise damaged(path, f"{MANIFEST} fails its checksum")
    return manifest


def _seal(manifest: dict[str, Any]) -> int:
    """A checksum of the other fields' values, however their text is laid out."""
    fields = {name: value for name, value in manifest.items() if name != "crc32"}
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _store(path: Path, manifest: dict[str, Any]) -> None:
    manifest = json.loads(json.dumps({"format": FORMAT, **manifest}))  # as `_load` will see it
    manifest["crc32"] = _seal(manifest)
    (path / _DRAFT).write_text(json.dumps(manifest) + "\n", encoding="utf-8")
    _sync(path / _DRAFT)
    (path / _DRAFT).replace(path / MANIFEST)
    _sync(path)


def _settle(folder: Path) -> dict[str, Any]:
    """Forces everything in a folder onto the disk, and describes each file."""
    entries = sorted(folder.rglob("*"))
    for entry in (*entries, folder):
        _sync(entry)
    return {
        x.relative_to(folder).as_posix(): {"bytes": x.stat().st_size, "crc32": _checksum(x)}
        for x in entries
        if x.is_file()
    }


def _checksum(file: Path) -> int | None:
    """None with several processes, where no one of them should have to read every shard."""
    if jax.process_count() > 1:
        return None
    value = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            value = zlib.crc32(block, value)
    return value


def _tidy(path: Path) -> None:
    """Deletes the arrays of replaced and of unfinished saves."""
    current = _load(path).get("folder")
    for entry in path.iterdir():
        if _ARRAYS.fullmatch(entry.name) and entry.name != current:
            shutil.rmtree(entry)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    if sys.platform != "win32":  # which syncs neither folders nor files opened for reading
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Makes the folder, and keeps out a second save, which would delete this one's arrays."""
    path.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _opened(path) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"Another save to {path} is in progress.") from None
        except OSError:
            pass  # some network file systems have no locks
        yield


def _barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(f"jaxroll checkpoint {name}")
