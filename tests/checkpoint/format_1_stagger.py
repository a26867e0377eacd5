"""The tree in the folder `format-1-stagger`: a staggered collector, between its cuts.

`python -m tests.checkpoint.format_1_stagger FOLDER` wrote that folder. Never write it again.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxroll import collector, envs
from tests.checkpoint import format_1

ENV = envs.from_functions(
    lambda key: (0, 0),
    lambda key, time, action: (time + 1, time + 1, 1.0, False, None),
    max_steps=8,
)


def collect(col, num_steps):
    def policy(params, obs, key):
        return jnp.zeros_like(obs), None

    return collector.collect(col, ENV, policy, None, jax.random.key(0), num_steps=num_steps)


def build():
    col = collect(collector.init(ENV, jax.random.key(0), num_envs=4, stagger=True), 3)[0]
    return col.replace(_step_id=jnp.full(4, 3 * 2**30, jnp.uint32))


if __name__ == "__main__":
    format_1.write(Path(sys.argv[1]), jax.jit(build)())
