"""The tree in the folder `format-1-step-ids`: every state, after steps with ids and a gap.

`python -m tests.checkpoint.format_1_step_ids FOLDER` wrote that folder. Never write it again.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll import (
    Transition,
    collector,
    envs,
    episodes,
    fifo,
    monitor,
    replay,
    reward_scaler,
    rollout,
)
from tests.checkpoint import format_1, stopped_run

T, N = 4, 2


def make_steps():
    """No `obs` is the `next_obs` before it, but only the last step comes after a gap."""
    time, env = np.indices((T, N), np.int32)
    ids = np.uint32(2**31) + np.uint32(1000 * env + time + 5 * (time == 3))
    reward, no = np.float32(np.stack([time, env], -1)), time < 0
    return Transition(2 * time, env, reward, no, no, 2 * time + 1, step_id=ids)


def build():
    steps, key, env = make_steps(), jax.random.key(7), stopped_run.make_env()
    one, first = (jax.tree.map(lambda x, at=at: x[at], steps) for at in ((0, 0), 0))
    sizes = {"capacity": T * N, "num_envs": N}
    col = collector.init(env, key, num_envs=N)
    return {
        "steps": steps,
        "collector": col.replace(_step_id=jnp.asarray(first.step_id)),
        "env_state": envs.reset(env, key, num_envs=N),
        "monitor": monitor.extend(monitor.init(num_envs=N, capacity=4, example=one), steps),
        "scaler": reward_scaler.apply(
            reward_scaler.init(num_envs=N, example=one), first, gamma=0.5
        )[0],
        "rollout": rollout.extend(rollout.init(one, num_steps=T, num_envs=N), steps),
        "episodes": episodes.add(episodes.init(one, max_steps=2, num_envs=N), first),
        "compact": replay.extend(
            replay.init(one, compact=True, track_episodes=True, **sizes), steps
        ),
        "queue": fifo.push(fifo.init(one, **sizes), steps),
    }


if __name__ == "__main__":
    format_1.write(Path(sys.argv[1]), jax.jit(build)())
