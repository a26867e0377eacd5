"""Starting new episodes in the environments that ended.

An environment's start depends only on the step's key and its own index, so all strategies draw
the same starts. That also lets the lazy one borrow the derivative of a plain selection.
"""

import functools

import jax
import jax.numpy as jnp

from jaxroll._core import loops, trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import Env

MODES = ("auto", "lazy", "always")


def env_keys(key: jax.Array, index: jax.Array) -> jax.Array:
    """Returns a key for each environment that does not depend on which others are present.

    Threefry is a cipher whose streams are independent for neighbouring keys, so adding the index
    does the work of `fold_in` at none of its cost. `key` must come from `split` or `fold_in`:
    users' own keys are neighbours of each other.
    """
    typed = key if trees.is_key(key) else jax.random.wrap_key_data(key)
    if jax.random.key_impl(typed) != "threefry2x32":
        return jax.vmap(jax.random.fold_in, (None, 0))(key, index)
    data = jax.random.key_data(typed)[None] + index[:, None] * jnp.array([[0, 1]], jnp.uint32)
    return jax.random.wrap_key_data(data, impl="threefry2x32") if typed is key else data


def draw(env: Env, key: jax.Array, index: jax.Array) -> PyTree:
    """Returns a `(state, obs)` for each environment to start from."""
    return env._reset(env_keys(key, index))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def lazy(
    chunk: int, env: Env, key: jax.Array, index: jax.Array, done: jax.Array, current: PyTree
) -> PyTree:
    """Puts starts into `current` where `done`, computing `chunk` of them at a time."""
    size = len(done)

    def reset_chunk(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        first, batch = carry
        place = jnp.cumsum(done, dtype=jnp.int32) - 1 - first
        place = jnp.where(done & (place >= 0), place, chunk)
        which = trees.put(
            jnp.full(chunk, size, jnp.int32), place, jnp.arange(size, dtype=jnp.int32)
        )
        safe = jnp.minimum(which, size - 1)  # `which` is `size` past the last, and is dropped
        fresh = draw(env._subset(safe), key, trees.take(index, safe))
        return first + chunk, trees.put(batch, which, fresh)

    count = loops.largest(done.sum(dtype=jnp.int32))
    return loops.while_loop(lambda c: c[0] < count, reset_chunk, (jnp.int32(0), current))[1]


@lazy.defjvp
def _lazy_jvp(chunk: int, primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    def select(env: Env, key: jax.Array, index: jax.Array, done: jax.Array, old: PyTree) -> PyTree:
        return trees.select(done, draw(env, key, index), old)

    return jax.jvp(select, primals, tangents)
