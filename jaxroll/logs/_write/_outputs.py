"""The built-in outputs of a `Logger`. They take flat rows of Python scalars and their step."""

import json
import math
import socket
import struct
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxroll.logs import _cells
from jaxroll.logs._write._files import CsvFile, LineFile, append_bytes
from jaxroll.logs._write._series import SeriesOutput


def to_terminal(row: dict[str, Any], step: int) -> None:
    """Prints an aligned table, above any progress bar."""
    cells = [(_format(name), _format(value)) for name, value in {"step": step, **row}.items()]
    left, right = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [f"| {name:<{left}} | {value:>{right}} |" for name, value in cells]
    tqdm.write("\n".join(["-" * len(lines[0]), *lines, "-" * len(lines[0])]), file=sys.stdout)
    sys.stdout.flush()


def _format(value: object) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


def to_line(file: LineFile, row: dict[str, Any], step: int) -> bytes:
    """Returns the bytes to append to a CSV table, or else to a file of JSON lines."""
    row = {"step": step, **row}
    if isinstance(file, CsvFile):
        cells = {name: [_cells.encode(_cells.escape_surrogates(x))] for name, x in row.items()}
        return file.prepare(cells)
    # JSON has no NaN or infinity, so those become null.
    row = {k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in row.items()}
    return file.encode([json.dumps(row)])


class TensorBoard(SeriesOutput):
    """Writes event files, in a subfolder for each series."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory.absolute()
        self._paths: dict[str, Path] = {}
        self._rewound = False

    def files_with_rows(self) -> Iterator[Path]:
        """Yields the event files that TensorBoard would show together with the new ones."""
        for folder in ("", "run_*/", "mean*/"):
            for path in self._directory.glob(folder + "*.tfevents.*"):
                with path.open("rb") as file:
                    length = int.from_bytes(file.read(8), "little")
                # The first record, framed by 16 bytes, only gives the file's version.
                if path.stat().st_size > length + 16:
                    yield path

    def send(self, rows: Mapping[str, Mapping[str, Any]], step: int) -> None:
        for series, row in rows.items():
            self._write(series, row, step)

    def _write(self, series: str, row: Mapping[str, Any], step: int) -> None:
        from tensorboardX import summary
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        event = Event(wall_time=time.time(), step=step)
        for name, value in row.items():
            if isinstance(value, str):
                event.summary.MergeFrom(summary.text(name, value))
            else:
                event.summary.value.add(tag=name, simple_value=value)
        events = [event]
        path = self._paths.get(series)
        if path is None:
            folder = self._directory / series
            folder.mkdir(parents=True, exist_ok=True)
            # At every START but the first, TensorBoard hides what it has from that step on.
            if self._rewound or not any(folder.glob("*.tfevents.*")):
                start = SessionLog(status=SessionLog.START)
                events.insert(0, Event(wall_time=event.wall_time, step=step, session_log=start))
            events.insert(0, Event(wall_time=event.wall_time, file_version="brain.Event:2"))
            now = time.time_ns()
            path = folder / f"events.out.tfevents.{now // 10**9}.{socket.gethostname()}.{now}"
        # Not tensorboardX's writers, which hold a descriptor for each run and keep a torn record.
        append_bytes(path, [_tfrecord(event.SerializeToString()) for event in events])
        self._paths[series] = path

    def rewind(self) -> None:
        """Lets the rows that follow replace those already written for their steps."""
        super().rewind()
        self._paths = {}
        self._rewound = True


def _tfrecord(data: bytes) -> bytes:
    """Frames data as a TFRecord: its length and itself, each followed by a checksum."""
    from tensorboardX.record_writer import masked_crc32c

    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
