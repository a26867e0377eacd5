"""Series and means, with TensorBoard and with stand-ins. `test_trackers.py` has the real ones."""

import functools
import itertools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import Transition, driver, logs, monitor
from jaxroll.logs._write._logger import log_runs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TensorBoard's own

SCORES = [1.0, 10.0, 100.0]


def events(folder):
    """Returns the points that TensorBoard shows, by subfolder and tag."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    points = {}
    for path in {file.parent for file in folder.rglob("*.tfevents.*")}:
        reader = EventAccumulator(str(path)).Reload()
        for tag in reader.Tags()["scalars"]:
            name = (path.relative_to(folder) / tag).as_posix()
            points[name] = [(x.step, x.value) for x in reader.Scalars(tag)]
    return points


def train(scores, **options):
    """Makes two updates, of four environment steps each."""

    def update(state, _):
        score, mon = state
        ends = jnp.ones(4, bool)
        step = Transition(None, None, jnp.full(4, score), ends, ~ends, None)
        return (score, monitor.add(mon, step)), {"score": score}

    state = jax.vmap(lambda score: (score, monitor.init(num_envs=4)))(jnp.array(scores))
    keys = jax.random.split(jax.random.key(0), len(scores))
    driver.run(jax.vmap(update), state, keys, num_updates=2, progress=False, **options)


@pytest.fixture
def no_picture(monkeypatch):
    monkeypatch.setattr("jaxroll.driver._out._picture.draw", lambda *_, **__: None)


@pytest.fixture
def logger(tmp_path):
    with logs.Logger(tmp_path, outputs="tensorboard") as it:
        yield it


def test_the_driver_draws_against_environment_steps(tmp_path, no_picture):
    calls = []
    outputs = ["tensorboard", "csv", lambda row, step: calls.append((step, row["run"]))]
    train(SCORES, out=tmp_path, outputs=outputs)
    assert calls == list(itertools.product([1, 2], range(3)))
    assert logs.load_progress(tmp_path)["step"].tolist() == [1, 1, 1, 2, 2, 2]
    assert events(tmp_path)["run_1/score"] == [(4, 10), (8, 10)]
    assert events(tmp_path)["mean/score"] == [(4, 37), (8, 37)]


def test_overwrite_moves_the_means_aside(tmp_path, no_picture):
    options = {"out": tmp_path, "outputs": ["tensorboard"], "overwrite": True}
    train(SCORES, labels={"name": ["a", "a", "b/c"]}, **options)
    train(SCORES, **options)
    train(SCORES, **options)
    assert sorted(x.parent.name for x in tmp_path.glob("mean*/*")) == ["mean"]
    assert len(list(tmp_path.glob("*.set-aside/mean*/*"))) == 3


def test_means_keep_settings_apart_and_outlive_a_seed(tmp_path, logger):
    labels = {"lr": [0.1, 0.1, 0.2, 0.2], "seed": [0, 1, 0, 1], "algo": ["ppo"] * 4}

    def row(run, **metrics):
        return {name: x[run] for name, x in labels.items()} | metrics

    log = functools.partial(log_runs, logger, labels=labels)
    log({run: row(run, x=x) for run, x in enumerate([1, 3, 10, np.nan])}, 0, env_steps=0)
    log({0: row(0, x=5), 1: row(1, diverged_leaf="w"), 2: row(2, x=np.nan)}, 1, env_steps=64)
    with logs.Logger(tmp_path, outputs="tensorboard", append=True) as resumed:
        log_runs(resumed, {0: row(0, x=7)}, 2, env_steps=128, labels=labels)
    log({}, 3, env_steps=192)
    points = events(tmp_path)
    assert len(points) == 6
    assert points["mean_lr_0.1/x"] == [(0, 2), (64, 5), (128, 7)]
    np.testing.assert_equal(points["mean_lr_0.2/x"], [(0, 10), (64, np.nan)])


def test_settings_that_no_folder_can_be_named_after_stay_apart(tmp_path, logger):
    names = ["../a", "..+a", "x" * 300, "x" * 301]
    rows = {run: {"name": name, "x": run} for run, name in enumerate(names)}
    log_runs(logger, rows, 5, env_steps=None, labels={"name": names})
    means = [x for name, x in events(tmp_path).items() if name.startswith("mean_")]
    assert sorted(means) == [[(5, run)] for run in range(4)]


ORDERS = {
    "by step": lambda step, run, name: (step, run, name),
    "by metric": lambda step, run, name: (step, name, run),
    "by seed": lambda step, run, name: (run, step, name),
    "by chunk": lambda step, run, name: (step // 2, run, step, name),
}


@pytest.mark.parametrize("order", ORDERS)
def test_each_mean_is_sent_once_in_any_order(tmp_path, logger, order):
    calls = itertools.product(range(4), range(3), "ab")
    for step, run, name in sorted(calls, key=lambda call: ORDERS[order](*call)):
        logger.log({name: SCORES[run] + step}, step, run=run)
    if order in ("by seed", "by chunk"):
        logger.close()
    points = events(tmp_path)
    assert points["mean/a"] == points["mean/b"] == [(step, 37 + step) for step in range(4)]


def test_seeds_that_stop_or_come_late(tmp_path, logger):
    for step, runs in [(0, [0, 1, 2]), (1, [0, 1]), (2, [0, 1]), (3, [0]), (0, [3, 4])]:
        for run in runs:
            logger.log({"x": run}, step, run=run)
    logger.close()
    points = events(tmp_path)
    assert points["mean/x"] == [(0, 1), (1, 0.5), (2, 0.5)]
    assert points["mean_from_run_3/x"] == [(0, 3.5)]


def test_an_unordered_stream_waits_for_its_slowest_run(tmp_path, logger):
    for step, run in [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (1, 2)]:
        logs.stream(logger, {"x": SCORES[run]}, step, run=run, ordered=False)
        jax.effects_barrier()
    logger.close()
    assert events(tmp_path)["mean/x"] == [(0, 37), (1, 37)]


def test_means_follow_a_rewind(tmp_path, logger):
    for steps, offset in [([0, 1, 2], 0), ([1], 3)]:
        logger.rewind({})
        for step, run in itertools.product(steps, range(3)):
            logger.log({"x": SCORES[run] + offset}, step, run=run)
    assert events(tmp_path)["mean/x"] == [(0, 37), (1, 40)]


def stand_in(monkeypatch, module, name, **attributes):
    """Returns a function that passes for a tracker's, and the list of its calls."""
    calls = []

    def log(row, **options):
        calls.append((row, options))

    log.__module__, log.__name__ = module, name
    monkeypatch.setitem(sys.modules, module.partition(".")[0], types.SimpleNamespace(**attributes))
    return log, calls


def test_what_wandb_is_given(monkeypatch):
    axes = {}
    run = types.SimpleNamespace(id="a", define_metric=lambda x, **how: axes.update({x: how}))
    log, calls = stand_in(monkeypatch, "wandb.sdk.wandb_run", "log", run=run)
    with logs.Logger(None, outputs=[functools.partial(log, commit=False)]) as logger:
        rows = {0: {"x": 1, "algo": "ppo"}, 1: {"x": 2, "algo": "ppo"}}
        log_runs(logger, rows, 1, env_steps=64, labels={"algo": ["ppo", "ppo"]})
    assert calls == [({"run_0/x": 1, "run_1/x": 2, "x": 1.5, "step": 64}, {"commit": True})]
    assert axes == {name: {"step_metric": "step"} for name in ("run_0/x", "run_1/x", "x")}


def test_what_mlflow_is_given(monkeypatch):
    active = [types.SimpleNamespace(info=types.SimpleNamespace(run_id="a"))]
    log, calls = stand_in(monkeypatch, "mlflow.fluent", "log_metrics", active_run=lambda: active[0])
    with logs.Logger(None, outputs=[log]) as logger:
        active[0] = None  # as on another thread
        logger.log({"won": True, "phase": "warm-up"}, 3)
    assert calls == [({"won": 1.0}, {"step": 3, "run_id": "a"})]
