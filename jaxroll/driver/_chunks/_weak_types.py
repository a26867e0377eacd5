"""Settling the dtypes of a state before a chunk is compiled."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import casts
from jaxroll.driver import _inputs


def resolve(update: _inputs.Update, state: Any, key: chex.PRNGKey) -> Any:
    """Gives weakly typed leaves, such as a Python 0, the types they have after an update."""
    while True:
        result = jax.eval_shape(update, state, key)
        _inputs.check_structure(state, result[0])
        resolved = jax.tree.map_with_path(_resolve_leaf, state, result[0])
        if all(jax.tree.leaves(jax.tree.map(lambda a, b: a is b, state, resolved))):
            return state
        state = resolved


def _resolve_leaf(path: Any, before: jax.Array, after: jax.ShapeDtypeStruct) -> jax.Array:
    if before.shape == after.shape:
        weak = jax.typeof(before).weak_type
        if before.dtype == after.dtype:
            return before.astype(after.dtype) if weak and not after.weak_type else before
        is_float = jnp.issubdtype(before.dtype, jnp.inexact)
        if weak and (not is_float or jnp.issubdtype(after.dtype, jnp.inexact)):
            if not casts.fits(_inputs.on_host(before), after.dtype):
                raise ValueError(
                    f"state{jax.tree_util.keystr(path)} does not fit in {after.dtype}, the dtype "
                    "that update gives it. Start it with a dtype that holds it."
                )
            return before.astype(after.dtype)
    raise _inputs.changed_type(path, before, after)
