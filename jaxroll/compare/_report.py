"""Works out all that the figure and the tables of a comparison show."""

import itertools
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxroll.compare import _samples, _statistics
from jaxroll.compare._samples import Bounds, Samples
from jaxroll.logs._read import _runs
from jaxroll.logs._read._results import natural_order
from jaxroll.logs._read._scores import Scores

_ALL_PAIRS = 5  # Of more methods, only the first is set against each of the others.
_FIRST_EPISODES = 20


class Report(NamedTuple):
    """A comparison of methods across tasks."""

    scores: Scores
    methods: list[str]  # in the order of their paths
    tasks: list[str]
    bounds: Bounds | None
    samples: dict[str, Samples]  # normalized
    aggregates: pd.DataFrame
    pairs: dict[tuple[str, str], tuple[float, float, float]]  # the probabilities of improvement
    notes: list[str]  # what a reader must know, in sentences


def of(scores: Scores, normalize: Bounds | None) -> Report:
    """Returns the report, and warns of what is amiss."""
    raw = _samples.checked(scores.table)
    amiss = list(scores.notes)
    reason = _samples.why_bounds_are_needed(raw) if normalize is None else ""
    if reason:
        normalize = _own_bounds(scores)
        amiss.append(
            f"{reason} So 0 is each task's lowest score at the start or the end of these runs, and "
            "1 its highest at the end. For a fixed scale, give normalize."
        )
    table = _samples.normalized(raw, normalize)
    amiss += _samples.note_diverged(table, _statistics.FLOORED) + _samples.note_lone_seeds(table)
    for note in amiss:
        warnings.warn(note, stacklevel=3)

    methods = table["method"].unique().tolist()
    tasks = sorted(table["task"].unique(), key=natural_order)
    samples = _samples.split(table)
    pairs = list(itertools.combinations(methods, 2))
    if len(methods) > _ALL_PAIRS:
        pairs = pairs[: len(methods) - 1]
    chances = {(a, b): _statistics.chance_to_beat(samples[a], samples[b]) for a, b in pairs}
    aggregates = _statistics.aggregates(table, is_normalized=normalize is not None)
    counts = sorted({len(x) for own in samples.values() for x in own})
    seeds = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    subject = "One task" if len(tasks) == 1 else f"{len(tasks)} tasks of equal weight"
    notes = [
        f"{subject}, with {seeds} seed{'' if seeds == 1 else 's'} a method. {scores.meaning} "
        "Intervals are 95% stratified bootstrap intervals over seeds."
    ]
    if aggregates["value"].hasnans:
        notes.append("The scores are not normalized, so there is no optimality gap.")
    return Report(scores, methods, tasks, normalize, samples, aggregates, chances, notes + amiss)


def _own_bounds(scores: Scores) -> Bounds:
    """Takes the start of training for the low, so that noise in the scores is not blown up."""
    first = _FIRST_EPISODES if scores.x == "steps" else 1
    starts = [
        _runs.numbers(run.table, scores.column)[:first].mean() if len(run.table) else np.nan
        for run in scores.runs
    ]
    table = scores.table.assign(start=np.where(np.isfinite(starts), starts, np.nan))
    lows = table.groupby("task")[["start", "score"]].min().min(axis=1).fillna(0)
    highs = table.groupby("task")["score"].max()
    # Where no run rose above the lowest score, all get 0.
    highs = highs.where(highs > lows, lows + 1)
    return dict(zip(lows.index, zip(lows, highs, strict=True), strict=True))
