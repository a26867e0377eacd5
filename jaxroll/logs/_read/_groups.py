"""Grouping runs by the values of their labels."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from jaxroll.logs._labels import names_in

Setting = tuple[Any, ...]  # The values of some labels.
T = TypeVar("T")


def varying(tables: Sequence[pd.DataFrame]) -> list[str]:
    """Returns the labels that tell settings apart: those with several values, other than `seed`."""
    tables = [table for table in tables if len(table)]

    def count(name: str) -> int:
        values = (x[name].drop_duplicates() if name in x else pd.Series([None]) for x in tables)
        return pd.concat([x.astype(object) for x in values]).nunique(dropna=False)

    return [name for name in names_in(tables) if name != "seed" and count(name) > 1]


def check_names(tables: Sequence[pd.DataFrame], by: Iterable[str]) -> None:
    """Refuses a name that is a column of none of the runs that have rows."""
    known = dict.fromkeys(name for table in tables if len(table) for name in table)
    for name in by:
        if known and name not in known:
            raise ValueError(f"There is no label {name!r}. The columns are {list(known)[:40]}")


def split(table: pd.DataFrame, by: Sequence[str]) -> list[tuple[Setting, pd.DataFrame]]:
    """Returns a run's rows for each value that it has in some columns. A missing one is None."""
    if table.empty or not by:
        return [((None,) * len(by), table)]
    table = table.assign(**{name: np.nan for name in by if name not in table})
    parts = table.groupby(list(by), dropna=False, sort=False)
    return [(tuple(None if pd.isna(x) else x for x in values), rows) for values, rows in parts]


def gather(pairs: Iterable[tuple[Setting, T]]) -> dict[Setting, list[T]]:
    """Groups items by setting: numbers in rising order, then text, then None."""
    found: dict[Setting, list[T]] = {}
    for values, item in pairs:
        found.setdefault(values, []).append(item)
    order = sorted(found, key=lambda values: [(x is None, isinstance(x, str), x) for x in values])
    return {values: found[values] for values in order}
