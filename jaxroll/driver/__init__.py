"""Runs a training loop in compiled chunks, with progress, logs and checks between them."""

from jaxroll.driver._result import Result
from jaxroll.driver._run import run

__all__ = ["Result", "run"]
