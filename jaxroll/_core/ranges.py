"""The values that hyperparameters may take, by their names."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

RANGES: dict[str, Any] = {
    "gamma": (-1, 1),  # negative for two players who take turns
    "lam": (0, 1),
    **dict.fromkeys(("beta", "clip", "clip_rho", "clip_c", "clip_pg_rho", "eps"), (0, math.inf)),
}


def check(name: str, value: Any, low: float, high: float) -> None:
    """Refuses a value out of range, if the host has it. Call it outside `jit`."""
    if isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer) or value.ndim or not value.is_fully_addressable:
            return
    elif not isinstance(value, int | float | np.number | np.ndarray):
        return
    value = np.asarray(value)
    outside = (value < low) | (value > high)
    if outside.any():
        wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, got {value[outside].flat[0]!s}.")


def nan_outside(name: str, value: jax.Array) -> jax.Array:
    """Makes a traced value NaN where it is out of range, since compiled code cannot raise."""
    if name not in RANGES:
        return value
    low, high = RANGES[name]
    return jnp.where((value < low) | (value > high), jnp.nan, value)
