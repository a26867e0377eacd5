"""Turns episode records into the columns of a monitor log."""

from __future__ import annotations

import math

import numpy as np

from jaxroll.logs import _flatten
from jaxroll.logs._flatten import RESERVED
from jaxroll.logs._pandas import pd
from jaxroll.monitor._records import Records, single_return


def runs(records: Records, run_axis: int | None) -> list[dict[str, np.ndarray]]:
    """Returns each run's valid episodes as columns: `r`, `l`, the info values, then the rest."""
    if not isinstance(records, Records):
        kind = type(records).__name__
        raise TypeError(f"Expected Records, as in `mon, records = monitor.drain(mon)`, got {kind}")
    valid = _flatten.to_host(records.valid, "valid")
    if run_axis is not None and not 0 <= run_axis < valid.ndim - 1:
        raise ValueError(f"Records of shape {valid.shape} have no axis {run_axis} for runs")
    returns = _flatten.to_host(records.episode_return, "episode_return")
    with np.errstate(invalid="ignore", over="ignore"):
        total = single_return(returns, valid.ndim, records.logged_return)
    fields = {"r": total, "l": records.length}
    fields |= _flatten.unique(
        (f"info/{name}" if name.split("/")[0] in RESERVED else name or "info", value)
        for name, value in _flatten.arrays(records.info)
    )
    fields |= {name: getattr(records, name) for name in ("step", "env", "truncated", "complete")}
    table: dict[str, np.ndarray] = {}
    by_agent = [("r", returns)] if returns.ndim > valid.ndim else []
    for name, value in [*fields.items(), *by_agent]:
        value = _flatten.to_host(value, name)
        if value.shape[: valid.ndim] != valid.shape:
            raise ValueError(f"Records: {name} has shape {value.shape}, but valid {valid.shape}")
        table |= _flatten.unique(_flatten.columns(name, value, valid.ndim), table)
    if run_axis is None:
        return [_valid_episodes(table, valid)]
    indices = [(slice(None),) * run_axis + (run,) for run in range(valid.shape[run_axis])]
    return [_valid_episodes({name: x[i] for name, x in table.items()}, valid[i]) for i in indices]


def _valid_episodes(table: dict[str, np.ndarray], valid: np.ndarray) -> dict[str, np.ndarray]:
    episodes = {name: column[valid] for name, column in table.items()}
    if math.prod(valid.shape[:-1]) > 1:
        # A leading axis may be seeds or a scan. Only along seeds does the step count restart.
        block = np.flatnonzero(valid) // valid.shape[-1]
        if np.any((np.diff(episodes["step"]) <= 0) & (np.diff(block) > 0)):
            raise ValueError(
                f"The step count does not rise along the leading axes of these records "
                f"{valid.shape}, so they are not one run's history. If an axis is seeds, give "
                "run_axis= (and num_runs= to a MonitorWriter). Otherwise pass them one by one."
            )
    return episodes


def to_dataframe(records: Records, *, run_axis: int | None = None) -> pd.DataFrame:
    """Converts episode records to a table with a row per valid episode.

    Args:
        records: From `monitor.drain`, `monitor.recent` or `collector.evaluate`. Leading axes
            other than `run_axis` are time, as a scan stacks them.
        run_axis: The axis that is seeds, if any. It becomes the column `run`.

    Returns:
        The columns of a monitor log, without `t`: `r`, `l`, the info values, `step`, `env`,
        `truncated` and `complete`. A return with trailing axes is in `r/0`, `r/1` and so on,
        and `r` is their sum, or what the monitor's `logged_return` chooses.

    Examples:
        >>> from jaxroll import Transition, logs, monitor
        >>> mon = monitor.add(monitor.init(), Transition(0.0, 0, 2.5, True, False, 0.0))
        >>> logs.to_dataframe(monitor.recent(mon))[["r", "l", "step"]]
             r  l  step
        0  2.5  1     1
    """
    frames = [pd.DataFrame(episodes) for episodes in runs(records, run_axis)]
    if run_axis is None:
        return frames[0]
    return pd.concat([frame.assign(run=run) for run, frame in enumerate(frames)], ignore_index=True)
