"""Where a state's leaves lie on a mesh, and running functions on meshes with Explicit axes.

Under Explicit axes a sharding is part of an array's type, and every gather, scatter and reshape
must say what it yields. The library's functions do not. They run with those axes made Auto, and
their results are given types afterwards.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import convert_element_type_p
from jax.sharding import AbstractMesh, AxisType, PartitionSpec, Sharding

from jaxroll._core import trees
from jaxroll._core.state import State, is_state
from jaxroll._core.trees import AxisName, PyTree

_CLOSURE_HINT = (
    "A policy or an environment closes over an array that is on a mesh with Explicit axes. Pass "
    "it among the parameters, or use sharding.data_parallel or a mesh with Auto axes."
)


def env_specs(state: State, axis_name: AxisName) -> Any:
    """Returns `state` with each leaf replaced by a spec that splits its environment axis."""
    runs = state._run_axes()

    def spec(axis: int) -> PartitionSpec:
        return PartitionSpec() if axis < 0 else PartitionSpec(*[None] * (runs + axis), axis_name)

    return jax.tree.map(spec, state._env_axes())


def put(x: Any, sharding: Sharding | None, *, may_alias: bool | None = None) -> jax.Array:
    """`jax.device_put`, which alone cannot spread a key or a committed array over processes."""
    if sharding is None or sharding.is_fully_addressable or not isinstance(x, jax.Array):
        return jax.device_put(x, sharding, may_alias=may_alias)
    if trees.is_key(x):
        with jax.set_mesh(None):
            data = put(jax.random.key_data(x), sharding, may_alias=may_alias)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    if not x.is_fully_addressable:
        return jax.device_put(x, sharding, may_alias=may_alias)
    spread = jax.device_put(np.asarray(x), sharding)
    return weaken(spread) if x.weak_type else spread


def weaken(x: jax.Array) -> jax.Array:
    """Gives an array the weak type of a Python scalar, and leaves it where it is."""
    return convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def explicit_mesh(tree: PyTree) -> AbstractMesh | None:
    """Returns the mesh of the first traced leaf that is on one with Explicit axes."""
    for x in jax.tree.leaves(tree):
        if isinstance(x, jax.core.Tracer) and (mesh := jax.typeof(x).sharding.mesh).explicit_axes:
            return mesh
    return None


def call_in_auto(function: Callable[..., Any], kwargs: dict[str, Any], mesh: AbstractMesh) -> Any:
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
            if "should match the aval mesh" in str(error):
                error.add_note(_CLOSURE_HINT)
            raise
        layout = _result_specs(function, kwargs, inside, result, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(result, layout)


def with_callers_axes(function: Callable[[Any], Any], like: jax.Array) -> Callable[[Any], Any]:
    """Lets `call_in_auto` call a function that closes over arrays with Explicit axes.

    The function gets batches whose first axis is split as `like` is.
    """
    mesh, names = jax.typeof(like).sharding.mesh, _split_over(like)

    def call(batch: PyTree) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            result = function(jax.sharding.reshard(batch, PartitionSpec(names)))
        return jax.sharding.reshard(result, PartitionSpec())

    return call if mesh.explicit_axes else function


def _spec(x: Any) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def _result_specs(
    function: Callable[..., Any], kwargs: PyTree, inside: PyTree, result: PyTree, mesh: AbstractMesh
) -> PyTree:
    given = [node for node in jax.tree.leaves(kwargs, is_leaf=is_state) if is_state(node)]

    def inherited(node: Any) -> PyTree | None:
        source = next((state for state in given if type(state) is type(node)), None)
        if source is None:
            return None
        if trees.structure(source) == trees.structure(node):
            return jax.tree.map(_spec, source)
        return env_specs(node, _split_over(source))

    structure: Any = jax.tree.structure(result, is_leaf=is_state)
    nodes = structure.flatten_up_to(result)
    known = [inherited(node) for node in nodes]
    if all(spec is not None for spec in known):
        return structure.unflatten(known)
    found = structure.flatten_up_to(_growing_axes(function, kwargs, inside, result, mesh))
    return structure.unflatten(b if a is None else a for a, b in zip(known, found, strict=True))


def _split_over(tree: PyTree) -> AxisName:
    """The mesh axes that the first split leaf is split over."""
    return next((names for x in jax.tree.leaves(tree) for names in _spec(x) if names), None)


def _growing_axes(
    function: Callable[..., Any], kwargs: PyTree, inside: PyTree, result: PyTree, mesh: AbstractMesh
) -> PyTree:
    """Traces again with the split axes twice as long, to see which axes of `result` follow."""
    replicated = jax.tree.map(lambda _: PartitionSpec(), result)
    names = _split_over(kwargs)
    if names is None:
        return replicated
    shards = math.prod(mesh.shape[name] for name in jax.tree.leaves(names))

    def doubled(typed: jax.Array, x: jax.Array) -> jax.ShapeDtypeStruct:
        shape = [n * 2 if at == names else n for n, at in zip(x.shape, _spec(typed), strict=True)]
        return jax.eval_shape(lambda: x).update(shape=tuple(shape))

    try:
        larger = jax.eval_shape(function, **jax.tree.map(doubled, kwargs, inside))
    except (TypeError, ValueError):  # arguments that must match were not all split
        return replicated

    def spec(x: jax.Array, large: jax.ShapeDtypeStruct) -> PartitionSpec:
        for axis, (n, m) in enumerate(zip(x.shape, large.shape, strict=True)):
            if n and m == 2 * n and n % shards == 0:
                return PartitionSpec(*[None] * axis, names)
        return PartitionSpec()

    return jax.tree.map(spec, result, larger)
