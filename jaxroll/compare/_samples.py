"""Checks a table of scores, puts its tasks on one scale, and splits it into samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxroll.logs._read._runs import listed

Bounds = Mapping[Any, Sequence[float]]
Samples = list[np.ndarray]  # one method's scores: for each task, its runs' in rising order

_SAME_SCALE = 5  # the largest ratio between the sizes of scores that may be averaged as they are


def checked(scores: pd.DataFrame, methods: Sequence[Any] | None = None) -> pd.DataFrame:
    """Returns the rows of some methods, by default all, provided that they have the same tasks."""
    if not isinstance(scores, pd.DataFrame):
        raise TypeError(
            f"scores must be a DataFrame, as from logs.load_scores, got {type(scores).__name__}"
        )
    if not {"method", "task", "score"} <= set(scores) or scores.empty:
        raise ValueError(
            f"scores needs rows with a method, a task and a score, and has {len(scores)} row(s) "
            f"with the columns {list(scores)}"
        )
    blank = scores[["method", "task"]].isna().any(axis=1)
    if blank.any():
        raise ValueError(f"These rows have no method or no task: {listed(scores.index[blank])}")
    try:
        values = pd.to_numeric(scores["score"]).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The scores must be numbers: {error}") from None
    keys = [name for name in ("method", "task", "run") if name in scores]
    table = scores[keys].astype(object).assign(score=values).reset_index(drop=True)
    if methods is not None:
        known = table["method"].unique().tolist()
        for method in methods:
            if method not in known:
                raise ValueError(f"There is no method {method!r}, only {listed(known)}")
        table = table[table["method"].isin(methods)]
    if np.isinf(table["score"]).any():
        raise ValueError(f"These scores are infinite: {_named(table[np.isinf(table['score'])])}")
    if "run" in table and table.duplicated(keys).any():
        raise ValueError(f"These runs have several rows: {_named(table[table.duplicated(keys)])}")
    counts = _counts(table)
    if (counts == 0).any():
        raise ValueError(
            f"Methods are compared on the same tasks, but there is no run of {_cells(counts == 0)}."
            " Run those, or leave out the task or the method with `without`. If these methods are "
            "one, name the settings that tell methods apart with `by`."
        )
    return table


def _counts(table: pd.DataFrame) -> pd.Series:
    every = pd.MultiIndex.from_product([table["method"].unique(), table["task"].unique()])
    return table.groupby(["method", "task"]).size().reindex(every, fill_value=0)


def _cells(chosen: pd.Series) -> str:
    return listed(f"{method} on {task}" for method, task in chosen.index[chosen])


def _named(rows: pd.DataFrame) -> str:
    runs = [f" ({run})" for run in rows["run"]] if "run" in rows else [""] * len(rows)
    return listed(map("{} on {}{}".format, rows["method"], rows["task"], runs))


def note_lone_seeds(table: pd.DataFrame) -> list[str]:
    """Returns a note of the methods that have one run of some task, if there are any."""
    lone = _counts(table) == 1
    return [f"One seed gives no interval: {_cells(lone)}."] if lone.any() else []


def note_diverged(table: pd.DataFrame, treatment: str) -> list[str]:
    """Returns a note of the runs that diverged and of what is done with them, if there are any."""
    diverged = table[table["score"].isna()]
    return [f"Diverged, and {treatment}: {_named(diverged)}."] if len(diverged) else []


def has_unit_scale(table: pd.DataFrame) -> bool:
    """Tells whether scores may be normalized already, so that 1 is a target to fall short of."""
    return bool(table["score"].abs().max() <= _SAME_SCALE)


def why_bounds_are_needed(table: pd.DataFrame) -> str:
    """Says why the scores cannot be aggregated as they are, or nothing if they can."""
    if table["score"].hasnans:
        return f"A run that diverged has no score: {_named(table[table['score'].isna()])}."
    spans: Any = table.groupby("task")["score"].agg(["min", "max"])
    sizes = spans.abs().max(axis=1).clip(lower=1)  # Success rates of 0.01 and 0.9 share a scale.
    if sizes.max() > _SAME_SCALE * sizes.min():
        apart = [sizes.idxmin(), sizes.idxmax()]
    elif spans["max"].min() < -1 and spans["min"].max() > 1:
        apart = [spans["max"].idxmin(), spans["min"].idxmax()]
    else:
        return ""
    a, b = (f"{x} has {spans['min'][x]:.4g} to {spans['max'][x]:.4g}" for x in apart)
    return f"The tasks' scores are on different scales: {a}, and {b}."


def normalized(table: pd.DataFrame, normalize: Bounds | None) -> pd.DataFrame:
    """Returns the scores on one scale. Those of runs that diverged stay NaN."""
    if normalize is None:
        reason = why_bounds_are_needed(table)
        if reason:
            raise ValueError(
                f"{reason} Pass normalize={{task: (low, high)}}, with (0, 1) for scores that are "
                "normalized already."
            )
        return table
    if not isinstance(normalize, Mapping):
        raise TypeError(f"normalize must map each task to (low, high), got {normalize!r:.80}")
    tasks = table["task"].unique()
    missing = [task for task in tasks if task not in normalize]
    if missing:
        raise ValueError(f"normalize has no (low, high) for {listed(missing)}")
    bounds = {task: _pair(task, normalize[task]) for task in tasks}
    low, high = np.array([bounds[task] for task in table["task"]]).T
    return table.assign(score=(table["score"] - low) / (high - low))


def _pair(task: Any, given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise ValueError(
            f"normalize needs two finite numbers for {task}, with low below high, got {given!r:.80}"
        )
    return low, high


def split(table: pd.DataFrame) -> dict[Any, Samples]:
    """Returns each method's samples, in an order that does not depend on that of the rows."""
    scores = table["score"].to_numpy()
    samples: dict[Any, Samples] = {}
    cells: Any = table.groupby(["method", "task"]).indices
    for method, task in sorted(cells, key=lambda cell: tuple(map(str, cell))):
        samples.setdefault(method, []).append(np.sort(scores[cells[method, task]]))
    return samples


def floored(samples: Samples) -> Samples:
    """Gives a run that diverged the score 0, or that of its worst fellow seed if that is lower."""
    return [np.where(np.isnan(x), np.nanmin(x, initial=0), x) for x in samples]
