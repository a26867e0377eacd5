"""Comparing five methods on 57 tasks with ten seeds, from folders on a disk."""

import gc
import io
import json
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks._harness import Row
from jaxroll import logs, plot

METHODS, TASKS, SEEDS, EPISODES, ENVS = 5, 57, 10, 512, 8


def write_runs(root):
    """Writes a folder for each run, as `driver.run` would. Returns the paths and `normalize`."""
    rng = np.random.default_rng(0)
    highs = {f"Game{task}-v5": 10 ** rng.uniform(1, 5) for task in range(TASKS)}
    progress = np.linspace(0, 1, EPISODES)
    for method, (task, high), seed in (
        (m, t, s) for m in range(METHODS) for t in highs.items() for s in range(SEEDS)
    ):
        length = rng.integers(50, 150, (2 * EPISODES // ENVS, ENVS))
        step = ENVS * length.cumsum(0).ravel()
        order = np.argsort(step, kind="stable")[:EPISODES]
        skill = rng.lognormal(0.1 * method - 0.5, 0.3) * (1 - np.exp(-4 * progress))
        r = (high * (skill + rng.normal(0, 0.1, EPISODES))).round(2)
        columns = r, length.ravel()[order], progress.round(4), step[order], order % ENVS
        rows = map("{},{},{},{},{},False\n".format, *(x.tolist() for x in columns))
        folder = Path(root, f"method{method}", task, f"seed{seed}")
        folder.mkdir(parents=True)
        header = f'#{{"t_start": 0, "env_id": "{task}"}}\nr,l,t,step,env,truncated\n'
        (folder / "monitor.csv").write_text(header + "".join(rows))
        config = {"env": task, "seed": seed, "lr": 1 / high} | {f"x{i}": i for i in range(15)}
        description = {"config": config, "starts": [{"env_id": task}], "diverged": []}
        (folder / "jaxroll-run.json").write_text(json.dumps(description))
    return sorted(Path(root).iterdir()), {task: (0, high) for task, high in highs.items()}


def against_reading(work):
    with tempfile.TemporaryDirectory() as root:
        paths, normalize = write_runs(root)

        def read():
            return [pd.read_csv(x, skiprows=1) for x in Path(root).rglob("monitor.csv")]

        # With no warm-up, as a user would. timeit turns the garbage collector off, unless told.
        ours = np.array(
            timeit.repeat(lambda: work(paths, normalize), gc.enable, number=1, repeat=2)
        )
        theirs = np.array(timeit.repeat(read, gc.enable, number=1, repeat=2))
        return Row("pandas, only reading the logs", ours.mean(), theirs.mean(), list(theirs / ours))


def load(paths, _):
    logs.load_scores(*paths)


def draw(paths, normalize):
    plot.compare(*paths, normalize=normalize).savefig(io.BytesIO(), format="png")


def rows():
    yield "load_scores, 2,850 runs", lambda: against_reading(load)
    yield "plot.compare to a PNG, 2,850 runs", lambda: against_reading(draw)
