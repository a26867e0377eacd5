"""Text files that grow by whole lines, have one writer, and survive a kill at any moment."""

import csv
import functools
import itertools
import os
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from jaxroll.logs import _cells, _table
from jaxroll.logs._source import MAX_LINE_BYTES, decode

_BLOCK_BYTES = 1 << 20


def _open_locked(path: Path) -> BinaryIO:
    """Opens for appending. The system drops the lock when the process ends, however it ends."""
    file = path.open("a+b")
    if sys.platform == "win32":
        return file
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Its writer may have replaced the file between our opening and locking it.
        taken = not os.path.samestat(os.fstat(file.fileno()), path.stat())
    except BlockingIOError:
        taken = True
    except OSError as error:
        warnings.warn(f"Cannot lock {path} against a second writer: {error}", stacklevel=2)
        taken = False
    if taken:
        file.close()
        raise FileExistsError(f"{path} is open in another writer. Close it, or use another path.")
    return file


class LineFile:
    """A locked file of lines. Nothing is written to it before `mend`."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._file = _open_locked(path)
        self._header_lines = 0
        self._lines = self._end = size = 0
        self._file.seek(0)
        for block in iter(functools.partial(self._file.read, _BLOCK_BYTES), b""):
            if b"\n" in block:
                self._lines += block.count(b"\n")
                self._end = size + block.rindex(b"\n") + 1
            size += len(block)
        self._torn = size > self._end

    @property
    def rows(self) -> int:
        """The number of whole lines below the header."""
        return max(self._lines - self._header_lines, 0)

    def head(self, count: int) -> list[str]:
        """Returns the first `count` lines, or as many as there are. The last may be torn."""
        self._file.seek(0)
        lines = (self._file.readline(MAX_LINE_BYTES) for _ in range(count))
        return [decode(line).removeprefix("\ufeff") for line in lines if line]

    def tail(self) -> list[str]:
        """Returns the last whole lines, up to a block of them."""
        start = self._file.seek(max(self._end - _BLOCK_BYTES, 0))
        lines = self._file.read(self._end - start).split(b"\n")[start > 0 : -1]
        return [decode(line) for line in lines[-100:]]

    def mend(self) -> None:
        """Sets aside a last line that has no line end."""
        if self._torn:
            self._set_aside(self._end)
            self._torn = False
            warnings.warn(
                f"{self.path}, line {self._lines + 1}: it has no line end, so it may be cut "
                f"short. Moved it to {self.path.name}.set-aside.",
                stacklevel=2,
            )

    def write(self, lines: Sequence[str]) -> None:
        """Appends lines and hands them to the operating system."""
        if not lines:
            return
        longest = max(lines, key=len)
        if len(longest) > MAX_LINE_BYTES // 4 and any(
            len(line.encode(errors="backslashreplace")) > MAX_LINE_BYTES for line in lines
        ):
            raise ValueError(f"A row for {self.path} is over the limit of {MAX_LINE_BYTES} bytes")
        self._file.write(("\n".join(lines) + "\n").encode(errors="backslashreplace"))
        self._file.flush()
        self._lines += len(lines)

    def sync(self) -> None:
        """Forces what has been written onto the disk."""
        os.fsync(self._file.fileno())

    def rewind(self, rows: int) -> None:
        """Keeps the first `rows` rows and sets the rest aside."""
        if rows < self.rows:
            self._file.seek(0)
            self._lines = self._header_lines + rows
            self._set_aside(sum(map(len, itertools.islice(self._file, self._lines))))

    def _set_aside(self, offset: int) -> None:
        self._file.seek(offset)
        with self.path.with_name(self.path.name + ".set-aside").open("ab") as aside:
            shutil.copyfileobj(self._file, aside)
            self._file.seek(-1, os.SEEK_END)
            aside.write(b"" if self._file.read(1) == b"\n" else b"\n")
            aside.flush()
            os.fsync(aside.fileno())
        self._file.truncate(offset)
        self._file.seek(0, os.SEEK_END)

    def _replace(self, lines: Iterable[bytes]) -> None:
        """Swaps in new contents in one step, so that a kill leaves the old file or the new."""
        target = self.path.resolve()
        draft = target.with_name(target.name + ".draft")
        file = _open_locked(draft)
        try:
            file.truncate(0)
            file.writelines(lines)
            file.flush()
            if self.rows:
                os.fsync(file.fileno())
            shutil.copymode(target, draft)
            if sys.platform == "win32":  # Windows cannot rename open files.
                file.close()
                self._file.close()
            draft.replace(target)
        except BaseException:
            file.close()
            draft.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = _open_locked(target) if file.closed else file

    def close(self) -> None:
        """Closes the file and frees it for another writer."""
        self._file.close()


class CsvFile(LineFile):
    """A CSV table that gains columns as they appear."""

    names: list[str]

    def start(self, names: Sequence[str], preamble: Sequence[str] = ()) -> None:
        """Takes up the file's columns, or starts it with `preamble` and the columns `names`."""
        self._header_lines = len(preamble) + 1
        self.names = list(names)
        if self._lines >= self._header_lines:
            line = self.head(self._header_lines)[-1].rstrip("\r\n")
            try:
                self.names = [_cells.decode(cell) for cell in _table.split(line, ",")]
            except csv.Error:
                self.names = []
            if not set(names) <= set(self.names) or "" in self.names:
                raise ValueError(
                    f"Cannot append to {self.path}: expected comma-separated columns that include "
                    f"{', '.join(names)}, found {line[:80]!r}. Move it, or use another path."
                )
        self.mend()
        self.write([*preamble, ",".join(names)][self._lines :])

    def write_columns(self, columns: Mapping[str, Sequence[str]]) -> None:
        """Appends rows given as equally long columns of encoded cells."""
        if new := [name for name in columns if name not in self.names]:
            self._replace(self._widened(new))
            self.names += new
        blank = [""] * len(next(iter(columns.values())))
        cells = [columns.get(name, blank) for name in self.names]
        self.write(list(map(",".join, zip(*cells, strict=True))))

    def _widened(self, new: Sequence[str]) -> Iterator[bytes]:
        self._file.seek(0)
        yield from itertools.islice(self._file, self._header_lines - 1)
        names = "".join("," + _cells.encode(name) for name in new)
        yield next(self._file).rstrip(b"\r\n") + names.encode(errors="backslashreplace") + b"\n"
        in_quotes = False  # Other programs' cells may go on over several lines.
        for line in self._file:
            if line.count(b'"') % 2:
                in_quotes = not in_quotes
            elif line.count(b",") >= len(self.names) - 1:  # A whole row: that quote was stray.
                in_quotes = False
            row = line.rstrip(b"\r\n")
            yield line if in_quotes or not row else row + b"," * len(new) + b"\n"
