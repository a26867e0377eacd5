"""Splitting states over devices, along the environment axis.

Each device holds some environments with their steps, and a copy of everything else.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxroll._core import loops, meshes, trees
from jaxroll._core.state import is_state
from jaxroll._core.trees import PyTree
from jaxroll.monitor import Monitor

__all__ = ["create", "data_parallel", "specs"]

_Axes = str | tuple[str, ...]
_Update = Callable[[Any, jax.Array], tuple[Any, Any]]


def specs(tree: PyTree, *, axis_name: _Axes = "env") -> PyTree:
    """Returns a `PartitionSpec` for each leaf. Leaves outside states are replicated.

    Args:
        tree: States, parameters and anything else, as arrays or `ShapeDtypeStruct`s.
        axis_name: The mesh axis, or axes, to split environments over.

    Example:
        >>> from jaxroll import monitor, sharding
        >>> specs = sharding.specs({"monitor": monitor.init(num_envs=8), "weight": 1.0})
        >>> tuple(specs["monitor"].running_return), tuple(specs["weight"])
        (('env',), ())
    """
    return jax.tree.map(
        lambda node: meshes.env_specs(node, axis_name) if is_state(node) else PartitionSpec(),
        tree,
        is_leaf=is_state,
    )


def create(fn: Callable[..., Any], *args: Any, mesh: Mesh, axis_name: _Axes = "env") -> Any:
    """Returns `fn(*args)` laid out as `specs` says. No device ever holds a whole buffer.

    Each monitor gets a window of `capacity` episodes on every device. Call it outside `jit`. With
    several processes, all must make the same call.

    Args:
        fn: Makes any tree of states and parameters, with `num_envs` counted over all devices.
            It is compiled, so it must be pure.
        *args: Passed to `fn`. Arrays among them are traced; everything else is a constant.
        mesh: The devices. Its axes may be Auto or Explicit.
        axis_name: The mesh axis, or axes, to split environments over.

    Raises:
        ValueError: If the number of devices does not divide a state's `num_envs`.

    Example:
        >>> import jax
        >>> from jaxroll import replay, sharding
        >>> mesh = jax.make_mesh((jax.device_count(),), ("env",))
        >>> buf = sharding.create(lambda: replay.init(0.0, capacity=4096, num_envs=64), mesh=mesh)
        >>> buf.capacity
        4096
    """
    shards = _size(mesh, axis_name)
    leaves, structure = jax.tree.leaves(args), trees.structure(args)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}

    @jax.jit  # traced once, for the shapes and for the program
    def make(arrays: dict[int, jax.Array]) -> PyTree:
        tree = fn(*structure.unflatten(arrays.get(i, x) for i, x in enumerate(leaves)))
        tree = jax.tree.map(lambda node: _widen(node, shards), tree, is_leaf=is_state)
        _check_divisible(tree, shards)
        return tree

    # Under Explicit axes every new array would start out replicated, and only then be cut.
    auto = Mesh(mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * len(mesh.shape))
    with jax.set_mesh(auto):
        arrays = jax.tree.map(lambda x: _onto(x, mesh, auto), arrays)
        layout = specs(jax.eval_shape(make, arrays), axis_name=axis_name)
        tree = jax.jit(make, out_shardings=layout)(arrays)

    def place(x: jax.Array, spec: PartitionSpec) -> jax.Array:
        # Spelled as jit spells its results, or a second call would compile again.
        padding = [None] * (x.ndim - len(spec)) if mesh.explicit_axes else []
        return meshes.put(x, NamedSharding(mesh, PartitionSpec(*spec, *padding)))

    return jax.tree.map(place, tree, layout)


def data_parallel(
    update: _Update, state: PyTree, *, mesh: Mesh | AbstractMesh, axis_name: _Axes = "env"
) -> _Update:
    """Returns `update` run by each device on its own environments, with `jax.shard_map`.

    Every device gets the same key. Collectors still draw different numbers, and so do sampling
    functions that are given `axis_name`. The metrics, and all of the state that is not per
    environment, must come out equal on all devices.

    Args:
        update: `update(state, key) -> (state, metrics)`.
        state: From `create`, or its `ShapeDtypeStruct`s. Only its structure and shapes are used.
        mesh: The mesh that the state is on.
        axis_name: The mesh axis, or axes, that environments are split over.

    Example:
        >>> import jax
        >>> from jaxroll import monitor, sharding
        >>> mesh = jax.make_mesh((jax.device_count(),), ("env",))
        >>> mon = sharding.create(lambda: monitor.init(num_envs=64), mesh=mesh)
        >>> def update(mon, key):
        ...     return mon, monitor.summary(mon, axis_name="env")
        >>> mon, metrics = sharding.data_parallel(update, mon, mesh=mesh)(mon, jax.random.key(0))
        >>> int(metrics["episodes"])
        0
    """
    _check_divisible(state, _size(mesh, axis_name))
    layout, everywhere = specs(state, axis_name=axis_name), PartitionSpec()

    def sharded_update(state: PyTree, key: jax.Array) -> tuple[PyTree, PyTree]:
        result = update(state, key)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("update must return a pair, (state, metrics). metrics may be {}.")
        if (structure := trees.structure(result[0])) != trees.structure(layout):
            raise TypeError(
                "update must return the state with its structure unchanged. "
                f"Expected {trees.structure(layout)}, got {structure}."
            )
        _check_replicated("state", result[0], layout, axis_name)
        _check_replicated("metrics", result[1], specs(result[1], axis_name=()), axis_name)
        return result

    return jax.jit(
        jax.shard_map(
            sharded_update,
            mesh=mesh,
            in_specs=(layout, everywhere),
            out_specs=(layout, everywhere),
            axis_names=frozenset(_names(axis_name)),
        )
    )


def _names(axis_name: _Axes) -> tuple[str, ...]:
    return (axis_name,) if isinstance(axis_name, str) else axis_name


def _size(mesh: Mesh | AbstractMesh, axis_name: _Axes) -> int:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a Mesh from jax.make_mesh, got {type(mesh).__name__}.")
    for name in _names(axis_name):
        if name not in mesh.shape:
            raise ValueError(
                f"The mesh has no axis {name!r}. Set axis_name to one of {mesh.axis_names}."
            )
    return math.prod(mesh.shape[name] for name in _names(axis_name))


def _onto(x: jax.Array | np.ndarray, mesh: Mesh, auto: Mesh) -> jax.Array:
    """Moves an argument to `auto`, which has the devices of `mesh`, keeping its layout there."""
    sharding: Any = getattr(x, "sharding", None)
    on_mesh = isinstance(sharding, NamedSharding) and sharding.mesh == mesh
    return meshes.put(x, NamedSharding(auto, sharding.spec if on_mesh else PartitionSpec()))


def _widen(node: Any, shards: int) -> Any:
    fits = isinstance(node, Monitor) and node.num_envs and node.num_envs % shards == 0
    return node._with_shards(shards) if fits and node._settings()["shards"] == 1 else node


def _check_divisible(tree: PyTree, shards: int) -> None:
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_state):
        settings = node._settings() if is_state(node) else {}
        if settings.get("num_envs") is None:
            continue
        where = type(node).__name__ + (f" at {jax.tree_util.keystr(path)}" if path else "")
        if settings["num_envs"] % shards:
            raise ValueError(
                f"{where}: num_envs={settings['num_envs']} does not divide among {shards} devices."
            )
        if settings.get("shards", shards) % shards:
            raise ValueError(
                f"{where}: shards={settings['shards']} does not divide among {shards} devices. "
                "Make it with sharding.create and without shards=."
            )


def _check_replicated(name: str, tree: PyTree, layout: PyTree, axis_name: _Axes) -> None:
    for (path, x), spec in zip(
        jax.tree.leaves_with_path(tree), jax.tree.leaves(layout), strict=True
    ):
        if not any(spec) and loops.varying(x):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} differs between devices, but must be equal on "
                f"all. Give axis_name={axis_name!r} to the jaxroll function that computes it, or "
                f"reduce it with jax.lax.pmean(x, {axis_name!r})."
            )
