"""`driver.run` at its default chunk length, against a bare `lax.scan` of the same update.

Neither side's time includes compilation: the driver is timed from the end of its first chunk to
the end of its last, which leaves out the final plot too. The scan runs between the chunks, off the
driver's clock, because a shared machine's speed drifts by more than the overhead within seconds.
The driver saves no checkpoint here: its final save would weigh on a run of only seconds.
"""

import contextlib
import functools
import io
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks._harness import Row
from jaxroll import Transition, driver, monitor
from jaxroll.driver._chunks._chunk import Chunk
from jaxroll.driver._divergence import Watch
from jaxroll.driver._result import DivergedRuns
from jaxroll.examples import ppo

NUM_ENVS = 16
SECONDS = 1.5
BARE_SECONDS = 0.15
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

    probe = max(2000 // layers, 1)
    each = min(bare(probe) for _ in range(3)) / probe
    updates, between = max(round(SECONDS / each), 2), max(round(BARE_SECONDS / each), 1)
    bare(between)

    def both(out):
        marks, theirs = [], []

        def callback(_):
            marks.append(time.perf_counter())
            theirs.append(bare(between) / between)
            marks.append(time.perf_counter())

        with contextlib.redirect_stderr(io.StringIO()):
            options = {"out": out, "callback": callback, "checkpoint_every": False}
            driver.run(update, state, key, num_updates=updates + 1, **options)
        chunks = np.diff(marks)[1::2]
        around = (np.array(theirs[:-1]) + theirs[1:]) / 2
        return chunks.sum() / updates, np.average(around, weights=chunks)

    times = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as out:
            times.append(both(out if with_logs else None))
    seconds, peer_seconds = map(statistics.median, zip(*times, strict=True))
    return Row("a bare scan", seconds, peer_seconds, [peer / ours for ours, peer in times])


def measure_nan_check(name):
    """Times all that the driver adds to a chunk, which is half a second of updates, against one."""
    config = ppo.Config(env=name)
    agent = ppo.build(config, config.make_env())
    key = jax.random.key(0)
    state = jax.jit(agent.init)(key)
    update = jax.jit(agent.update)
    chunk = Chunk(0, 1, 0.0, {}, {}, {})
    watch = Watch(lambda x, *_: (x, chunk), None, state, DivergedRuns(()), None, is_on=True)

    def seconds(function, *args):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        return time.perf_counter() - start

    times = [
        (seconds(watch.run_chunk, state, 0, 1), seconds(update, state, key)) for _ in range(101)
    ]
    ours, peer = map(statistics.median, zip(*times, strict=True))
    return Row("one update", ours, peer, [b / a for a, b in times])


def rows():
    for name in ("CartPole-v1", "Breakout-MinAtar"):
        yield f"a chunk's check for NaN, PPO on {name}", functools.partial(measure_nan_check, name)
    yield "driver.run, tiny update, bar and checks", functools.partial(measure, 1, False)
    for size, layers in (("tiny", 1), ("medium", 1000), ("long", 80_000)):
        yield f"driver.run, {size} update, with out=", functools.partial(measure, layers, True)
