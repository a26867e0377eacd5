"""Several agents' values and action spaces as one array, with the smaller agents padded."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import trees
from jaxroll._core.trees import PyTree
from jaxroll.envs._spaces import Box, Discrete
from jaxroll.envs._suites import _adapter


def stack(name: str, values: Sequence[PyTree]) -> PyTree:
    """Stacks the agents' values on a new first axis. Each axis ends in zeros where it is short."""
    forms = [(trees.structure(x), *map(jnp.ndim, jax.tree.leaves(x))) for x in values]
    if len(set(forms)) > 1:
        shapes = [jax.tree.map(jnp.shape, x) for x in values]
        raise ValueError(f"{name} differ in more than size, so cannot be stacked: {shapes}.")
    return jax.tree.map(lambda *parts: _stack_padded(jnp, parts, 0), *values)


def joint_space(name: str, spaces: Sequence[Any]) -> Discrete | Box:
    """Returns the space of the agents' stacked actions. Padding can only be 0."""

    def all_are(kind: str) -> bool:
        return all(kind in _adapter.class_names(space) for space in spaces)

    if all_are("Discrete"):
        return Discrete(np.array([space.n for space in spaces], np.int32))
    if all_are("MultiDiscrete"):
        return Discrete(_stack_padded(np, [space.num_categories for space in spaces], 1))
    if all_are("Box") and len({len(space.shape) for space in spaces}) == 1:
        low = _stack_padded(np, [np.broadcast_to(x.low, x.shape) for x in spaces], 0)
        high = _stack_padded(np, [np.broadcast_to(x.high, x.shape) for x in spaces], 0)
        return Box(low.astype(np.float32), high.astype(np.float32), low.shape)
    raise ValueError(
        f"{name}: the agents' actions must be all Discrete, all MultiDiscrete, or all Box with as "
        f"many axes, got {[type(space).__name__ for space in spaces]}. Use envs.from_functions."
    )


def unstack(action: jax.Array, spaces: Sequence[Any]) -> list[jax.Array]:
    """Returns each agent's action, without its padding."""
    action = action.astype(jnp.int32 if jnp.issubdtype(action.dtype, jnp.integer) else jnp.float32)
    return [action[(i, *map(slice, space.shape))] for i, space in enumerate(spaces)]


def _stack_padded(xp: Any, parts: Sequence[Any], fill: int) -> Any:
    shape = np.max([jnp.shape(x) for x in parts], axis=0)

    def pad(x: Any) -> Any:
        missing = shape - jnp.shape(x)
        return xp.pad(x, [(0, n) for n in missing], constant_values=fill) if missing.any() else x

    return xp.stack([pad(x) for x in parts])
