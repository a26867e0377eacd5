"""What a tree is stored as, and whether a checkpoint holds that."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxroll._core import meshes, trees
from jaxroll._core.count import Count
from jaxroll._core.state import is_state
from jaxroll._core.trees import PyTree, is_key
from jaxroll.checkpoint import _forms
from jaxroll.checkpoint._forms import Codec, Coded

_PYTHON = (bool, int, float, complex)
_SHOWN = 5
_DEVICES_HINT = (
    "A monitor has a window for each device that it was made for. Make it with "
    "monitor.init(shards={}), and use any number of devices that divides that."
)


@dataclasses.dataclass(frozen=True)
class Group:
    """Leaves in memory, and the named arrays that they are stored as."""

    codec: Codec
    places: tuple[int, ...]  # among the leaves of the whole tree
    env_axis: int | None
    arrays: dict[str, jax.ShapeDtypeStruct]
    structure: Any  # of the codec's stored tree, whose leaves are `arrays`


@dataclasses.dataclass(frozen=True)
class Plan:
    """A flattened tree with its stored names."""

    leaves: list[Any]
    structure: Any
    states: dict[str, dict[str, Any]]
    groups: list[Group]


def is_python(leaf: Any) -> bool:
    """Tells whether a leaf is a Python number."""
    return isinstance(leaf, _PYTHON) and not isinstance(leaf, np.generic)


def make(tree: PyTree) -> Plan:
    """Names every leaf of a tree of arrays or `ShapeDtypeStruct`s."""
    with_paths, structure = jax.tree.leaves_with_path(tree), trees.structure(tree)
    types = [_type(path, leaf) for path, leaf in with_paths]
    states, env_axes = {}, []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_state):
        if is_state(node):
            settings = json.loads(json.dumps(node._settings()))
            states[_name("", path)] = {"kind": _forms.kind(node), "settings": settings}
            specs = jax.tree.leaves(meshes.env_specs(node, "env"))
            env_axes += [len(spec) - 1 if len(spec) else None for spec in specs]
        else:
            env_axes.append(None)

    groups = []
    for name, coded in _walk("", structure.unflatten(range(len(types)))):
        stored = [types[i] for i in coded.leaves]
        plain = type(coded.codec) is Codec
        stored = stored[0] if plain else jax.eval_shape(coded.codec.encode, stored)
        parts, stored_structure = jax.tree.leaves(stored), trees.structure(stored)
        numbered = _walk(name, stored_structure.unflatten(range(len(parts))))
        in_order = sorted((part.leaves[0], name) for name, part in numbered)
        arrays = {name: parts[i] for i, name in in_order}
        env_axis = env_axes[coded.leaves[0]]
        groups.append(Group(coded.codec, coded.leaves, env_axis, arrays, stored_structure))

    if unnamed := set(range(len(types))) - {i for group in groups for i in group.places}:
        raise TypeError(f"{jax.tree_util.keystr(with_paths[min(unnamed)][0])} has no stored name.")
    names = [name for group in groups for name in group.arrays]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two leaves would both be stored as {twice!r}. Give them distinct keys.")
    return Plan([leaf for _, leaf in with_paths], structure, states, groups)


def compare(plan: Plan, manifest: dict[str, Any]) -> list[str]:
    """Returns a sentence for each of the first few ways that a checkpoint is unlike `plan`."""
    faults = list(_state_faults(plan, manifest["states"]))
    faults = faults or list(_array_faults(plan, manifest["arrays"]))
    return faults[:_SHOWN] + [f"And {len(faults) - _SHOWN} more."] * (len(faults) > _SHOWN)


def _state_faults(plan: Plan, saved: dict[str, Any]) -> Iterator[str]:
    for name in sorted(plan.states.keys() | saved.keys()):
        old, new = (states.get(name, {"kind": "no state"}) for states in (saved, plan.states))
        where = name or "the root"
        if old["kind"] != new["kind"]:
            yield f"At {where} the checkpoint has {old['kind']}, but like has {new['kind']}."
            continue
        for setting in sorted(old["settings"].keys() | new["settings"].keys()):
            was, now = old["settings"].get(setting), new["settings"].get(setting)
            if was != now:
                hint = " " + _DEVICES_HINT.format(was) if setting == "shards" else ""
                yield (
                    f"{new['kind']} at {where} was saved with {setting}={was}, but like has "
                    f"{setting}={now}.{hint}"
                )


def _array_faults(plan: Plan, saved: dict[str, Any]) -> Iterator[str]:
    unused = dict(saved)
    for group in plan.groups:
        for name, want in group.arrays.items():
            if (have := unused.pop(name, None)) is None:
                yield f"{name or 'The root'} is in like, but not in the checkpoint."
                continue
            same = have["dtype"] == str(want.dtype)
            if have["python"] or is_python(plan.leaves[group.places[0]]):  # these have no width
                same = not is_key(want) and _kind(have["dtype"]) == _kind(str(want.dtype))
            if not same or tuple(have["shape"]) != want.shape:
                yield (
                    f"{name or 'The root'} was saved as {have['dtype']}{have['shape']}, but like "
                    f"has {want.dtype}{list(want.shape)}."
                )
    for name in unused:
        yield f"{name or 'The root'} is in the checkpoint, but not in like."


def _kind(dtype: str) -> str:
    return next((kind for kind in ("float", "int", "complex") if kind in dtype), dtype)


def _type(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
    where = f"The leaf {jax.tree_util.keystr(path)}" if path else "The tree"
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if isinstance(leaf, (np.ndarray, np.generic, *_PYTHON)):
        array = np.asarray(leaf)
        if array.dtype == bool or jax.dtypes.issubdtype(array.dtype, np.number):
            return jax.ShapeDtypeStruct(array.shape, array.dtype)
    raise TypeError(f"{where} is {leaf!r:.80}. A checkpoint holds only numbers, arrays and keys.")


def _walk(prefix: str, tree: PyTree) -> Iterator[tuple[str, Coded]]:
    """Yields the stored name of everything in a tree whose leaves are their own numbers."""

    def has_form(node: Any) -> bool:
        return is_state(node) or isinstance(node, Count)

    for path, node in jax.tree.leaves_with_path(tree, is_leaf=has_form):
        if has_form(node):
            yield from _walk(_name(prefix, path), _forms.form(node))
        else:
            yield _name(prefix, path), node if isinstance(node, Coded) else Coded(Codec(), (node,))


def _name(prefix: str, path: Any) -> str:
    keys = (jax.tree_util.keystr((key,), simple=True) for key in path)
    escaped = [key.replace("%", "%25").replace("/", "%2F") for key in keys]
    return "/".join([prefix] * bool(prefix) + escaped)
