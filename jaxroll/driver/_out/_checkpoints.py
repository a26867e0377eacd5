"""Saving a run as it goes, and resuming it."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import chex
import jax

from jaxroll import checkpoint
from jaxroll._core.trees import is_key
from jaxroll._io import processes, stores
from jaxroll.checkpoint import _api, _background, _manifest
from jaxroll.driver import _inputs
from jaxroll.driver._evaluation import Evaluations
from jaxroll.driver._out import _disk
from jaxroll.driver._out._logs import Logs, Position
from jaxroll.driver._schedule import Schedule
from jaxroll.driver._team import Team

# Writing less than this to a disk takes about as long as handing it to a thread.
_SMALL_BYTES = 16 * 2**20
_MISSED = "missed_evaluation"


class Checkpoints:
    """A run's one checkpoint: its state, with its key and how far it and its logs had got.

    Without `checkpoint_every` or `resume`, nothing is read or saved.
    """

    def __init__(
        self,
        out: Path | None,
        key: chex.PRNGKey,
        schedule: Schedule,
        team: Team,
        *,
        resume: bool,
        in_background: bool,
    ) -> None:
        self._out, self._schedule, self._resume = out, schedule, resume
        self._in_background, self._writer = in_background, _background.Writer()
        self._saved_at = time.monotonic()
        self._path: Path | None = None
        # Both are set by `updates_done`, if the run resumes.
        self.log_position: Position | None = None
        self.missed_evaluation: dict[str, Any] | None = None
        if schedule.checkpoint_every is None and not resume:
            return
        if out is None:
            raise ValueError("checkpoint_every and resume need a folder, out=")
        if team.alone and jax.process_count() > 1:
            raise ValueError(
                "With several processes, checkpoints need a state from sharding.create"
            )
        self._path = _manifest.locate(out / _disk.CHECKPOINT)
        self._key = _inputs.on_host(jax.random.key_data(key) if is_key(key) else key).tolist()

    def updates_done(self) -> int:
        """Returns the checkpoint's number of updates if the run resumes, and else `start`."""
        done, total = self._schedule.start, self._schedule.num_updates
        if path := self._path:  # One process reads, since another's view may be a save behind.
            done, notes = processes.from_first(lambda: self._read(path, done))
            self.log_position, self.missed_evaluation = notes.get("logs"), notes.get(_MISSED)
        if done > total:
            raise ValueError(
                f"The run in {self._out} has done {done} updates; num_updates is {total}"
            )
        return done

    def _read(self, path: Path, start: int) -> tuple[int, dict[str, Any]]:
        if _manifest.exists(path):
            notes = _manifest.read(path)["notes"]
            if self._resume:
                return self._saved_updates(notes), notes
            # Without `resume`, a run may replace only its own past, or an untrained state.
            if notes.get("num_updates") != 0 and (start == 0 or self._saved_updates(notes) > start):
                raise FileExistsError(
                    f"{path.parent} holds the checkpoint of an earlier run. Pass resume=True to "
                    "continue it, or overwrite=True to move it aside, or use another folder."
                )
        return start, {}

    def _saved_updates(self, notes: dict[str, Any]) -> int:
        """Returns a checkpoint's number of updates, and raises unless it is from this run."""
        if not {"key", "num_updates", "logs"} <= notes.keys():
            raise ValueError(f"{self._path} was not saved by driver.run, so it cannot be resumed.")
        if notes["key"] != self._key:
            raise ValueError(
                f"The run at {self._path} was started with another key. Resume it with the same "
                "seed, or use another folder."
            )
        return notes["num_updates"]

    def restore(self, state: Any) -> Any:
        """Returns the saved state if the run resumes, after freeing the arrays of `state`."""
        if self._path is None or self.log_position is None:
            return state
        for leaf in jax.tree.leaves(state):
            leaf.delete()  # Its shape, dtype and sharding stay.
        return checkpoint.restore(self._path, state)

    def _save(
        self,
        logs: Logs,
        out: _disk.Out,
        evaluations: Evaluations,
        state: Any,
        done: int,
        *,
        wait: bool,
    ) -> None:
        """Syncs the logs, then replaces the checkpoint. Without `wait`, a thread may finish it."""
        if self._path is None:
            return
        with processes.together():
            self._writer.finish()
            notes = {"key": self._key, "num_updates": done, "logs": logs.sync()}
        if evaluations.missed is not None:
            notes[_MISSED] = evaluations.missed
        is_small = sum(x.nbytes for x in jax.tree.leaves(state)) < _SMALL_BYTES
        wait |= not self._in_background or (
            is_small and not isinstance(stores.at(self._path), stores.Bucket)
        )
        writer = None if wait or not _background.is_possible(state) else self._writer
        _api.save_with_notes(
            self._path, state, notes, before=out.publish, guard=out.guard, writer=writer
        )
        self._saved_at = time.monotonic()

    def keep_up(self, out: _disk.Out) -> None:
        """Raises the error of a background write that has failed, and starts any upload due."""
        if self._writer.busy:
            return
        self._writer.finish()
        if out.is_behind():
            self._writer.start(out.publish)

    @contextmanager
    def saving(
        self, logs: Logs, out: _disk.Out, evaluations: Evaluations
    ) -> Iterator[Callable[..., None]]:
        """Yields `save(state, done, wait=)`, and ends when the background write has.

        After a second Ctrl-C, that gives up.
        """
        try:
            yield functools.partial(self._save, logs, out, evaluations)
            self._writer.finish()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self._writer.cancel()
            try:
                self._writer.finish()
            except (Exception, KeyboardInterrupt) as failure:
                self._writer.cancel()
                error.add_note(f"The last write to {self._out} did not finish: {failure!r}")
            raise

    def due(self, done: int) -> bool:
        """Tells whether the run has ended, or `checkpoint_every` has passed."""
        every, last = self._schedule.checkpoint_every, done == self._schedule.num_updates
        if isinstance(every, timedelta):
            is_time = time.monotonic() - self._saved_at >= every.total_seconds()
            return last or (is_time and not self._writer.busy)
        return last or (every is not None and done % every == 0)
