"""The base of `Logger` and `MonitorWriter`: closing, rewinding, and retrying streamed writes."""

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self, TypeVar

import jax

from jaxroll.logs._write._files import LineFile

File = TypeVar("File", bound=LineFile)


class Sink:
    """Owns some line files, and is safe to write to from JAX's callback threads."""

    def __init__(self) -> None:
        self._files: list[LineFile] = []
        self._resources = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._closed = False
        self._streamed = False
        self._pending: collections.deque[Callable[[], None]] = collections.deque()
        self._row_in_files = False  # Whether the row being written has reached the files.

    def _open(self, kind: type[File], path: Path) -> File:
        file = self._resources.enter_context(contextlib.closing(kind(path)))
        self._files.append(file)
        return file

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                advice = ". A jitted function keeps streaming to the one it was first traced with."
                closed = f"This {type(self).__name__} is closed"
                raise ValueError(closed + advice if self._streamed else closed)
            yield

    def _expect_stream(self, ordered: bool) -> None:
        self._streamed = True

    def _write_streamed(self, write: Callable[[], None]) -> None:
        """Queues a write that fails, since an error in a JAX callback fails all later ones."""
        with self._lock:
            self._pending.append(write)
            error = self._write_pending()
            if error and len(self._pending) == 1:
                # Not warnings.warn, which a filter can make raise.
                logging.getLogger("jaxroll").warning("Streamed rows wait in memory: %s", error)

    def _write_pending(self) -> OSError | None:
        """Makes the queued writes in order. Returns the error that stops them, if any."""
        while self._pending:
            write = self._pending.popleft()
            self._row_in_files = False
            try:
                write()
            except OSError as error:
                if self._row_in_files:  # One of the user's output functions raised it.
                    raise
                self._pending.appendleft(write)
                return error
        return None

    def _wait_for_streams(self) -> None:
        if self._streamed and not self._closed:
            jax.effects_barrier()
            with self._lock:
                error = self._write_pending()
                if error:
                    error.add_note(f"{len(self._pending)} streamed write(s) are not in the logs.")
                    raise error

    @property
    def position(self) -> dict[str, int]:
        """How much has been written. It is plain JSON, to be saved with a checkpoint."""
        self._wait_for_streams()
        return {file.path.name: file.rows for file in self._files}

    def rewind(self, position: Mapping[str, int]) -> None:
        """Goes back to an earlier `position`, to resume from a checkpoint.

        The rows written since then move to a file beside the log, `<name>.set-aside`.

        Raises:
            ValueError: If the position is for other files, or past their end. Nothing changes.
        """
        self._wait_for_streams()
        with self._writing():
            for file in self._files:
                rows = position.get(file.path.name)
                if rows is None:
                    raise ValueError(f"The position is for {sorted(position)}, not {file.path}")
                if not 0 <= rows <= file.rows:
                    raise ValueError(f"Cannot rewind {file.path} to row {rows} of {file.rows}")
            for file in self._files:
                file.rewind(int(position[file.path.name]))

    def close(self) -> None:
        """Waits for streamed rows, then closes the files."""
        try:
            self._wait_for_streams()
        finally:
            with self._lock:
                self._closed = True
                self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def sync(sink: Sink) -> None:
    """Forces every row that has been written or streamed onto the disk."""
    sink._wait_for_streams()
    with sink._writing():
        for file in sink._files:
            file.sync()
