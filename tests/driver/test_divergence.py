"""Runs that turn NaN."""

import json
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from jaxroll import (
    FaultError,
    Transition,
    checkpoint,
    driver,
    logs,
    monitor,
    normalizer,
    plot,
    reward_scaler,
    sharding,
)
from jaxroll.driver import _snapshot
from jaxroll.logs import _description
from tests.driver.test_resume import KEY, Crash, crash_at, no_plots

__all__ = ["no_plots"]


def run(update, state, key=KEY, **options):
    return driver.run(update, state, key, **{"num_updates": 40, "progress": False, **options})


def root(state, key):
    return {"s": jnp.sqrt(state["s"] - 1)}, {"s": state["s"]}


def roots(count):
    s = np.float32(1e4)
    for _ in range(count):
        s = np.sqrt(s - np.float32(1))
    return s


@pytest.mark.parametrize("compile", [True, False])
def test_it_stops_and_the_last_finite_checkpoint_stays(tmp_path, compile):
    options = {"out": tmp_path, "checkpoint_every": 2, "compile": compile, "chunk_size": 2}
    when = "in update 6" if compile else "in one of the updates 5 to 6"
    for resume in (False, True):
        with pytest.raises(FaultError, match=rf"state\['s'\] turned NaN {when}\.") as caught:
            run(root, {"s": 1e4}, resume=resume, **options)
        assert checkpoint.restore(tmp_path / "checkpoint", {"s": 0.0})["s"] == roots(4)
        assert _description.load(tmp_path).diverged == [(None, 6, None, "state['s']")]
        if not resume:
            result = caught.value.result
            assert result.num_updates == (5 if compile else 4) and result.diverged
            assert result.state["s"] == roots(result.num_updates)


@jax.jit
def countdown(state, key):
    """Turns NaN in update `left`, and the other leaf one update later."""
    left = state["left"] - 1
    return {"left": left, "b": state["b"] + 0 * jnp.log(left), "a": state["a"] + state["b"]}, {}


def counting(left):
    return {"left": jnp.float32(left), "a": jnp.zeros(3), "b": jnp.ones(3)}


@settings(max_examples=6)
@given(st.integers(2, 3000), st.none() | st.integers(1, 700))
def test_the_update_and_the_first_leaf_are_found_within_any_chunk(left, chunk_size):
    with pytest.raises(FaultError, match=rf"\['b'\] turned NaN in update {left}\.") as caught:
        run(countdown, counting(left), num_updates=3000, chunk_size=chunk_size)
    assert caught.value.result.state["a"].tolist() == [left - 1] * 3


def test_without_the_check_it_goes_on():
    assert np.isnan(run(root, {"s": 1e4}, check=False).state["s"])


def test_an_update_with_effects_is_not_repeated():
    seen = []

    def update(state, key):
        jax.debug.callback(lambda x: seen.append(int(x)), state["left"])
        return countdown(state, key)

    with pytest.raises(FaultError, match="in one of the updates 11 to 20"):
        run(update, counting(15), chunk_size=10)
    assert sorted(seen) == list(range(-4, 16))


def test_an_array_too_large_to_copy_is_checked_before_each_save(tmp_path, monkeypatch):
    monkeypatch.setattr(_snapshot, "_LEAF_BYTES", 8)
    for out in (tmp_path, None):
        options = {"out": out, "checkpoint_every": 10 if out else None, "chunk_size": 5}
        with pytest.raises(FaultError, match=f"turned NaN by update {20 if out else 40}"):
            run(countdown, counting(12), **options)
    assert checkpoint.restore(tmp_path / "checkpoint", counting(0))["a"].tolist() == [10] * 3


def step(mon, reward, done):
    done = jnp.full(2, done)
    return monitor.add(mon, Transition(None, None, jnp.full(2, reward), done, done, None))


@pytest.mark.parametrize("compile", [True, False])
def test_masks_placeholders_and_summaries_are_not_divergence(compile):
    def update(state, key):
        n = state["n"] + 1
        mon = step(state["mon"], 1.0, n > 20)
        new = {"n": n, "mon": mon, "mask": jnp.where(jnp.arange(3) < n, -jnp.inf, state["mask"])}
        new |= {"score": monitor.summary(mon)["return_mean"], "recent": monitor.recent(mon)}
        return new | {"history": state["history"].at[n].set(1.0)}, {"loss": jnp.nan}

    mon = monitor.init(num_envs=2, capacity=4)
    state = {"n": 0, "mon": mon, "mask": jnp.zeros(3), "score": 0.0}
    recent = jax.tree.map(jnp.zeros_like, monitor.recent(mon))
    state |= {"recent": recent, "history": jnp.full(50, jnp.nan)}
    result = run(update, state, compile=compile, chunk_size=7)
    assert result.num_updates == 40 and not result.diverged


@pytest.mark.parametrize("compile", [True, False])
def test_a_summary_that_lags_is_not_divergence(compile):
    def update(state, key):
        n, mon, _ = state
        return (n + 1, step(mon, 1.0, n > 3), jnp.full(2, monitor.summary(mon)["return_mean"])), {}

    state = 0, monitor.init(num_envs=2), jnp.zeros(2)
    assert run(update, state, compile=compile, chunk_size=1, num_updates=8).state[2][
        0
    ] == pytest.approx(7 / 3)


def test_a_learner_that_follows_a_curriculum_is_still_watched():
    def update(state, key):
        w, mon = state
        rate = jnp.where(monitor.summary(mon)["return_mean"] > 5, 0.5, 1.0)
        return (jnp.sqrt(w - rate), step(mon, 1.0, True)), {}

    with pytest.raises(FaultError, match="in update 6"):
        run(update, (jnp.full(8, 1e4), monitor.init(num_envs=2)), chunk_size=40)


def test_the_first_update_leaves_the_first_state():
    with pytest.raises(FaultError, match="in update 1") as caught:
        run(root, {"s": jnp.float32(0.5)}, donate=True)
    assert caught.value.result.state["s"] == 0.5


def test_a_mean_over_the_runs_does_not_end_them_all():
    def update(state, key):
        s = jnp.sqrt(state[1] - 1) + jnp.array([9.0, 0.0])
        return (s.mean(), s), {}

    with pytest.warns(UserWarning, match=r"Run 1 diverged: state\[1\]"):
        result = run(update, (0.0, jnp.full(2, 1e4)), jax.random.split(KEY))
    assert result.diverged.tolist() == [False, True]


def test_new_nan_counts_beside_old_nan_and_before_the_first_episode():
    def update(state, key):
        x, mon = state
        return (jnp.sqrt(x - 1), step(mon, 1.0, False)), {}

    with pytest.raises(FaultError, match=r"state\[0\] turned NaN in update 6"):
        run(update, (jnp.array([jnp.nan, 1e4]), monitor.init(num_envs=2)))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(tmp_path, kind):
    def update(state, key):
        return (countdown(state[0], key)[0], monitor.abandon(state[1], False)), {}

    mesh = jax.make_mesh((2,), ("env",), (kind,))
    state = sharding.create(lambda: (counting(15), monitor.init(num_envs=4)), mesh=mesh)
    with pytest.raises(FaultError, match="in update 15") as caught:
        run(sharding.data_parallel(update, state, mesh=mesh), state, chunk_size=40, out=tmp_path)
    kept = caught.value.result.state
    assert kept[0]["a"].tolist() == [14] * 3
    assert kept[1].running_return.sharding == state[1].running_return.sharding


def play(state, key):
    """Each update ends two episodes, whose return is the weight. That grows by a random step."""
    left = state["left"] - 1
    w = state["w"] + jax.random.uniform(key, (), "float32") + 0 * jnp.log(left)
    return {"left": left, "w": w, "mon": step(state["mon"], state["w"], True)}, {"w": w}


def sweep(lefts, out=None, update=play, **options):
    def init(left):
        return {"left": left, "w": jnp.float32(0), "mon": monitor.init(num_envs=2, capacity=4)}

    state = jax.vmap(init)(jnp.array(lefts, "float32"))
    options |= {"out": out, "log_every": 10, "evaluate_every": 20}
    evaluate = jax.vmap(lambda state, key: {"return": jnp.nan_to_num(state["w"], nan=9.6)})
    keys = jax.random.split(KEY, len(lefts))
    return run(jax.vmap(update), state, keys, evaluate=evaluate, **options)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("swept")
    with pytest.warns(UserWarning, match=r"Run 1 diverged: state\['w'\] turned NaN in update 15"):
        return out, sweep([99, 15, 99], out)


def test_one_seed_is_held_and_marked_while_the_others_go_on(swept):
    out, result = swept
    keys = jax.random.split(KEY, 3)
    draws = [[jax.random.uniform(jax.random.fold_in(k, i)) for i in range(40)] for k in keys]
    weights = np.cumsum(np.array(draws), 1, dtype=np.float32)
    assert result.diverged.tolist() == [False, True, False]
    assert result.state["w"].tolist() == [weights[0, -1], weights[1, 13], weights[2, -1]]
    assert np.isnan([result.metrics["w"], result.evaluation["return"]]).sum(0).tolist() == [0, 2, 0]
    chex.assert_trees_all_equal(checkpoint.restore(out / "checkpoint", result.state), result.state)
    runs = list(logs.load_runs(out).values())
    assert [len(episodes) for episodes in runs] == [80, 28, 80]
    np.testing.assert_allclose(runs[1]["r"][2::2], weights[1, :13], rtol=1e-6)
    rows = logs.load_progress(out).query("run == 1")
    assert rows["step"].tolist() == [0, 10, 15] and rows["diverged_leaf"].iloc[-1] == "state['w']"
    stored = json.loads((out / _description.FILE).read_text())["diverged"]
    assert stored == [{"run": 1, "update": 15, "steps": 28, "leaf": "state['w']"}]


def test_figures_mark_the_seed_until_it_is_trained_again(swept, tmp_path):
    def legend(folder, y):
        ax = plot.learning_curve(folder, y=y, ax=Figure().subplots())
        assert ax.lines[0].get_xdata()[-1] > 70  # of 80 steps, so the others go on
        return ax.get_legend() and ax.get_legend().get_texts()[0].get_text()

    out, result = swept
    assert legend(out, "r") == legend(out, "eval/return") == "3 seeds, 1 diverged"
    copy = shutil.copytree(out, tmp_path / "copy")
    state = result.state | {"left": jnp.full(3, 99.0)}
    run(jax.vmap(play), state, jax.random.split(KEY, 3), start=40, num_updates=70, out=copy)
    assert legend(copy, "r") is None


@pytest.mark.filterwarnings("ignore:Run 1 diverged")
@pytest.mark.parametrize("crash", [18, 27])
def test_a_sweep_resumes_bit_for_bit_on_either_side_of_a_divergence(tmp_path, swept, crash):
    out, whole = swept
    with pytest.raises(Crash):
        sweep([99, 15, 99], tmp_path, checkpoint_every=12, chunk_size=3, callback=crash_at(crash))
    resumed = sweep([99, 15, 99], tmp_path, resume=True)
    chex.assert_trees_all_equal((resumed.state, resumed.diverged), (whole.state, whole.diverged))
    assert logs.load_progress(tmp_path).equals(logs.load_progress(out))
    assert sorted(logs.load_results(tmp_path)["r"]) == sorted(logs.load_results(out)["r"])
    assert _description.load(tmp_path).diverged == _description.load(out).diverged


def test_a_sweep_stops_when_no_run_is_left():
    with pytest.warns(UserWarning, match="Run 1") as told, pytest.raises(FaultError, match="Run 0"):
        sweep([30, 7])
    assert [x.filename for x in told] == [__file__]


@pytest.mark.parametrize(
    ("empty", "give"),
    [
        (lambda: monitor.init(num_envs=2), lambda mon, x: step(mon, x, True)),
        (lambda: normalizer.init(0.0), lambda norm, x: normalizer.update(norm, jnp.full(2, x))),
        (
            reward_scaler.init,
            lambda scaler, x: reward_scaler.apply(
                scaler, Transition(None, None, x, False, False, None), gamma=0.9
            )[0],
        ),
    ],
)
def test_nan_that_one_seed_gives_to_a_state_does_not_end_the_sweep(empty, give):
    def update(state, key):
        return (state[0] - 1, give(state[1], jnp.sqrt(state[0]))), {}

    state = jax.vmap(lambda left: (left, empty()))(jnp.array([99.0, 15.0]))
    with pytest.warns(UserWarning, match=r"a value given to state\[1\] turned NaN in update 17"):
        result = run(jax.vmap(update), state, jax.random.split(KEY))
    assert result.diverged.tolist() == [False, True] and result.state[0].tolist() == [59, -1]
