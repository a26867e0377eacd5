"""What wandb, offline, and MLflow, with a file store, really keep."""

import collections
import functools
import itertools
import json
import struct

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from jaxroll import logs
from jaxroll.logs._write._logger import log_runs
from tests.logs.write.test_series import SCORES, train

pytestmark = [pytest.mark.trackers, pytest.mark.filterwarnings("default")]


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    if [name for name, status in psutil.net_if_stats().items() if status.isup] != ["lo"]:
        pytest.fail("These tests need a network with only loopback: bash .ci/run trackers", False)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp(name)))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        yield
        import wandb

        wandb.teardown()


def wandb_records(path):
    """Reads LevelDB's log format: blocks of 32 KiB, across which a record is cut in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        if -at % 32768 < 7:
            at += -at % 32768
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(record)
            record = b""


class Wandb:
    def __init__(self, folder):
        import wandb

        self.package, self.folder = wandb, folder

    @property
    def log(self):
        return self.package.log

    def start(self, **options):
        # Without these, wandb describes the machine and looks for a cloud's metadata.
        quiet = {"x_disable_meta": True, "x_disable_stats": True, "x_disable_machine_info": True}
        settings = self.package.Settings(console="off", silent=True, disable_git=True, **quiet)
        return self.package.init(dir=self.folder, settings=settings, **options)

    def finish(self):
        self.package.finish()

    def stored(self):
        """Returns each metric's points, on the x axis that the run gives it."""
        self.finish()
        (path,) = self.folder.glob("wandb/offline-run-*/*.wandb")
        records = list(wandb_records(path))
        axes = {x.metric.name: x.metric.step_metric for x in records if x.HasField("metric")}
        points = collections.defaultdict(list)
        for record in records:
            items = record.history.item
            row = {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}
            for name in row.keys() - {"step", "_step", "_runtime", "_timestamp"}:
                points[name].append((row[axes.get(name) or "_step"], row[name]))
        return dict(points)


class MLflow:
    def __init__(self, folder):
        import mlflow

        mlflow.set_tracking_uri((folder / "mlruns").as_uri())
        self.package, self.log = mlflow, mlflow.log_metrics
        self.start, self.finish = mlflow.start_run, mlflow.end_run

    def stored(self):
        self.finish()
        client = self.package.MlflowClient()
        (run,) = client.search_runs(["0"])
        history = functools.partial(client.get_metric_history, run.info.run_id)
        return {name: [(x.step, x.value) for x in history(name)] for name in run.data.metrics}


@pytest.fixture(params=[Wandb, MLflow])
def tracker(request, tmp_path):
    it = request.param(tmp_path)
    yield it
    it.finish()


def three_seeds(steps):
    levels = {f"run_{run}/score": x for run, x in enumerate(SCORES)} | {"score": 37}
    return {name: [(step, x) for step in steps] for name, x in levels.items()}


def test_the_driver_gives_each_seed_a_series_against_environment_steps(tracker):
    outputs = [tracker.log]  # before the tracker has a run
    tracker.start()
    train(SCORES, outputs=outputs, labels={"algo": "ppo", "seed": [7, 8, 9]})
    stored = tracker.stored()
    assert {x: stored[x] for x in stored if x.endswith("score")} == three_seeds([4, 8])
    assert not [name for name in stored if name.endswith(("algo", "seed", "run"))]


@pytest.mark.parametrize("by_seed", [False, True])
def test_a_call_for_each_seed(tracker, by_seed):
    tracker.start()
    calls = sorted(itertools.product(range(3), repeat=2), key=lambda call: call[by_seed])
    with logs.Logger(None, outputs=[functools.partial(tracker.log)]) as logger:
        for step, run in calls:
            logger.log({"score": SCORES[run]}, step, run=run)
    assert tracker.stored() == three_seeds(range(3))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_stream(tracker, sharded):
    def loop(score, run):
        for step in range(3):
            logs.stream(logger, {"score": score}, step, run=run, ordered=not sharded)
        return score

    program = jax.vmap(loop)
    if sharded:  # Each device then calls from a thread of its own.
        mesh = jax.sharding.Mesh(jax.devices()[:3], "seed")
        program = jax.shard_map(program, mesh=mesh, in_specs=jax.P("seed"), out_specs=jax.P("seed"))
    with logs.Logger(None, outputs=[tracker.log]) as logger:
        tracker.start()
        jax.jit(program)(jnp.array(SCORES), jnp.arange(3))
    assert {name: sorted(x) for name, x in tracker.stored().items()} == three_seeds(range(3))


def test_a_sweep_with_steps_that_do_not_rise_and_a_seed_that_diverges(tracker):
    tracker.start()
    steps, names = [0, 0, 2**40, 64], ["adam", "adam", "sgd"]
    with logs.Logger(None, outputs=[tracker.log]) as logger:
        for update, env_steps in enumerate(steps):
            rows = {run: {"x": x + update} for run, x in enumerate([0, 10, 100])}
            if update == 2:
                rows[1] = {"diverged_leaf": "params.w"}
            if update == 3:
                del rows[1]
            rows = {run: row | {"opt": names[run]} for run, row in rows.items()}
            log_runs(logger, rows, update, env_steps=env_steps, labels={"opt": names})
    stored = tracker.stored()
    assert stored["mean_opt_adam/x"] == list(zip(steps, [5, 6, 2, 3], strict=True))
    assert stored["mean_opt_sgd/x"] == list(zip(steps, [100, 101, 102, 103], strict=True))
    assert stored["run_1/x"] == [(0, 10), (0, 11)]
    assert "x" not in stored
    text = [(2**40, "params.w")] if isinstance(tracker, Wandb) else None
    assert stored.get("run_1/diverged_leaf") == text


@pytest.mark.parametrize("run", [None, 0])
def test_any_name_and_number_is_kept(tracker, run):
    names = ["a", "a/b", "c/d", "c", "pi (a)", "pi [a]", "q*", "*q", "_step", "../e", "f//g", "/h"]
    names += ["é" * 300, "é" * 301]
    numbers = {"won": True, "count": np.uint64(2**63), "nan": np.nan, "inf": np.inf}
    tracker.start()
    with logs.Logger(None, outputs=[tracker.log]) as logger:
        logger.log({name: i for i, name in enumerate(names)} | numbers, 5, run=run)
    stored = {name.removeprefix("run_0/"): x for name, x in tracker.stored().items()}
    assert (stored["a"], stored["c/d"]) == ([(5, 0)], [(5, 2)])
    assert stored["won"][0][1] is not True  # which wandb would not draw
    for name, value in numbers.items():
        np.testing.assert_equal(stored.pop(name), [(5, value)])
    assert sorted(stored.values()) == [[(5, i)] for i in range(len(names))]


def test_a_wrapper_that_says_what_it_wraps(tracker):
    @functools.wraps(tracker.log)
    def without_loss(row, **options):
        tracker.log({name: x for name, x in row.items() if "loss" not in name}, **options)

    tracker.start()
    with logs.Logger(None, outputs=[without_loss]) as logger:
        rows = {run: {"score": x, "loss": 0} for run, x in enumerate(SCORES)}
        log_runs(logger, rows, 1, env_steps=64, labels={})
    assert tracker.stored() == three_seeds([64])


def test_a_wandb_run_that_is_not_the_global_one(tmp_path):
    tracker = Wandb(tmp_path)
    with tracker.start(reinit="create_new") as run, logs.Logger(None, outputs=[run.log]) as logger:
        assert tracker.package.run is None
        logger.log({"x": 1}, 64)
    assert tracker.stored() == {"x": [(64, 1)]}


def test_wandb_disabled_or_not_started(tmp_path):
    tracker = Wandb(tmp_path)
    with logs.Logger(None, outputs=[tracker.log]) as logger:
        with pytest.raises(tracker.package.Error, match=r"wandb\.init"):
            logger.log({"x": 1}, 0)
        with tracker.start(mode="disabled") as run:
            logger.log({"x": 2}, 1)
            assert run.summary["x"] == 2


def test_an_mlflow_run_by_its_id(tmp_path):
    tracker = MLflow(tmp_path)
    client = tracker.package.MlflowClient()
    run_id = client.create_run("0").info.run_id
    output = functools.partial(tracker.log, run_id=run_id)
    with tracker.start() as active, logs.Logger(None, outputs=[output]) as logger:
        logger.log({"x": 1}, 64)
    client.delete_run(active.info.run_id)
    assert tracker.stored() == {"x": [(64, 1)]}
