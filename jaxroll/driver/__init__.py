"""Runs a training loop in compiled chunks, with progress, logs and checks between them."""

from jaxroll.driver._result import Result
from jaxroll.driver._run import run
from jaxroll.driver._stop import Stop

__all__ = ["Result", "Stop", "run"]
