"""Turns nested device values into host arrays with flat names such as `loss/value`."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core.count import Count
from jaxroll._core.trees import is_key

T = TypeVar("T")
# The columns of a monitor log that no label, constant or info value may take.
RESERVED = ("r", "l", "t", "step", "env", "truncated", "complete", "run", "index")


def arrays(tree: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yields each leaf's name and value, with each dict in its insertion order."""
    prefix = name + "/" if name else ""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from arrays(value, f"{prefix}{key}")
        return
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, Count | Mapping))
    for path, leaf in leaves:
        if path:
            yield from arrays(leaf, prefix + jax.tree_util.keystr(path, simple=True, separator="/"))
        else:
            yield name, to_host(leaf, name)


def to_host(leaf: Any, name: str) -> np.ndarray:
    """Returns numbers, booleans, text or a Count as an array of one of NumPy's own dtypes."""
    if any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves(leaf)):
        raise TypeError(f"Cannot log {name!r} while tracing. Inside jit, use logs.stream.")
    if isinstance(leaf, str):
        return np.array(leaf, dtype=object)
    if is_key(leaf):
        raise TypeError(f"Cannot log {name!r}, a PRNG key. Log jax.random.key_data(key).")
    value = np.asarray(leaf)
    if jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4:
        return value.astype(np.float32)
    if value.dtype.kind not in "biufU":
        kind = value.dtype if hasattr(leaf, "dtype") else type(leaf).__name__
        raise TypeError(f"Cannot log {name!r}: expected real numbers, booleans or text, got {kind}")
    return value


def columns(name: str, value: np.ndarray, ndim: int) -> Iterator[tuple[str, np.ndarray]]:
    """Splits the axes after the first `ndim` into `name/0`, `name/1` and so on."""
    for index in np.ndindex(value.shape[ndim:]):
        yield "/".join([name, *map(str, index)]), value[(..., *index)]


def unique(pairs: Iterable[tuple[str, T]], taken: Container[str] = ()) -> dict[str, T]:
    """Returns the pairs as a dict, refusing a name that comes twice or is `taken`."""
    result: dict[str, T] = {}
    for name, value in pairs:
        if name in result or name in taken:
            raise ValueError(f"{name!r} is set twice in one row. Give one of them another name.")
        result[name] = value
    return result


def scalars(metrics: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Returns a name and a Python scalar for every element of a nested dict."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"Expected a dict of values by name, got {type(metrics).__name__}")
    return [
        # Going through the text makes a float32 0.1 into 0.1, not 0.10000000149011612.
        (column, float(str(item)) if item.dtype == np.float32 else item.item())
        for name, value in arrays(metrics)
        for column, item in columns(name, value, 0)
    ]
