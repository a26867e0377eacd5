"""How an observation is split into frames, and joined again."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxroll._core import checks, trees
from jaxroll._core.trees import PyTree
from jaxroll.replay._storage._layout import Layout
from jaxroll.transition import Transition

_SMALLEST_SCREEN = 48  # pixels a side; smaller observations may be boards or tables


@dataclasses.dataclass(frozen=True)
class Stacking:
    """A stack of `size` frames. A leaf that is not stacked counts as `size` copies of itself."""

    size: int
    axes: tuple[int | None, ...]  # each leaf's frame axis, from the end; None if it is not stacked

    @classmethod
    def of(cls, example: PyTree, frame_stack: int, frame_axis: PyTree) -> Self:
        """Checks that the observations of `example` suit these arguments of `replay.init`."""
        size = checks.size("frame_stack", frame_stack)
        checks.instance("example", example, Transition, "Compact storage needs obs and next_obs.")
        check_alike("Compact storage", example)
        axes = checks.leaf_axes("frame_axis", frame_axis, example.obs)
        pairs = zip(jax.tree.leaves_with_path(example.obs), axes, strict=True)
        return cls(size, tuple(_check_axis(path, x.shape, size, axis) for (path, x), axis in pairs))

    def split(self, obs: PyTree) -> PyTree:
        """Turns `[N, ..., size * C, ...]` leaves into `[N, size, ..., C, ...]`."""

        def of_leaf(axis: int | None, x: jax.Array) -> jax.Array:
            if axis is None:
                return jnp.broadcast_to(x[:, None], (len(x), self.size, *x.shape[1:]))
            axis += x.ndim
            shape = (*x.shape[:axis], self.size, -1, *x.shape[axis + 1 :])
            return jnp.moveaxis(x.reshape(shape), axis, 1)

        return self.map(of_leaf, obs)

    def join(self, frames: PyTree, source: int) -> PyTree:
        """The inverse of `split`, for frames that lie along the axis `source`."""

        def of_leaf(axis: int | None, x: jax.Array) -> jax.Array:
            if axis is None:
                return jax.lax.index_in_dim(x, -1, source, keepdims=False)
            if axis == -1 and x.shape[-1].bit_count() > 1:  # a transpose is 8x slower on a CPU
                return jnp.concatenate(jnp.unstack(x, axis=source), axis=-1)
            axis += x.ndim - 1
            return jax.lax.collapse(jnp.moveaxis(x, source, axis), axis, axis + 2)

        return self.map(of_leaf, frames)

    def repeat_newest(self, obs: PyTree) -> PyTree:
        """Moves `[N, ...]` stacks on by one frame, which is a copy of their newest."""
        frames = jax.tree.map(lambda x: jnp.concatenate([x[:, 1:], x[:, -1:]], 1), self.split(obs))
        return self.join(frames, 1)

    def map(self, function: Callable[..., jax.Array], *obs: PyTree) -> PyTree:
        """Calls `function(axis, *leaves)` on each leaf."""
        leaves = map(function, self.axes, *map(jax.tree.leaves, obs))
        return trees.structure(obs[0]).unflatten(leaves)


def check_alike(user: str, example: Transition) -> None:
    """Checks that a step's `obs` can be compared with the `next_obs` before it."""
    if Layout.of(example.obs) != Layout.of(example.next_obs):
        raise ValueError(
            f"{user} needs example.obs and example.next_obs to be alike, got "
            f"{jax.tree.map(checks.describe, example.obs)} and "
            f"{jax.tree.map(checks.describe, example.next_obs)}."
        )


def stacked_example(example: PyTree, frame_stack: int, frame_axis: PyTree) -> Transition:
    """Describes a step of single frames as `envs.stack_frames` would give it."""
    size = checks.size("frame_stack", frame_stack)
    checks.instance("steps", example, Transition, "frame_stack needs obs and next_obs.")
    check_alike("frame_stack", example)

    def of_leaf(path: Any, x: jax.ShapeDtypeStruct, axis: Any) -> jax.ShapeDtypeStruct:
        if axis is None:
            return x
        if axis == -1 and x.ndim in (2, 3) and min(x.shape[-2:]) >= _SMALLEST_SCREEN:
            raise ValueError(
                f"steps.obs{jax.tree_util.keystr(path)}: screens of shape {x.shape} would be "
                "joined side by side. Give obs and next_obs a last axis for the channels, with "
                "x[..., None], or pass frame_axis=0 if they come first. If it is meant, pass "
                f"frame_axis={x.ndim - 1}."
            )
        shape = x.shape or (1,)
        grown = [n * size if axis in (i, i - len(shape)) else n for i, n in enumerate(shape)]
        return jax.ShapeDtypeStruct(tuple(grown), x.dtype)

    axes = checks.leaf_axes("frame_axis", frame_axis, example.obs)
    pairs = zip(jax.tree.leaves_with_path(example.obs), axes, strict=True)
    obs = trees.structure(example.obs).unflatten(of_leaf(*leaf, axis) for leaf, axis in pairs)
    return example.replace(obs=obs, next_obs=obs)


def _check_axis(path: Any, shape: tuple[int, ...], stack: int, axis: Any) -> int | None:
    if axis is None or stack == 1:
        return None
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"frame_axis must hold ints or None, got {axis!r}.")
    where = f"example.obs{jax.tree_util.keystr(path)}"
    if not -len(shape) <= axis < len(shape) or 0 in shape or shape[axis] % stack:
        name = "a last axis" if axis == -1 else f"an axis {axis}"
        raise ValueError(
            f"{where}: frame_stack={stack} needs {name} that is a multiple of {stack}, got shape "
            f"{shape}. frame_axis chooses the axis, and takes None for a leaf that is not stacked."
        )
    screens = len(shape) == 3 and min(shape[1:]) >= _SMALLEST_SCREEN
    if axis == -1 and screens and shape[0] in (stack, 3 * stack):
        raise ValueError(
            f"{where}: the shape {shape} has its frames first, as Gymnasium, ALE and EnvPool stack "
            "them. Pass frame_axis=0, or frame_axis=2 if they do lie along the last axis."
        )
    return int(axis) % len(shape) - len(shape)
