"""Running the library's functions on meshes with Explicit axes.

Under Explicit axes a sharding is part of an array's type, and every gather, scatter and reshape
must say what it yields. The library's functions do not. They run with those axes made Auto, and
their results are given types afterwards.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxroll._core import fragile, trees
from jaxroll._core.meshes import env_specs
from jaxroll._core.state import is_state
from jaxroll._core.trees import AxisName, PyTree

_CLOSURE_HINT = (
    "A policy or an environment closes over an array that is on a mesh with Explicit axes. Pass "
    "it among the parameters, or use sharding.data_parallel or a mesh with Auto axes."
)


def with_auto_axes(function: Callable[..., Any], static: tuple[str, ...]) -> Callable[..., Any]:
    """Lets a function that is being traced take arguments on a mesh with Explicit axes."""

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        mesh = _explicit_mesh((args, kwargs))
        if mesh is None:
            return function(*args, **kwargs)
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        fixed = {name: given.pop(name) for name in static if name in given}
        return _call_in_auto(functools.partial(function, **fixed), dict(given), mesh)

    return traced


def _explicit_mesh(tree: PyTree) -> AbstractMesh | None:
    """Returns the mesh of the first traced leaf that is on one with Explicit axes."""
    traced = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer))
    meshes = (jax.typeof(x).sharding.mesh for x in traced)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _call_in_auto(function: Callable[..., Any], kwargs: dict[str, Any], mesh: AbstractMesh) -> Any:
    """Returns `function(**kwargs)`, with the compiler choosing shardings inside it.

    A state that comes out is sharded like the one that went in, so it can be a loop's carry. Any
    other result is split along the axis that grows with the arguments' split axis, if it has one.
    """
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(auto):
        inside = jax.tree.map(lambda x: jax.sharding.reshard(x, PartitionSpec()), kwargs)
        try:
            result = function(**inside)
        except ValueError as error:
            if fragile.is_mesh_mismatch(error):
                error.add_note(_CLOSURE_HINT)
            raise
        layout = _result_specs(function, kwargs, inside, result, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(result, layout)


def with_callers_axes(function: Callable[[Any], Any], like: jax.Array) -> Callable[[Any], Any]:
    """Lets a function under `with_auto_axes` call one that closes over Explicit axes.

    It gets batches whose first axis is split as `like` is.
    """
    mesh = jax.typeof(like).sharding.mesh

    def call(batch: PyTree) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            result = function(jax.sharding.reshard(batch, PartitionSpec(_split_over(like))))
        return jax.sharding.reshard(result, PartitionSpec())

    return call if mesh.explicit_axes else function


def _spec(x: Any) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def _result_specs(
    function: Callable[..., Any], kwargs: PyTree, inside: PyTree, result: PyTree, mesh: AbstractMesh
) -> PyTree:
    given = [node for node in jax.tree.leaves(kwargs, is_leaf=is_state) if is_state(node)]
    # A state's environments decide, and not a policy's parameters that are split another way.
    names = _split_over(given) or _split_over(kwargs)

    @functools.cache  # It traces `function` again, so it runs only if a result needs it.
    def growing_axes() -> list[PyTree]:
        split = jax.tree.map(lambda x: tuple(part == names for part in _spec(x)), kwargs)
        found = fragile.following_axes(lambda x: function(**x), inside, split, result)
        return structure.flatten_up_to(found)

    def of_array(x: jax.Array, axes: tuple[int, ...]) -> PartitionSpec:
        shards = math.prod(mesh.shape[name] for name in jax.tree.leaves(names))
        even = [axis for axis in axes if x.shape[axis] % shards == 0]
        return PartitionSpec(*[None] * even[0], names) if even else PartitionSpec()

    def of_node(i: int, node: Any) -> PyTree:
        source = next((state for state in given if type(state) is type(node)), None)
        if source is None and names is None:
            return jax.tree.map(lambda _: PartitionSpec(), node)
        if source is None:
            return jax.tree.map(of_array, node, growing_axes()[i])
        if trees.structure(source) == trees.structure(node):
            return jax.tree.map(_spec, source)
        return env_specs(node, _split_over(source))

    structure: Any = jax.tree.structure(result, is_leaf=is_state)
    return structure.unflatten(of_node(*x) for x in enumerate(structure.flatten_up_to(result)))


def _split_over(tree: PyTree) -> AxisName:
    """The mesh axes that the first split leaf is split over."""
    return next((names for x in jax.tree.leaves(tree) for names in _spec(x) if names), None)
