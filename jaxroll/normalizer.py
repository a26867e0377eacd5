"""Running means and standard deviations, for normalizing observations or targets."""

import contextlib
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import checks, shards, trees
from jaxroll._core.count import Count
from jaxroll._core.jit import jit, scoped
from jaxroll._core.shards import AUTO
from jaxroll._core.state import State, check_single, is_state
from jaxroll._core.trees import AxisName, PyTree
from jaxroll._math import moments, reductions

__all__ = ["Normalizer", "apply", "init", "invert", "merge", "update"]

_RESTORE_HINT = "To get one from checkpoint.restore, give it like=normalizer.init(example)."


class Normalizer(State):
    """The mean and standard deviation of every element of a pytree, over all samples so far."""

    _statistics: moments.Running

    @property
    def mean(self) -> PyTree:
        """The mean of each element, zero before any update."""
        return self._statistics.part("mean")

    @property
    def std(self) -> PyTree:
        """The standard deviation of each element, zero before any update."""
        return jax.tree.map(moments.safe_sqrt, self._statistics.part("variance"))

    @property
    def count(self) -> Count:
        """How many samples were seen."""
        return self._statistics.count

    def faults(self) -> dict[str, jax.Array]:
        """See `State.faults`."""
        refused = self._statistics.refused
        return {"samples held NaN, inf or a huge value, and were left out.": refused}

    def _run_axes(self) -> int:
        return len(self.count.shape)

    def _stored(self) -> dict[str, PyTree]:
        return self._statistics.stored()

    def _contents(self) -> dict[str, PyTree]:
        return self._statistics.contents()


def _allow_in_exports(kind: type) -> None:
    """Lets `jax.export` serialize a function that takes or returns a type with no static field."""
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"jaxroll.{kind.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
        from_children=lambda _, children: kind(*children),
    )


for _kind in (Normalizer, moments.Running, moments.Moments, Count):
    _allow_in_exports(_kind)


@scoped
def init(example: PyTree) -> Normalizer:
    """Returns a normalizer for values shaped like `example`, which has no batch axis.

    Put None in the example for a part to leave alone. Bool leaves, such as action masks, are always
    left alone, and so is a state, such as the simulator that `envs.with_state` observes.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxroll import normalizer
        >>> state = normalizer.update(normalizer.init(0.0), jnp.array([1.0, 5.0]))
        >>> float(state.mean), float(state.std), float(normalizer.apply(state, 7.0))
        (3.0, 2.0, 2.0)
    """
    numbers = jax.tree.map(lambda x: None if is_state(x) else x, example, is_leaf=is_state)
    spec = checks.spec(numbers)
    if not jax.tree.leaves(spec) or any(map(trees.is_key, jax.tree.leaves(spec))):
        raise TypeError(f"example must be a pytree of numbers, got {spec}.")
    return Normalizer(trees.made(moments.empty, spec))


@jit("axis_name")
def update(
    state: Normalizer, x: PyTree, mask: jax.Array | None = None, *, axis_name: AxisName = AUTO
) -> Normalizer:
    """Adds samples. One with NaN, inf or a huge value is left out, and `jaxroll.check` says so.

    Args:
        state: The normalizer.
        x: The example's structure, with any leading axes.
        mask: Bools that choose the samples, aligned with the first of the leading axes.
        axis_name: Adds the samples of every shard along this axis, so that all stay equal.
            `sharding.data_parallel` sets it.
    """
    axis_name = shards.pooled_whole(axis_name, (x, mask))
    x, axes = _conform(state, x)
    if mask is None:
        mask = jnp.ones(axes, bool)
    wanted = tuple(1 if m == 1 else n for m, n in zip(jnp.shape(mask), axes, strict=False))
    mask = jnp.broadcast_to(trees.align(checks.flags("mask", mask, wanted), len(axes)), axes)
    batch = moments.summarize(state._statistics, x, mask, axis_name)
    return Normalizer(reductions.fused(moments.merge(state._statistics, batch)))


@jit()
def apply(state: Normalizer, x: PyTree, *, clip: chex.Numeric | None = 10.0) -> PyTree:
    """Returns `(x - mean) / sqrt(std**2 + 1e-8)`, within `[-clip, clip]` unless that is None.

    An element that has never varied is only shifted. Without the limit, one that has hardly varied
    yet can come out in the hundreds.
    """

    def of_leaf(m: moments.Moments, y: jax.Array) -> jax.Array:
        z = ((y - m.mean) - m.mean_error) / moments.scale(m)
        if clip is None:
            return z
        bound = checks.scalar("clip", clip, z.dtype)
        return jnp.clip(z, -bound, bound)

    return _map(of_leaf, state, x)


@jit()
def invert(state: Normalizer, x: PyTree) -> PyTree:
    """Undoes `apply`, except for its clipping."""
    return _map(lambda m, z: (z * moments.scale(m) + m.mean_error) + m.mean, state, x)


@jit()
def merge(a: Normalizer, b: Normalizer) -> Normalizer:
    """Returns the normalizer that has seen the samples of both."""
    checks.instance("a", a, Normalizer)
    checks.instance("b", b, Normalizer)
    checks.conform("b.mean", b.mean, a.mean)
    return Normalizer(moments.merge(a._statistics, checks.conform("b", b, a)._statistics))


def _map(function: Callable[..., jax.Array], state: Normalizer, x: PyTree) -> PyTree:
    """Maps `function(moments, leaf)` over `x`. Bools, and parts not in the example, are kept."""
    floats, _ = _conform(state, x)

    def of_leaf(m: moments.Moments, y: jax.Array) -> jax.Array:
        return function(jax.tree.map(lambda part: jax.lax.broadcast_to_rank(part, y.ndim), m), y)

    def choose(result: jax.Array | None, given: PyTree) -> PyTree:
        return given if result is None or given.dtype == bool else result

    results = moments.map_moments(of_leaf, state._statistics.moments, floats)
    return jax.tree.map(choose, results, x, is_leaf=_is_none)


def _is_none(node: Any) -> bool:
    return node is None


def _conform(state: Normalizer, x: PyTree) -> tuple[PyTree, tuple[int, ...]]:
    """Returns the parts of `x` that have statistics, in their dtypes, and its leading axes."""
    checks.instance("state", state, Normalizer, _RESTORE_HINT if isinstance(state, dict) else "")
    check_single("state", state)
    example = state.mean
    axes = ()
    with contextlib.suppress(ValueError):  # `conform` says better how the structures differ
        x = jax.tree.map(lambda like, y: None if like is None else y, example, x, is_leaf=_is_none)
    if trees.structure(x) == trees.structure(example):
        x = jax.tree.map(lambda y, like: y.astype(like.dtype), x, example)
        first = jax.tree.leaves(x)[0]
        axes = first.shape[: max(0, first.ndim - jax.tree.leaves(example)[0].ndim)]
    return checks.conform("x", x, example, axes), axes
