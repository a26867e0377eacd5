"""Reads progress tables."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from jaxroll._io import paths, stores
from jaxroll.logs._pandas import pd
from jaxroll.logs._read import _evaluations, _runs, _table
from jaxroll.logs._read._source import Source, mention_events

NAMES = ("progress.csv", "progress.jsonl", "progress.json", "progress.txt", _evaluations.NAME)
_MARK = "jaxroll_progress"


def load_progress(path: str | os.PathLike[str], *, strict: bool = False) -> pd.DataFrame:
    """Reads a progress table written by `Logger`, Stable-Baselines or Spinning Up.

    Stable-Baselines3's `evaluations.npz` gives a row for each evaluation. Nothing is unpickled.

    Args:
        path: The file, or a folder. In a folder, the first of `progress.csv`, `progress.jsonl`,
            `progress.json`, `progress.txt` and `evaluations.npz` that exists is read.
        strict: Raise on a damaged row. Otherwise it is left out, with a warning.

    Returns:
        The table, with NaN where a row lacks a value.

    Raises:
        FileNotFoundError: If there is no table.
        ValueError: If it cannot be read.

    Examples:
        >>> import tempfile
        >>> from jaxroll import logs
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with logs.Logger(folder, outputs=["csv"]) as logger:
        ...         logger.log({"loss": 0.5}, 1)
        ...     logs.load_progress(folder)
           step  loss
        0     1   0.5
    """
    path = paths.locate(path)
    stores.at(path).check_access()
    if path.is_dir():
        for name in NAMES:
            if (path / name).is_file():
                return read(path / name, strict)
        message = f"No progress table ({', '.join(NAMES)}) in {path}"
        raise FileNotFoundError(message + mention_events(path))
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return read(path, strict)


def read(path: Path, strict: bool, having: str | None = None) -> pd.DataFrame:
    """Reads one file, by its suffix. If it has the column `having`, only the rows that give it."""
    origin = _runs.origin(path.parent)
    if path.suffix == ".npz":
        frame = _evaluations.read(path)
    else:
        source = Source(path)
        frame = _table.read(source, {}, origin["labels"], having)
        source.report(strict=strict)
    frame.attrs[_MARK] = True
    return _runs.noted(frame, **origin)


def is_progress(table: pd.DataFrame) -> bool:
    """Tells whether a table came from `read`, and so holds metrics and not episodes."""
    return _MARK in table.attrs
