"""Decides which runs are seeds of one setting, and names each such group."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxroll.logs._read import _sample
from jaxroll.logs._read._runs import Run

# What tells a group from the others: a "task", a "folder", and a "NAME=" for each setting.
Title = dict[str, str]

_SEED = re.compile(r"(.*[/_])?seed", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"name|(.*/)?(out|output|resume|overwrite|num_seeds|(run|job)[_/]?(name|id)|wandb[_/].*"
    r"|(out|output|log|save|run|work|checkpoint|ckpt|results?)_?(dir|path|folder))",
    re.IGNORECASE,
)
# A path's last `seed0`, `s0`, `run_0` or folder `0`. In `batch_32`, the number is a setting.
_SEED_IN_PATH = re.compile(
    r"(.*)(?:(?<![^/_.,-])(?:seed|s|run|trial|rep)[_=-]?\d+(?![^/_,-])|(?<![^/])\d+(?![^/]))",
    re.IGNORECASE,
)
_MAX_NAMED = 3  # Configs that differ in more values are named by their folders.


def split(runs: Sequence[Run], by: Sequence[str] | None) -> list[Run]:
    """Splits runs by the values of their labels and of `by`, and takes each part's sample."""
    known = dict.fromkeys(name for run in runs for name in (*run.settings, *run.table))
    for name in by or ():
        if name not in known and any(len(run.table) for run in runs):
            raise ValueError(f"There is no label {name!r}. The names are {list(known)[:60]}")
    parts = []
    for run in runs:
        names = [*run.labels, *(name for name in by or () if name not in run.settings)]
        names = [name for name in dict.fromkeys(names) if name in run.table]
        if run.table.empty or not names:
            parts.append(run)
            continue
        if _sample.has_steps(run.table):  # Otherwise the table may join several runs.
            run = _sample.taken(run)
        for values, rows in run.table.groupby(names, dropna=False, sort=False):
            labels = {x: None if pd.isna(y) else y for x, y in zip(names, values, strict=True)}
            parts.append(run._replace(table=rows, labels=run.labels | labels))
    return list(map(_sample.taken, parts))


def gather(runs: Sequence[Run], by: Sequence[str] | None) -> list[tuple[Title, list[Run]]]:
    """Groups the runs from `split`. Only `by=[]` joins unrelated folders, and nothing tasks."""
    labels = list(dict.fromkeys(name for run in runs for name in run.labels))
    config = list(dict.fromkeys(name for run in runs for name in run.config if name not in labels))
    ignored = {name for name in config if _is_bookkeeping(name, runs)}
    tasks = _grouped(runs, lambda run: [run.task])
    if by is None:
        labels = [name for name in labels if name != "seed" and _varies(name, runs)]
        config = [name for name in config if name not in ignored and not _SEED.fullmatch(name)]
        config = [name for name in config if any(_varies(name, task) for task in tasks)]
    else:
        labels = list(by)
        config = []
    groups = []
    for group in _grouped(runs, lambda run: [run.task, *map(run.settings.get, labels + config)]):
        together = by == [] or _differ_by_their_own_account(group, ignored)
        groups += [group] if together else _grouped(group, lambda run: ["/".join(_stem(run))])

    parents = ["/".join(_stem(run)[:-1]) for run in runs]
    shared = len(Path(os.path.commonpath(parents or [""])).parts)
    is_few = len(config) <= _MAX_NAMED and all(x in run.config for x in config for run in runs)
    brief = labels + config if is_few else labels
    for names, has_folder in (brief, False), (brief, True), (labels + config, True):
        titles = []
        for run, *_ in groups:
            title = {"task": run.task or "unknown task"} if len(tasks) > 1 else {}
            if has_folder:
                title["folder"] = "/".join(_stem(run)[shared:])
            titles.append(title | {f"{name}=": str(run.settings.get(name)) for name in names})
        if len(set(map(str, titles))) == len(titles):
            break
    return list(zip(titles, groups, strict=True))


def _varies(name: str, runs: Iterable[Run]) -> bool:
    return len({run.settings.get(name) for run in runs}) > 1


def _is_bookkeeping(name: str, runs: Sequence[Run]) -> bool:
    """Tells whether a value of the configs only names the run, or says where it is kept."""

    def names_the_run(run: Run) -> bool:
        text = run.config[name]
        if not isinstance(text, str):
            return False
        is_own_path = "/" in text and text.rstrip("/").rpartition("/")[2] in run.place.split("/")
        seed = re.escape(str(run.settings.get("seed", "")))
        has_seed = seed and re.search(rf"(^|[/_= -]|seed){seed}($|[/_ -])", text)
        return bool(is_own_path or has_seed or re.search(r"seed[_=-]?\d", text))

    having = [run for run in runs if name in run.config]
    # A setting such as "resnet_1" may match one seed by chance, but then stays as the seed changes.
    follows = all(map(names_the_run, having)) and (
        _varies("seed", having) or not any("seed" in run.settings for run in having)
    )
    return follows or bool(_BOOKKEEPING.fullmatch(name))


def _differ_by_their_own_account(runs: Sequence[Run], ignored: set[str]) -> bool:
    """Tells whether labels or configs, such as a `seed`, explain why these are in other folders."""
    accounts = [frozenset(x for x in run.settings.items() if x[0] not in ignored) for run in runs]
    have_same_names = len({frozenset(dict(account)) for account in accounts}) == 1
    placed = {(account, *_stem(run)) for account, run in zip(accounts, runs, strict=True)}
    return have_same_names and len(placed) == len(set(accounts))


def _stem(run: Run) -> list[str]:
    """Returns the parts of a run's place, without the number of its seed."""
    parts = _SEED_IN_PATH.sub(r"\1", run.place.replace(os.sep, "/"), count=1).split("/")
    return list(filter(None, (part.strip("_,-") for part in parts)))


def _grouped(runs: Iterable[Run], key: Callable[[Run], list[Any]]) -> list[list[Run]]:
    """Groups runs by some values: numbers in rising order, then text, then None."""
    found: dict[tuple, list[Run]] = {}
    for run in runs:
        found.setdefault(tuple(key(run)), []).append(run)
    order = sorted(found, key=lambda values: [(x is None, isinstance(x, str), x) for x in values])
    return [found[values] for values in order]
