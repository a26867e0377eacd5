"""How a state looks in a terminal and in a notebook."""

import html
from typing import Any

import numpy as np

from jaxroll._core.checks import describe
from jaxroll._core.trees import nbytes

_ARRAYS_IN_A_LINE = 3


def line(kind: str, title: str, arrays: list[tuple[str, Any]], size: int) -> str:
    """Returns one line with a state's settings, its first arrays and its size in bytes."""
    shown = [f"{name}: {describe(x)}" for name, x in arrays[:_ARRAYS_IN_A_LINE]]
    if len(arrays) > _ARRAYS_IN_A_LINE:
        shown.append(f"+{len(arrays) - _ARRAYS_IN_A_LINE} more")
    parts = title, ", ".join(shown), format_bytes(size)
    return f"{kind}({'; '.join(filter(None, parts))})"


def table(
    heading: str, arrays: list[tuple[str, Any]], size: int, fill: tuple[Any, int] | None
) -> str:
    """Returns an HTML table with a row for each array."""
    caption = [heading, format_bytes(size)]
    if fill:
        try:
            used = int(np.max(fill[0]))
            caption.append(f"{used:,} of {fill[1]:,} used ({used / fill[1]:.0%})")
        except (TypeError, RuntimeError):  # traced, or held by another host
            pass
    body = _row("th", "field", "shape", "dtype", "bytes")
    for name, x in arrays:
        body += _row("td", name, str(x.shape), str(x.dtype), format_bytes(nbytes(x)))
    return f"<table><caption>{html.escape(' · '.join(caption))}</caption>{body}</table>"


def _row(tag: str, *texts: str) -> str:
    cells = (f'<{tag} style="text-align:left">{html.escape(text)}</{tag}>' for text in texts)
    return f"<tr>{''.join(cells)}</tr>"


def format_bytes(count: float) -> str:
    """Formats a size as `35.2 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
