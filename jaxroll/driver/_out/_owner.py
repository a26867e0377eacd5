"""`Run`: the one owner of a run's folder, checkpoint and logs."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import chex

from jaxroll._io import paths, processes, stores
from jaxroll.actors import _pool
from jaxroll.checkpoint import _background
from jaxroll.driver import _host_resume, _inputs
from jaxroll.driver._chunks._chunk import Chunk
from jaxroll.driver._evaluation import Evaluations
from jaxroll.driver._out._bucket import BucketFolder
from jaxroll.driver._out._checkpoints import Checkpoints, Notes
from jaxroll.driver._out._disk import DiskFolder
from jaxroll.driver._out._folder import Folder
from jaxroll.driver._out._logs import Logs, monitor_folders
from jaxroll.driver._schedule import Schedule
from jaxroll.driver._team import Team
from jaxroll.logs import _labels

_FOLDERS = {stores.Store: DiskFolder, stores.Bucket: BucketFolder}


class Options(NamedTuple):
    """The arguments of `driver.run` that decide what is kept, and how."""

    out: str | os.PathLike[str] | None
    env_id: str | None
    outputs: Sequence[Any] | None
    labels: Mapping[str, Any] | None
    resume: bool
    overwrite: bool
    save_in_background: bool
    compile: bool


class Run:
    """Opens, restores, records, saves and closes a run. Nothing else knows the order of these.

    1. `opened` locks the folder and checks what it holds. It changes no earlier run.
    2. The caller traces the user's functions, if it compiles them, so that a mistake in them leaves
       that run alone too.
    3. `start` takes the folder over, restores the state, rewinds the logs, and saves a new run.
    4. `record` follows each chunk, and `save` comes after it, so that it covers the chunk's rows.
    5. The end of `opened` draws the picture, finishes the last write, closes the logs and unlocks.

    All processes make the same calls. Only the leader's has a folder and logs.

    Attributes:
        saves: Whether the run has a checkpoint.
    """

    def __init__(
        self,
        options: Options,
        key: chex.PRNGKey,
        schedule: Schedule,
        team: Team,
        evaluations: Evaluations,
    ) -> None:
        if options.overwrite and options.resume:
            raise ValueError("Pass resume=True to continue a run, or overwrite=True, but not both.")
        self._options = options
        self._key = key
        self._schedule = schedule
        self._team = team
        self._evaluations = evaluations
        self._labels = _labels.checked(options.labels, _inputs.key_shape(key))
        self._path = None if options.out is None else paths.locate(options.out)
        self._stack = contextlib.ExitStack()
        self._checkpoints: Checkpoints | None = None
        self.saves = schedule.checkpoint_every is not None or options.resume
        self._link = _pool.Link()  # to the pools that the run collects from

    @contextlib.contextmanager
    def opened(self, state: Any) -> Iterator[None]:
        """Holds the folder during the block. Raises if it has a run that this may not continue."""
        with self._stack:
            self._lock_and_check(state)
            del state  # Or this generator would keep the first state in memory for the whole run.
            yield
            self._team.share_signals()
            with self._team.together():
                if self._team.signals.number != signal.SIGTERM:  # A kill may follow soon.
                    self._logs.plot()
                self._stack.close()
        if self._team.share_signals() and self._team.is_leader:
            total = self._schedule.num_updates
            print(f"Interrupted after {self._done} of {total} updates", file=sys.stderr)

    def _lock_and_check(self, state: Any) -> None:
        if self.saves:
            self._checkpoints = Checkpoints(
                self._path, self._key, self._schedule, self._team, resume=self._options.resume
            )
        _background.wait()  # for a save that an earlier call in this process gave up on
        subfolders = [] if self._path is None else list(monitor_folders(state).values())
        self._folder = Folder(None, [])
        if self._path is not None and self._team.is_leader:
            self._folder = _FOLDERS[type(stores.at(self._path))](self._path, subfolders)
        with self._team.together():
            # Lock before any read, since an earlier job may still be about to save.
            self._folder.lock(self._stack)
            if self._path is not None:
                stores.at(self._path).check_access()
        if not self._options.overwrite:
            done, notes = self._read_checkpoint()
            with self._team.together():
                self._folder.check_logs(done, self._labels, resuming=notes is not None)

    def start(self, state: Any) -> tuple[Any, int]:
        """Returns the state to train and the number of updates done. It may free `state`."""
        # Buckets have no lock, so take over only after the checks pass.
        with self._team.together():
            self._folder.take_over(
                self._stack, overwrite=self._options.overwrite, saving=self.saves
            )
        self._done, notes = self._read_checkpoint()  # again: the replaced job may have saved
        if not self._options.compile:
            self._stack.enter_context(_pool.linked(self._link))
        if self._checkpoints is not None and notes is not None:
            state = self._restore(self._checkpoints, notes, state)
        with self._team.together():
            self._logs = Logs(
                self._stack,
                state,
                self._key,
                folder=self._folder,
                outputs=self._options.outputs if self._team.is_leader else [],
                env_id=self._options.env_id,
                labels=self._labels,
                evaluates=self._evaluations.is_wanted,
            )
            self._logs.continue_from(None if notes is None else notes.logs, self._done, state)
        self._writer = self._stack.enter_context(_background.writing_to(self._path))
        if notes is None:
            self.save(state, wait=True)  # so that no row is ever without a checkpoint
        elif notes.missed_evaluation is not None:
            rows: dict[int, Any] = {}
            self._evaluations.add(rows, state, self._done, notes.missed_evaluation)
            self._logs.write_metrics(rows)
        return state, self._done

    def _restore(self, checkpoints: Checkpoints, notes: Notes, fresh: Any) -> Any:
        self._link.is_used = notes.uses_pool
        restarts = not self._options.compile and _host_resume.is_needed(
            fresh, uses_pool=notes.uses_pool
        )
        # A run's first checkpoint is the state that was passed in, after any warm-up. A new pool
        # has had the same warm-up, so restarting it would only repeat those steps.
        if restarts or notes.num_updates != self._schedule.start:
            self._link.resumed_at = notes.num_updates
        if restarts:
            return _host_resume.restore(checkpoints.restore, fresh, uses_pool=notes.uses_pool)
        return checkpoints.restore(fresh)

    def _read_checkpoint(self) -> tuple[int, Notes | None]:
        """Returns the number of updates done, and the checkpoint's notes if the run resumes."""
        notes = None if self._checkpoints is None else self._checkpoints.read()
        done = self._schedule.start if notes is None else notes.num_updates
        if done > self._schedule.num_updates:
            raise ValueError(
                f"The run in {self._path} has done {done} updates; "
                f"num_updates is {self._schedule.num_updates}"
            )
        return done, notes

    def record(self, state: Any, chunk: Chunk) -> None:
        """Evaluates if that is due, and logs a chunk, even if the evaluation fails."""
        self._done = chunk.done
        rows = self._schedule.logged(chunk.metrics)
        try:
            self._evaluations.add_if_due(rows, state, chunk)
        finally:
            self._logs.write_episodes(chunk.drained)
            self._logs.write_metrics(rows)
        self._poll_uploads()

    def _poll_uploads(self) -> None:
        """Raises the error of a background write that has failed, and starts any upload due."""
        if not self._writer.busy:
            self._writer.finish()
            if self._folder.upload_is_due():
                self._writer.start(self._folder.upload)

    def save_is_due(self) -> bool:
        """Tells whether the run has ended, or `checkpoint_every` has passed."""
        return self._checkpoints is not None and self._checkpoints.is_due(self._done, self._writer)

    def save(self, state: Any, *, wait: bool) -> None:
        """Syncs the logs, then replaces the checkpoint. Without `wait`, a thread may finish it."""
        if self._checkpoints is None:
            return
        with processes.together():
            self._writer.finish()
            notes = Notes(
                self._done, self._logs.sync(), self._evaluations.missed, self._link.is_used
            )
        is_last = self._done == self._schedule.num_updates
        in_background = self._options.save_in_background and not wait and not is_last
        self._checkpoints.save(state, notes, self._folder, self._writer if in_background else None)
