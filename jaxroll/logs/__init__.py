"""Episode logs and progress tables, in the formats that other tools already read."""

from jaxroll.logs._description import load_config
from jaxroll.logs._read._progress import load_progress
from jaxroll.logs._read._results import (
    LoadMonitorResultsError,
    get_monitor_files,
    load_results,
    load_runs,
)
from jaxroll.logs._read._scores import load_scores
from jaxroll.logs._write._logger import Logger
from jaxroll.logs._write._records import to_dataframe
from jaxroll.logs._write._stream import stream
from jaxroll.logs._write._writer import MonitorWriter

__all__ = [
    "LoadMonitorResultsError",
    "Logger",
    "MonitorWriter",
    "get_monitor_files",
    "load_config",
    "load_progress",
    "load_results",
    "load_runs",
    "load_scores",
    "stream",
    "to_dataframe",
]
