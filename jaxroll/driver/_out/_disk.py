"""A run's `out` folder on a disk: its lock, and moving an earlier run aside."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from jaxroll._io import files
from jaxroll.checkpoint import _manifest
from jaxroll.logs import _labels
from jaxroll.logs._read import _results

CHECKPOINT = "checkpoint"
PICTURE = "learning_curve.png"
_PER_MONITOR = re.compile(r"(\d+\.)?monitor\.csv(\.set-aside)?")
_PER_RUN = re.compile(
    rf"progress\.(csv|jsonl)(\.set-aside)?|{PICTURE}|{_labels.FILE}"
    r"|(run_\d+/)?events\.out\.tfevents\.[^/]*"
)


class Out:
    """Where a run keeps its logs. With `path` None, this process writes none.

    The methods that do nothing here are for a bucket, which has a subclass.
    """

    def __init__(self, path: Path | None, subfolders: list[str]) -> None:
        self.path = path  # as the user knows it
        self.folder = path  # where the logs are written
        self._subfolders = subfolders  # of the monitors, each with a slash

    def lock(self, stack: contextlib.ExitStack) -> None:
        """Keeps other runs out until `stack` closes."""
        if (out := self.path) is None:
            return
        out.mkdir(parents=True, exist_ok=True)
        busy = FileExistsError(
            f"{out} is in use by another run. Wait for that one to end, or use another folder."
        )
        warning = f"Cannot lock {out} against a second run"
        stack.enter_context(files.lock(out / _labels.LOCK, busy=busy, warning=warning))

    def check_logs(self, start: int, labels: _labels.Labels, *, resuming: bool) -> None:
        """Raises, ahead of `take`, if the logs are of a run that this one does not continue."""

    def take(self, stack: contextlib.ExitStack, *, overwrite: bool, saving: bool) -> None:
        """Makes the folder this run's own."""
        if (out := self.path) is None or not overwrite:
            return
        # The checkpoint goes first, so that a kill never leaves one without its logs.
        is_saved = (out / CHECKPOINT / _manifest.MANIFEST).exists()
        if names := [CHECKPOINT] * is_saved + self._local_logs(out):
            aside = choose_aside(out, (x.name for x in out.iterdir()))
            for name in names:
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                (out / name).rename(aside / name)

    def guard(self) -> None:
        """Raises if another job has taken the run over."""

    def is_behind(self) -> bool:
        """Tells whether it is time to `publish`."""
        return False

    def publish(self) -> None:
        """Brings the logs at `path` up to date."""

    def _logs_among(self, names: Iterable[str]) -> list[str]:
        """Picks, from the relative names of files, those that this run may write as logs."""

        def is_log(name: str) -> bool:
            folder, slash, file = name.rpartition("/")
            is_own = folder + slash in ("", *self._subfolders)
            return bool(_PER_RUN.fullmatch(name) or (is_own and _PER_MONITOR.fullmatch(file)))

        return list(filter(is_log, names))

    def _local_logs(self, folder: Path) -> list[str]:
        found = itertools.chain(folder.glob("*"), folder.glob("*/*"))
        return self._logs_among(x.relative_to(folder).as_posix() for x in found if x.is_file())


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


def refuse_other_labels(out: Path | None, saved: _labels.Labels, labels: _labels.Labels) -> None:
    """Raises unless a run is continued with the labels that it has."""
    if saved != labels:
        raise ValueError(
            f"The run in {out} has the labels {saved!r:.200}, not {labels!r:.200}. "
            "Pass the same labels to continue it."
        )
