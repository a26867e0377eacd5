"""Masked and weighted statistics of a batch."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jaxroll._core import checks, shards, trees
from jaxroll._core.jit import jit
from jaxroll._core.shards import AUTO
from jaxroll._core.trees import AxisName, PyTree
from jaxroll._math import moments as _moments

__all__ = ["moments", "standardize"]

Axis = int | Sequence[int] | None


@jit("axis", "axis_name")
def moments(
    x: PyTree, mask: jax.Array | None = None, *, axis: Axis = None, axis_name: AxisName = AUTO
) -> tuple[PyTree, PyTree]:
    """Returns the mean and the population standard deviation, in float32 or wider.

    Both are zero when nothing is selected. What the mask hides reaches neither them nor their
    gradients.

    Args:
        x: An array, or a pytree of arrays that are treated one by one.
        mask: Bools or weights. It is aligned with the leading axes of `x`, and its axes of size
            one are broadcast. A weight that is not positive hides its element.
        axis: The axes to reduce. Defaults to all.
        axis_name: Also reduce across this `shard_map` or `vmap` axis, or with None across none.
            Under `sharding.data_parallel`, it is all devices by default.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxroll import stats
        >>> stats.moments(jnp.array([1.0, 3.0, jnp.nan]), jnp.array([True, True, False]))
        (Array(2., dtype=float32), Array(1., dtype=float32))
    """
    axis_name = _pooled(x, mask, axis, axis_name)

    def of_leaf(leaf: jax.Array) -> tuple[jax.Array, jax.Array]:
        leaf, weight, axes = _prepare(leaf, mask, axis)
        m = _moments.of_batch(leaf, weight, axes, axis_name)
        return m.mean.squeeze(axes), _moments.safe_sqrt(m.variance).squeeze(axes)

    pairs = jax.tree.map(of_leaf, x)
    return jax.tree.transpose(jax.tree.structure(x), jax.tree.structure((0, 0)), pairs)


@jit("axis", "axis_name")
def standardize(
    x: PyTree,
    mask: jax.Array | None = None,
    *,
    axis: Axis = None,
    axis_name: AxisName = AUTO,
    eps: chex.Numeric = 1e-8,
) -> PyTree:
    """Returns `(x - mean) / (std + eps)`, and zero where the mask hides an element.

    The other arguments are those of `moments`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxroll import stats
        >>> stats.standardize(jnp.array([1.0, 3.0, jnp.nan]), jnp.array([True, True, False]))
        Array([-1.,  1.,  0.], dtype=float32)
    """
    axis_name = _pooled(x, mask, axis, axis_name)

    def of_leaf(leaf: jax.Array) -> jax.Array:
        leaf, weight, axes = _prepare(leaf, mask, axis)
        m = _moments.of_batch(leaf, weight, axes, axis_name)
        scale = _moments.safe_sqrt(m.variance) + checks.scalar("eps", eps, leaf.dtype)
        deviation = jnp.where(weight > 0, (leaf - m.mean) - m.mean_error, 0)
        return deviation / jnp.where(m.variance == 0, 1, scale)

    return jax.tree.map(of_leaf, x)


def _pooled(x: PyTree, mask: jax.Array | None, axis: Axis, axis_name: AxisName) -> AxisName:
    is_whole = axis is None or all(np.ndim(leaf) == np.size(axis) for leaf in jax.tree.leaves(x))
    return shards.pooled_whole(axis_name, (x, mask), is_whole)


def _prepare(
    x: jax.Array, mask: jax.Array | None, axis: Axis
) -> tuple[jax.Array, jax.Array, tuple[int, ...]]:
    if not (jax.dtypes.issubdtype(x.dtype, jnp.number) or x.dtype == bool) or jnp.iscomplexobj(x):
        raise TypeError(f"x must hold real numbers, got {checks.describe(x)}.")
    x = x.astype(trees.wide_float(x))
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim, "axis")
    if mask is None:
        return x, jnp.ones_like(x), axes
    checks.instance("mask", mask, jax.Array)
    if mask.ndim > x.ndim or any(m not in (1, n) for m, n in zip(mask.shape, x.shape)):  # noqa: B905
        raise ValueError(f"mask: expected leading axes of x's shape {x.shape}, got {mask.shape}.")
    return x, jnp.broadcast_to(trees.align(mask, x.ndim), x.shape).astype(x.dtype), axes
