"""A log file being read: its bytes in one encoding, and the damage found in it."""

import codecs
import functools
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

MAX_LINE_BYTES = 1 << 20
_BLOCK_BYTES = 4 << 20
_LINES_NAMED = 10
_BLANK = re.compile(r'[\s,;|"]*|"?sep=."?[\s,;]*')


class Source:
    """The whole lines of a file, from `offset` on, where line number `line` starts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.line = 1
        self._damage: list[tuple[int, str]] = []
        self.data = self._read()
        end = self.data.rfind(b"\n") + 1
        self.torn = self.data[end:].decode(errors="replace").strip()
        if end < len(self.data):
            self.data = self.data[:end]

    def _blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            start = file.read(4)
            file.seek(len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)
            if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
                raise self.error(1, "this is a workbook or an archive; save it as CSV text")
            blocks: Iterator[bytes] = iter(functools.partial(file.read, _BLOCK_BYTES), b"")
            if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                blocks = map(str.encode, codecs.iterdecode(blocks, "utf-16", errors="replace"))
            yield from blocks

    def _read(self) -> bytes:
        """Reads block by block, so that an endless line is refused before it fills memory."""
        data = io.BytesIO()
        line_start = 0  # Relative to the current block, so negative if it began earlier.
        only_cr = False
        for block in self._blocks():
            if not data.tell():
                only_cr = b"\n" not in block and b"\r" in block.rstrip()
            if only_cr:
                block = block.replace(b"\r", b"\n")
            if b"\0" in block:  # A second writer leaves a hole of any size: one damaged line.
                block = re.sub(rb"\0+", b"\0", block)
            while (limit := line_start + MAX_LINE_BYTES + 1) <= len(block):
                end = block.rfind(b"\n", max(line_start, 0), limit)
                if end < 0:
                    line = data.getvalue().count(b"\n") + block.count(b"\n", 0, limit)
                    raise self.error(line + 1, f"longer than the limit of {MAX_LINE_BYTES} bytes")
                line_start = end + 1
            line_start = (block.rfind(b"\n") + 1 or line_start) - len(block)
            data.write(block)
        return data.getvalue()

    def next_line(self) -> str | None:
        """Consumes and returns the next line that is not blank, or None at the end."""
        while end := self.data.find(b"\n", self.offset) + 1:
            text = decode(self.data[self.offset : end]).rstrip("\r\n")
            self.offset, self.line = end, self.line + 1
            if not _BLANK.fullmatch(text):
                return text
        return None

    def lines(self) -> list[str]:
        """Returns the lines not yet consumed, without their line ends."""
        return [decode(line.rstrip(b"\r")) for line in self.data[self.offset :].split(b"\n")[:-1]]

    def error(self, line: int, reason: str) -> ValueError:
        """Returns the error for a file that cannot be read at all."""
        return ValueError(f"{self.path}, line {line}: {reason}")

    def drop(self, line: int, reason: str) -> None:
        """Notes a row that is left out."""
        self._damage.append((line, reason))

    @property
    def num_dropped(self) -> int:
        """How many whole lines have been left out."""
        return len(self._damage)

    def report(self, *, strict: bool) -> None:
        """Warns of the rows left out, or raises ValueError if `strict`."""
        if self.torn:
            self.drop(
                self.data.count(b"\n") + 1,
                f"{self.torn[:40]!r} has no line end, so may be cut short (add one if it is not)",
            )
        if not self._damage:
            return
        named = [f"{self.path}, line {n}: {why}" for n, why in self._damage[:_LINES_NAMED]]
        if len(self._damage) > _LINES_NAMED:
            named.append(f"and {len(self._damage) - _LINES_NAMED} more")
        if strict:
            raise ValueError("\n".join(named))
        warnings.warn(
            f"Left out {len(self._damage)} damaged row(s):\n" + "\n".join(named), stacklevel=4
        )


def decode(line: bytes) -> str:
    """Decodes UTF-8, or else the Windows encoding that spreadsheets save in."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")
