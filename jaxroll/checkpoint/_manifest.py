"""A checkpoint's folder: its manifest, and replacing its contents in one step.

Each save writes its arrays to a new subfolder and then renames a manifest that points there. So
whenever a save is killed, the manifest describes whole arrays.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxroll._io import files, paths, processes, stores
from jaxroll.checkpoint import _hosts

FORMAT = 1
MANIFEST = "jaxroll-checkpoint.json"
_TEMPORARY = MANIFEST + files.TEMPORARY_SUFFIX
ARRAYS = re.compile(r"jaxroll-arrays-(\d+)")
_FIELDS = {"folder": str, "files": dict, "states": dict, "arrays": dict, "notes": dict}
_MAX_BYTES = 256 * 2**20
_MAX_DEPTH = 100
_NESTED = (dict, list, tuple)


def locate(path: str | os.PathLike[str]) -> Path:
    """Returns the absolute path, which Orbax needs."""
    return stores.at(paths.locate(path)).absolute()


def exists(path: Path) -> bool:
    """Tells whether a save to `path` has ever finished, as this host sees it."""
    with stores.at(path).accessing():
        return (path / MANIFEST).exists() and _load(path).get("folder") is not None


def read(path: Path) -> dict[str, Any]:
    """Returns the manifest, as this host sees it."""
    manifest = current(path)
    if manifest.get("folder") is None:
        shared = " With several processes, storage must be shared." * (jax.process_count() > 1)
        raise FileNotFoundError(
            f"There is no checkpoint at {path}: no save to it has finished.{shared}"
        )
    for field, kind in _FIELDS.items():
        if not isinstance(manifest.get(field), kind):
            raise damaged(path, f"{MANIFEST} has no valid {field!r}")
    if not ARRAYS.fullmatch(manifest["folder"]):
        raise damaged(path, f"{MANIFEST} has no valid 'folder'")
    return manifest


def verify(path: Path, manifest: dict[str, Any]) -> None:
    """Checks that the files are as they were written. Orbax does not notice flipped bits."""
    listed = {path / manifest["folder"] / name: saved for name, saved in manifest["files"].items()}
    processes.from_first(lambda: _verify(path, listed))
    with processes.together():
        if not processes.is_first():
            _hosts.wait_to_see(path, lambda: all(file.is_file() for file in listed))
            _verify(path, listed)


def damaged(path: Path, cause: str) -> ValueError:
    """Returns the error for a checkpoint that cannot be read."""
    return ValueError(f"The checkpoint at {path} is damaged: {cause}.")


@contextlib.contextmanager
def replacing(path: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yields a folder for arrays. If the block ends well, they and `manifest` take over."""
    with contextlib.ExitStack() as stack:
        marker = path / processes.from_first(lambda: _begin(path, stack))
        with processes.together():
            _hosts.wait_to_see(path, marker.exists)
        yield marker.parent
        processes.from_first(lambda: _commit(path, marker, manifest))


def _begin(path: Path, stack: contextlib.ExitStack) -> str:
    """Makes the folder for a save. Returns a file in it that only shared storage can show."""
    current(path)
    stack.enter_context(_locked(path))
    if not (path / MANIFEST).exists():
        _store(path, {"folder": None})  # marks the folder as ours, in case this save is killed
    saved = _load(path).get("folder")
    # No name is used twice: Orbax's threads may still be writing the arrays of a failed save.
    used = filter(None, map(ARRAYS.fullmatch, [str(saved), *(x.name for x in path.iterdir())]))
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
        if _load(folder.parent).get("folder") != folder.name:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)


def _delete_old_arrays(path: Path, *, keep: str | None) -> None:
    """Deletes the arrays of replaced and of unfinished saves. What is in use stays until later."""
    for entry in path.iterdir():
        if ARRAYS.fullmatch(entry.name) and entry.name != keep:
            shutil.rmtree(entry, ignore_errors=True)


def _verify(path: Path, listed: dict[Path, Any]) -> None:
    for file, saved in listed.items():
        if not file.is_file():
            raise damaged(path, f"{file} is missing")
        if file.stat().st_size != saved["bytes"]:
            raise damaged(path, f"{file} has {file.stat().st_size} bytes, not {saved['bytes']}")
        if saved["crc32"] is not None and _checksum(file) not in (None, saved["crc32"]):
            raise damaged(path, f"{file} fails its checksum")


def current(path: Path) -> dict[str, Any]:
    """Returns the manifest, or nothing for a new or empty folder."""
    with stores.at(path).accessing():
        if (path / MANIFEST).exists():
            return _load(path)
        _refuse_foreign(path)
    return {}


def _refuse_foreign(path: Path) -> None:
    if path.is_file() or (path.is_dir() and any(x.name != _TEMPORARY for x in path.iterdir())):
        inner = path / "checkpoint"
        hint = f" Did you mean {inner}?" if (inner / MANIFEST).is_file() else ""
        raise ValueError(f"{path} is not a jaxroll checkpoint: it has no {MANIFEST}.{hint}")


def _load(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    if not file.is_file():
        raise damaged(path, f"{MANIFEST} is not a file")
    _check_size(file, stores.at(file).size())
    data = stores.at(file).read()
    try:
        manifest = json.loads(data)
    except ValueError as error:
        raise damaged(path, f"{MANIFEST} is not JSON ({error})") from None
    except RecursionError:
        raise _too_deep(file) from None
    _check_depth(file, manifest)
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if not isinstance(version, int) or version < 1:
        raise damaged(path, f"{MANIFEST} has no format number")
    if version > FORMAT:
        raise ValueError(
            f"The checkpoint at {path} has format {version}, and this jaxroll reads up to format "
            f"{FORMAT}. Upgrade jaxroll."
        )
    if manifest.get("crc32") != _fields_checksum(manifest):
        raise damaged(path, f"{MANIFEST} fails its checksum")
    return manifest


def _check_size(file: Path, size: int) -> None:
    if size > _MAX_BYTES:
        raise ValueError(f"{file} takes {size:,} bytes, and a manifest's limit is {_MAX_BYTES:,}.")


def _check_depth(file: Path, manifest: Any) -> None:
    level = [manifest]
    for _ in range(_MAX_DEPTH):
        groups = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, _NESTED))
        level = [x for group in groups for x in group]
    if level:
        raise _too_deep(file)


def _too_deep(file: Path) -> ValueError:
    return ValueError(f"{file} is nested deeper than a manifest's limit of {_MAX_DEPTH} levels.")


def _fields_checksum(manifest: dict[str, Any]) -> int:
    """A checksum of the other fields' values, however their text is laid out."""
    fields = {name: value for name, value in manifest.items() if name != "crc32"}
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def encode(path: Path, manifest: dict[str, Any]) -> bytes:
    """Returns the bytes of a manifest, with its format and checksum."""
    _check_depth(path / MANIFEST, manifest)
    manifest = json.loads(json.dumps({"format": FORMAT, **manifest}))  # as `_load` will see it
    manifest["crc32"] = _fields_checksum(manifest)
    data = json.dumps(manifest).encode() + b"\n"
    _check_size(path / MANIFEST, len(data))
    return data


def _store(path: Path, manifest: dict[str, Any]) -> None:
    data = encode(path, manifest)
    with files.replacing(path / MANIFEST) as temporary:
        temporary.write_bytes(data)


def _sync_and_describe(folder: Path) -> dict[str, Any]:
    """Forces everything in a folder onto the disk, and describes each file."""
    entries = sorted(folder.rglob("*"))
    for entry in (*entries, folder):
        files.sync(entry)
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


def _locked(path: Path) -> contextlib.ExitStack:
    """Makes the folder, and keeps out a second save, which would delete this one's arrays."""
    path.mkdir(parents=True, exist_ok=True)
    return files.lock(path, busy=FileExistsError(f"Another save to {path} is in progress."))
