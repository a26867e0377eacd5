"""Text files that grow by whole lines, have one writer, and survive a kill or a failed write."""

import contextlib
import csv
import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from jaxroll._io import files
from jaxroll.logs import _cells
from jaxroll.logs._text import MAX_LINE_BYTES, decode

_BLOCK_BYTES = 1 << 20


def append(rows: Mapping["LineFile", bytes], then: Callable[[], object] = lambda: None) -> None:
    """Appends to each file and calls `then`. If anything fails, no file keeps its new rows."""
    sizes = {}
    try:
        for file, data in rows.items():
            sizes[file] = file.size()
            file.write(data)
        then()
    except BaseException:
        for file, size in sizes.items():
            file.truncate(*size)
        raise


def append_bytes(path: Path, blocks: Iterable[bytes]) -> None:
    """Appends to a file that is not held open, and syncs it. A failure leaves it as it was."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.writelines(blocks)
        files.sync(path)
    except BaseException:
        with contextlib.suppress(OSError):
            if size:
                os.truncate(path, size)
            else:
                path.unlink()
        raise


def has_rows(path: Path, header_lines: int) -> bool:
    """Tells whether a log has a whole line below its header, without making or changing it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        lines = itertools.islice(file, header_lines, None)
        return any(line.strip() and line.endswith(b"\n") for line in lines)


def refuse_earlier(logs: Iterable[Path]) -> None:
    """Raises if there is any log that readers would take for a part of the new run."""
    path = min(logs, default=None)
    if path is not None:
        raise FileExistsError(
            f"{path} holds the rows of an earlier run. For a new run, use another path or move the "
            "old logs away. To continue that run, or to rewind it, pass append=True."
        )


def _lock(path: Path, file: IO[bytes]) -> contextlib.ExitStack:
    busy = FileExistsError(f"{path} is open in another writer. Close it, or use another path.")
    warning = f"Cannot lock {path} against a second writer"
    return files.lock(path, busy=busy, warning=warning, descriptor=file.fileno())


class LineFile:
    """A locked file of lines. Call `repair` before writing to it."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path.absolute()
        self._pending_size: int | None = None  # A truncation that is still to be made.
        self._header_lines = self._lines = 0
        self._torn = False
        with contextlib.ExitStack() as on_error:
            self._file = on_error.enter_context(path.open("a+b"))
            self._lock = on_error.enter_context(_lock(path, self._file))
            with self._reading() as file:
                for block in iter(functools.partial(file.read, _BLOCK_BYTES), b""):
                    self._lines += block.count(b"\n")
                    self._torn = not block.endswith(b"\n")
            on_error.pop_all()

    @contextlib.contextmanager
    def _descriptor(self) -> Iterator[int]:
        held = self._file
        with self.path.open("r+b") if held.closed else contextlib.nullcontext(held) as file:
            if self._pending_size is not None:
                os.ftruncate(file.fileno(), self._pending_size)
                self._pending_size = None
            yield file.fileno()

    @contextlib.contextmanager
    def _reading(self, offset: int = 0) -> Iterator[IO[bytes]]:
        with self._descriptor() as fd, open(fd, "rb", closefd=False) as file:
            file.seek(offset)
            yield file

    @property
    def rows(self) -> int:
        """The number of whole lines below the header."""
        return max(self._lines - self._header_lines, 0)

    def line(self, number: int) -> str:
        """Returns a line, counting from 1, with its line end if it has one."""
        with self._reading() as file:
            lines = [file.readline(MAX_LINE_BYTES + 1) for _ in range(number)]
        return decode(lines[-1])

    def tail(self) -> list[bytes]:
        """Returns the last 100 whole lines, or as many of them as are in the last MiB."""
        start = max(self.size()[1] - _BLOCK_BYTES, 0)
        with self._reading(start) as file:
            return file.read().split(b"\n")[1 if start else self._header_lines : -1][-100:]

    def repair(self) -> None:
        """Sets aside a last line that has no line end."""
        if self._torn:
            self._set_aside(self._lines)
            self._torn = False
            warnings.warn(
                f"{self.path}, line {self._lines + 1}: it has no line end, so it may be cut "
                f"short. Moved it to {self.path.name}.set-aside.",
                stacklevel=2,
            )

    def encode(self, lines: Iterable[str]) -> bytes:
        """Returns the bytes to `append`, refusing a line that the readers would refuse."""
        data = "\n".join([*lines, ""]).encode()
        if len(data) > MAX_LINE_BYTES:
            self._check_length(max(data.split(b"\n"), key=len), "A line")
        return data

    def _check_length(self, line: bytes, what: str) -> None:
        if len(line) > MAX_LINE_BYTES:
            raise ValueError(
                f"{what} of {self.path} would take {len(line)} bytes, over the limit of "
                f"{MAX_LINE_BYTES}. Log fewer values, or shorter names and text."
            )

    def size(self) -> tuple[int, int]:
        """Returns the number of lines and of bytes."""
        with self._descriptor() as fd:
            return self._lines, os.lseek(fd, 0, os.SEEK_END)

    def write(self, data: bytes) -> None:
        """Hands lines to the operating system. It may fail halfway, which `append` undoes."""
        with self._descriptor() as fd:
            os.lseek(fd, 0, os.SEEK_END)
            rest = memoryview(data)
            while rest:  # Unbuffered, or bytes that failed would come out with the next write.
                rest = rest[os.write(fd, rest) :]
        self._lines += data.count(b"\n")

    def truncate(self, num_lines: int, num_bytes: int) -> None:
        """Goes back to an earlier `size`: now, or at the next use if a full disk refuses that."""
        self._lines = num_lines
        self._pending_size = num_bytes
        with contextlib.suppress(OSError):
            self.size()

    def sync(self) -> None:
        with self._descriptor() as fd:
            os.fsync(fd)

    def rewind(self, rows: int) -> None:
        """Keeps the first `rows` rows and sets the rest aside."""
        if rows < self.rows:
            self._set_aside(self._header_lines + rows)

    def _set_aside(self, lines_kept: int) -> None:
        with self._reading() as file:
            bytes_kept = sum(map(len, itertools.islice(file, lines_kept)))
            rest = (line.removesuffix(b"\n") + b"\n" for line in file)
            append_bytes(self.path.with_name(self.path.name + ".set-aside"), rest)
        self.truncate(lines_kept, bytes_kept)

    def close(self) -> None:
        """Frees the descriptor and the lock. Each later use opens the file and closes it again."""
        with self._lock, contextlib.closing(self._file):
            if self._pending_size is not None:
                self.size()


class CsvFile(LineFile):
    """A CSV table that gains columns as they appear."""

    names: list[str]

    def start(self, names: Sequence[str], preamble: Sequence[str] = ()) -> None:
        """Reads the file's column names, or starts a new file with `preamble` and `names`."""
        self._header_lines = len(preamble) + 1
        self.names = list(names)
        if self._lines >= self._header_lines:
            line = self.line(self._header_lines).rstrip("\r\n")
            try:
                self.names = [_cells.decode(cell) for cell in _cells.split(line, ",")]
            except csv.Error:
                self.names = []
            if not set(names) <= set(self.names) or "" in self.names:
                raise ValueError(
                    f"Cannot append to {self.path}: expected comma-separated columns that include "
                    f"{', '.join(names)}, found {line[:80]!r}. Move it, or use another path."
                )
        self.repair()
        missing = [*preamble, ",".join(names)][self._lines :]  # A kill may have left some of them.
        append({self: self.encode(missing)})

    def prepare(self, columns: Mapping[str, Sequence[str]]) -> bytes:
        """Returns the bytes to `append` for columns of encoded cells, and adds the new columns."""
        known = set(self.names)
        new = [name for name in columns if name not in known]
        blank = [""] * len(next(iter(columns.values())))
        cells = [columns.get(name, blank) for name in self.names + new]
        data = self.encode(map(",".join, zip(*cells, strict=True)))
        if new:
            self._add_columns(new)
        return data

    def _add_columns(self, new: list[str]) -> None:
        """Replaces the file with a wider copy, which is locked before it takes the file's name."""
        old = wider = self._file
        names = self.names + new
        with self._descriptor() as fd:
            before = os.fstat(fd)
        try:
            with files.replacing(self.path.resolve(), durable=self.rows > 0) as temporary:
                with temporary.open("wb") as file, self._reading() as lines:
                    file.writelines(self._with_columns(lines, new))
                if sys.platform == "win32":  # It cannot replace an open file.
                    old.close()
                if not old.closed:
                    wider = temporary.open("a+b")
                    _lock(temporary, wider)
            self._file = wider
            self.names = names
        except BaseException:
            # If Ctrl-C came after the replace, the log is the wider file all the same.
            if self.path.exists() and not os.path.samestat(before, self.path.stat()):
                self._file = wider
                self.names = names
            raise
        finally:
            for unused in {old, wider} - {self._file}:
                unused.close()

    def _with_columns(self, lines: IO[bytes], new: Sequence[str]) -> Iterator[bytes]:
        """Yields the file's lines with the new names, and with empty cells under them."""
        yield from itertools.islice(lines, self._header_lines - 1)
        names = "".join("," + _cells.encode(name) for name in new)
        header = next(lines).rstrip(b"\r\n") + names.encode()
        self._check_length(header, "The column names")
        yield header + b"\n"
        in_quotes = False  # Other programs' cells may span several lines.
        for line in lines:
            if line.count(b'"') % 2:
                in_quotes = not in_quotes
            elif line.count(b",") >= len(self.names) - 1:  # A whole row: that quote was stray.
                in_quotes = False
            row = line.rstrip(b"\r\n")
            if row and not in_quotes:
                line = row + b"," * len(new) + b"\n"
                self._check_length(line[:-1], "With more columns, an old row")
            yield line
