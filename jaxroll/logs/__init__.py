"""Episode logs and progress tables, in the formats that other tools already read."""

from jaxroll.logs._logger import Logger
from jaxroll.logs._progress import load_progress
from jaxroll.logs._records import to_dataframe
from jaxroll.logs._results import (
    LoadMonitorResultsError,
    get_monitor_files,
    load_results,
    load_runs,
)
from jaxroll.logs._stream import stream
from jaxroll.logs._writer import MonitorWriter

__all__ = [
    "LoadMonitorResultsError",
    "Logger",
    "MonitorWriter",
    "get_monitor_files",
    "load_progress",
    "load_results",
    "load_runs",
    "stream",
    "to_dataframe",
]
