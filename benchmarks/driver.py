"""`driver.run` at its default chunk length, against one bare `lax.scan` of the same updates.

Neither side's time includes compilation: the driver is timed from the end of its first chunk to
the end of its last, which leaves out the final plot too.
"""

import contextlib
import functools
import io
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp

from benchmarks._harness import Row
from jaxroll import Transition, driver, monitor

NUM_ENVS = 16
SECONDS = 1.5
ROUNDS = 21


def make_update(layers):
    """Returns an update of `layers` small matrix products and one step of 500-step episodes."""
    weights = jax.random.normal(jax.random.key(0), (64, 64)) / 8

    def update(state, key):
        x, mon = state
        noise = jax.random.uniform(key, (NUM_ENVS,))
        x = jax.lax.fori_loop(0, layers, lambda _, x: jnp.tanh(x @ weights + noise[0]), x)
        reward, done = x[0, :NUM_ENVS], noise < 1 / 500
        mon = monitor.add(mon, Transition(reward, reward, reward, done, done, reward))
        return (x, mon), {"mean": x.mean()}

    return update


def measure(layers, with_logs):
    update, key = make_update(layers), jax.random.key(1)
    state = jnp.ones((64, 64)), monitor.init(num_envs=NUM_ENVS)
    scan = jax.jit(
        lambda s, k, n: jax.lax.scan(update, s, jax.random.split(k, n)), static_argnums=2
    )

    def bare(updates):
        start = time.perf_counter()
        jax.block_until_ready(scan(state, key, updates))
        return time.perf_counter() - start

    def driven(updates, out):
        ends = []
        with contextlib.redirect_stderr(io.StringIO()):
            driver.run(
                update,
                state,
                key,
                num_updates=updates + 1,
                out=out,
                callback=lambda _: ends.append(time.perf_counter()),
            )
        return ends[-1] - ends[0]

    probe = max(2000 // layers, 1)
    updates = max(round(SECONDS * probe / min(bare(probe) for _ in range(3))), 2)
    bare(updates)
    times = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as out:
            ours = driven(updates, out if with_logs else None)
        times.append((ours / updates, bare(updates) / updates))
    seconds, peer_seconds = map(statistics.median, zip(*times, strict=True))
    return Row("a bare scan", 0.98, seconds, peer_seconds, [peer / ours for ours, peer in times])


def rows():
    yield "driver.run, tiny update, bar and checks", functools.partial(measure, 1, False)
    for size, layers in (("tiny", 1), ("medium", 1000), ("long", 80_000)):
        yield f"driver.run, {size} update, with out=", functools.partial(measure, layers, True)
