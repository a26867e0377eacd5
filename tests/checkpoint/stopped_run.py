"""The program behind the folders `run-*`: runs that the releases in their names stopped halfway.

Each release wrote its folder, with `python -m tests.checkpoint.stopped_run FOLDER`. Never write
one again. Nothing is random, so today's code must go on from there as if it had run all along.
"""

import inspect
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxroll import (
    collector,
    driver,
    envs,
    episodes,
    monitor,
    normalizer,
    replay,
    reward_scaler,
    rollout,
)
from jaxroll.checkpoint import _disk

T, N = 5, 2
STOPPED, WHOLE = 3, 6


def _observe(x):
    return {"x": x, "even": x % 2 == 0}


def _reset(key, params):
    return jnp.float32(0), _observe(jnp.float32(0))


def _step(key, x, action, params):
    x += params["speed"]
    return x, _observe(x), x / 4, x >= 6, None


def _policy(params, obs, key):
    return obs["x"], None


def make_env():
    """Environment 0 is truncated after 4 steps, and environment 1 terminates after 2."""
    env = envs.from_functions(_reset, _step, params={"speed": jnp.float32(1)}, max_steps=4)
    return envs.per_env(env, speed=jnp.array([1, 3], jnp.float32))


def _team(steps):
    return steps.replace(reward=jnp.stack([steps.reward, 2 - steps.reward], -1))


def init(later_names):
    """`later_names` adds what only the second release has."""
    env = make_env()
    col = collector.init(env, jax.random.key(0), num_envs=N)
    one = collector.example(env, _policy, None)
    sizes = {"capacity": 8 * N, "num_envs": N}
    state = {
        "col": col,
        "mon": monitor.init(num_envs=N, capacity=32),
        "team": monitor.init(num_envs=N, capacity=32, example=_team(one)),
        "norm": normalizer.init(one.obs),
        "scaler": reward_scaler.init(num_envs=N),
        "plain": replay.init(one, **sizes),
        "nested": replay.init({"step": one}, **sizes),
        "compact": replay.init(one, compact=True, priority_exponent=1.0, **sizes),
        "rollout": rollout.init(one, num_steps=WHOLE * T, num_envs=N),
        "episodes": episodes.init(one, max_steps=WHOLE, num_envs=N),
        "steps": jax.tree.map(lambda x: jnp.zeros((T, N, *x.shape), x.dtype), one),
    }
    if later_names:
        from jaxroll import fifo

        state["tracked"] = replay.init(one, track_episodes=True, **sizes)
        state["queue"] = fifo.init(one, capacity=WHOLE * T * N, num_envs=N)
    return state


def update(state, key):
    col, steps = collector.collect(state["col"], make_env(), _policy, None, key, num_steps=T)
    new = {name: replay.extend(state[name], steps) for name in ("plain", "compact")}
    buf = state["rollout"]
    for t in range(T):
        buf = rollout.add(buf, jax.tree.map(lambda x, t=t: x[t], steps))
    new |= {
        "col": col,
        "mon": monitor.extend(state["mon"], steps),
        "team": monitor.extend(state["team"], _team(steps)),
        "norm": normalizer.update(state["norm"], steps.obs),
        "scaler": reward_scaler.apply(state["scaler"], steps, gamma=0.5)[0],
        "nested": replay.extend(state["nested"], {"step": steps}),
        "rollout": buf,
        "episodes": state["episodes"],
        "steps": steps,
    }
    if "queue" in state:
        from jaxroll import fifo

        new["tracked"] = replay.extend(state["tracked"], steps)
        new["queue"] = fifo.push(state["queue"], steps)
    return new, {"reward": steps.reward.sum()}


def run(out, num_updates, later_names):
    options = {"out": out, "log_every": 1, "checkpoint_every": 1, "resume": True, "progress": False}
    if later_names:
        options["labels"] = {"agent": "counter"}
    return driver.run(
        update, init(later_names), jax.random.key(1), num_updates=num_updates, **options
    )


def main(out):
    run(out, STOPPED, "labels" in inspect.signature(driver.run).parameters)
    blank_paths(out)


def blank_paths(out, saved="checkpoint"):
    """Empties the file in which Orbax notes the absolute path. It has no place in a repository."""
    name, folder = "0/commit_success.txt", out / saved
    manifest = json.loads((folder / "jaxroll-checkpoint.json").read_text())
    (folder / manifest["folder"] / name).write_bytes(b"")
    manifest["files"][name] = {"bytes": 0, "crc32": 0}
    _disk._store(folder, manifest)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
