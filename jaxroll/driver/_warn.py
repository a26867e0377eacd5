"""Warnings that point at the user's call of `driver.run`."""

import inspect
import warnings


def at_caller(message: str) -> None:
    """Warns. The frames up to the user's differ between opening, training and closing."""
    level = 1
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("jaxroll.driver", "contextlib")
    ):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)
