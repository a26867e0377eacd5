"""A run's checkpoints: its state, with its key and how far it and its logs had got."""

import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from jaxroll import checkpoint
from jaxroll._core import statics, trees
from jaxroll._core.trees import is_key
from jaxroll._io import processes, stores
from jaxroll.checkpoint import _api, _background, _manifest
from jaxroll.driver import _inputs, _snapshot
from jaxroll.driver._out import _kept
from jaxroll.driver._out._best import Best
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
    """Reads and replaces `out/checkpoint`, and those that `keep` and `keep_best` ask for.

    A state is written once, and copied to its other places in the order best, latest, kept. So a
    kill never leaves the best behind the latest, and `Kept.catch_up` makes a copy that is missing.
    """

    def __init__(
        self, out: Path, key: chex.PRNGKey, schedule: Schedule, best: Best | None, *, resume: bool
    ) -> None:
        self._best = best
        self._written: dict[int | None, Path] = {}  # the last state's place, by its updates
        self._path = _manifest.locate(out / CHECKPOINT)
        self._key = _inputs.on_host(jax.random.key_data(key) if is_key(key) else key).tolist()
        self.kept = _kept.Kept(_manifest.locate(out), self._key, schedule, best)
        self._schedule = schedule
        self._resume = resume
        self._saved_at = time.monotonic()

    def read(self) -> Notes | None:
        """Returns the notes if the run resumes. Raises if it would replace another run's."""
        # One process reads, since another's view may be a save behind.
        stored = processes.from_first(self._read)
        if stored is None:
            return None
        if stored["num_updates"] > self._schedule.num_updates:
            raise ValueError(
                f"The run in {self._path.parent} has done {stored['num_updates']} updates; "
                f"num_updates is {self._schedule.num_updates}"
            )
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
        return _restored(self._path, state)

    def is_due(self, done: int, *, would_wait: bool) -> bool:
        """Tells whether `checkpoint_every` has passed. A save by time never waits for another."""
        every = self._schedule.checkpoint_every
        if isinstance(every, timedelta):
            return time.monotonic() - self._saved_at >= every.total_seconds() and not would_wait
        return every is not None and done % every == 0

    def save(
        self,
        state: Any,
        done: int,
        notes: Notes | None,
        folder: Folder,
        writer: _background.Writer | None,
    ) -> None:
        """Replaces the best if the state has beaten it and, given `notes`, the latest."""
        targets = {}
        if self._best is not None and self._best.improved(done).any():
            path = self.kept.out / _kept.BEST
            stored, stays = self._best.accept(done)
            targets[path] = stored
            if stays.any():
                merged = _with_saved_runs(state, path, stays)
                self._write(merged, None, targets, folder, writer if notes is None else None)
                del merged
                targets = {}
        if notes is not None:
            defaults = Notes._field_defaults
            fields = notes._asdict().items()
            targets[self._path] = {k: x for k, x in fields if k not in defaults or x != defaults[k]}
        if targets:
            self._write(state, done, targets, folder, writer)
        if notes is not None:
            self._saved_at = time.monotonic()

    def _write(
        self,
        state: Any,
        done: int | None,
        targets: dict[Path, dict[str, Any]],
        folder: Folder,
        writer: _background.Writer | None,
    ) -> None:
        """Saves to each target, in the writer's thread if that pays and there is the memory.

        `done` is None for a state that joins runs from different updates.
        """
        targets = {path: notes | {"key": self._key} for path, notes in targets.items()}
        source = self._written.get(done, next(iter(targets)))
        self._written = {} if done is None else {done: source}

        def copy() -> None:
            if self.kept.is_wanted:
                with processes.together():
                    if processes.is_first():
                        self._copy(source, targets, folder)

        if source not in targets:
            with processes.together():
                folder.upload()
            copy()
            return
        size = sum(x.nbytes for x in jax.tree.leaves(state))
        is_quick = size < stores.at(source).quick_bytes
        # `is_possible` asks all processes, so the tests before it must come out the same in all.
        if writer is None or is_quick or not _background.is_possible(state):
            writer = None
        _api.save_with_notes(
            source,
            state,
            targets[source],
            before=folder.upload,  # The logs go up first, so that they are never behind.
            after=copy,
            guard=folder.guard,
            writer=writer,
        )

    def _copy(self, source: Path, targets: dict[Path, dict[str, Any]], folder: Folder) -> None:
        for path, notes in targets.items():
            if path != source:
                folder.copy(source, path, notes)
            if path == self._path:
                self.kept.add(notes, folder)


def _restored(path: Path, like: Any) -> Any:
    saved = checkpoint.restore(path, like)
    # What is frozen was compiled into the update, and so stays as it is now.
    return jax.tree.map(
        lambda x, y: x if statics.is_static(x) else y, like, saved, is_leaf=statics.is_static
    )


def _with_saved_runs(state: Any, path: Path, runs: np.ndarray) -> Any:
    """Returns the state with some runs as they are in a checkpoint."""
    saved = _snapshot.flatten(_restored(path, state))
    leaves = _snapshot.flatten(state)
    for i in list(saved):  # One at a time, so that there is never a third state.
        leaves |= _snapshot.put_back({i: leaves[i]}, {i: saved.pop(i)}, runs)
    return trees.structure(state).unflatten(leaves.values())
