"""Chooses the rows of a run that its figures rest on, and notes what is amiss with them.

Short episodes end first, so those that ended together are no fair sample. Those that began
together are one, if all of them are in the log.
"""

from __future__ import annotations

import functools
import warnings

import numpy as np

from jaxroll.logs._pandas import pd
from jaxroll.logs._read import _progress
from jaxroll.logs._read._runs import DIVERGED, Run, numbers

# Columns of environment steps. `BEGAN` is NaN for an episode outside the sample.
BEGAN = "jaxroll_began"
ENDED = "jaxroll_ended"
TOO_SHORT = "too short to score"
MAY_BE_BIASED = "too short to be fair"


def has_steps(table: pd.DataFrame) -> bool:
    """Tells whether a table's `step` counts through one run."""
    return "step" in table and table["step"].is_monotonic_increasing


def taken(run: Run) -> Run:
    """Adds the columns `BEGAN` and `ENDED` to a run's episodes."""
    table = run.table
    if table.empty or BEGAN in table or _progress.is_progress(table):
        return run
    length = numbers(table, "l") if "l" in table else np.ones(len(table))
    is_counted = has_steps(table)
    ended = numbers(table, "step") if is_counted else length.cumsum()
    flaw = ""
    unfinished = 0
    if "env" in table and pd.api.types.is_integer_dtype(table["env"]):
        began, flaw, unfinished = _side_by_side(table, length, ended, is_counted)
        if run.is_slice and (unfinished or flaw == TOO_SHORT):  # The user has left those out.
            began = np.r_[0, ended[:-1]]
            flaw = ""
            unfinished = 0
    elif "env" not in table and "index" in table and table["index"].duplicated().any():
        # Stable-Baselines3's workers in one table. Their nth episodes are a fair sample too.
        nth = pd.Series(np.r_[0, ended[:-1]]).groupby(table["index"].to_numpy())
        count = nth.transform("size")
        began = np.where(count == count.max(), nth.transform("min"), np.nan)
    else:
        began = np.r_[max(ended[0] - length[0], 0) if is_counted else 0, ended[:-1]]
    # This takes half as long as `assign`, which matters with thousands of runs.
    steps = pd.DataFrame(np.column_stack([began, ended]), table.index, _columns())
    table = pd.concat([table, steps], axis=1)
    return run._replace(table=table, flaw=run.flaw or flaw, unfinished=unfinished)


@functools.cache
def _columns() -> pd.Index:
    """Not a constant, since that would import pandas along with this module."""
    return pd.Index([BEGAN, ENDED])


def _side_by_side(
    table: pd.DataFrame, length: np.ndarray, ended: np.ndarray, is_counted: bool
) -> tuple[np.ndarray, str, int]:
    """Returns `BEGAN`, the sample's flaw, and how many environments it does not wait for."""
    env = table["env"].to_numpy()
    # In NumPy, since a pandas groupby for each of thousands of runs adds up to many seconds.
    order = np.argsort(env, kind="stable")
    firsts = np.unique(env[order], return_index=True)[1]
    began = np.zeros(len(env))
    began[order[1:]] = ended[order[:-1]]
    began[order[firsts]] = 0
    num_envs = int(env.max()) + 1
    if is_counted and pd.api.types.is_integer_dtype(table["step"]):
        # The last environments may have no row. Each time step adds the true number to `step`.
        per_time_step = (ended - began) // np.maximum(length, 1)
        most = min(np.gcd.reduce(ended.astype(int)), per_time_step.min())
        if most >= num_envs:  # Not in an evaluation, whose `step` is the sum of the lengths.
            # With one episode of one length in each environment, `most` may be a multiple.
            is_one_each = 1 < len(env) == num_envs == len(firsts)
            num_envs = num_envs if is_one_each else int(most)
            began = ended - num_envs * length
    # A log that starts in mid-run has only the long ones of the episodes that began before it.
    start = min(np.fmin.reduceat(began[order], firsts).max(), ended[0] - num_envs * length.min())
    # From its last end, an environment's episodes are unknown. One that has hung is not waited for.
    last = np.fmax.reduceat(ended[order], firsts)
    lively = last[last >= np.median(last) - 2 * np.max(ended - began)]
    few = max(1, num_envs // 20)  # More have not hung, but are in longer episodes than any so far.
    last = lively if num_envs - len(lively) <= few else last
    unfinished = num_envs - len(last)
    fair = (began >= start) & (began < last.min())
    if unfinished <= few and fair.sum() > 2 * unfinished:
        return np.where(fair, began, np.nan), "", unfinished
    if began.min() > 0:  # In mid-run, long episodes end too.
        return began, MAY_BE_BIASED, 0
    return np.full(len(env), np.nan), TOO_SHORT, unfinished


def checked(run: Run, column: str, subject: str) -> Run:
    """Marks a run with no values, or with none from some row on. Warns of cut-off episodes."""
    if run.table.empty:
        kind = "rows" if _progress.is_progress(run.table) else "episodes"
        return run._replace(flaw=run.flaw or f"with no {kind}")
    count = run.table["complete"].isin([False]).sum() if "complete" in run.table else 0
    if count:
        warnings.warn(f"{subject} counts {count} episode(s) that were cut off", stacklevel=3)
    gaps = np.diff(np.flatnonzero(np.r_[np.isfinite(numbers(run.table, column)), True]))
    if not len(gaps):
        return run._replace(flaw=run.flaw or "with only NaN")
    # A value that is missing now and then may also be missing from the last rows.
    if gaps[-1] - 1 > 10 * (gaps[:-1].max(initial=1) - 1):
        return run._replace(flaw=DIVERGED)
    return run
