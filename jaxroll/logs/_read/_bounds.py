"""Reads the table of each task's low and high score."""

from pathlib import Path

from jaxroll.logs._read import _runs, _table
from jaxroll.logs._read._source import Source


def read(path: Path) -> dict[str, tuple[float, float]]:
    """Returns the `normalize` that a CSV file with the columns task, low and high gives."""
    source = Source(path, is_log=False)
    table = _table.read(source, {"low": _table.FINITE, "high": _table.FINITE}, {"task": []})
    source.report(strict=True)
    table = table.rename(columns=lambda name: name.strip().lower())
    if list(table).count("task") != 1:
        raise ValueError(f"{path} needs the columns task, low and high, and has {list(table)}")
    if table["task"].hasnans:
        raise ValueError(f"{path} has a row with no task")
    tasks = table["task"].astype(str).str.strip()
    if tasks.duplicated().any():
        raise ValueError(f"{path} has several rows for {_runs.listed(tasks[tasks.duplicated()])}")
    return dict(zip(tasks, zip(table["low"], table["high"], strict=True), strict=True))
