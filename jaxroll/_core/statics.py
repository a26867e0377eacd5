"""Carrying the leaves that are not arrays through `jit`, `scan` and checkpoints.

`freeze` moves them into the tree's structure, so that the package sees only arrays, under their
usual paths. `thaw` puts them back before a user sees the tree. They are functions, strings, and
whatever else an Equinox module holds, since it branches on its Python numbers and its filters leave
them out of gradients. Python numbers elsewhere are traced.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import jax
import numpy as np

from jaxroll._core.trees import PyTree, structure

R = TypeVar("R")

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref)
_NUMBERS = (int, float, complex)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """A leaf as a node with no leaves. A program is compiled for each value."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return is_static(other) and _key(self.value) == _key(other.value)

    def __hash__(self) -> int:
        return hash(_key(self.value))


class _ChangedNumbersError(TypeError):
    """A step changed frozen numbers, at these places among the state's leaves and frozen nodes."""

    places: set[int]


def is_static(node: Any) -> TypeGuard[Static]:
    """Tells whether `freeze` made a node. Meant for `is_leaf=`."""
    return isinstance(node, Static)


def is_nnx(name: str, node: Any) -> bool:
    """`isinstance`, for the class of Flax NNX that has this name."""
    kind: type = type(node)
    return _derives(kind, "flax.nnx", name)


def freeze(tree: PyTree, *, traces_floats: bool = False) -> PyTree:
    """Wraps the leaves that are not to be traced.

    With `traces_floats`, a module that holds nothing but arrays and floats is left as it is.
    """

    def of_node(node: Any) -> Any:
        if not _is_module(node):
            return Static(node) if isinstance(node, str) or _is_function(node) else node
        if traces_floats and all(isinstance(x, (float, *_ARRAYS)) for x in jax.tree.leaves(node)):
            return node
        return jax.tree.map(lambda x: x if isinstance(x, _ARRAYS) else Static(x), node)

    if all(isinstance(x, _ARRAYS) for x in jax.tree.leaves(tree)):  # the quick and usual case
        return tree
    return jax.tree.map(of_node, tree, is_leaf=_is_module)


def for_training(name: str, state: PyTree) -> PyTree:
    """Freezes a loop's state. Raises if that would split a parameter that NNX modules share."""
    is_module = functools.partial(is_nnx, "Module")
    is_param = functools.partial(is_nnx, "Param")
    seen: dict[int, str] = {}
    wholes = set()
    for place, module in jax.tree.leaves_with_path(state, is_leaf=is_module):
        params = [x for x in jax.tree.leaves_with_path(module, is_leaf=is_param) if is_param(x[1])]
        whole = tuple(id(x) for _, x in params)
        if whole in wholes:  # A model that is there twice is meant as two, as with its target.
            continue
        wholes.add(whole)
        for path, x in params:
            here = name + jax.tree_util.keystr(place + path)
            if seen.setdefault(id(x), here) != here:
                raise ValueError(
                    f"{seen[id(x)]} and {here} are one parameter. As a pytree, {name} has two, "
                    "which would be trained apart. Hold a shared layer once, and call it twice. "
                    "For two layers, use nnx.clone."
                )
    return freeze(state)


def thaw(tree: PyTree) -> PyTree:
    """Undoes `freeze`, in a copy of the tree's containers."""
    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)


def find(tree: PyTree) -> dict[str, Any]:
    """Returns what is frozen in a tree, by its path as text."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_static)
    return {jax.tree_util.keystr(path): x.value for path, x in nodes if is_static(x)}


def for_storage(tree: PyTree) -> PyTree:
    """Freezes what a checkpoint takes from `like`, and thaws the numbers, which it stores.

    Outside a module, a string may be data, and so may the arrays that are bound to a function.
    Unless they are frozen already, they are left to be refused.
    """

    def thaw_number(x: Any) -> Any:
        return x.value if is_static(x) and isinstance(x.value, _NUMBERS) else x

    def of_node(x: Any) -> Any:
        is_bound = isinstance(x, functools.partial | types.MethodType)
        bound = [getattr(x, name, None) for name in ("args", "keywords", "__self__") if is_bound]
        is_data = isinstance(x, str) or any(isinstance(y, _ARRAYS) for y in jax.tree.leaves(bound))
        return x if is_data else freeze(x)

    frozen = jax.tree.map(of_node, tree, is_leaf=_is_module)
    return jax.tree.map(thaw_number, frozen, is_leaf=is_static)


def around(step: Callable[..., tuple[Any, Any]], who: str, name: str) -> Callable[..., Any]:
    """Lets `step(state, ...) -> (state, output)` take and return a frozen state.

    It raises if a frozen leaf changes. `who` and `name` are the user's words for step and state.
    """

    @functools.wraps(step, updated=())  # so that JAX's errors name it
    def call(state: PyTree, *args: Any) -> tuple[PyTree, Any]:
        old = jax.tree.leaves(state, is_leaf=is_static)
        if not any(map(is_static, old)):
            return step(state, *args)
        thawed = thaw(state)
        layout = structure(thawed)
        result, output = step(thawed, *args)
        if structure(result) != layout:
            return freeze(result), output  # The caller says how it differs.
        pairs = list(zip(old, jax.tree.leaves(result), strict=True))
        changed = {i: y for i, (x, y) in enumerate(pairs) if is_static(x) and x != Static(y)}
        if changed:
            raise _error(state, changed, f"{who} changes {name}")
        return layout.unflatten([x if is_static(x) else y for x, y in pairs]), output

    return call


def settle(trace: Callable[[PyTree], R], frozen: PyTree) -> R:
    """Returns `trace(frozen)`. Numbers that its step from `around` changes are traced after all."""
    try:
        return trace(frozen)
    except _ChangedNumbersError as error:
        nodes, layout = jax.tree.flatten(frozen, is_leaf=is_static)
        thawed = [x.value if i in error.places else x for i, x in enumerate(nodes)]
        return settle(trace, jax.tree.unflatten(layout, thawed))


def _error(state: PyTree, changed: dict[int, Any], subject: str) -> TypeError:
    nodes = jax.tree.leaves_with_path(state, is_leaf=is_static)

    def can_be_traced(i: int) -> bool:
        new = changed[i]
        is_number = isinstance(new, (*_NUMBERS, *_ARRAYS)) and not isinstance(new, bool)
        return is_number and isinstance(nodes[i][1].value, _NUMBERS)

    first = min(changed, key=can_be_traced)
    path, old = nodes[first]
    message = (
        f"{subject}{jax.tree_util.keystr(path)} from {old.value!r:.80} to {changed[first]!r:.80}. "
        "It is not an array, so it is fixed for the whole loop. Return it as it was, and change "
        "only a copy. A number that is to change must start as an array."
    )
    if not can_be_traced(first):
        return TypeError(message)
    error = _ChangedNumbersError(message)
    error.places = set(changed)
    return error


def _key(value: Any) -> object:
    if isinstance(value, _NUMBERS):
        return repr(value)  # since 1 == 1.0 == True, and NaN differs from itself
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def _is_module(node: Any) -> bool:
    kind: type = type(node)
    return _derives(kind, "equinox", "Module")


@functools.lru_cache(maxsize=1024)
def _derives(kind: type, package: str, name: str) -> bool:
    """`issubclass`, for a class of a package that need not be imported, or installed."""
    return any(x.__name__ == name and x.__module__.startswith(f"{package}.") for x in kind.__mro__)


def _is_function(x: Any) -> bool:
    """Leaves out other callable objects, which may hide arrays that an update changes in place."""
    return callable(x) and (hasattr(x, "__name__") or isinstance(x, functools.partial))
