"""The lines of a log that is being read, and the damaged rows among them."""

import io
import re
import warnings
from pathlib import Path

from jaxroll._io import stores
from jaxroll.logs._text import MAX_LINE_BYTES, decode

_MAX_LINES_NAMED = 10
_BLANK = re.compile(r'[\s,;|"]*|"?sep=."?[\s,;]*')
_NOT_ASCII = bytes(range(128, 256))
# How files start once they are decoded. A BOM is still there only if the rest did not fit it.
_WORKBOOK_STARTS = (b"PK\3\4", "ÐÏ\x11à".encode())
_STRAY_BOMS = ("ï»¿".encode(), "ÿþ".encode(), "þÿ".encode())
_EVENTS = (
    "TensorBoard's events, which jaxroll does not read. Open them with `tensorboard --logdir`, or "
    'add "csv" to the outputs of the run'
)


def mention_events(folder: Path) -> str:
    """Returns a sentence for the error of a folder without logs, if it has TensorBoard's."""
    below, names = stores.at(folder).entries()
    names += [name for first in below[:1] for name in stores.at(folder / first).entries()[1]]
    return f". It holds {_EVENTS}" if any("tfevents" in name for name in names) else ""


def _read_bytes(path: Path, is_log: bool) -> bytes:
    """Reads a file, but not past the start of a line that is far over the limit."""
    with stores.at(path).open() as file, io.BytesIO() as data:
        for block in iter(lambda: file.read(4 * MAX_LINE_BYTES), b""):
            data.write(block)
            if not any(end in block for end in (b"\n", b"\r", b"\0")):
                break
        whole = data.getvalue()
    if b"brain.Event:" in whole[:64]:
        raise ValueError(f"{path} holds {_EVENTS}")
    if not is_log:
        return whole
    # A kill can tear the last line inside a character. That line is left out, so mask its end.
    return whole.rstrip(_NOT_ASCII).ljust(len(whole), b"?") if b"\n" in whole else whole


class Source:
    """A file's whole lines, as UTF-8 in `data`. Reading has reached `offset`, on line `line`."""

    def __init__(self, path: Path, *, is_log: bool = True) -> None:
        self.path = path
        self.offset = 0
        self.line = 1
        self.damaged: dict[int, str] = {}  # The reason that each row is left out, by line number.
        data = decode(_read_bytes(path, is_log)).encode()
        if data.startswith(_WORKBOOK_STARTS):
            raise self.error(1, "this is a workbook or an archive; save it as CSV text")
        if data.startswith(_STRAY_BOMS):
            raise self.error(1, "some bytes do not fit the encoding of the BOM; save it as UTF-8")
        if b"\0" in data:  # A second writer leaves a hole of any size. It is one damaged row.
            data = re.sub(rb"\0+", b"\0", data)
        if b"\n" not in data[: MAX_LINE_BYTES + 1] and b"\r" in data.rstrip():
            data = data.replace(b"\r", b"\n")
        if not is_log:  # Nothing was cut short: people just leave out the last line end.
            data += b"\n"
        start = 0
        while start + MAX_LINE_BYTES < len(data):
            end = data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
            if end < 0:
                line = data.count(b"\n", 0, start) + 1
                raise self.error(line, f"longer than the limit of {MAX_LINE_BYTES} bytes")
            start = end + 1
        self.data = data[: data.rfind(b"\n") + 1]
        self._torn = data[len(self.data) :].decode().strip()

    def next_line(self) -> str | None:
        """Consumes and returns the next line that is not blank, or None at the end."""
        while self.offset < len(self.data):
            end = self.data.index(b"\n", self.offset) + 1
            text = self.data[self.offset : end].decode().rstrip("\r\n")
            self.offset = end
            self.line += 1
            if not _BLANK.fullmatch(text):
                return text
        return None

    def lines(self) -> list[str]:
        """Returns the lines not yet consumed, without their line ends."""
        return [line.rstrip("\r") for line in self.data[self.offset :].decode().split("\n")[:-1]]

    def error(self, line: int, reason: str) -> ValueError:
        """Returns the error for a file that cannot be read at all."""
        return ValueError(f"{self.path}, line {line}: {reason}")

    def report(self, *, strict: bool) -> None:
        """Warns of the damaged rows, or raises ValueError if `strict`."""
        if self._torn:
            reason = "has no line end, so may be cut short (add one if it is not)"
            self.damaged[self.data.count(b"\n") + 1] = f"{self._torn[:40]!r} {reason}"
        count = len(self.damaged)
        named = [str(self.error(*row)) for row in list(self.damaged.items())[:_MAX_LINES_NAMED]]
        if count > len(named):
            named.append(f"and {count - len(named)} more")
        if count and strict:
            raise ValueError("\n".join(named))
        if count:
            warnings.warn("\n".join([f"Left out {count} damaged row(s):", *named]), stacklevel=4)
