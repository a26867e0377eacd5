"""A small run for the tests of resuming, which can also be started as a program.

As a program it ends by printing a digest of its share of the state.
"""

import argparse
import hashlib
from datetime import timedelta

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll import Transition, checkpoint, driver, monitor, replay, sharding
from jaxroll._io import stores

NUM_ENVS = 8


def init():
    return {
        "monitor": monitor.init(num_envs=NUM_ENVS, capacity=64),
        "replay": replay.init(jnp.float32(0), capacity=16 * NUM_ENVS, num_envs=NUM_ENVS),
        "weight": 0.0,
    }


def update(state, key, axis_name=None):
    first = 0 if axis_name is None else jax.lax.axis_index(axis_name)
    shape = (2, state["monitor"].num_envs)
    noise, end = jax.random.uniform(jax.random.fold_in(key, first), shape, "float32")
    reward, done = noise + state["weight"], end < 0.3
    mon = monitor.add(state["monitor"], Transition(None, None, reward, done, done, None))
    buf = replay.add(state["replay"], reward)
    mean = replay.sample(buf, key, 4, axis_name=axis_name).data.mean()
    weight = jnp.sin(mean if axis_name is None else jax.lax.pmean(mean, axis_name))
    episodes = monitor.summary(mon, axis_name=axis_name)["episodes"]
    return {"monitor": mon, "replay": buf, "weight": weight}, {"w": weight, "episodes": episodes}


def evaluate(state, key):
    return {"return": state["weight"] + jax.random.uniform(key, (), "float32")}


def sharded(mesh):
    state = sharding.create(init, mesh=mesh)
    return sharding.data_parallel(lambda s, key: update(s, key, "env"), state, mesh=mesh), state


def check_local_arguments(mesh, folder):
    """Keys and committed arrays that each process made for itself can go onto the whole mesh."""
    key, ones = jax.random.key(7), jax.device_put(np.ones(3), jax.local_devices()[0])

    def draw(key, scale):
        return scale * jax.random.uniform(key, (3,)), key

    drawn, made = sharding.create(draw, key, ones, mesh=mesh)
    np.testing.assert_array_equal(drawn, jax.random.uniform(key, (3,)))
    state = {"drawn": drawn, "keys": [key, made], "count": 0}
    result = driver.run(lambda s, _: (s, {}), state, key, num_updates=1, progress=False)
    checkpoint.save(folder, result.state)
    for restored in checkpoint.restore(folder, result.state)["keys"]:
        np.testing.assert_array_equal(jax.random.key_data(restored), [0, 7])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    parser.add_argument("--rank", type=int)
    parser.add_argument("--port", type=int)
    parser.add_argument("--every", type=int)
    parser.add_argument("--wait-at", type=int, help="wait there for a line on standard input")
    parser.add_argument("--stop", action="store_true", help="aim for 80 updates, and stop at 60")
    parser.add_argument("--keep", action="store_true", help="three checkpoints, and the best")
    args = parser.parse_args()
    stores.Store.quick_bytes = 0  # so that saves are in the background, as a real buffer's are
    step, state = update, None
    if args.rank is not None:
        address = f"127.0.0.1:{args.port}"
        jax.config.update("jax_num_cpu_devices", 2)
        jax.distributed.initialize(
            address,
            2,
            args.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            heartbeat_timeout_seconds=600,  # for busy machines
        )
        mesh = jax.make_mesh((4,), ("env",))
        check_local_arguments(mesh, f"{args.out}-keys")
        step, state = sharded(mesh)
    waiting = args.wait_at is not None

    def report(result):
        nonlocal waiting
        if waiting and result.num_updates >= args.wait_at:
            print("waiting", flush=True)
            input()
            waiting = False
        if args.stop and result.num_updates == 60:
            raise driver.Stop

    result = driver.run(
        step,
        state or init(),
        jax.random.key(0),
        num_updates=80 if args.stop else 60,
        log_every=1,
        chunk_size=4,  # so that a signal has chunks left to cut off
        out=args.out,
        checkpoint_every=args.every or timedelta(hours=1),
        resume=True,
        callback=None if args.stop and args.rank == 0 else report,
        save_in_background=True,
        evaluate=evaluate,
        evaluate_every=7,
        labels={"agent": "toy"},
        **({"keep": 3, "keep_best": "return"} if args.keep else {}),
    )
    shards = (shard.data for x in jax.tree.leaves(result.state) for shard in x.addressable_shards)
    print("digest", hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in shards)).hexdigest())


if __name__ == "__main__":
    main()
