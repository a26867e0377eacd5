"""A figure of several panels."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_COLUMNS = 3
_PANEL_INCHES = 6.4, 4.8


def new(count: int) -> tuple[Figure, list[Axes]]:
    """Returns a figure that pyplot does not know, and its panels."""
    rows = math.ceil(count / _COLUMNS)
    across = math.ceil(count / rows)
    size = across * _PANEL_INCHES[0], rows * _PANEL_INCHES[1]
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, across, i + 1) for i in range(count)]


def new_axes() -> Axes:
    """Returns the axes of a new figure, which a notebook or `pyplot.show` displays."""
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]
