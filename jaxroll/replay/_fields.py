"""Choosing some of a step's fields, and adding new ones."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxroll._core import checks
from jaxroll._core.jit import jit
from jaxroll._core.trees import PyTree, zeros
from jaxroll.replay._layout import Layout
from jaxroll.replay._state import Replay, check_buffer, without_observations

Fields = str | Sequence[str] | None


def choose(tree: PyTree, fields: Fields) -> PyTree:
    """Keeps the named top-level fields. A dict loses the rest; a record has None in them."""
    if fields is None:
        return tree
    names = (fields,) if isinstance(fields, str) else fields
    if (children := named_children(tree)) is None:
        raise TypeError(
            "fields needs an example that is a dict, a dataclass or a named tuple, "
            f"got {type(tree).__name__}."
        )
    for name in names:
        if name not in children:
            known = checks.near_matches(str(name), map(str, children))
            raise ValueError(f"fields: the buffer has no field {name!r}. {known}")
    if isinstance(tree, Mapping):
        return {name: children[name] for name in names}
    return _rebuild(tree, {name: x if name in names else None for name, x in children.items()})


def add_fields(buf: Replay, example: PyTree) -> Replay:
    """Returns a buffer that also stores the new fields of `example`, as zeros for old steps.

    Steps, indices and priorities are kept. The rows are packed anew, which copies them.

    Args:
        buf: The buffer.
        example: One step with new fields: new keys of a dict, or values where there was None.
            It may repeat the old fields or leave them out, and a dict may stand for a `Transition`.

    Example:
        >>> from jaxroll import replay
        >>> buf = replay.add(replay.init({"x": 0}, capacity=2), {"x": 5})
        >>> buf = replay.add_fields(buf, {"y": 0.0})
        >>> {name: float(x) for name, x in replay.get(buf, 0).data.items()}
        {'x': 5.0, 'y': 0.0}
    """
    check_buffer(buf)
    grown = _merge("example", buf._example(), checks.spec(example))
    if buf._frames is not None:
        if not Layout.of(grown.obs) == Layout.of(grown.next_obs) == buf._frames.whole:
            raise ValueError("A compact buffer cannot add fields to obs or next_obs.")
        grown = without_observations(grown)
    return _repack(buf, Layout.of(grown))


@jit("layout")
def _repack(buf: Replay, layout: Layout) -> Replay:
    axes = (buf._length, buf._width)
    old = dict(jax.tree.leaves_with_path(buf._layout.unpack(buf._blocks, axes)))
    steps = jax.tree.map_with_path(
        lambda path, x: old[path] if path in old else zeros(x, axes), layout.example()
    )
    return dataclasses.replace(buf, _blocks=layout.pack(steps, axes), _layout=layout)


def _merge(where: str, old: PyTree, new: PyTree) -> PyTree:
    if old is None or new is None:
        return new if old is None else old
    ours, theirs = named_children(old), named_children(new)
    if ours is None or theirs is None:
        if Layout.of(old) != Layout.of(new):
            raise ValueError(
                f"{where}: the buffer stores {jax.tree.map(checks.describe, old)}, got "
                f"{jax.tree.map(checks.describe, new)}. Fields can be added, but not changed."
            )
        return old
    for name, x in theirs.items():
        if name not in ours and not isinstance(old, Mapping):
            known = checks.near_matches(str(name), ours)
            raise ValueError(f"{where}: {type(old).__name__} has no field {name!r}. {known}")
        ours[name] = _merge(f"{where}.{name}", ours.get(name), x)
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


def _rebuild(like: Any, children: dict[Any, PyTree]) -> PyTree:
    kind: Any = type(like)
    if dataclasses.is_dataclass(kind):
        return dataclasses.replace(like, **children)
    return kind(**children) if isinstance(like, tuple) else kind(children)
