"""Action spaces. A structured space is a pytree of these."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxroll._core import checks
from jaxroll._core.trees import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Discrete:
    """The integers from 0 to `n - 1`. An array `n` describes several choices at once."""

    n: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one action."""
        return jnp.shape(self.n)


@dataclasses.dataclass(frozen=True, eq=False)
class Box:
    """Float arrays of `shape` between `low` and `high`, which broadcast to it."""

    low: Any
    high: Any
    shape: tuple[int, ...]


def sample(space: PyTree, key: jax.Array) -> PyTree:
    """Draws one action uniformly."""
    parts, structure = jax.tree.flatten(space)
    keys = [key] if len(parts) == 1 else jax.random.split(key, len(parts))
    return structure.unflatten(map(_sample_part, parts, keys))


def check_action(space: PyTree, action: PyTree) -> None:
    """Checks one action's structure, shapes and kinds of number."""

    def expect(part: Discrete | Box, given: Any) -> jax.ShapeDtypeStruct:
        discrete = isinstance(part, Discrete)
        fits = jnp.issubdtype(given.dtype, jnp.integer if discrete else jnp.floating)
        usual = jnp.int32 if discrete else jnp.float32
        return jax.ShapeDtypeStruct(part.shape, given.dtype if fits else usual)

    same = jax.tree.structure(space) == jax.tree.structure(action)
    wanted = jax.tree.map(expect, space, action) if same else space
    checks.conform("one environment's action", action, wanted)


def _sample_part(part: Discrete | Box, key: jax.Array) -> jax.Array:
    if isinstance(part, Discrete):
        return jax.random.randint(key, part.shape, 0, part.n, jnp.int32)
    low, high = (
        jnp.broadcast_to(jnp.asarray(x, jnp.float32), part.shape) for x in (part.low, part.high)
    )
    return jax.random.uniform(key, part.shape, jnp.float32, low, high)
