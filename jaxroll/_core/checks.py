"""Trace-time checks: the one place where a value is compared with an example."""

import contextlib
import difflib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core.trees import PyTree, is_key, structure


def describe(x: Any) -> str:
    """Formats an array's type as `float32[3,4]`."""
    return f"{x.dtype}[{','.join(map(str, x.shape))}]"


def near_matches(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the known names closest to `name`, or all of them."""
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=3)
    close += [option for option in by_lower if name.lower() in option and option not in close]
    if close:
        return f"Did you mean {' or '.join(repr(by_lower[option]) for option in close[:3])}?"
    return f"Choose from: {', '.join(sorted(by_lower.values())) or '(there are none)'}."


def size(name: str, value: Any, minimum: int = 1) -> int:
    """Checks that an argument is a host integer of at least `minimum`, and returns it."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is fixed at compile time: give a Python int, not a traced value.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return operator.index(value)


def instance(name: str, value: Any, kind: type, hint: str = "") -> None:
    """Checks the type of an argument."""
    if not isinstance(value, kind):
        message = f"{name} must be of type {kind.__name__}, got {type(value).__name__}. {hint}"
        raise TypeError(message.strip())


def key(value: Any, *, batch: bool = False) -> None:
    """Checks that the argument `key` is one typed or raw PRNG key or, with `batch`, any number."""
    raw = getattr(value, "dtype", None) == np.uint32 and value.ndim > 0
    if not (is_key(value) or raw):
        got = describe(value) if hasattr(value, "dtype") else type(value).__name__
        raise TypeError(
            f"key must be a PRNG key such as jax.random.key(0), got {got}. Check the order of the "
            "arguments."
        )
    if not batch and value.ndim > raw:
        raise ValueError(f"key must be one key, got {describe(value)}. It is split for you.")


@contextlib.contextmanager
def calling(contract: str) -> Iterator[None]:
    """Notes how a user's function is called on the errors that a wrong signature causes."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        error.add_note(contract)
        raise


def scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    """Checks that a hyperparameter is one number, and returns it as `dtype`."""
    if jnp.ndim(value) != 0:
        raise ValueError(
            f"{name} must be a scalar, got shape {jnp.shape(value)}. Use jax.vmap to sweep it."
        )
    return jnp.asarray(value).astype(dtype)


def flags(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """Checks that a value is a bool array of exactly this shape."""
    return conform(name, value, jax.ShapeDtypeStruct(shape, jnp.bool_))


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
                f"got shape {jnp.shape(x)}."
            )


def conform(name: str, value: PyTree, example: PyTree, axes: tuple[int, ...] = ()) -> PyTree:
    """Checks `value` against `example` and returns it in the example's dtypes.

    Args:
        name: What the caller calls `value`; errors append the path of the leaf.
        value: The tree to check.
        example: Arrays or `ShapeDtypeStruct`s with the right structure, shapes and dtypes.
        axes: Leading axes that `value` has and `example` lacks.
    """
    wanted, given = jax.tree.leaves(example), jax.tree.leaves_with_path(value)
    if structure(value) != structure(example):
        raise ValueError(_structure_message(name, value, example))
    leaves = []
    for (path, x), want in zip(given, wanted, strict=True):
        where = name + jax.tree_util.keystr(path)
        got = _typeof(where, x)
        if got.shape != axes + want.shape:
            detail = f" (leading axes {axes}, then the example's {want.shape})" if axes else ""
            raise ValueError(
                f"{where}: expected shape {axes + want.shape}{detail}, got {got.shape}."
            )
        if got.dtype != want.dtype and not _casts_safely(got, want.dtype):
            raise TypeError(
                f"{where}: expected dtype {want.dtype}, got {got.dtype}. "
                "Convert it yourself if the change is intended."
            )
        if type(x) is int and jnp.issubdtype(want.dtype, jnp.integer):
            x = np.asarray(fitting(where, x, want.dtype), want.dtype)
        leaves.append(x if is_key(x) else jnp.asarray(x).astype(want.dtype))
    return structure(example).unflatten(leaves)


def fitting(where: str, x: Any, dtype: Any) -> Any:
    """Returns a host number or array, unless a cast to `dtype` would wrap it or make it inf."""
    x = np.asarray(x)
    if jax.dtypes.issubdtype(dtype, jnp.integer) and x.dtype.kind in "iuO":
        outside = (x < jnp.iinfo(dtype).min) | (x > jnp.iinfo(dtype).max)
    elif jax.dtypes.issubdtype(dtype, jnp.floating) and x.dtype.kind in "iuf":
        with np.errstate(over="ignore"):
            outside = np.isfinite(x) & ~np.isfinite(x.astype(dtype))
    else:
        return x
    if np.any(outside):
        raise ValueError(f"{where}: {x[outside].flat[0]} does not fit in {np.dtype(dtype)}.")
    return x


def host_numbers(name: str, value: PyTree, example: Callable[[], PyTree]) -> None:
    """Checks the range of the Python numbers and 64-bit NumPy arrays in `value`.

    Each must fit the leaf of `example()` at its path, if there is one. Call it outside `jit`, which
    narrows them unseen.
    """
    if any(map(_is_wide, jax.tree.leaves(value))):
        wanted = dict(jax.tree.leaves_with_path(example()))
        for path, x in jax.tree.leaves_with_path(value):
            if _is_wide(x) and path in wanted:
                fitting(name + jax.tree_util.keystr(path), x, wanted[path].dtype)


def _is_wide(x: Any) -> bool:
    return type(x) in (int, float) or (isinstance(x, np.ndarray | np.generic) and x.itemsize == 8)


def _typeof(where: str, x: Any) -> Any:
    try:
        return jax.typeof(x)
    except TypeError:
        raise TypeError(f"{where}: expected an array, got {type(x).__name__}.") from None


def _casts_safely(got: Any, want: Any) -> bool:
    """Allows casts within a kind that lose nothing, and the wide types NumPy defaults to."""
    if is_key(got) or jax.dtypes.issubdtype(want, jax.dtypes.prng_key):
        return False
    if jnp.issubdtype(want, jnp.floating):
        if jnp.issubdtype(got.dtype, jnp.floating):
            from_numpy = got.dtype == np.float64 and want == np.float32
            return got.weak_type or from_numpy or got.dtype.itemsize < want.itemsize
        return got.weak_type and jnp.issubdtype(got.dtype, jnp.integer)
    if jnp.issubdtype(want, jnp.integer) and jnp.issubdtype(got.dtype, jnp.integer):
        from_numpy = got.dtype == np.int64 and want == np.int32
        return got.weak_type or from_numpy or np.can_cast(got.dtype, want)
    return False


def _structure_message(name: str, value: PyTree, example: PyTree) -> str:
    def paths(tree: PyTree) -> list[str]:
        return [name + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]

    given, wanted = paths(value), paths(example)
    faults = [f"{path} is missing" for path in wanted if path not in given]
    faults += [f"{path} is not in the example" for path in given if path not in wanted]
    if faults:
        return "; ".join(faults) + "."
    return (
        f"{name}: expected the structure {jax.tree.structure(example)}, "
        f"got {jax.tree.structure(value)}."
    )
