"""Choosing some of a step's fields, and adding new ones."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxroll._core import checks
from jaxroll._core.trees import PyTree
from jaxroll.replay._storage._layout import Layout

Fields = str | Sequence[str] | None
FLAGS = ("terminated", "truncated")


def only_fields(tree: PyTree, fields: Fields) -> PyTree:
    """Keeps the named top-level fields. A dict loses the rest; a record has None in them."""
    if fields is None:
        return tree
    names = (fields,) if isinstance(fields, str) else fields
    children = named_children(tree)
    if children is None:
        raise TypeError(
            "fields needs an example that is a dict, a dataclass or a named tuple, "
            f"got {type(tree).__name__}."
        )
    _check_names("fields: the buffer", names, children)
    if isinstance(tree, Mapping):
        return {name: children[name] for name in names}
    return _rebuild(tree, {name: x if name in names else None for name, x in children.items()})


def as_dicts(tree: PyTree) -> PyTree:
    """Turns every node whose children have names into a dict, without those that are None."""
    children = named_children(tree)
    if children is None:
        return tree
    return {name: as_dicts(x) for name, x in children.items() if x is not None}


def part_like(where: str, tree: PyTree, wanted: PyTree) -> PyTree:
    """Returns, as dicts, the fields of `tree` that the nested dicts `wanted` name."""
    if type(tree) is type(wanted) is tuple and len(tree) == len(wanted):
        return tuple(None if x is None else part for part, x in zip(tree, wanted, strict=True))
    children = named_children(tree)
    if children is None or not isinstance(wanted, dict):
        return as_dicts(tree)
    stored = {name: x for name, x in children.items() if x is not None}
    _check_names(f"{where}: the buffer", wanted, stored)
    return {name: part_like(f"{where}[{name!r}]", stored[name], x) for name, x in wanted.items()}


def merge(where: str, old: PyTree, new: PyTree) -> PyTree:
    """Returns the example `old` with the fields that only `new` has."""
    if old is None or new is None:
        return new if old is None else old
    ours = named_children(old)
    theirs = named_children(new)
    if ours is None or theirs is None:
        if Layout.of(old) != Layout.of(new):
            raise ValueError(
                f"{where}: the buffer stores {jax.tree.map(checks.describe, old)}, got "
                f"{jax.tree.map(checks.describe, new)}. Fields can be added, but not changed."
            )
        return old
    for name, x in theirs.items():
        if not isinstance(old, Mapping):
            _check_names(f"{where}: {type(old).__name__}", [name], ours)
        ours[name] = merge(f"{where}.{name}", ours.get(name), x)
    return _rebuild(old, ours)


def named_children(tree: PyTree) -> dict[Any, PyTree] | None:
    """The named children of a node, or None if its children have no names."""
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        return tree._asdict()
    if dataclasses.is_dataclass(tree) and not isinstance(tree, jax.ShapeDtypeStruct):
        fields = dataclasses.fields(tree)
        dynamic = (f for f in fields if f.metadata.get("pytree_node", not f.metadata.get("static")))
        return {f.name: getattr(tree, f.name) for f in dynamic}
    return None


def _check_names(owner: str, names: Iterable[Any], children: dict[Any, PyTree]) -> None:
    for name in names:
        if name not in children:
            known = checks.near_matches(str(name), map(str, children))
            raise ValueError(f"{owner} has no field {name!r}. {known}")


def _rebuild(like: Any, children: dict[Any, PyTree]) -> PyTree:
    kind: Any = type(like)
    if dataclasses.is_dataclass(kind):
        return dataclasses.replace(like, **children)
    return kind(**children) if isinstance(like, tuple) else kind(children)
