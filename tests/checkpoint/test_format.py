import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

from jaxroll import checkpoint, fifo, monitor, replay
from jaxroll._core.state import State
from tests.checkpoint import (
    format_1,
    format_1_containers,
    format_1_info_means,
    format_1_options,
    format_1_replay,
    format_1_stagger,
    format_1_step_ids,
    format_1_transforms,
)

FIXTURES = Path(__file__).parent


@pytest.fixture(scope="module")
def trees():
    """What this version builds in place of each folder."""
    return {
        "format-1": jax.jit(format_1.build)() | {"plain": format_1.plain()},
        "format-1-transforms": jax.jit(format_1_transforms.build)(),
        "format-1-replay": jax.jit(format_1_replay.build)(),
        "format-1-options": jax.jit(format_1_options.build)(),
        "format-1-step-ids": jax.jit(format_1_step_ids.build)(),
        "format-1-stagger": jax.jit(format_1_stagger.build)(),
        "format-1-info-means": jax.jit(format_1_info_means.build)(),
        "format-1-containers": format_1_containers.build(),
    }


def without_newer(tree):
    """Leaves out the arrays that the older fixtures lack, and that no other array determines."""
    paths = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path): x for path, x in paths}
    return {name: x for name, x in named.items() if not name.endswith(("_id", "._largest"))}


def test_the_fixtures_hold_every_kind_of_state(trees):
    def kinds(base):
        return {kind for child in base.__subclasses__() for kind in (child, *kinds(child))}

    ours = {kind for kind in kinds(State) if kind.__module__.startswith("jaxroll.")}
    seen = set()
    jax.tree.leaves(trees, is_leaf=lambda node: bool(seen.add(type(node))))
    assert seen >= ours


def test_format_1_restores_to_what_this_version_would_build(trees):
    tree = trees["format-1"]
    old = checkpoint.restore(FIXTURES / "format-1", tree)
    chex.assert_trees_all_equal(old.pop("plain"), format_1.plain())
    built = {name: tree[name] for name in old}
    chex.assert_trees_all_close(without_newer(old), without_newer(built), atol=1e-5)

    newest = jax.tree.map(lambda x: x[2:], format_1.make_steps())
    for name in ("prioritized", "stacked"):
        chex.assert_trees_all_equal(replay.contents(old[name]).data, newest)
    records = monitor.recent(old["monitor"])
    assert records.episode_return[records.valid].tolist() == [3, 8, 12]
    assert old["collector"].obs.tolist() == [2, 6]
    assert old["collector"].carry.tolist() == [11, 11]
    assert float(old["normalizer"].mean["x"]) == 3.25


def test_transforms_restore_to_what_this_version_would_build(trees):
    tree = trees["format-1-transforms"]
    old = checkpoint.restore(FIXTURES / "format-1-transforms", tree)
    chex.assert_trees_all_equal(without_newer(old), without_newer(tree))

    assert old["collector"].obs["obs"]["obs"].tolist() == [[0, 6], [0, 6]]
    assert (old["batch"].raw.tolist(), float(old["single"].raw)) == ([6, 6], 3)
    info = jax.tree.map(lambda x: x[0].item(), monitor.recent(old["monitor"]).info)
    assert info == {"cost": 4, "speed": 3, "x": 12}
    assert float(monitor.summary(old["monitor"])["return_mean"]) == -36
    assert float(monitor.summary(old["monitor"])["info_mean/cost"]) == 4
    assert old["rollout"].target["x"][:, 0].tolist() == [6, 12, 6, 12, 6]


def test_episodes_starts_and_queues_restore_to_what_this_version_would_build(trees):
    old = checkpoint.restore(FIXTURES / "format-1-replay", trees["format-1-replay"])
    chex.assert_trees_all_equal(old, trees["format-1-replay"])

    for name in ("starts", "compact"):
        bounds = replay.episode_bounds(old[name], np.array([4, 5, 12, 13]))
        assert np.array(bounds).T.tolist() == [[0, 1, 1], [0, 2, 1], [2, 0, 0], [1, 0, 0]]
    assert replay.priorities(old["starts"], np.arange(4, 14)).tolist() == list(range(4, 14))
    drawn = replay.sample(old["starts"], jax.random.key(0), 99)
    assert set(drawn.data.action.tolist()) == {4, 5, 8, 9}
    assert fifo.pop(old["queue"], length=3)[1].data.ravel().tolist() == list(range(4, 10))


def test_options_and_a_user_s_state_restore_to_what_this_version_would_build(trees):
    old = checkpoint.restore(FIXTURES / "format-1-options", trees["format-1-options"])
    chex.assert_trees_all_equal(old, trees["format-1-options"])

    newest = jax.tree.map(lambda x: x[1:], format_1_options.make_steps())
    chex.assert_trees_all_equal(replay.contents(old["stacked"]).data, newest)
    assert [x.item() for x in replay.episode_bounds(old["sequences"], 4)] == [1, 1, True]
    assert fifo.pop(old["queue"], length=5)[1].data.tolist() == [0, 1, 2, 3, 4]
    assert monitor.per_env(old["monitor"]).info["cost"].ravel().tolist() == [6, 6]
    assert float(monitor.summary(old["monitor"])["return_mean"]) == -6
    assert jax.tree.map(float, old["env_state"].obs["obs"]) == {"obs": -4, "state": 16}
    assert (old["visits"].counts.tolist(), float(old["visits"].seen.mean)) == ([3, 4], 2)


def test_ids_and_their_faults_restore_to_what_this_version_would_build(trees):
    old = checkpoint.restore(FIXTURES / "format-1-step-ids", trees["format-1-step-ids"])
    chex.assert_trees_all_equal(old, trees["format-1-step-ids"])

    assert fifo.pop(old["queue"], length=2)[1].data.step_id[:, 0].tolist() == [2**31, 2**31 + 1]
    assert old["monitor"].running_length.tolist() == [1, 1]
    assert replay.sample_n_step(old["compact"], jax.random.key(0), 99, n=2, gamma=1).discount.all()
    assert replay.contents(old["compact"]).data.truncated[:, 0].tolist() == [0, 0, 1, 0]


def test_a_staggered_collector_makes_the_cuts_that_it_still_owes(trees):
    old = checkpoint.restore(FIXTURES / "format-1-stagger", trees["format-1-stagger"])
    chex.assert_trees_all_equal(old, trees["format-1-stagger"])

    steps = format_1_stagger.collect(old, 8)[1]
    assert sorted(steps.next_obs[steps.truncated].tolist()) == [4, 6, 8, 8]


def test_a_monitor_keeps_the_info_that_it_averages(trees):
    old = checkpoint.restore(FIXTURES / "format-1-info-means", trees["format-1-info-means"])
    chex.assert_trees_all_equal(old, trees["format-1-info-means"])
    assert monitor.summary(old)["info_mean/cost"] == pytest.approx((2 + 10) / 2)


def test_a_sample_saved_before_it_had_probabilities_and_step_indices(tmp_path):
    buf = replay.extend(replay.init(0, capacity=4), np.arange(4))
    batch = replay.sample_sequences(buf, jax.random.key(0), 3, length=2)
    released = batch.replace(probability=None, step_index=None)
    checkpoint.save(tmp_path, [released, batch])
    old, new = checkpoint.restore(tmp_path, jax.eval_shape(lambda: [batch, batch]))
    chex.assert_trees_all_equal(
        [old.replace(probability=None, step_index=None), new], [released, batch]
    )
    assert np.isnan(old.probability).all() and not replay.get(buf, old.step_index).valid.any()


@pytest.mark.parametrize("name", sorted(x.name for x in FIXTURES.glob("format-*")))
def test_this_version_writes_the_names_of_format_1(name, trees, tmp_path):
    def described(folder):
        manifest = json.loads((folder / "jaxroll-checkpoint.json").read_text())
        arrays = {name: (x["dtype"], x["shape"]) for name, x in manifest["arrays"].items()}
        return manifest["format"], arrays

    checkpoint.save(tmp_path, trees[name])
    version, arrays = described(tmp_path)
    old_version, old = described(FIXTURES / name)
    kept = {key: x for key, x in old.items() if not key.endswith("compact/lost")}
    assert version == old_version and arrays.items() >= kept.items()
    assert name != "format-1-step-ids" or arrays == old | {"monitor/run": ("int32", [])}
    assert name != "format-1" or arrays["prioritized/steps/obs"] == ("uint8", [5, 2, 2])
    assert not [name for name in arrays if "/_" in name]
    chex.assert_trees_all_equal(checkpoint.restore(tmp_path, trees[name]), trees[name])
