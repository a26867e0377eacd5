"""A checkpoint's manifest, which describes its arrays and names the folder that holds them."""

import json
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxroll._io import files, paths, stores

FORMAT = 1
MANIFEST = "jaxroll-checkpoint.json"
_TEMPORARY = MANIFEST + files.TEMPORARY_SUFFIX
ARRAYS = re.compile(r"jaxroll-arrays-(\d+)")
_FIELDS = {"folder": str, "files": dict, "states": dict, "arrays": dict, "notes": dict}
_MAX_BYTES = 256 * 2**20
_MAX_DEPTH = 100
_NESTED = (dict, list, tuple)

Guard = Callable[[], None]  # Raises if this job may no longer write.


def locate(path: str | os.PathLike[str]) -> Path:
    """Returns the absolute path, which Orbax needs."""
    return stores.at(paths.locate(path)).absolute()


def exists(path: Path) -> bool:
    """Tells whether a save to `path` has ever finished, as this host sees it."""
    return (path / MANIFEST).exists() and load(path).get("folder") is not None


def read(path: Path) -> dict[str, Any]:
    """Returns the manifest, as this host sees it."""
    manifest = current(path)
    if manifest.get("folder") is None:
        shared = (
            " With several processes, storage must be shared." if jax.process_count() > 1 else ""
        )
        raise FileNotFoundError(
            f"There is no checkpoint at {path}: no save to it has finished.{shared}"
        )
    for field, kind in _FIELDS.items():
        if not isinstance(manifest.get(field), kind):
            raise damaged(path, f"{MANIFEST} has no valid {field!r}")
    if not ARRAYS.fullmatch(manifest["folder"]):
        raise damaged(path, f"{MANIFEST} has no valid 'folder'")
    return manifest


def damaged(path: Path, cause: str) -> ValueError:
    """Returns the error for a checkpoint that cannot be read."""
    return ValueError(f"The checkpoint at {path} is damaged: {cause}.")


def current(path: Path) -> dict[str, Any]:
    """Returns the manifest, or nothing for a new or empty folder."""
    if (path / MANIFEST).exists():
        return load(path)
    _refuse_foreign(path)
    return {}


def _refuse_foreign(path: Path) -> None:
    if path.is_file() or (path.is_dir() and any(x.name != _TEMPORARY for x in path.iterdir())):
        inner = (path / name for name in ("checkpoint", "best"))
        meant = " or ".join(str(x) for x in inner if (x / MANIFEST).is_file())
        hint = f" It looks like a run's folder. Did you mean {meant}?" if meant else ""
        raise ValueError(f"{path} is not a jaxroll checkpoint: it has no {MANIFEST}.{hint}")


def load(path: Path) -> dict[str, Any]:
    """Returns the manifest in a folder that has one, after checking its format and checksum."""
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
