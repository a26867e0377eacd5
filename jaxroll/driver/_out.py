"""A run's `out` folder on a disk: its lock, and moving an earlier run aside."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from jaxroll._core import files
from jaxroll.logs import _labels, _results

CHECKPOINT = "checkpoint"
LOCK = ".lock"
PICTURE = "learning_curve.png"
_PER_MONITOR = re.compile(r"(\d+\.)?monitor\.csv(\.set-aside)?|events\.out\.tfevents\..*")
_PER_RUN = re.compile(rf"progress\.(csv|jsonl)(\.set-aside)?|{PICTURE}|{_labels.FILE}")


class Out:
    """Where a run keeps its logs. With `path` None, this process writes none.

    A disk needs only `take`. The other methods are for a bucket, which has a subclass.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path  # as the user knows it
        self.folder = path  # where the logs are written

    def refuse_rows_after(self, start: int) -> None:
        """Raises, ahead of `take`, if the logs are of a run that this one does not continue."""

    def take(self, stack: contextlib.ExitStack, *, overwrite: bool, saving: bool) -> None:
        """Makes the folder this run's own until `stack` closes."""
        if (out := self.path) is None:
            return
        out.mkdir(parents=True, exist_ok=True)
        busy = FileExistsError(
            f"{out} is in use by another run. Wait for that one to end, or use another folder."
        )
        warning = f"Cannot lock {out} against a second run"
        stack.enter_context(files.lock(out / LOCK, busy=busy, warning=warning))
        if overwrite:
            _move_aside(out)

    def guard(self) -> None:
        """Raises if another job has taken the run over."""

    def is_behind(self) -> bool:
        """Tells whether it is time to `publish`."""
        return False

    def publish(self) -> None:
        """Brings the logs at `path` up to date."""


def logs_among(names: Iterable[str]) -> list[str]:
    """Picks, from the relative names of files, those that a run writes beside its checkpoint."""
    split = [name.rpartition("/") for name in names]
    other_runs = {folder for folder, _, file in split if file == LOCK or _PER_RUN.fullmatch(file)}

    def is_log(folder: str, file: str) -> bool:
        if not folder:
            return bool(_PER_RUN.fullmatch(file) or _PER_MONITOR.fullmatch(file))
        is_own = "/" not in folder and not folder.endswith(_results.SET_ASIDE)
        return is_own and folder not in other_runs and bool(_PER_MONITOR.fullmatch(file))

    return ["".join(parts) for parts in split if is_log(parts[0], parts[2])]


def local_logs(out: Path) -> list[str]:
    """Returns `logs_among` the files of a folder on a disk."""
    found = itertools.chain(out.glob("*"), out.glob("*/*"))
    return logs_among(x.relative_to(out).as_posix() for x in found if x.is_file())


def choose_aside(out: Path, names: Iterable[str]) -> Path:
    """Returns a new folder for an earlier run, given what `out` holds, and tells the user of it."""
    used = {name.partition("/")[0] for name in names}
    free = (name for i in itertools.count(1) if (name := f"{i}{_results.SET_ASIDE}") not in used)
    print(f"Moving the earlier run to {(aside := out / next(free))}", file=sys.stderr)
    return aside


def earlier_logs(out: Path | None, start: int) -> FileExistsError:
    """Returns the error for logs that a run would be appended to, and does not continue."""
    beyond = f", beyond update {start}" if start else ""
    return FileExistsError(
        f"{out} holds the logs of an earlier run{beyond}. Use another folder, or pass "
        "overwrite=True to move that run aside."
    )


def _move_aside(out: Path) -> None:
    # The checkpoint goes first, so that a kill never leaves one without its logs.
    if names := [CHECKPOINT] * (out / CHECKPOINT).exists() + local_logs(out):
        aside = choose_aside(out, (x.name for x in out.iterdir()))
        for name in names:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).rename(aside / name)
