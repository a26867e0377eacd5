"""Moving values between Gymnasium's spaces and arrays of fixed types."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxroll._core import casts
from jaxroll._core.trees import PyTree
from jaxroll.envs._spaces import Box, Discrete
from jaxroll.envs._suites._adapter import class_names


def over_parts(function: Callable[..., Any], space: Any, *values: Any) -> PyTree:
    """Calls `function(part, *leaves)` on each array of a space, and returns dicts and tuples."""
    return for_parts(lambda part: functools.partial(function, part), space)(*values)


def for_parts(make: Callable[[Any], Callable[..., Any]], space: Any) -> Callable[..., PyTree]:
    """Returns a function that calls `make(part)(*leaves)`. The space is looked at only once."""
    if isinstance(space, Mapping):
        named = {k: for_parts(make, space[k]) for k in space}
        return lambda *values: {k: f(*(v[k] for v in values)) for k, f in named.items()}
    kinds = class_names(space)
    if "Tuple" in kinds:
        listed = [for_parts(make, part) for part in space]
        return lambda *values: tuple(f(*row) for f, *row in zip(listed, *values, strict=True))
    if not kinds & {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}:
        raise TypeError(f"{space} has no fixed shape, so its values cannot be stored in arrays.")
    return make(space)


def reader(part: Any, *, copy: bool) -> Callable[[Any], np.ndarray]:
    """Returns a function that checks a batch of observations, and gives it JAX's type."""

    def read(batch: Any) -> np.ndarray:
        batch = np.asarray(batch)
        dtype = jax.dtypes.canonicalize_dtype(part.dtype)
        if batch.shape[1:] != part.shape or (batch.dtype.kind == "f" and dtype.kind != "f"):
            raise ValueError(
                f"An observation of {batch.dtype}{list(batch.shape[1:])} does not fit the "
                f"environment's single_observation_space, {part}."
            )
        if batch.dtype != dtype:
            casts.fitting("An observation", batch, dtype)
        return batch.astype(dtype, copy=copy)

    return read


def action_part(part: Any) -> Box | Discrete:
    """Converts an action space. Integer choices are numbered from 0."""
    if np.issubdtype(part.dtype, np.floating):
        return Box(part.low, part.high, part.shape)
    if hasattr(part, "nvec"):
        return Discrete(part.nvec.astype(np.int32))
    if hasattr(part, "low"):
        return Discrete(part.high.astype(np.int32) - part.low.astype(np.int32) + 1)
    return Discrete(np.full(part.shape, 2, np.int32) if part.shape else int(part.n))


def writer(part: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that copies actions into the environment's type and numbering."""
    start = getattr(part, "start", getattr(part, "low", 0))
    if np.issubdtype(part.dtype, np.floating) or not np.any(start):
        return lambda batch: batch.astype(part.dtype)
    return lambda batch: (batch + start).astype(part.dtype)
