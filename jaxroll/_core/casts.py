"""The rules for changing a dtype: a cast is allowed only if it cannot wrap or overflow."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core.trees import PyTree, is_key


def fits(x: Any, dtype: Any) -> bool:
    """Whether host numbers keep their values as `dtype`, apart from a float's rounding."""
    x = np.asarray(x)
    return bool(np.isin(x, (0, 1)).all() if dtype == np.bool_ else not _outside(x, dtype).any())


def fitting(where: str, x: Any, dtype: Any) -> Any:
    """Returns a host number or array, unless a cast to `dtype` would wrap it or make it inf."""
    x = np.asarray(x)
    outside = _outside(x, dtype)
    if outside.any():
        raise ValueError(f"{where}: {x[outside].flat[0]} does not fit in {np.dtype(dtype)}.")
    return x


def _outside(x: np.ndarray, dtype: Any) -> Any:
    if x.dtype == dtype:
        return np.False_
    if jax.dtypes.issubdtype(dtype, jnp.integer) and x.dtype.kind in "iuO":
        return np.asarray((x < jnp.iinfo(dtype).min) | (x > jnp.iinfo(dtype).max))
    if jax.dtypes.issubdtype(dtype, jnp.inexact) and x.dtype.kind in "iufc":
        with np.errstate(over="ignore"):
            return np.isfinite(x) & ~np.isfinite(x.astype(dtype))
    return np.False_


def check_host_integers(name: str, value: PyTree) -> None:
    """Refuses 64-bit NumPy integers that would wrap on their way into `jit`, with x64 off."""
    if any(map(_is_wide_integer, jax.tree.leaves(value))):  # most calls need no paths
        check_narrowing(name, value, _is_wide_integer)


def check_narrowing(name: str, value: PyTree, chosen: Callable[[Any], bool]) -> None:
    """Refuses the `chosen` host leaves that do not fit the dtype which JAX would give them."""
    for path, x in jax.tree.leaves_with_path(value):
        if chosen(x):
            dtype = jax.dtypes.canonicalize_dtype(getattr(x, "dtype", type(x)))
            fitting(name + jax.tree_util.keystr(path), x, dtype)


def storable(name: str, value: PyTree, example: Callable[[], PyTree]) -> PyTree:
    """Checks the numbers in `value` whose range or weak type `jit` would hide, and returns it.

    Each must fit the leaf of `example()` at its path, if there is one. Call it outside `jit`.
    """
    if not any(_is_wide(x) or _is_weak(x) for x in jax.tree.leaves(value)):
        return value
    wanted = dict(jax.tree.leaves_with_path(example()))

    def of_leaf(path: Any, x: Any) -> Any:
        if path not in wanted:
            return x
        where = name + jax.tree_util.keystr(path)
        dtype = wanted[path].dtype
        if _is_wide(x) and getattr(x, "dtype", None) != dtype:
            fitting(where, x, dtype)
        if _is_weak(x) and _may_overflow(jax.typeof(x).dtype, dtype):
            check_dtype(where, x, dtype)
            return jnp.asarray(x).astype(dtype) if isinstance(x, jax.Array) else dtype.type(x)
        return x

    return jax.tree.map_with_path(of_leaf, value)


def _is_wide_integer(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu" and x.itemsize == 8


def _is_wide(x: Any) -> bool:
    """Whether `x` is a Python number, or a 64-bit array that the host can read."""
    if isinstance(x, jax.core.Tracer) or is_key(x):
        return False
    readable = isinstance(x, np.ndarray | np.generic) or getattr(x, "is_fully_addressable", False)
    return type(x) in (int, float) or (readable and x.dtype.itemsize == 8)


def _is_weak(x: Any) -> bool:
    return type(x) in (int, float) or (isinstance(x, jax.Array) and jax.typeof(x).weak_type)


def check_dtype(where: str, x: Any, want: Any) -> None:
    """Raises unless `x` may be stored as `want`."""
    got = jax.typeof(x)
    if got.dtype == want:
        return
    cure = "Convert it yourself if the change is intended."
    allowed = _casts_safely(got, want)
    if allowed and got.weak_type and _may_overflow(got.dtype, want):
        if isinstance(x, jax.core.Tracer):
            allowed = False
            cure = "It is traced, so its range cannot be checked. Convert it yourself if it fits."
        elif isinstance(x, jax.Array):
            allowed = not _outside(np.asarray(x), want).any()
    if not allowed:
        raise TypeError(f"{where}: expected dtype {want}, got {got.dtype}. {cure}")


def _may_overflow(got: Any, want: Any) -> bool:
    """Whether `want` has a smaller range than the 32-bit type of a Python number of this kind."""
    if jax.dtypes.issubdtype(want, jnp.floating):
        return jnp.finfo(want).maxexp < jnp.finfo(jnp.float32).maxexp
    integers = jnp.issubdtype(got, jnp.integer) and jax.dtypes.issubdtype(want, jnp.integer)
    return integers and jnp.iinfo(want).min > jnp.iinfo(jnp.int32).min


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
