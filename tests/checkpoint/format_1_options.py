"""The tree in the folder `format-1-options`: the stored forms of options, and a user's state.

`python -m tests.checkpoint.format_1_options FOLDER` wrote that folder. Never write it again.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxroll
from jaxroll import Transition, envs, fifo, monitor, normalizer, replay
from tests.checkpoint import format_1

T, N = 5, 2


class Visits(jaxroll.State):
    counts: jax.Array = jaxroll.field(env_axis=0)
    seen: normalizer.Normalizer
    limit: int = jaxroll.field(static=True)


def _reset(key):
    return jnp.float32(0), jnp.float32(0)


def _step(key, x, action):
    return x + action, x + action, 1.0, False, None


def transformed():
    """Takes each action, doubled, twice."""
    env = envs.from_functions(_reset, _step, max_steps=4, name="Line")
    env = envs.map_action(env, lambda a: 2 * a, action_space=envs.Box(0.0, 1.0, ()))
    env = envs.with_state(envs.map_obs(envs.repeat_action(env, 2), jnp.negative), jnp.square)
    return envs.trials(env, num_episodes=2, same_start=False)


def make_steps():
    """Frames lie along the first axis, and two agents are paid. Episodes end at time 3."""
    time = np.indices((T + 1, N), np.int32)[0]
    frames = np.stack([time, time + 1], -1)[..., None].repeat(3, -1)
    now, later = ({"frames": frames[at], "time": time[at]} for at in (np.s_[:-1], np.s_[1:]))
    time, ends = time[:-1], time[:-1] == 3
    reward = np.float32(np.stack([time, -time], -1))
    return Transition(now, time, reward, ends, ends & False, later, None, {"cost": time})


def build():
    key, env, steps = jax.random.key(7), transformed(), make_steps()

    def filled(steps=steps, **options):
        one = jax.tree.map(lambda x: x[0, 0], steps)
        return replay.extend(replay.init(one, capacity=4 * N, num_envs=N, **options), steps)

    one = jax.tree.map(lambda x: x[0, 0], steps)
    mon = monitor.init(
        num_envs=N, capacity=4, per_env=1, example=one, reduce="sum", logged_return=1
    )
    seen = normalizer.update(normalizer.init(np.float32(0)), np.float32([1, 3]))
    return {
        "stacked": filled(frame_stack=2, frame_axis={"frames": 0, "time": None}, sequence_length=2),
        "sequences": filled(steps.replace(next_obs=None), sequence_length=2, track_episodes=True),
        "queue": fifo.push(fifo.init(np.int32(0), capacity=8), steps.action[:, 0]),
        "monitor": monitor.extend(mon, steps),
        "env": env,
        "env_state": envs.step(envs.reset(env, key), env, 1.0, key)[0],
        "visits": Visits(jnp.array([3, 4]), seen, 9),
    }


if __name__ == "__main__":
    format_1.write(Path(sys.argv[1]), jax.jit(build)())
