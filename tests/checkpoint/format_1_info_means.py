"""The tree in the folder `format-1-info-means`: a monitor that averages an info value.

`python -m tests.checkpoint.format_1_info_means FOLDER` wrote that folder. Never write it again.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxroll import Transition, monitor
from tests.checkpoint import format_1


def build():
    """One environment ends episodes that cost 1, 2 and 3. The other's only one costs 10."""
    cost = jnp.float32([[1, 10], [2, 0], [3, 0]])
    steps = Transition(cost, cost, cost, cost > 0, cost < 0, cost, info={"cost": cost})
    example = jax.tree.map(lambda x: x[0, 0], steps)
    return monitor.extend(monitor.init(num_envs=2, example=example, capacity=6), steps)


if __name__ == "__main__":
    format_1.write(Path(sys.argv[1]), jax.jit(build)())
