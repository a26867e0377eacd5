"""How an `Env` shows its observations, actions and time limit."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxroll._core import checks, display
from jaxroll._core.state import is_state
from jaxroll._core.trees import PyTree
from jaxroll.envs._spaces import Box, Discrete

_PARTS_IN_TEXT = 6


def text(title: list[str], parts: dict[str, Callable[[], PyTree]]) -> str:
    """Returns a few lines, given the functions that find the observations and the rest."""
    shown = []
    for rows in _rows(parts):
        shown += display.first([f"{name}: {value}" for name, value in rows], _PARTS_IN_TEXT)
    return display.paragraph("Env", title, shown)


def table(title: list[str], parts: dict[str, Callable[[], PyTree]]) -> str:
    """Returns the same as HTML, with every part."""
    rows = [row for rows in _rows(parts) for row in rows]
    return display.grid([f"Env({', '.join(title)})"], ["part", "of one environment"], rows)


def _rows(parts: dict[str, Callable[[], PyTree]]) -> list[list[tuple[str, str]]]:
    found = []
    for name, find in parts.items():
        try:
            rows = [(path, _leaf(x)) for path, x in display.named(name, find(), is_state)]
        except Exception as error:  # A broken environment is the one most often printed.
            rows = [(name, f"unknown ({type(error).__name__})")]
        found.append(rows or [(name, "None")])
    return found


def _leaf(x: Any) -> str:
    if isinstance(x, Discrete):
        return f"Discrete({_bound(x.n, is_shaped=True)})"
    if is_state(x):
        return type(x).__name__
    if isinstance(x, Box):
        return f"Box({_bound(x.low)}, {_bound(x.high)}, {x.shape})"
    return _bound(x, is_shaped=True)


def _bound(x: Any, *, is_shaped: bool = False) -> str:
    """Shows the values where there are few, or where a bound has the same in every place."""
    values = display.read(x)
    if values is None:
        return checks.describe(x)
    if not is_shaped and np.unique(values).size == 1:
        return display.numbers(values.flat[0])
    return display.few(values) or checks.describe(values)
