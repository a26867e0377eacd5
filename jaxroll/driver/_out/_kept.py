"""The checkpoints beside a run's latest: `out/checkpoint-N` and `out/best`.

Their notes mark them as a run's. Whatever else has such a name is the user's, and is left alone.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxroll._io import processes, stores
from jaxroll.checkpoint import _manifest
from jaxroll.driver._out._best import Best
from jaxroll.driver._out._folder import CHECKPOINT, Folder, choose_aside
from jaxroll.driver._schedule import Schedule

BEST = "best"
_NUMBERED = re.compile(r"checkpoint-(0|[1-9][0-9]*)")

# By name, the notes of a run's checkpoint. None if none is whole there, and {} for the user's.
Found = dict[str, dict[str, Any] | None]


class Kept:
    """Adds and deletes them. Only the first process acts, and its errors are raised in all.

    Attributes:
        out: The run's folder.
        is_wanted: Whether `keep` or `keep_best` asks for any. If not, nothing is done.
    """

    def __init__(self, out: Path, key: Any, schedule: Schedule, best: Best | None) -> None:
        self.out = out
        self.is_wanted = best is not None or schedule.keep > 1
        self._key = key
        self._schedule = schedule
        self._best = best

    def check(self, done: int, subfolders: list[str], *, resuming: bool, overwrite: bool) -> None:
        """Raises if the run would replace the user's files, or mix its own with another run's."""
        if not self.is_wanted or not processes.is_first():
            return
        if self._best and f"{BEST}/" in subfolders:
            raise ValueError(f"A monitor logs to {BEST!r}, as keep_best would. Rename the monitor.")
        found = find(self.out)
        needed = [BEST] if self._best else []
        if self._schedule.keep > 1:
            needed += [name for number, name in _numbered(found).items() if number >= done]
        for name, notes in found.items():
            if notes == {} and name in needed:
                raise _in_the_way(self.out / name)
            if not notes or overwrite or _last_update(notes) == 0:
                continue
            if notes["key"] != self._key or not (resuming or _last_update(notes) <= done):
                raise FileExistsError(
                    f"{self.out / name} is from an earlier run. Pass overwrite=True to move that "
                    "run aside, or use another folder."
                )

    def catch_up(self, folder: Folder, *, resuming: bool, afresh: bool) -> None:
        """Continues the best or sets it aside, and finishes what a kill broke off.

        The scores to beat come from `out/best` itself, which may be ahead of the checkpoint.
        `afresh` says that the run starts at update 0 with a new state.
        """
        if self._best is not None:
            notes = processes.from_first(lambda: find(self.out, [BEST])[BEST])
            if notes and (afresh or notes["key"] != self._key or not self._best.go_on_from(notes)):
                processes.from_first(lambda: self._set_best_aside(folder, notes, afresh=afresh))
        if self.is_wanted:
            processes.from_first(lambda: self._finish(folder, resuming=resuming))

    def _set_best_aside(self, folder: Folder, notes: dict[str, Any], *, afresh: bool) -> None:
        # As with `out/checkpoint`, a new run may replace an untrained state.
        if not afresh or _last_update(notes) > 0:
            aside = choose_aside(self.out, (x.name for x in self.out.iterdir()), BEST)
            folder.copy(self.out / BEST, aside / BEST, notes)
        folder.delete(self.out / BEST)

    def _finish(self, folder: Folder, *, resuming: bool) -> None:
        for name, notes in find(self.out).items():
            if notes is None:
                folder.delete(self.out / name)
        if resuming:
            self.add(_manifest.read(self.out / CHECKPOINT)["notes"], folder, is_new=False)

    def add(self, notes: dict[str, Any], folder: Folder, *, is_new: bool = True) -> None:
        """Copies the latest checkpoint, which has these notes, and deletes those now too old."""
        done = notes["num_updates"]
        if not self._schedule.keeps(done):
            return
        path = self.out / _name_at(done)
        notes = notes | {"kept": True}
        before = _notes(path)
        if before == {}:
            raise _in_the_way(path)
        if is_new or before != notes:
            folder.copy(self.out / CHECKPOINT, path, notes)
        names = [x.name for x in self.out.iterdir()]
        if len(names) > self._schedule.keep:  # This spares keep="all" from reading every manifest.
            found = find(self.out, names)
            kept = [x for number, x in _numbered(found).items() if found[x] and number <= done]
            for name in kept[: -self._schedule.keep]:
                folder.delete(self.out / name)


def find(out: Path, names: Iterable[str] | None = None) -> Found:
    """Looks at what has one of these names in `out`. `names` may be a listing of it."""
    out = stores.at(out).absolute()
    names = (x.name for x in out.iterdir()) if names is None else names
    tops = sorted({name.partition("/")[0] for name in names})
    return {x: _notes(out / x) for x in tops if x == BEST or _NUMBERED.fullmatch(x)}


def _notes(path: Path) -> dict[str, Any] | None:
    if stores.at(path).absolute() != path or path.is_file():  # A link leads to another's files.
        return {}
    if not (path / _manifest.MANIFEST).exists():
        names = [x.name for x in path.iterdir()] if path.is_dir() else []
        is_ours = (x.startswith(_manifest.MANIFEST) or _manifest.ARRAYS.fullmatch(x) for x in names)
        return None if all(is_ours) else {}
    try:
        manifest = _manifest.load(path)
    except ValueError:
        return {}
    if manifest.get("folder") is None:
        return None
    notes = manifest.get("notes", {})
    if path.name == BEST:
        return notes if "best" in notes else {}
    return notes if "kept" in notes and path.name == _name_at(notes["num_updates"]) else {}


def _name_at(done: int) -> str:
    return f"{CHECKPOINT}-{done}"


def _numbered(found: Found) -> dict[int, str]:
    """Returns the names other than `best`, by their rising number of updates."""
    matches = filter(None, map(_NUMBERED.fullmatch, found))
    return dict(sorted((int(match[1]), match[0]) for match in matches))


def _last_update(notes: dict[str, Any]) -> int:
    """Returns a checkpoint's number of updates. In a best, each run has its own."""
    return int(np.max(notes["num_updates"]))


def _in_the_way(path: Path) -> FileExistsError:
    """Returns the error for something of the user's that has the name of a checkpoint to keep."""
    return FileExistsError(
        f"{path} is in the way of a checkpoint that this run keeps, and driver.run did not put it "
        "there, or it is damaged. Move it away, or use another folder."
    )
