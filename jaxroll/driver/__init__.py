"""Runs a training loop in compiled chunks, with progress, logs and checks between them."""

from jaxroll.driver._run import Result, run

__all__ = ["Result", "run"]
