"""`driver.Stop`, and the search with Optuna that the docs build on it."""

import signal

import chex
import jax
import jax.numpy as jnp
import optuna
import pytest

import jaxroll
from jaxroll import driver, logs
from tests.driver import resumable, test_resume
from tests.driver.keeping import kept
from tests.driver.test_resume import assert_same_logs, count, run
from tests.recipes import recipe

KEEPING = {"evaluate": resumable.evaluate, "evaluate_every": 7, "keep": 3, "keep_best": "return"}


def stop_at(count):
    def callback(result):
        if result.num_updates >= count:
            raise driver.Stop

    return callback


def test_a_stopped_run_is_saved_and_drawn_and_resumes_to_the_same_end(tmp_path, monkeypatch):
    options = {"checkpoint_every": 10, "chunk_size": 4, "resume": True, **KEEPING}
    stopped = run(cut := tmp_path / "cut", callback=stop_at(24), **options)
    assert (stopped.num_updates, stopped.stopped, stopped.interrupted) == (24, True, False)
    assert kept(cut)["checkpoint"] == logs.load_progress(cut)["step"].max() == 24
    assert stopped.evaluation["return"] == logs.load_progress(cut)["eval/return"][21].astype("f4")
    assert (cut / "learning_curve.png").exists()

    monkeypatch.setattr("jaxroll.driver._out._logs.Logs.plot", lambda self: None)
    resumed, whole = (run(out, **options) for out in (cut, tmp_path / "whole"))
    assert not resumed.stopped
    chex.assert_trees_all_equal(resumed.state, whole.state)
    assert_same_logs(cut, tmp_path / "whole")
    assert kept(cut) == kept(tmp_path / "whole")


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("at", [2, 4])
def test_it_needs_no_folder_and_counts_after_the_last_update(compile, at):
    options = {"num_updates": 4, "chunk_size": 1, "compile": compile}
    result = run(None, count, {"n": 0}, callback=stop_at(at), **options)
    assert (result.state["n"], result.stopped) == (at, True)


@pytest.mark.parametrize("place", ["update", "evaluate", "outputs"])
def test_raised_elsewhere_it_says_where_it_belongs(place):
    def stop(n):
        if n >= 2:
            raise driver.Stop

    options = {
        "update": lambda state, key: stop(state["n"]) or count(state, key),
        "evaluate": lambda state, key: stop(state["n"]) or {},
        "outputs": [lambda row, step: stop(step)],
    }
    options = {"update": count, place: options[place], "num_updates": 4, "compile": False}
    with pytest.raises(RuntimeError, match="only when callback= raises it") as caught:
        run(None, state={"n": 0}, **options)
    assert caught.value.result.state["n"] >= 2


def descend(state, key):
    x, lr = state
    return (x - lr * x + jnp.where(lr > 0.9, jnp.nan, 0), lr), {}


def search(rates, **names):
    names |= {"init": lambda lr: (1.0, lr), "update": descend, "key": test_resume.KEY}
    names |= {"evaluate": lambda state, key: {"return": -abs(state[0])}, "optuna": optuna}
    pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for lr in rates:
        study.enqueue_trial({"lr": lr})
    objective = recipe("populations.md", "objective", **names)
    study.optimize(objective, n_trials=len(rates), catch=jaxroll.FaultError)
    return study


def test_optuna_prunes_a_bad_trial_and_finds_the_best(caplog):
    search([0.01])
    with jax.log_compiles():
        study = search([0.01, 0.001, 0.05, 0.02])
    assert "Compiling" not in caplog.text
    first, bad, best, _ = study.trials
    assert first.intermediate_values == pytest.approx(
        {n: -(0.99**n) for n in range(20, 101, 20)}, rel=1e-4
    )
    assert (bad.state.name, list(bad.intermediate_values)) == ("PRUNED", [20])
    assert study.best_trial == best and best.value == pytest.approx(-(0.95**100), rel=1e-4)


def test_a_diverged_trial_fails_and_the_search_goes_on():
    assert [x.state.name for x in search([0.95, 0.01]).trials] == ["FAIL", "COMPLETE"]


def test_ctrl_c_ends_the_search(monkeypatch):
    monkeypatch.setattr(optuna.Trial, "report", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        search([0.01, 0.02])
