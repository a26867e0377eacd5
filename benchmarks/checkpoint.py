"""Saving a replay buffer, beside Orbax alone.

`python -m benchmarks.checkpoint [GB]` prints the host memory that saving and restoring a full
buffer take, each measured in a process of its own, and how long `driver.run` pauses to save it.
It needs Linux.
"""

import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from benchmarks._harness import Comparison, Side, resident
from jaxroll import Transition, checkpoint, driver, replay

NUM_ENVS = 16
FRAME = (84, 84, 4)


def empty_buffer(gigabytes):
    obs = jnp.zeros(FRAME, jnp.uint8)
    step = Transition(obs, 0, 0.0, False, False, obs)
    return replay.init(step, capacity=int(gigabytes * 1e9 / (2 * obs.size)), num_envs=NUM_ENVS)


def full_buffer(gigabytes):
    """Observations are random, so that compression saves nothing."""

    def add(i, buf):
        obs = jax.random.bits(jax.random.key(i, impl="rbg"), (2, NUM_ENVS, *FRAME), jnp.uint8)
        action, reward, flag = (jnp.zeros(NUM_ENVS, kind) for kind in (int, float, bool))
        return replay.add(buf, Transition(obs[0], action, reward, flag, flag, obs[1]))

    def fill():
        buf = empty_buffer(gigabytes)
        return jax.lax.fori_loop(0, buf.capacity // NUM_ENVS, add, buf)

    return jax.block_until_ready(jax.jit(fill)())


def orbax_save(path, buf):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(path, jax.tree.leaves(buf))


def orbax_limited(path, buf):
    """With Orbax's own limit on host memory, at the least that it accepts: the largest array."""
    leaves = jax.tree.leaves(buf)
    limit = (max(x.nbytes for x in leaves) + 2**20) / 1e9
    handler = ocp.PyTreeCheckpointHandler(
        save_concurrent_gb=limit, save_device_host_concurrent_gb=limit
    )
    chunks = [ocp.SaveArgs(chunk_byte_size=2**26) for _ in leaves]  # the size of jaxroll's parts
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(leaves, save_args=chunks))


def save_time():
    buf, numbers = full_buffer(0.25), itertools.count()
    with tempfile.TemporaryDirectory() as folder:

        def with_orbax(old):
            orbax_save(new := Path(folder, str(next(numbers))), buf)
            if old:
                shutil.rmtree(old)
            return new

        ours = Side(lambda _: checkpoint.save(Path(folder, "ours"), buf), None, compiled=False)
        note = "jaxroll also unpacks rows, computes checksums and syncs to disk"
        theirs = Side(with_orbax, None, compiled=False)
        return Comparison(ours, theirs, peer="Orbax alone", note=note, rounds=3).timed()


def rows():
    yield "checkpoint.save, 250 MB buffer", save_time


def measure(gigabytes, work, folder):
    if work == "restore":
        buf = jax.eval_shape(lambda: empty_buffer(gigabytes))
    else:
        buf = full_buffer(gigabytes)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(buf))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = resident("VmRSS"), time.perf_counter()
    function = orbax_limited if work == "orbax" else getattr(checkpoint, work)
    jax.block_until_ready(function(Path(folder, "orbax" if work == "orbax" else "ours"), buf))
    seconds = time.perf_counter() - start
    extra = resident("VmHWM") - before - (size if work == "restore" else 0)
    name = "Orbax alone, save" if work == "orbax" else f"checkpoint.{work}"
    print(f"| {name} | {size / 1e6:.0f} MB | {extra / 1e6:.0f} MB | {seconds:.1f} s |", flush=True)


def pauses(gigabytes, in_background):
    """Prints the time that training loses to a save, over five of them."""
    weights = jax.random.normal(jax.random.key(0), (64, 64)) / 8

    def update(state, _):
        x, buf = state
        return (jax.lax.fori_loop(0, 5000, lambda _, x: jnp.tanh(x @ weights), x), buf), {}

    def chunk_times(**options):
        marks = []
        driver.run(
            update,
            (weights + 0, full_buffer(gigabytes)),
            jax.random.key(0),
            chunk_size=1,
            donate=True,
            progress=False,
            callback=lambda _: marks.append(time.perf_counter()),
            **options,
        )
        return np.diff(marks)

    every = round(25 / np.median(chunk_times(num_updates=50)))  # so that saves do not queue
    Path("/proc/self/clear_refs").write_text("5")
    with tempfile.TemporaryDirectory() as out:
        options = {"checkpoint_every": every, "save_in_background": in_background}
        times = chunk_times(num_updates=6 * every, out=out, **options)
    # Each row starts with the chunk that saves. Its last quarter is at full speed again.
    rounds = times[every - 2 : 6 * every - 2].reshape(5, every)
    usual = np.median(rounds[:, -every // 4 :], axis=1)
    pause, lost = rounds[:, 0] - usual, rounds.sum(1) - usual * every
    cells = [f"{np.median(x):.2f} s ({x.min():.2f}-{x.max():.2f})" for x in (pause, lost)]
    peak = f"{resident('VmHWM') / 1e9:.1f} GB"
    print(f"| {in_background} | {' | '.join(cells)} | {peak} |", flush=True)


def main(gigabytes="2", *task):
    if task and task[0] == "pause":
        return pauses(float(gigabytes), task[1] == "True")
    if task:
        return measure(float(gigabytes), *task)
    program = [sys.executable, "-m", "benchmarks.checkpoint", gigabytes]
    print("| work | buffer | peak beyond the buffer | time |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for work in ("save", "restore", "orbax"):
            subprocess.run([*program, work, folder], check=True)
    print(
        "\n| save_in_background | pause | training time lost | peak |\n|---|---|---|---|",
        flush=True,
    )
    for in_background in ("False", "True"):
        subprocess.run([*program, "pause", in_background], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
