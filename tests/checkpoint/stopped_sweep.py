"""The program behind the folder `run-sweep`: two seeds with a config, stopped after one diverged.

`python -m tests.checkpoint.stopped_sweep FOLDER` wrote that folder. Never write it again.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxroll import Transition, driver, monitor
from tests.checkpoint import stopped_run

CONFIG = {"lr": 0.5, "net": {"sizes": [8, 8]}}


def init(x):
    return {"x": x, "mon": monitor.init(capacity=4)}


def update(state, key):
    """Each update is an episode whose return is `x`, which falls by 1 and turns NaN below 0."""
    x = state["x"] - 1
    mon = monitor.add(state["mon"], Transition(None, None, state["x"], True, False, None))
    return {"x": jnp.where(x < 0, jnp.nan, x), "mon": mon}, {"x": x}


def run(out, num_updates, config=CONFIG):
    state = jax.vmap(init)(jnp.array([10, 1], jnp.float32))
    keys = jax.random.split(jax.random.key(1))
    options = {"out": out, "config": config, "resume": True, "progress": False}
    return driver.run(jax.vmap(update), state, keys, num_updates=num_updates, **options)


if __name__ == "__main__":
    run(Path(sys.argv[1]), stopped_run.STOPPED)
    stopped_run.blank_paths(Path(sys.argv[1]))
