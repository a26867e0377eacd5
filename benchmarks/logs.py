"""Reading monitor logs, and the cost of logging from compiled code."""

import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks._harness import Comparison, Side
from jaxroll import logs

UPDATES = 1000


def write_sb3_log(folder, millions):
    rng = np.random.default_rng(0)
    returns, lengths = rng.normal(100, 50, 10**6).round(6), rng.integers(1, 1000, 10**6)
    starts = [f"{r},{n}," for r, n in zip(returns.tolist(), lengths.tolist(), strict=True)]
    with Path(folder, "monitor.csv").open("w", newline="") as file:
        file.write('#{"t_start": 1700000000.5, "env_id": null}\nr,l,t\r\n')
        for million in range(millions):
            rows = enumerate(starts, million * 10**6)
            file.writelines(f"{start}{i * 0.012345:.6f}\r\n" for i, start in rows)


def reader(load, folder, times=1):
    return Side(lambda _: sum(len(load(folder)) for _ in range(times)), None, compiled=False)


def read_a_million():
    from stable_baselines3.common.monitor import load_results

    with tempfile.TemporaryDirectory() as folder:
        write_sb3_log(folder, 1)
        ours, theirs = reader(logs.load_results, folder), reader(load_results, folder)
        return Comparison(ours, theirs, peer="Stable-Baselines3").timed()


def read_ten_million():
    with tempfile.TemporaryDirectory() as large, tempfile.TemporaryDirectory() as small:
        write_sb3_log(large, 10)
        write_sb3_log(small, 1)
        ours, theirs = reader(logs.load_results, large), reader(logs.load_results, small, 10)
        return Comparison(ours, theirs, peer="itself, on 1M rows ten times", rounds=7).timed()


def stream(every):
    weights = jax.random.normal(jax.random.key(0), (64, 64)) / 8

    def loop(logger):
        def body(x, step):
            x = jnp.tanh(x @ weights)
            if logger is not None:
                logs.stream(logger, {"mean": x.mean(), "max": x.max()}, step, every=every)
            return x, None

        return Side(lambda x: jax.lax.scan(body, x, jnp.arange(UPDATES))[0], weights)

    with tempfile.TemporaryDirectory() as folder, logs.Logger(folder, outputs=["csv"]) as logger:
        return Comparison(loop(logger), loop(None), peer="no logging", per_call=UPDATES).timed()


def rows():
    for every in (1, 100, 1000):
        yield f"update, streaming to CSV every {every}", functools.partial(stream, every)
    yield "load_results, 10M rows", read_ten_million
    yield "load_results, 1M rows", read_a_million
