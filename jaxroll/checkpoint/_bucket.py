"""Replacing a checkpoint in a bucket, where no lock can keep a second save out.

A save first writes the name of its arrays' folder into the manifest, as `saving`. That displaces
any save in progress: one whose name is no longer there can never finish. So whatever arrays were
listed before such a claim, other than the manifest's own, are safe to delete.
"""

import contextlib
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxroll._io import buckets, processes
from jaxroll.checkpoint import _manifest


@contextlib.contextmanager
def replacing(path: Path, manifest: dict[str, Any], guard: _manifest.Guard) -> Iterator[Path]:
    """Yields a folder for arrays. If the block ends well, they and `manifest` take over."""
    folder = path / processes.from_first(lambda: claim(path, guard, recheck=True))
    yield folder
    processes.from_first(lambda: _commit(folder, manifest))


def copy(source: Path, path: Path, notes: dict[str, Any], guard: _manifest.Guard) -> None:
    """Replaces a checkpoint with another that gets these notes. The storage moves the bytes."""
    manifest = _manifest.read(source)
    _verify(source, manifest)
    arrays = source / manifest["folder"]
    found = buckets.objects(arrays)
    folder = path / claim(path, guard)
    try:
        buckets.for_each(
            lambda x: buckets.copy(arrays / x, found[x]["generation"], folder / x), found
        )
        guard()
    except OSError:
        _delete(folder / name for name in found)  # No later save may come here to do it.
        guard()  # A newer job may have deleted the source.
        raise
    same = {name: x for name, x in manifest.items() if name not in ("folder", "saving")}
    _commit(folder, same | {"notes": notes})


def delete(path: Path, guard: _manifest.Guard) -> None:
    """Deletes a checkpoint, which is first marked as unfinished. Other objects there stay."""
    claim(path, guard, clear=True)
    left = buckets.objects(path)
    guard()
    if left.keys() == {_manifest.MANIFEST}:
        buckets.delete(path / _manifest.MANIFEST, left[_manifest.MANIFEST]["generation"])


def claim(path: Path, guard: _manifest.Guard, *, clear: bool = False, recheck: bool = False) -> str:
    """Displaces any save in progress, and returns the name of a folder for the next.

    With `clear`, the checkpoint is deleted. With `recheck`, the first claim of a folder asks
    `guard` again: a job that took over meanwhile found no manifest there, so displaced nothing.
    """
    buckets.refuse_zonal(path)
    name = f"jaxroll-arrays-{secrets.randbits(60)}"
    old = buckets.objects(path)
    before: dict[str, Any] = {}

    def claimed() -> bytes:
        nonlocal before
        guard()
        before = {"folder": None} | ({} if clear else _manifest.current(path))
        return _manifest.encode(path, before | {"saving": name})

    buckets.replace(path / _manifest.MANIFEST, claimed)
    if recheck and _manifest.MANIFEST not in old:
        guard()
    leftovers = (x for x in old if _manifest.ARRAYS.fullmatch(x.partition("/")[0]))
    _delete(path / x for x in leftovers if x.partition("/")[0] != before["folder"])
    return name


def verify(path: Path, manifest: dict[str, Any]) -> None:
    """Compares the manifest's files with the sizes and checksums that the storage keeps."""
    processes.from_first(lambda: _verify(path, manifest))


def _verify(path: Path, manifest: dict[str, Any]) -> None:
    folder = path / manifest["folder"]
    found = _describe(folder)
    for name, saved in manifest["files"].items():
        if name not in found:
            raise _manifest.damaged(path, f"{folder / name} is missing")
        if any(saved.get(key, x) != x for key, x in found[name].items() if x is not None):
            raise _manifest.damaged(path, f"{folder / name} fails its checksum")


def _commit(folder: Path, manifest: dict[str, Any]) -> None:
    path = folder.parent
    files = _describe(folder)
    replaced = None

    def committed() -> bytes | None:
        nonlocal replaced
        now = _manifest.current(path)
        if now.get("folder") == folder.name:  # The write went through, and its answer was lost.
            return None
        if now.get("saving") != folder.name:
            _delete(folder / name for name in files)
            raise FileExistsError(f"Another save to {path} has begun, and replaces this one.")
        replaced = now["folder"]
        return _manifest.encode(path, {"folder": folder.name, **manifest, "files": files})

    buckets.replace(path / _manifest.MANIFEST, committed)
    if replaced is not None:
        with contextlib.suppress(OSError):
            _delete(path / replaced / name for name in buckets.objects(path / replaced))


def _describe(folder: Path) -> dict[str, dict[str, Any]]:
    return {
        name: {"bytes": int(x["size"]), "crc32": None, "crc32c": x.get("crc32c")}
        for name, x in buckets.objects(folder).items()
    }


def _delete(files: Iterable[Path]) -> None:
    with contextlib.suppress(OSError):  # The next save tries again.
        buckets.for_each(buckets.delete, files)
