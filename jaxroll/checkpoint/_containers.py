"""The lists, tuples, dicts and Counts of a saved tree, which its arrays' names do not tell apart.

Each is listed as `[kind, keys]` under the prefix of its children's names: "" or "learner/".
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import jax
import numpy as np

from jaxroll._core import state, statics
from jaxroll._core.count import Count
from jaxroll._core.trees import PyTree
from jaxroll.checkpoint import _plan

Containers = dict[str, list[Any]]

_SEQUENCES = {"list": list, "tuple": tuple}


def of_plan(plan: _plan.Plan) -> Containers:
    """Returns the containers for the manifest."""
    found = dict(_walk("", plan.structure.unflatten(plan.leaves)))
    for group in plan.groups:  # A codec stores a tree of its own.
        found.update(_walk(_prefix(group.name), group.structure.unflatten(group.arrays.values())))
    return found


def _walk(prefix: str, node: PyTree) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(node, Count):
        yield prefix, ["count", _plan.COUNT_WORDS]
        return
    if state.is_state(node):
        node = state.stored(node)
    children = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    if node is None or statics.is_static(node) or (children and not children[0][0]):
        return
    keys = [_key(path) for path, _ in children]
    kind = type(node).__name__ if type(node) in _SEQUENCES.values() else "dict"
    yield prefix, [kind, keys]
    for key, (_, child) in zip(keys, children, strict=True):
        yield from _walk(f"{prefix}{_plan.escape(str(key))}/", child)


def _key(path: Any) -> int | str:
    """A child's index, or its key if that is an integer. Any other key is kept as text."""
    key: Any = getattr(path[0], "key", getattr(path[0], "idx", None))
    if isinstance(key, np.integer):
        key = key.item()
    return key if type(key) in (int, bool) else jax.tree_util.keystr(path, simple=True)


def of_manifest(manifest: dict[str, Any]) -> Containers:
    """Returns a checkpoint's containers. Earlier releases listed none, so the names must do."""
    if "containers" in manifest:
        return manifest["containers"]
    arrays = manifest["arrays"]
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for name in () if list(arrays) == [""] else arrays:
        prefix = ""
        for key in name.split("/"):
            children[prefix][unquote(key)] = None
            prefix += f"{key}/"

    def guess(prefix: str, keys: list[str]) -> list[Any]:
        if all(key.isdecimal() and str(int(key)) == key for key in keys):
            numbers = sorted(map(int, keys))
            return ["list" if numbers == list(range(len(keys))) else "dict", numbers]
        if set(keys) == set(_plan.COUNT_WORDS):
            high, low = (arrays.get(prefix + key, {}) for key in keys)
            if high.get("dtype") == low.get("dtype") == "uint32" and high["shape"] == low["shape"]:
                return ["count", keys]
        return ["dict", keys]

    return {prefix: guess(prefix, list(keys)) for prefix, keys in children.items()}


def nest(containers: Containers, leaves: dict[str, Any], at: str) -> PyTree:
    """Returns the tree named `at`, given its leaves by name. What was not stored is None."""
    unused = dict(leaves)

    def build(name: str, prefix: str) -> PyTree:
        if prefix not in containers:
            return unused.pop(name, None)
        kind, keys = containers[prefix]
        names = {key: prefix + _plan.escape(str(key)) for key in keys}
        children = {key: build(child, f"{child}/") for key, child in names.items()}
        if kind == "count" and names["high"] in leaves:
            return np.asarray(children["high"].astype(np.uint64) << 32 | children["low"])
        return _SEQUENCES[kind](children.values()) if kind in _SEQUENCES else children

    tree = build(at, _prefix(at))
    if unused:  # as for a state under the root's key "", whose names lack that key
        raise ValueError(f"The checkpoint does not say where {min(unused)!r} lies. Give like=.")
    return tree


def joined(manifest: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the entry of each leaf that `nest` gives, where a Count is one array."""
    containers = of_manifest(manifest)
    entries = {}
    for name, entry in manifest["arrays"].items():
        parent = name.rpartition("/")[0]
        if containers.get(_prefix(parent), ["dict"])[0] == "count":
            entries[parent] = entry | {"dtype": "uint64"}
        else:
            entries[name] = entry
    return entries


def _prefix(name: str) -> str:
    return f"{name}/" if name else ""
