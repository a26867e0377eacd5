"""A run's folder: which of its files are the run's, and what a disk and a bucket each provide."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxroll.logs import _description, _labels
from jaxroll.logs._read._results import SET_ASIDE

CHECKPOINT = "checkpoint"
PICTURE = "learning_curve.png"
_PER_MONITOR = re.compile(r"(\d+\.)?monitor\.csv(\.set-aside)?")
_PER_RUN = re.compile(
    rf"progress\.(csv|jsonl)(\.set-aside)?|{PICTURE}|{_labels.FILE}|{_description.FILE}"
    r"|(run_\d+/|mean(_[^/]*)?/)?events\.out\.tfevents\.[^/]*"
)


class Folder:
    """Where a run keeps its logs. This base class, with no path, is for a process that has none.

    Attributes:
        path: The folder as the user knows it.
        local: The folder on a disk where the logs are written.
    """

    def __init__(self, path: Path | None, subfolders: list[str]) -> None:
        self.path = path
        self.local = path
        self._subfolders = subfolders  # of the monitors, each with a slash

    def lock(self, stack: contextlib.ExitStack) -> None:
        """Keeps other runs out until `stack` closes, where there are locks."""

    def check_logs(self, start: int, labels: _labels.Labels, *, resuming: bool) -> None:
        """Raises if the logs are another run's, before `take_over` stops that run in a bucket.

        On a disk, the lock protects it, and `Logs` checks once the files are open.
        """

    def take_over(self, stack: contextlib.ExitStack, *, overwrite: bool, saving: bool) -> None:
        """Makes the folder this run's own. With `overwrite`, moves an earlier run aside."""

    def guard(self) -> None:
        """Raises if another job has taken the run over."""

    def copy(self, source: Path, target: Path, notes: dict[str, Any]) -> None:
        """Replaces a checkpoint with another and these notes, without writing the arrays again."""

    def delete(self, path: Path) -> None:
        """Deletes a checkpoint, so that no part of it ever passes for the whole."""

    def upload_is_due(self) -> bool:
        """Tells whether it is time to `upload`."""
        return False

    def upload(self) -> None:
        """Brings the logs at `path` up to date with those in `local`."""

    def _logs_among(self, names: Iterable[str]) -> list[str]:
        """Picks, from the relative names of files, those that this run may write as logs."""

        def is_log(name: str) -> bool:
            folder, slash, file = name.rpartition("/")
            is_own = folder + slash in ("", *self._subfolders)
            return bool(_PER_RUN.fullmatch(name) or (is_own and _PER_MONITOR.fullmatch(file)))

        return list(filter(is_log, names))

    def _logs_in(self, folder: Path) -> list[str]:
        found = itertools.chain(folder.glob("*"), folder.glob("*/*"))
        return self._logs_among(x.relative_to(folder).as_posix() for x in found if x.is_file())


def choose_aside(out: Path, names: Iterable[str], what: str = "run") -> Path:
    """Returns a new folder for an earlier run, given what `out` holds, and tells the user of it."""
    used = {name.partition("/")[0] for name in names}
    candidates = (f"{i}{SET_ASIDE}" for i in itertools.count(1))
    aside = out / next(name for name in candidates if name not in used)
    print(f"Moving the earlier {what} to {aside}", file=sys.stderr)
    return aside


def earlier_logs(out: Path | None, start: int) -> FileExistsError:
    """Returns the error for logs that a run would be appended to, and does not continue."""
    beyond = f", beyond update {start}" if start else ""
    return FileExistsError(
        f"{out} holds the logs of an earlier run{beyond}. Use another folder, or pass "
        "overwrite=True to move that run aside."
    )


def refuse_other_labels(out: Path | None, saved: _labels.Labels, labels: _labels.Labels) -> None:
    """Raises unless a run is continued with the labels that it has."""
    if saved != labels:
        raise ValueError(
            f"The run in {out} has the labels {saved!r:.200}, not {labels!r:.200}. "
            "Pass the same labels to continue it."
        )
