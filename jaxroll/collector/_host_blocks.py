"""Taking many steps of an EnvPool in one compiled call, where the policy is on the CPU too.

A quick task's step costs less than the Python around it. But the program holds the address of the
pool, so it is compiled again whenever the environments are built anew.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxroll._core import fragile
from jaxroll._core.trees import PyTree
from jaxroll.envs._host._envpool import EnvPool
from jaxroll.envs._host._vectors import Progress, Vector

MAX_STEPS = 128  # One program takes any number of steps up to this.
SECONDS = 0.2  # Python sees Ctrl-C only between blocks, so slow steps make short ones.
_MIN_STEPS = 16  # A shorter `collect` gains too little to make up for a block's fixed cost.
_WARM_UP = 1024  # steps in Python, which take about as long as the compilation


@jax.tree_util.register_static
class Build:
    """Stands for one set of a pool's environments. As an argument, it gets its own program."""


def suit(vector: Vector, num_steps: int) -> bool:
    """Tells whether blocks may be of use for these steps."""
    # To find a NaN or an infinity, JAX would run a block a second time.
    debugging = jax.debug_nans.value or jax.debug_infs.value or jax.config.values["jax_disable_jit"]
    return isinstance(vector, EnvPool) and num_steps >= _MIN_STEPS and not debugging


def are_due(pool: EnvPool, progress: Progress, num_steps: int) -> bool:
    """Counts steps that blocks could take, and tells whether the pool has run long enough for them.

    The wait doubles with each compilation, so a pool that is reset often soon stops compiling.
    """
    if not pool.can_compile():
        return False
    if progress.build is None and progress.compilable_steps >= _WARM_UP << pool.compiled_builds:
        progress.build = Build()
        pool.compiled_builds += 1
    progress.compilable_steps += num_steps
    return progress.build is not None


def take(
    act: Callable[..., Any], pool: EnvPool, start: tuple[PyTree, ...], count: jax.Array
) -> tuple[tuple[PyTree, ...], PyTree]:
    """Traces `count` steps of all environments, as `HostLoop.step` takes them.

    Args:
        act: Maps `(obs, key, carry)` to `(action, output, key, carry)`.
        pool: One that `can_compile`.
        start: `(obs, key, carry, ended)`. A carry comes with the mask of those yet to be reset.
        count: At most `MAX_STEPS`.

    Returns:
        The same four after the steps, and `(output, real, the pool's step)`, `[MAX_STEPS, N]`.
    """
    handle, step_pool = pool.traced()

    def step(handle: jax.Array, state: tuple[PyTree, ...]) -> Any:
        *inputs, ended = state
        action, output, key, carry = act(*inputs)
        handle, obs, done, result = step_pool(handle, action)
        if carry is not None:
            carry = carry, done | ended
        return handle, (obs, key, carry, done & ~ended), (output, ~ended, result)

    def store(time: jax.Array, loop: Any) -> Any:
        handle, state, row = step(*loop[:2])
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=time, axis=0)
        return handle, state, jax.tree.map(write, loop[2], row)

    row = jax.eval_shape(step, handle, start)[2]
    rows = jax.tree.map(lambda x: jnp.zeros((MAX_STEPS, *x.shape), x.dtype), row)
    _, (obs, key, *rest), rows = jax.lax.fori_loop(0, count, store, (handle, start, rows))
    # Left to run in the background, the program could outlive its pool after a Ctrl-C.
    return (obs, fragile.in_calling_thread(key), *rest), rows
