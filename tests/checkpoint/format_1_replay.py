"""The tree in the folder `format-1-replay`: tracked episodes, sequence starts and a queue.

`python -m tests.checkpoint.format_1_replay FOLDER` wrote that folder. Never write it again.
"""

import sys
from pathlib import Path

import jax
import numpy as np

from jaxroll import Transition, fifo, replay
from tests.checkpoint import format_1

T, N = 7, 2


def build():
    """Environment 0 terminates at time 3, and environment 1 has a seam before time 5."""
    time, env = np.indices((T, N), np.int32)
    obs, ends = time + 10 * ((env == 1) & (time >= 5)), (env == 0) & (time == 3)
    steps = Transition(obs, N * time + env, np.float32(time), ends, ends & False, obs + 1)
    one = jax.tree.map(lambda x: x[0, 0], steps)
    options = {"capacity": 5 * N, "num_envs": N, "track_episodes": True}
    starts = replay.init(one, priority_exponent=1.0, sequence_length=2, period=2, **options)
    q = fifo.push(fifo.init(np.int32(0), capacity=4 * N, num_envs=N), steps.action[:3])
    return {
        "starts": replay.extend(starts, steps, priority=np.float32(steps.action)),
        "compact": replay.extend(replay.init(one, compact=True, **options), steps),
        "queue": fifo.push(fifo.pop(q, length=2)[0], steps.action[3:5]),
    }


if __name__ == "__main__":
    format_1.write(Path(sys.argv[1]), jax.jit(build)())
