"""Reading the checkpoints of earlier releases, whose states had other fields."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from jaxroll._core import meshes, state
from jaxroll._core.codecs import ABSENT
from jaxroll._core.jit import jit
from jaxroll._core.trees import PyTree
from jaxroll.checkpoint import _plan
from jaxroll.checkpoint._plan import Plan


def without_newer(plan: Plan, manifest: dict[str, Any]) -> Plan:
    """Plans to fill in, and not read, the fields marked `ABSENT` that a checkpoint lacks."""
    values = dict(_absent_values(_numbered(plan)))
    fills = {}
    groups = []
    for group in plan.groups:
        i = group.leaf_indices[0]
        if i in values and group.arrays.keys().isdisjoint(manifest["arrays"]):
            fills[i] = values[i]
        else:
            groups.append(group)
    return dataclasses.replace(plan, groups=groups, fills=fills)


def without_retired(manifest: dict[str, Any], like: PyTree, prefix: str) -> dict[str, Any]:
    """Leaves out of a manifest the arrays that the states of `like` no longer have."""
    retired = _plan.retired(like, prefix)
    arrays = {name: x for name, x in manifest["arrays"].items() if name not in retired}
    return manifest | {"arrays": arrays}


def upgraded(plan: Plan, leaves: list[Any]) -> list[Any]:
    """Lets each state work out its leaves that were filled in, from those that were read."""
    leaves = list(leaves)
    for node in jax.tree.leaves(_numbered(plan), is_leaf=state.has_upgrade):
        places = jax.tree.leaves(node)
        if state.has_upgrade(node) and not plan.fills.keys().isdisjoint(places):
            new = jax.tree.leaves(_upgraded(jax.tree.map(leaves.__getitem__, node)))
            for i, x in zip(places, new, strict=True):
                if i in plan.fills:
                    leaves[i] = _placed_like(x, leaves[i])
    return leaves


_upgraded = jit()(state.upgraded)


def _placed_like(x: jax.Array, like: Any) -> Any:
    if not isinstance(like, jax.Array):
        return jax.device_get(x)
    return meshes.put(x, like.sharding) if like.committed else x


def _numbered(plan: Plan) -> PyTree:
    return plan.structure.unflatten(range(len(plan.leaves)))


def _absent_values(numbered: PyTree) -> Iterator[tuple[int, Any]]:
    def marked(node: Any) -> list[dataclasses.Field[Any]]:
        fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
        return [field for field in fields if ABSENT in field.metadata]

    def is_marked_child(node: Any) -> bool:
        return node is not numbered and bool(marked(node))

    for field in marked(numbered):
        for i in jax.tree.leaves(getattr(numbered, field.name)):
            yield i, field.metadata[ABSENT]
    for node in jax.tree.leaves(numbered, is_leaf=is_marked_child):
        if is_marked_child(node):
            yield from _absent_values(node)
