"""Means and variances that keep their precision: of one batch, and accumulated over many."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxroll._core import count, state, trees
from jaxroll._core.count import Count
from jaxroll._core.trees import AxisName, PyTree


class Moments(NamedTuple):
    """The mean is `mean + mean_error`, and likewise the variance: twice the dtype's precision."""

    mean: jax.Array
    mean_error: jax.Array
    variance: jax.Array
    variance_error: jax.Array


def of_batch(
    x: jax.Array, weight: jax.Array, axis: tuple[int, ...], axis_name: AxisName
) -> Moments:
    """Weighted moments with the reduced axes kept. `weight` has the shape and dtype of `x`."""

    def total(y: jax.Array) -> jax.Array:
        local = y.sum(axis, keepdims=True)
        return local if axis_name is None else jax.lax.psum(local, axis_name)

    used = weight > 0
    x, weight = jnp.where(used, x, 0), jnp.where(used, weight, 0)
    mass = total(weight)
    mass = jnp.where(mass > 0, mass, 1)
    # Deviations from a rough mean are small, so their sums lose little.
    rough = jax.lax.stop_gradient(total(weight * x) / mass)
    finite = jnp.isfinite(rough)
    deviation = jnp.where(used, x - rough, 0)
    offset = total(weight * deviation) / mass
    variance = total(weight * jnp.where(used, deviation - offset, 0) ** 2) / mass
    mean, error = _two_sum(rough, offset)
    # Rounding in `offset` would leave constant data a tiny variance, to be divided by.
    varies = total((used & ~(x - mean == 0)).astype(x.dtype)) > 0
    variance, error = (jnp.where(varies, y, 0) for y in (variance, error))
    return Moments(jnp.where(finite, mean, rough), error, variance, jnp.zeros_like(variance))


def safe_sqrt(variance: jax.Array) -> jax.Array:
    """A square root whose gradient at zero is zero."""
    return jnp.where(variance <= 0, 0, jnp.sqrt(jnp.where(variance <= 0, 1, variance)))


class Running(state.State):
    """Moments of everything seen so far, for each leaf of a tree."""

    _moments: PyTree
    _count: Count
    _refused: jax.Array

    @property
    def mean(self) -> PyTree:
        """The mean of each element, zero before any update."""
        return map_moments(lambda m: m.mean, self._moments)

    @property
    def std(self) -> PyTree:
        """The standard deviation of each element, zero before any update."""
        return map_moments(lambda m: safe_sqrt(m.variance), self._moments)

    @property
    def count(self) -> Count:
        """How many samples were seen."""
        return self._count

    def _faults(self) -> dict[str, jax.Array]:
        return {"samples held NaN, inf or a huge value, and were left out.": self._refused}

    def _contents(self) -> dict[str, PyTree]:
        variance = map_moments(lambda m: m.variance, self._moments)
        return {"mean": self.mean, "variance": variance}


def map_moments(function: PyTree, moments: PyTree, *rest: PyTree) -> PyTree:
    """Maps over a tree whose leaves are `Moments`."""
    return jax.tree.map(function, moments, *rest, is_leaf=lambda m: isinstance(m, Moments))


def empty(spec: PyTree) -> tuple[PyTree, Count, jax.Array]:
    """Returns the fields of a `Running` that has seen nothing."""

    def zeros(x: jax.ShapeDtypeStruct) -> Moments:
        dtype = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
        return Moments(*(jnp.zeros(x.shape, dtype) for _ in Moments._fields))

    return jax.tree.map(zeros, spec), count.zeros(), jnp.uint32(0)


def summarize(like: Running, x: PyTree, mask: jax.Array, axis_name: AxisName) -> Running:
    """Returns the moments of a batch whose leading axes are those of the bool `mask`."""
    x = jax.tree.map(lambda y, m: jax.lax.stop_gradient(y).astype(m.dtype), x, like.mean)
    used = mask
    for y in jax.tree.leaves(x):
        largest = float(jnp.finfo(y.dtype).max) ** 0.5 / 2**15  # 2**30 squares have a finite sum
        used &= (jnp.abs(y) <= largest).all(tuple(range(mask.ndim, y.ndim)))
    counts = used.sum(dtype=jnp.uint32), (mask & ~used).sum(dtype=jnp.uint32)
    size, refused = counts if axis_name is None else jax.lax.psum(counts, axis_name)

    def of_leaf(y: jax.Array) -> Moments:
        weight = jnp.broadcast_to(trees.align(used, y.ndim), y.shape).astype(y.dtype)
        kept = of_batch(y, weight, tuple(range(mask.ndim)), axis_name)
        return Moments(*(part.reshape(y.shape[mask.ndim :]) for part in kept))

    return Running(jax.tree.map(of_leaf, x), count.zeros() + size, refused)


def merge(a: Running, b: Running) -> tuple[PyTree, Count, jax.Array]:
    """Returns the fields of a `Running` that has seen what both have."""

    def of_leaf(x: Moments, y: Moments) -> Moments:
        sizes = [c._high.astype(x.mean.dtype) * 2.0**32 + c._low.astype(x.mean.dtype) for c in both]
        # Move the larger side towards the smaller, so that the step is the small, precise part.
        swap = sizes[1] > sizes[0]
        x, y = trees.select(swap, (y, x), (x, y))
        share = jnp.minimum(*sizes) / jnp.maximum(sizes[0] + sizes[1], 1)
        gap = jnp.where(share > 0, (y.mean - x.mean) + (y.mean_error - x.mean_error), 0)
        spread = (y.variance - x.variance) + (y.variance_error - x.variance_error)
        growth = share * (spread + (1 - share) * gap**2)
        return Moments(
            *_two_sum(x.mean, x.mean_error + share * gap),
            *_two_sum(x.variance, x.variance_error + growth),
        )

    both = a._count, b._count
    moments = map_moments(of_leaf, a._moments, b._moments)
    return moments, a._count + b._count, count.saturating_add(a._refused, b._refused)


def scale(m: Moments) -> jax.Array:
    """What to divide by: the standard deviation, or 1 where nothing has varied yet."""
    return jnp.where(m.variance > 0, jnp.sqrt(m.variance + 1e-8), 1)


def _two_sum(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `a + b` rounded, and what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)
