"""Restoring a state into other settings than it was saved with, as a monitor allows."""

import functools
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxroll._core import meshes, state
from jaxroll._core.trees import PyTree
from jaxroll.checkpoint import _parts, _plan
from jaxroll.checkpoint._plan import Plan


def as_saved(plan: Plan, manifest: dict[str, Any], prefix: str) -> Plan:
    """Plans to read such states in their saved shapes, whole on every device."""

    def reshape(path: Any, node: Any) -> Any:
        name = _plan.name_at(prefix, path)
        saved = manifest["states"].get(name)
        if not state.converts(node) or saved is None or saved["kind"] != type(node).__name__:
            return node
        if saved == plan.states[name]:
            return node
        mesh = meshes.of(node)
        sharding = None if mesh is None else NamedSharding(meshes.as_auto(mesh), PartitionSpec())
        shapes = jax.eval_shape(lambda x: state.as_saved(x, saved["settings"]), _placed(node, None))
        return _placed(shapes, sharding)

    if plan.states == manifest["states"]:
        return plan
    like = plan.structure.unflatten(plan.leaves)
    return _plan.make(jax.tree.map_with_path(reshape, like, is_leaf=state.converts), prefix)


def converted(restored: PyTree, like: PyTree) -> PyTree:
    """Gives those states the settings and the shardings of their counterparts in `like`."""

    def convert(wanted: Any, node: Any) -> Any:
        if not state.converts(node) or state.settings(node) == state.settings(wanted):
            return node
        new = jax.jit(functools.partial(state.converted, settings=state.settings(wanted)))(node)
        return jax.tree.map(_parts.as_like, new, wanted)

    return jax.tree.map(convert, like, restored, is_leaf=state.converts)


def _placed(tree: PyTree, sharding: Any) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
