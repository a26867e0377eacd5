"""Reads progress tables."""

import os
from pathlib import Path

import pandas as pd

from jaxroll._core import paths
from jaxroll.logs import _table
from jaxroll.logs._source import Source

_NAMES = ("progress.csv", "progress.jsonl", "progress.json", "progress.txt")


def load_progress(path: str | os.PathLike[str], *, strict: bool = False) -> pd.DataFrame:
    """Reads a progress table written by `Logger`, Stable-Baselines or Spinning Up.

    Args:
        path: The file, or a folder. In a folder, the first of `progress.csv`, `progress.jsonl`,
            `progress.json` and `progress.txt` that exists is read.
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
    path = paths.local(path)
    if path.is_dir():
        found = [path / name for name in _NAMES if (path / name).is_file()]
        if not found:
            raise FileNotFoundError(f"No progress table ({', '.join(_NAMES)}) in {path}")
        path = found[0]
    return _read(path, strict)


def _read(path: Path, strict: bool) -> pd.DataFrame:
    source = Source(path)
    read = _table.read_json_lines if path.suffix in (".json", ".jsonl") else _table.read_csv
    frame = read(source, {})
    source.report(strict=strict)
    return frame
