"""Starting new episodes in the environments that ended.

An environment's start depends only on the step's key and its own index, so both strategies draw
the same starts. That also lets the lazy one borrow the other's derivative.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jaxroll._core import loops, trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import Env

MODES = ("auto", "lazy", "always")

# Array elements computed by one reset. Above this a loop pays at any batch size and on any device.
_COSTLY = 50_000
# Below this many environments, finding those that ended costs more than a cheap reset.
_FEW_ENVS = 32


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


def restart(
    mode: str, env: Env, key: jax.Array, index: jax.Array, done: jax.Array, current: PyTree
) -> PyTree:
    """Replaces `current`, a batch of `(state, obs)`, with fresh starts where `done`."""
    args = (env, key, index, done, current)
    if mode == "always":
        return _always(*args)
    probe = jax.make_jaxpr(lambda: env._subset(index[:1] * 0)._reset(env_keys(key, index[:1])))()
    costly = _work(probe.jaxpr) > _COSTLY
    lazy = functools.partial(_lazy, max(1, len(done) // (128 if costly else 16)))
    if mode == "lazy" or costly:
        return lazy(*args)
    if len(done) < _FEW_ENVS:
        return _always(*args)
    return jax.lax.platform_dependent(*args, cpu=lazy, default=_always)


def _always(env: Env, key: jax.Array, index: jax.Array, done: jax.Array, current: PyTree) -> PyTree:
    return trees.select(done, env._reset(env_keys(key, index)), current)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _lazy(
    chunk: int, env: Env, key: jax.Array, index: jax.Array, done: jax.Array, current: PyTree
) -> PyTree:
    size = len(done)

    def reset_chunk(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        first, batch = carry
        place = jnp.cumsum(done, dtype=jnp.int32) - 1 - first
        place = jnp.where(done & (place >= 0), place, chunk)
        which = trees.put(
            jnp.full(chunk, size, jnp.int32), place, jnp.arange(size, dtype=jnp.int32)
        )
        safe = jnp.minimum(which, size - 1)  # `which` is `size` past the last, and is dropped
        fresh = env._subset(safe)._reset(env_keys(key, trees.take(index, safe)))
        return first + chunk, trees.put(batch, which, fresh)

    count = loops.largest(done.sum(dtype=jnp.int32))
    return loops.while_loop(lambda c: c[0] < count, reset_chunk, (jnp.int32(0), current))[1]


@_lazy.defjvp
def _lazy_jvp(chunk: int, primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    return jax.jvp(_always, primals, tangents)


def _work(jaxpr: Any) -> int:
    """Counts the array elements that a program computes: a rough measure of its cost."""
    total = 0
    for equation in jaxpr.eqns:
        inner = sum(map(_work, jaxprs_in_params(equation.params)))
        own = sum(math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        total += inner * equation.params.get("length", 1) or own
    return total
