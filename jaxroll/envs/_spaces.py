"""Action spaces. A structured space is a pytree of these."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import checks, trees
from jaxroll._core.trees import PyTree


class _Space:
    """Compares by value, so that environments with equal spaces share compiled code."""

    def _values(self) -> tuple[Any, ...]:
        return tuple(
            id(x) if isinstance(x, jax.core.Tracer) else (np.shape(x), *np.ravel(x).tolist())
            for x in map(_on_host, vars(self).values())
        )

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())


def _on_host(x: Any) -> Any:
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)


@dataclasses.dataclass(frozen=True, eq=False)
class Discrete(_Space):
    """The integers from 0 to `n - 1`. An array `n` describes several choices at once."""

    n: Any

    def __post_init__(self) -> None:
        if isinstance(self.n, list | tuple):
            object.__setattr__(self, "n", np.array(self.n))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one action."""
        return jnp.shape(self.n)


@dataclasses.dataclass(frozen=True, eq=False)
class Box(_Space):
    """Float arrays of `shape` between `low` and `high`, which broadcast to it."""

    low: Any
    high: Any
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(np.ravel(self.shape).tolist()))


def check_part(part: Discrete | Box) -> None:
    """Checks that a user's space holds at least one action."""
    values = [_on_host(x) for x in vars(part).values()]
    if any(isinstance(x, jax.core.Tracer) for x in values):
        return
    if isinstance(part, Discrete):
        if values[0].dtype.kind not in "iu" or (values[0] < 1).any():
            raise ValueError(f"action_space: n must be an integer of at least 1, got {part}.")
    elif not (values[0] <= values[1]).all():
        raise ValueError(f"action_space: low must be at most high, got {part}.")


def sample(space: PyTree, key: jax.Array) -> PyTree:
    """Draws one action uniformly."""
    parts, structure = jax.tree.leaves(space), trees.structure(space)
    keys = [key] if len(parts) == 1 else jax.random.split(key, len(parts))
    return structure.unflatten(map(_sample_part, parts, keys))


def check_action(space: PyTree, action: PyTree) -> None:
    """Checks one action's structure, shapes and kinds of number."""

    def expect(part: Discrete | Box, given: Any) -> jax.ShapeDtypeStruct:
        discrete = isinstance(part, Discrete)
        fits = jnp.issubdtype(given.dtype, jnp.integer if discrete else jnp.floating)
        usual = jnp.int32 if discrete else jnp.float32
        return jax.ShapeDtypeStruct(part.shape, given.dtype if fits else usual)

    same = trees.structure(space) == trees.structure(action)
    wanted = jax.tree.map(expect, space, action) if same else space
    checks.conform("one environment's action", action, wanted)


def _sample_part(part: Discrete | Box, key: jax.Array) -> jax.Array:
    if isinstance(part, Discrete):
        return jax.random.randint(key, part.shape, 0, part.n, jnp.int32)
    low, high = (
        jnp.broadcast_to(jnp.asarray(x, jnp.float32), part.shape) for x in (part.low, part.high)
    )
    return jax.random.uniform(key, part.shape, jnp.float32, low, high)
