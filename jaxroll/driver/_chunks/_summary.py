"""The two figures of `monitor.summary` that the host needs after a chunk.

NumPy computes them from a few small arrays. Tracing and compiling `summary` would take longer than
everything else that the driver adds to a program.
"""

from typing import Any

import numpy as np

from jaxroll._core import state as states
from jaxroll.monitor import Monitor
from jaxroll.monitor._records import single_return


def inputs(mon: Monitor) -> dict[str, Any]:
    """Returns the arrays to fetch: each environment's latest episodes, and the time."""
    stored = states.stored(mon)
    return {"time": stored["time"], **stored["latest"]}


def on_host(mon: Monitor, fetched: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns `steps` and `return_mean`, for each run."""
    is_held = fetched["length"] > 0  # [*runs, N, K]
    choice = states.settings(mon).get("logged_return")
    with np.errstate(all="ignore"):  # The mean of no episodes is NaN.
        returns = single_return(fetched["return"].astype(float), is_held.ndim, choice)
        held = is_held.sum(-1)
        by_env = np.where(is_held, returns, 0).sum(-1) / np.maximum(held, 1)
        mean = by_env.sum(-1) / (held > 0).sum(-1)
    steps = np.asarray(fetched["time"]) * (mon.num_envs or 1)
    return {"steps": np.asarray(steps), "return_mean": np.asarray(mean)}
