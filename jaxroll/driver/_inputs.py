"""Checks a user's update, and prepares the state and the key for it."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from jaxroll._core import casts, fragile, meshes, statics, trees
from jaxroll._core import state as states
from jaxroll._core.state import State, outline
from jaxroll._core.trees import is_key, structure
from jaxroll.envs import Env
from jaxroll.monitor import Records

Update = Callable[[Any, chex.PRNGKey], tuple[Any, Any]]


def checked(update: Update) -> Update:
    """Returns `update` for a frozen state, with its results checked."""

    @functools.wraps(update, updated=())  # so that JAX's errors name it
    def call(state: Any, key: chex.PRNGKey) -> tuple[Any, Any]:
        result = update(state, key)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("update must return a pair, (state, metrics). metrics may be {}.")
        for name, tree in zip(("state", "metrics"), result, strict=True):
            refuse_wide_integers(f"update's {name}", tree)
        return result

    return statics.around(call, "update", "state")


def as_arrays(state: Any) -> Any:
    """Turns the leaves that are not JAX arrays into such."""
    refuse_wide_integers("state", state)
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.array(x), state)


def commit(state: Any, sharding: Any) -> Any:
    """Gives a sharding, unless it is None, to the leaves that JAX is free to move."""
    if sharding is None:
        return state
    return jax.tree.map(lambda x: x if x.committed else meshes.put(x, sharding), state)


def refuse_host_buffers(state: Any) -> None:
    """Raises if a buffer in host memory would draw a compiled update off the accelerator."""
    if all(map(meshes.on_cpu, jax.tree.leaves(state))):
        return
    for path, node in states.find(state):
        if states.device(node) is not None and all(map(meshes.on_cpu, jax.tree.leaves(node))):
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} is in host memory, and the rest on an "
                "accelerator. A compiled update runs in one place: pass compile=False and jit the "
                "learner yourself, or put the whole state on one device."
            )


def make_donatable(state: Any, key: chex.PRNGKey, *, donate: bool) -> Any:
    """Returns the state in buffers that are safe to donate.

    No buffer is in it twice, and none is that of `key`. Without `donate`, all are new.
    """
    # Asking for the buffer of an array that ran out of memory aborts the process. This raises.
    jax.block_until_ready((state, key))
    seen = {fragile.buffer_address(jnp.asarray(key))}

    def donatable(leaf: jax.Array) -> jax.Array:
        if not donate or fragile.buffer_address(leaf) in seen:
            return copy(leaf)
        seen.add(fragile.buffer_address(leaf))
        return leaf

    return jax.tree.map(donatable, state)


def copy(leaf: jax.Array) -> jax.Array:
    """Returns an array in a new buffer, in the same place."""
    return meshes.put(leaf, leaf.sharding if leaf.committed else None, may_alias=False)


def own_leaves(state: Any) -> dict[int, str]:
    """Names, by their number, the leaves outside jaxroll's states. An Env's are the user's."""

    def is_library(node: Any) -> bool:
        kind = type(node)
        is_ours = isinstance(node, State | Records) and kind.__module__.startswith("jaxroll.")
        return is_ours and kind is not Env

    return {
        node: "state" + jax.tree_util.keystr(path).replace("._", ".")
        for path, node in jax.tree.leaves_with_path(trees.numbered(state), is_leaf=is_library)
        if not is_library(node)
    }


def is_deleted(tree: Any) -> bool:
    """Tells whether any array in a tree has been donated."""
    return any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(tree))


def fold_in(key: chex.PRNGKey, index: Any) -> chex.PRNGKey:
    """Returns the key of update `index`, for each key in a batch of typed or raw keys."""
    return trees.vmap(functools.partial(jax.random.fold_in, data=index), len(key_shape(key)))(key)


def key_shape(key: chex.PRNGKey) -> tuple[int, ...]:
    """Returns the batch shape of typed or raw keys."""
    return key.shape if is_key(key) else key.shape[:-1]


def out_shardings(state: Any) -> tuple[Any, NamedSharding] | None:
    """Returns shardings that keep a state as it is on its mesh, and replicate a second result."""
    everywhere = replicated(state)
    if everywhere is None:
        return None
    return jax.tree.map(lambda leaf: leaf.sharding, state), everywhere


def replicated(state: Any) -> NamedSharding | None:
    """Returns the sharding that puts a copy on every device of the state's mesh, if it has one."""
    mesh = meshes.of(state)
    return None if mesh is None else NamedSharding(mesh, PartitionSpec())


def check_structure(before: Any, after: Any) -> None:
    """Raises if an update has changed the structure of the state."""
    if structure(before) == structure(after):
        return
    path, node = _first_difference(before, after)
    if statics.is_nnx("Module", node):
        raise TypeError(
            f"update changes the attributes of state{jax.tree_util.keystr(path)}, as eval() does. "
            "They are fixed for the whole run: change them in an nnx.clone, or put them back."
        )
    raise TypeError(
        "update must return (state, metrics), with the state's structure unchanged. "
        f"Expected {outline(before)}, got {outline(after)}"
    )


def _first_difference(before: Any, after: Any, path: Any = ()) -> tuple[Any, Any]:
    """Returns the path at which two trees part, and the node there if both have its type."""
    old_layout: Any
    old, old_layout = jax.tree.flatten_with_path(before, is_leaf=lambda x: x is not before)
    new, new_layout = jax.tree.flatten(after, is_leaf=lambda x: x is not after)
    if old_layout == new_layout:
        for (place, x), y in zip(old, new, strict=True):
            if structure(x) != structure(y):
                return _first_difference(x, y, path + place)
    return path, before if type(before) is type(after) else None


def changed_type(path: Any, before: Any, after: Any) -> TypeError:
    """Returns the error for a leaf to which an update gives another shape or dtype."""
    return TypeError(
        f"update changes state{jax.tree_util.keystr(path)} from {before.dtype}{list(before.shape)} "
        f"to {after.dtype}{list(after.shape)}. Start it with the type and shape it will keep."
    )


def on_host(array: Any) -> np.ndarray:
    """Returns the whole of an array, which may be spread over processes."""
    if not getattr(array, "is_fully_addressable", True):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def fetch(metrics: Any) -> Any:
    """Copies metrics to the host, where no later update can change them."""
    return jax.tree.map(lambda x: on_host(x).copy(), metrics)


def refuse_wide_integers(name: str, tree: Any) -> None:
    """Checks the Python and NumPy integers, which JAX would wrap."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, int | np.ndarray | np.integer):
            dtype = jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", int))
            if jnp.issubdtype(dtype, jnp.integer) and not casts.fits(leaf, dtype):
                raise ValueError(
                    f"{name}{jax.tree_util.keystr(path)} does not fit in {dtype}. Use a "
                    "jaxroll.Count, or jax_enable_x64."
                )
