"""A run's folder on a disk, which is locked against other runs."""

import contextlib
from pathlib import Path
from typing import Any

from jaxroll._io import files
from jaxroll.checkpoint import _disk, _manifest
from jaxroll.driver._out import _kept
from jaxroll.driver._out._folder import CHECKPOINT, Folder, choose_aside
from jaxroll.logs import _labels


class DiskFolder(Folder):
    """Writes the logs in place."""

    path: Path

    def lock(self, stack: contextlib.ExitStack) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise NotADirectoryError(
                f"{self.path} cannot be made a folder: a file is in the way."
            ) from None
        busy = FileExistsError(
            f"{self.path} is in use by another run. Wait for that one to end, or use another "
            "folder."
        )
        warning = f"Cannot lock {self.path} against a second run"
        stack.enter_context(files.lock(self.path / _labels.LOCK, busy=busy, warning=warning))

    def take_over(self, stack: contextlib.ExitStack, *, overwrite: bool, saving: bool) -> None:
        kept = [name for name, notes in _kept.find(self.path).items() if notes]
        if not overwrite:
            is_saved = saving and _manifest.exists(self.path / CHECKPOINT)
            for name in [*kept, CHECKPOINT] if is_saved else kept:
                _disk.tidy(self.path / name)
            return
        names = kept + self._logs_in(self.path)
        if (self.path / CHECKPOINT / _manifest.MANIFEST).exists():
            names.insert(0, CHECKPOINT)  # first, so that a kill never leaves it without its logs
        if names:
            aside = choose_aside(self.path, (x.name for x in self.path.iterdir()))
            for name in names:
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).rename(aside / name)

    def copy(self, source: Path, target: Path, notes: dict[str, Any]) -> None:
        _disk.copy(source, target, notes)

    def delete(self, path: Path) -> None:
        _disk.delete(path)
