"""The picture of a rollout."""

import numpy as np
from jax.typing import ArrayLike
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxroll.plot import _panels
from jaxroll.transition import Transition


def rollout(steps: Transition, *, mask: ArrayLike | None = None, ax: Axes | None = None) -> Axes:
    """Draws each environment's rewards over time, marking terminations and truncations.

    Args:
        steps: Transitions of shape [T, N] or [T]. Trailing reward axes are summed.
        mask: Which steps are real, in the same shape. The others are grey and unmarked.
        ax: Where to draw. By default, a new figure.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxroll import Transition, plot
        >>> ends = np.array([False, True, False])
        >>> steps = Transition(None, None, np.ones(3), ends, np.zeros(3, bool), None)
        >>> plot.rollout(steps, ax=Figure().subplots()).get_xlabel()
        'time step'
    """
    shape = np.shape(steps.terminated)
    if len(shape) not in (1, 2) or 0 in shape:
        raise ValueError(f"Expected steps of shape [T, N] or [T], got {shape}")
    if mask is not None and np.shape(mask) != shape:
        raise ValueError(f"Expected a mask of shape {shape}, got {np.shape(mask)}")
    real, terminated, truncated = (
        np.asarray(flag, bool).reshape(shape[0], -1)
        for flag in (np.ones(shape) if mask is None else mask, steps.terminated, steps.truncated)
    )
    reward = np.asarray(steps.reward, np.float64).reshape(*real.shape, -1).sum(-1)

    ax = ax or _panels.new_axes()
    image = ax.imshow(
        np.ma.masked_where(~real, reward).T,
        cmap=colormaps["Blues"].with_extremes(bad="0.75"),
        aspect="auto",
        interpolation="nearest",
    )
    ax.figure.colorbar(image, ax=ax, label="reward")
    for name, flag, marker, color in (
        ("terminated", terminated, "X", "tab:red"),
        ("truncated", truncated & ~terminated, "o", "gold"),
    ):
        time, env = np.nonzero(flag & real)
        ax.scatter(time, env, marker=marker, c=color, edgecolors="k", linewidths=0.5, label=name)
    ax.set(xlabel="time step", ylabel="environment")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    return ax
