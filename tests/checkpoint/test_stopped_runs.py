"""Runs that earlier releases stopped open whole, and go on."""

import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import jaxroll
from jaxroll import checkpoint, fifo, logs, monitor, replay, sharding
from tests.checkpoint import stopped_keeping, stopped_run, stopped_sweep
from tests.checkpoint.stopped_run import STOPPED, WHOLE, N, T
from tests.driver.keeping import folders, updates_in

FIXTURES = Path(__file__).parent
RELEASES = {"run-eaba4f0": False, "run-ae5eb31": True}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return out, stopped_run.run(out, WHOLE, later_names=True).state


def readings(state):
    found = {
        "summaries": [monitor.summary(state[name]) for name in ("mon", "team")],
        "records": monitor.recent(state["mon"]).length,
        "buffers": [replay.contents(state[name]) for name in ("plain", "nested", "compact")],
        "rollout": (state["rollout"].steps, state["rollout"].mask),
        "statistics": (state["norm"].mean, state["norm"].std, state["scaler"].scale),
        "obs": state["col"].obs,
    }
    if "queue" in state:
        found["queue"] = fifo.pop(state["queue"], length=WHOLE * T)[1].data.replace(step_id=None)
        found["bounds"] = replay.episode_bounds(state["tracked"], np.arange(WHOLE * T * N))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASES)
def test_a_stopped_run_ends_as_an_unbroken_one(name, unbroken, tmp_path):
    out = shutil.copytree(FIXTURES / name, tmp_path / "run")
    resumed = stopped_run.run(out, WHOLE, RELEASES[name]).state
    got, wanted = readings(resumed), readings(unbroken[1])
    chex.assert_trees_all_equal(got, {key: wanted[key] for key in got})
    for log in ("mon", "team"):
        tables = [logs.load_results(run / log)[["r", "l"]] for run in (out, unbroken[0])]
        pd.testing.assert_frame_equal(*tables)
    assert logs.load_progress(out)["step"].tolist() == list(range(1, WHOLE + 1))


@pytest.mark.parametrize("name", RELEASES)
def test_its_checkpoint_has_the_episodes_and_steps_that_were_run(name):
    state = checkpoint.restore(FIXTURES / name / "checkpoint", stopped_run.init(RELEASES[name]))
    jaxroll.check(state)
    one, team = monitor.summary(state["mon"]), monitor.summary(state["team"])
    # Environment 0 has ended 3 episodes with 2.5 in 4 steps, and the other 7 with 2.25 in 2.
    assert (int(one["episodes"]), int(one["steps"])) == (10, STOPPED * T * N)
    assert (float(one["return_mean"]), float(one["length_mean"])) == pytest.approx((2.375, 3))
    assert (float(team["return_mean"]), float(team["return_best"])) == pytest.approx((6, 8))
    assert team["return_best_by_agent"].tolist() == [2.5, 5.5]

    held = replay.contents(state["compact"])
    assert held.valid.all() and held.data.obs["x"][:, 0].tolist() == [3, 0, 1, 2] * 2
    # Stored steps had no ids. They are no padding, and join whatever follows.
    assert int(monitor.extend(monitor.init(num_envs=N), state["steps"]).running_length[0]) == 3


def test_a_stopped_sweep_keeps_its_config_and_its_diverged_seed(tmp_path):
    out = shutil.copytree(FIXTURES / "run-sweep", tmp_path / "run")
    assert logs.load_config(out) == stopped_sweep.CONFIG
    with pytest.raises(ValueError, match=r"config\['lr'\] was 0.5"):
        stopped_sweep.run(out, WHOLE, stopped_sweep.CONFIG | {"lr": 1})
    result = stopped_sweep.run(out, WHOLE)
    assert (result.diverged.tolist(), result.state["x"].tolist()) == ([False, True], [4, 0])
    assert [x["r"].tolist() for x in logs.load_runs(out).values()] == [[10, 9, 8, 7, 6, 5], [1]]


def test_a_stopped_run_goes_on_with_its_best_and_its_kept_checkpoints(tmp_path):
    out = shutil.copytree(FIXTURES / "run-kept", tmp_path / "run")
    assert (updates_in(out / "best"), updates_in(out / "checkpoint-0")) == ([1, 3, 3], [0, 0, 0])
    result = stopped_keeping.run(out)
    assert result.best["num_updates"].tolist() == updates_in(out / "best") == [1, 3, 4]
    assert folders(out) == ["best", "checkpoint", "checkpoint-2", "checkpoint-4"]


def test_vmapped_and_sharded_monitors_are_upgraded_where_they_lie(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",))
    done = np.arange(12).reshape(3, 4) % 5 < 2
    steps = jaxroll.Transition(
        None, None, np.float32(np.arange(12).reshape(3, 4)), done, done, None
    )

    def fill(scale):
        mon = monitor.init(num_envs=4, shards=2)
        return monitor.extend(mon, steps.replace(reward=scale * steps.reward))

    tree = sharding.create(lambda: (fill(1.0), jax.vmap(fill)(np.float32([1, 2]))), mesh=mesh)
    checkpoint.save(tmp_path, [mon.replace(_latest=type(mon._latest)(None, None)) for mon in tree])
    restored = checkpoint.restore(tmp_path, list(tree))
    chex.assert_trees_all_equal(restored, list(tree))
    for got, wanted in zip(*map(jax.tree.leaves, (restored, tree)), strict=True):
        assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)
