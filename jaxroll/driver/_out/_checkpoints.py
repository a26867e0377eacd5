"""A run's one checkpoint: its state, with its key and how far it and its logs had got."""

import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import chex
import jax

from jaxroll import checkpoint
from jaxroll._core import statics
from jaxroll._core.trees import is_key
from jaxroll._io import processes, stores
from jaxroll.checkpoint import _api, _background, _manifest
from jaxroll.driver import _inputs
from jaxroll.driver._out._folder import CHECKPOINT, Folder
from jaxroll.driver._out._logs import Position
from jaxroll.driver._schedule import Schedule


class Notes(NamedTuple):
    """What the manifest says of a run. These names are stored."""

    num_updates: int
    logs: Position
    missed_evaluation: dict[str, Any] | None = None
    uses_pool: bool = False
    identity: dict[str, Any] | None = None
    diverged: Sequence[Sequence[Any]] = ()


class Checkpoints:
    """Reads and replaces `out/checkpoint`."""

    def __init__(self, out: Path, key: chex.PRNGKey, schedule: Schedule, *, resume: bool) -> None:
        self._path = _manifest.locate(out / CHECKPOINT)
        self._key = _inputs.on_host(jax.random.key_data(key) if is_key(key) else key).tolist()
        self._schedule = schedule
        self._resume = resume
        self._saved_at = time.monotonic()

    def read(self) -> Notes | None:
        """Returns the notes if the run resumes. Raises if it would replace another run's."""
        # One process reads, since another's view may be a save behind.
        stored = processes.from_first(self._read)
        if stored is None:
            return None
        return Notes(**{name: stored[name] for name in Notes._fields if name in stored})

    def _read(self) -> dict[str, Any] | None:
        if not _manifest.exists(self._path):
            return None
        stored = _manifest.read(self._path)["notes"]
        if self._resume:
            self._check_is_own(stored)
            return stored
        # Without `resume`, a run may replace only an untrained state, or its own past.
        if stored.get("num_updates") == 0:
            return None
        if self._schedule.start > 0:
            self._check_is_own(stored)
            if stored["num_updates"] <= self._schedule.start:
                return None
        beyond = f", beyond update {self._schedule.start}" if self._schedule.start else ""
        raise FileExistsError(
            f"{self._path.parent} holds the checkpoint of an earlier run{beyond}. Pass resume=True "
            "to continue it, or overwrite=True to move it aside, or use another folder."
        )

    def _check_is_own(self, stored: dict[str, Any]) -> None:
        if not {"key", "num_updates", "logs"} <= stored.keys():
            raise ValueError(f"{self._path} was not saved by driver.run, so it cannot be resumed.")
        if stored["key"] != self._key:
            raise ValueError(
                f"The run at {self._path} was started with another key. Resume it with the same "
                "seed, or use another folder."
            )

    def restore(self, state: Any) -> Any:
        """Returns the saved state, after freeing the arrays of `state` to make room for it."""
        for leaf in jax.tree.leaves(state):
            leaf.delete()  # Its shape, dtype and sharding stay.
        saved = checkpoint.restore(self._path, state)
        # What is frozen was compiled into the update, and so stays as it is now.
        return jax.tree.map(
            lambda x, y: x if statics.is_static(x) else y, state, saved, is_leaf=statics.is_static
        )

    def is_due(self, done: int, writer: _background.Writer) -> bool:
        """Tells whether `checkpoint_every` has passed."""
        every = self._schedule.checkpoint_every
        if isinstance(every, timedelta):
            return time.monotonic() - self._saved_at >= every.total_seconds() and not writer.busy
        return every is not None and done % every == 0

    def save(
        self, state: Any, notes: Notes, folder: Folder, writer: _background.Writer | None
    ) -> None:
        """Replaces the checkpoint, in the writer's thread if that pays and there is the memory."""
        defaults = Notes._field_defaults
        stored = {k: x for k, x in notes._asdict().items() if k not in defaults or x != defaults[k]}
        stored["key"] = self._key
        size = sum(x.nbytes for x in jax.tree.leaves(state))
        is_quick = size < stores.at(self._path).quick_bytes
        # `is_possible` asks all processes, so the tests before it must come out the same in all.
        if writer is None or is_quick or not _background.is_possible(state):
            writer = None
        # The logs go up first, so that they are never behind the checkpoint.
        _api.save_with_notes(
            self._path, state, stored, before=folder.upload, guard=folder.guard, writer=writer
        )
        self._saved_at = time.monotonic()
