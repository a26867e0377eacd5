"""Trace-time checks: the one place where a value is compared with an example."""

import contextlib
import dataclasses
import difflib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import casts, ranges
from jaxroll._core.trees import PyTree, is_key, structure


def describe(x: Any) -> str:
    """Formats an array's type as `float32[3,4]`."""
    return f"{x.dtype}[{','.join(map(str, x.shape))}]"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a question that offers the known names closest to `name`, if any is close."""
    name = name.lower()
    by_lower = {option.lower(): option for option in known}
    close = sorted((option for option in by_lower if option.endswith(f"/{name}")), key=len)
    close += difflib.get_close_matches(name, by_lower)
    close += [option for option in by_lower if name in option]
    offers = [repr(by_lower[option]) for option in dict.fromkeys(close)][:3]
    return f"Did you mean {' or '.join(offers)}?" if offers else ""


def near_matches(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the known names closest to `name`, or all of them."""
    names = sorted(known)
    return suggestion(name, names) or f"Choose from: {', '.join(names) or '(there are none)'}."


def info_keys(keys: Iterable[str]) -> tuple[str, ...]:
    """Checks an `info_keys` argument."""
    if isinstance(keys, str):
        raise TypeError(f"info_keys must be a sequence of names; write ({keys!r},).")
    return tuple(keys)


def integer(name: str, value: Any, wanted: str, hint: str = "") -> int:
    """Returns a host integer of any type as an int. The error says that it must be `wanted`."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be {wanted}, got {value!r}{hint}") from None


def untraced(name: str, value: Any) -> None:
    """Refuses a traced value for an argument that must be known at compile time."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is fixed at compile time: give a Python int, not a traced value.")


def size(name: str, value: Any, minimum: int | None = 1) -> int:
    """Checks that an argument is a host integer of at least `minimum`, and returns it."""
    untraced(name, value)
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {value!r}.")
    value = integer(name, value, "an int", ".")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return value


def int32_size(name: str, value: Any) -> int:
    """Like `size`, for a size that compiled code counts up to in int32."""
    value = size(name, value)
    if value >= 2**31:
        raise ValueError(f"{name} must be below 2**31, got {value}.")
    return value


def instance(name: str, value: Any, kind: type, hint: str = "") -> None:
    """Checks the type of an argument."""
    if isinstance(value, kind):
        return
    wanted = kind.__name__
    got = type(value).__name__
    if wanted == got:  # as with a user's own Transition class
        wanted = f"{kind.__module__}.{kind.__qualname__}"
        got = f"{type(value).__module__}.{type(value).__qualname__}"
        if dataclasses.is_dataclass(kind):
            fields = ", ".join(f"{field.name}=" for field in dataclasses.fields(kind))
            hint = f"Convert yours with {wanted}({fields})."
    raise TypeError(f"{name} must be of type {wanted}, got {got}. {hint}".strip())


def key(value: Any, *, batch: bool = False) -> None:
    """Checks that the argument `key` is one typed or raw PRNG key or, with `batch`, any number."""
    is_raw = getattr(value, "dtype", None) == np.uint32 and value.ndim > 0
    if not (is_key(value) or is_raw):
        got = describe(value) if hasattr(value, "dtype") else type(value).__name__
        raise TypeError(
            f"key must be a PRNG key such as jax.random.key(0), got {got}. Check the order of the "
            "arguments."
        )
    if not batch and value.ndim > (1 if is_raw else 0):
        raise ValueError(f"key must be one key, got {describe(value)}. It is split for you.")


@contextlib.contextmanager
def calling(contract: str, kinds: Any = (TypeError, AttributeError, ValueError)) -> Iterator[None]:
    """Adds `contract`, on how a user's function is called, to errors of these kinds."""
    try:
        yield
    except kinds as error:
        error.add_note(contract)
        raise


def scalar(name: str, value: Any, dtype: chex.ArrayDType) -> jax.Array:
    """Checks that a hyperparameter is one number, and returns it as `dtype`."""
    if jnp.ndim(value) != 0:
        raise ValueError(
            f"{name} must be a scalar, got shape {jnp.shape(value)}. Use jax.vmap to sweep it."
        )
    return ranges.nan_outside(name, jnp.asarray(value).astype(dtype))


def by_axis(name: str, value: Any, shape: tuple[int, ...], dtype: Any, hint: str) -> jax.Array:
    """Like `scalar`, but also takes an array with all axes of `shape`, each of that size or 1."""
    value = jnp.asarray(value).astype(dtype)
    broadcasts = all(size in (1, n) for size, n in zip(value.shape, shape, strict=False))
    if value.ndim not in (0, len(shape)) or not broadcasts:
        raise ValueError(
            f"{name} must be a scalar, or have all the axes of {shape}, each of that size or 1, "
            f"got shape {value.shape}. {hint} Use jax.vmap to sweep it."
        )
    return ranges.nan_outside(name, value)


def flags(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """Checks that a value is a bool array of exactly this shape."""
    return conform(name, value, jax.ShapeDtypeStruct(shape, jnp.bool_))


def mask(value: Any, shape: tuple[int, ...], name: str = "mask") -> jax.Array:
    """Returns bools of this shape, given those, one bool for all, or None for all true."""
    value = True if value is None else value
    return jnp.broadcast_to(flags(name, value, shape if jnp.ndim(value) else ()), shape)


def spec(tree: PyTree, *, skip: int = 0, name: str = "example") -> PyTree:
    """Describes each leaf by shape and dtype, leaving out the first `skip` axes."""

    def of_leaf(path: Any, x: Any) -> jax.ShapeDtypeStruct:
        if not isinstance(x, jax.ShapeDtypeStruct):
            x = _typeof(name + jax.tree_util.keystr(path), x)
        dtype = x.dtype if is_key(x) else jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct(x.shape[skip:], dtype)

    return jax.tree.map_with_path(of_leaf, tree)


def leading(name: str, tree: PyTree, shape: tuple[int, ...]) -> None:
    """Checks that every leaf starts with these axes."""
    for path, x in jax.tree.leaves_with_path(tree):
        if jnp.shape(x)[: len(shape)] != shape:
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)}: expected leading axes {shape}, "
                f"got shape {jnp.shape(x)}.{swap_hint(jnp.shape(x), shape)}"
            )


def length(tree: PyTree) -> int:
    """The size of the first axis of the first leaf that has one, for `conform` to check, or 1."""
    return next((jnp.shape(x)[0] for x in jax.tree.leaves(tree) if jnp.ndim(x)), 1)


def leaf_axes(name: str, axis: PyTree, obs: PyTree) -> list[Any]:
    """Returns the axis of each leaf of `obs`, given one for all or a tree that may hold None."""
    given, prefix = jax.tree.flatten(axis, is_leaf=lambda x: x is None)
    try:
        parts = prefix.flatten_up_to(obs)  # type: ignore[attr-defined]
    except ValueError:
        raise ValueError(
            f"{name} must be an int or a tree like obs, {structure(obs)}, got {axis!r}."
        ) from None
    return [x for x, part in zip(given, parts, strict=True) for _ in jax.tree.leaves(part)]


def swap_hint(got: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    """Returns advice if the axis that should be second has come first, or else ""."""
    if min(len(got), len(wanted)) < 2 or got[1] == wanted[1] or got[0] != wanted[1]:
        return ""
    return " Time comes first, then the environment: swap the first two axes."


def conform(name: str, value: PyTree, example: PyTree, axes: tuple[int, ...] = ()) -> PyTree:
    """Checks `value` against `example` and returns it in the example's dtypes.

    Args:
        name: What the caller calls `value`; errors append the path of the leaf.
        value: The tree to check.
        example: Arrays or `ShapeDtypeStruct`s with the right structure, shapes and dtypes.
        axes: Leading axes that `value` has and `example` lacks.
    """
    if structure(value) != structure(example):
        if type(value).__name__ == type(example).__name__:
            instance(name, value, type(example))
        raise ValueError(_structure_message(name, value, example))
    leaves = []
    given = jax.tree.leaves_with_path(value)
    for (path, x), want in zip(given, jax.tree.leaves(example), strict=True):
        where = name + jax.tree_util.keystr(path)
        got = _typeof(where, x)
        shape = axes + want.shape
        if got.shape != shape:
            detail = f" (leading axes {axes}, then the example's {want.shape})" if axes else ""
            hint = swap_hint(got.shape, shape)
            raise ValueError(f"{where}: expected shape {shape}{detail}, got {got.shape}.{hint}")
        casts.check_dtype(where, x, want.dtype)
        if type(x) is int and jnp.issubdtype(want.dtype, jnp.integer):
            x = np.asarray(casts.fitting(where, x, want.dtype), want.dtype)
        leaves.append(x if is_key(x) else jnp.asarray(x).astype(want.dtype))
    return structure(example).unflatten(leaves)


def _typeof(where: str, x: Any) -> Any:
    try:
        return jax.typeof(x)
    except TypeError:
        got = f"one of dtype {x.dtype}" if isinstance(x, np.ndarray) else type(x).__name__
        raise TypeError(f"{where}: expected an array, got {got}.") from None


def _structure_message(name: str, value: PyTree, example: PyTree) -> str:
    def paths(tree: PyTree) -> list[str]:
        return [name + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]

    given = paths(value)
    wanted = paths(example)
    faults = [f"{path} is missing" for path in wanted if path not in given]
    faults += [f"{path} is not in the example" for path in given if path not in wanted]
    if faults:
        return "; ".join(faults) + "."
    return f"{name}: expected the structure {structure(example)}, got {structure(value)}."
