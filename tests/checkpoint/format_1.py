"""The tree in the folder `format-1`: every state, part used, from inputs with no random numbers.

`python -m tests.checkpoint.format_1 FOLDER` wrote that folder. Never write it again: it stands for
the checkpoints that users have.
"""

import dataclasses
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll import (
    Count,
    Transition,
    checkpoint,
    collector,
    envs,
    episodes,
    monitor,
    normalizer,
    replay,
    reward_scaler,
    rollout,
)
from jaxroll.checkpoint import _disk

T, N = 7, 2


def make_steps():
    """Observations are stacks of two frames. Episodes end at (2, 0), (5, 0) and (3, 1)."""
    ids = np.arange(T * N, dtype=np.int32).reshape(T, N)
    terminated, truncated = np.isin(ids, [4, 7]), ids == 10
    episode = np.cumsum(terminated | truncated, 0) - (terminated | truncated)
    obs = (np.stack([ids, ids + N], -1) + 50 * episode[..., None]).astype(np.uint8)
    reward, info = ids.astype(np.float32) / 2, {"level": ids + 100}
    return Transition(obs, ids, reward, terminated, truncated, obs + N, None, info)


def _reset(key, params):
    return jnp.float32(0), jnp.float32(0)


def _step(key, x, action, params):
    x += params["speed"] * params["gain"]
    return x, x, x, x > 100, None


def _policy(params, obs, key, carry):
    return obs, None, carry + 1


def plain():
    half = jnp.array([1.5], jnp.bfloat16)
    return [jax.random.key(7), Count.of(2**40 + 5), half, np.arange(2.0), 3]


def build():
    steps = make_steps()
    one = jax.tree.map(lambda x: x[0, 0], steps)
    first, key = jax.tree.map(lambda x: x[0], steps), jax.random.key(7)
    params = {"speed": jnp.float32(1), "gain": jnp.float32(2)}
    env = envs.from_functions(_reset, _step, params=params, max_steps=3, name="Line")
    env = envs.per_env(env, speed=jnp.array([1, 3], jnp.float32))
    col = collector.init(env, key, num_envs=N, carry=jnp.int32(10))

    def filled(**options):
        return replay.extend(replay.init(one, capacity=5 * N, num_envs=N, **options), steps)

    return {
        "env": env,
        "collector": collector.collect(col, env, _policy, None, key, num_steps=4)[0],
        "rollout": rollout.add(rollout.init(one, num_steps=2, num_envs=N), first),
        "finished": rollout.finish(
            rollout.from_steps(steps), steps.reward, steps.reward, gamma=0.5, lam=0.5
        ),
        "episodes": episodes.add(episodes.init(one, max_steps=3, num_envs=N), first),
        "monitor": monitor.extend(
            monitor.init(num_envs=N, capacity=4, per_env=1, example=one, shards=2), steps
        ),
        "normalizer": normalizer.update(normalizer.init({"x": np.float32(0)}), {"x": steps.reward}),
        "scaler": reward_scaler.apply(reward_scaler.init(num_envs=N), steps, gamma=0.5)[0],
        "prioritized": replay.update_priorities(
            filled(priority_exponent=1.0), steps.action[2:], steps.reward[2:]
        ),
        "stacked": filled(frame_stack=2),
        "single": replay.add(replay.init(one, capacity=2), dataclasses.replace(one, action=9)),
        "plain": plain(),
    }


def write(folder, tree):
    checkpoint.save(folder, tree)
    # Orbax notes the absolute path in this file, which has no place in a repository.
    name, file = "0/commit_success.txt", folder / "jaxroll-checkpoint.json"
    manifest = json.loads(file.read_text())
    (folder / manifest["folder"] / name).write_bytes(b"")
    manifest["files"][name] = {"bytes": 0, "crc32": 0}
    _disk._store(folder, manifest)


if __name__ == "__main__":
    write(Path(sys.argv[1]), build())
