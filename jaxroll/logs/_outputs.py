"""The built-in outputs of a `Logger`. Each takes a flat row of Python scalars and its step."""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxroll.logs import _cells
from jaxroll.logs._files import CsvFile, LineFile

Row = dict[str, Any]


def to_terminal(row: Row, step: int) -> None:
    """Prints an aligned table, above any progress bar."""
    cells = [(_shown(name), _shown(value)) for name, value in {"step": step, **row}.items()]
    left, right = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [f"| {name:<{left}} | {value:>{right}} |" for name, value in cells]
    tqdm.write("\n".join(["-" * len(lines[0]), *lines, "-" * len(lines[0])]), file=sys.stdout)
    sys.stdout.flush()


def _shown(value: object) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


def to_csv(file: CsvFile, row: Row, step: int) -> None:
    """Appends to a CSV table."""
    file.write_columns({name: [_cells.encode(x)] for name, x in {"step": step, **row}.items()})


def to_json_lines(file: LineFile, row: Row, step: int) -> None:
    """Appends a JSON object. JSON has no NaN or infinity, so those become null."""
    row = {k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in row.items()}
    file.write([json.dumps({"step": step, **row})])


class TensorBoard:
    """Writes event files, in a subfolder for each run."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        self._writers: dict[int | None, Any] = {}
        self._rewound = False

    def __call__(self, row: Row, step: int) -> None:
        from tensorboardX import summary
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step)
        for name, value in row.items():
            if isinstance(value, str):
                event.summary.MergeFrom(summary.text(name, value))
            elif name != "run":
                event.summary.value.add(tag=name, simple_value=value)
        writer = self._writer(row.get("run"), step)
        writer.write_event(event)
        writer.flush()

    def _writer(self, run: int | None, step: int) -> Any:
        # Not SummaryWriter, whose background thread loses its queue when the process is killed.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        if run not in self._writers:
            folder = self._directory / ("" if run is None else f"run_{run}")
            folder.mkdir(parents=True, exist_ok=True)
            is_first = not any(folder.glob("*.tfevents.*"))
            self._writers[run] = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
            # At every START but the first, TensorBoard hides what it has from that step on.
            if is_first or self._rewound:
                start = SessionLog(status=SessionLog.START)
                self._writers[run].write_event(
                    Event(wall_time=time.time(), step=step, session_log=start)
                )
        return self._writers[run]

    def rewind(self) -> None:
        """Lets the rows that follow replace those already written for their steps."""
        self.close()
        self._rewound = True

    def close(self) -> None:
        """Closes the event files."""
        while self._writers:
            self._writers.popitem()[1].close()
