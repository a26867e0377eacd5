"""Reads progress tables."""

import errno
import os
from pathlib import Path

import pandas as pd

from jaxroll._core import buckets, paths
from jaxroll.logs import _evaluations, _table
from jaxroll.logs._source import Source

NAMES = ("progress.csv", "progress.jsonl", "progress.json", "progress.txt", _evaluations.NAME)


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
    buckets.check_access(path)
    with buckets.accessing(path):
        if path.is_dir():
            file = next((path / name for name in NAMES if (path / name).is_file()), None)
            if file is None:
                raise FileNotFoundError(f"No progress table ({', '.join(NAMES)}) in {path}")
            path = file
        elif not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return read(path, strict)


def read(path: Path, strict: bool) -> pd.DataFrame:
    """Reads one file, by its suffix."""
    if path.suffix == ".npz":
        return _evaluations.read(path)
    source = Source(path)
    parse = _table.read_json_lines if path.suffix in (".json", ".jsonl") else _table.read_csv
    frame = parse(source, {})
    source.report(strict=strict)
    return frame
