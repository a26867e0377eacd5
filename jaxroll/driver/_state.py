"""Readies a user's state to be carried and donated by one compiled program."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxroll._core import meshes
from jaxroll._core.state import is_state

Update = Callable[[Any, jax.Array], tuple[Any, Any]]


def prepare(update: Update, state: Any, key: jax.Array, *, donate: bool, keep: jax.Array) -> Any:
    """Returns the state with the types `update` keeps, in buffers that are safe to donate.

    No buffer is in it twice, and none is that of `keep`. Without `donate`, all are new.
    """
    state = _settle_types(update, _place(state), key)
    seen = {_buffer(jnp.asarray(keep))}

    def own(leaf: jax.Array) -> jax.Array:
        if not donate or _buffer(leaf) in seen:
            home = leaf.sharding if leaf.committed else None
            return meshes.put(leaf, home, may_alias=False)
        seen.add(_buffer(leaf))
        return leaf

    return jax.tree.map(own, state)


def shardings(state: Any) -> Any:
    """Returns the shardings to hold the state to, or None if it is on one device."""
    return None if _mesh(state) is None else jax.tree.map(lambda leaf: leaf.sharding, state)


def replicated(state: Any) -> NamedSharding | None:
    """Returns the sharding that puts a copy on every device of the state's mesh, if it has one."""
    mesh = _mesh(state)
    return None if mesh is None else NamedSharding(mesh, PartitionSpec())


def _buffer(leaf: jax.Array) -> int:
    return leaf.addressable_data(0).unsafe_buffer_pointer()


def _mesh(tree: Any) -> Any:
    found = (leaf.sharding for leaf in jax.tree.leaves(tree))
    return next((s.mesh for s in found if isinstance(s, NamedSharding)), None)


def _place(state: Any) -> Any:
    """Puts every leaf where a chunk will leave it. A leaf that moved would force a compilation."""
    state = jax.tree.map_with_path(_to_array, state)
    home: jax.sharding.Sharding | None = replicated(state)
    if home is None:
        home = next((leaf.sharding for leaf in jax.tree.leaves(state) if leaf.committed), None)
    if home is None:
        return state
    return jax.tree.map(lambda leaf: leaf if leaf.committed else meshes.put(leaf, home), state)


def _to_array(path: Any, leaf: Any) -> jax.Array:
    if isinstance(leaf, jax.Array):
        return leaf
    array = jnp.array(leaf)
    if jnp.issubdtype(array.dtype, jnp.integer) and not np.array_equal(array, leaf):
        raise ValueError(
            f"state{jax.tree_util.keystr(path)} does not fit in {array.dtype}. Use a "
            "jaxroll.Count, or jax_enable_x64."
        )
    return array


def _settle_types(update: Update, state: Any, key: jax.Array) -> Any:
    """Gives weakly typed leaves, such as a Python 0, the types they have after an update."""
    structure: object = jax.tree.structure(state)
    while True:
        result = jax.eval_shape(update, state, key)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("update must return a pair, (state, metrics). metrics may be {}.")
        if structure != jax.tree.structure(result[0]):
            raise TypeError(
                "update must return (state, metrics), with the state's structure unchanged. "
                f"Expected {_outline(state)}, got {_outline(result[0])}"
            )
        settled = jax.tree.map_with_path(_settle_leaf, state, result[0])
        if all(jax.tree.leaves(jax.tree.map(lambda a, b: a is b, state, settled))):
            return state
        state = settled


def _outline(tree: Any) -> str:
    """Shows a tree with each state as its name and settings, and each array as `*`."""
    nodes, structure = jax.tree.flatten(tree, is_leaf=is_state)
    names = (f"{type(x).__name__}({x._title()})" if is_state(x) else "*" for x in nodes)
    return re.sub(r"\*", lambda _: next(names, "*"), str(structure))


def _settle_leaf(path: Any, before: jax.Array, after: jax.ShapeDtypeStruct) -> jax.Array:
    if before.shape == after.shape:
        weak = jax.typeof(before).weak_type
        if before.dtype == after.dtype:
            return before.astype(after.dtype) if weak and not after.weak_type else before
        if weak and not (
            jnp.issubdtype(before.dtype, jnp.inexact) > jnp.issubdtype(after.dtype, jnp.inexact)
        ):
            return before.astype(after.dtype)
    raise TypeError(
        f"update changes state{jax.tree_util.keystr(path)} from {before.dtype}{list(before.shape)} "
        f"to {after.dtype}{list(after.shape)}. Start it with the type and shape it will keep."
    )
