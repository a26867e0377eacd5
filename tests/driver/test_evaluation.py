"""`driver.run(evaluate=)`."""

import os
import signal
import tempfile
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxroll import collector, logs
from tests.driver import resumable
from tests.driver.test_resume import KEY, Crash, assert_same_logs, count, crash_at, no_plots, run
from tests.support import stop_with_chance, walk

__all__ = ["no_plots"]


def total(state, key):
    return {"n": state["n"]}


def evaluations(out, column="eval/n"):
    table = logs.load_progress(out).dropna(subset=column)
    return list(zip(table["step"], table[column], strict=True))


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(
    ("every", "due"), [(7, [0, 7, 14, 21, 28, 30]), (15, [0, 15, 30]), (None, [0, 30])]
)
def test_it_runs_at_the_start_when_due_and_at_the_end(tmp_path, compile, every, due):
    calls = []

    def evaluate(state, key):
        jax.debug.callback(lambda n: calls.append(int(n)), state["n"])
        return {"n": state["n"], "nested": {"twice": 2 * state["n"]}}

    options = {"evaluate": evaluate, "evaluate_every": every, "compile": compile, "log_every": 10}
    result = run(tmp_path, count, {"n": 0}, **options)
    assert calls == due
    assert evaluations(tmp_path) == [(n, n) for n in due]
    assert evaluations(tmp_path, "eval/nested/twice") == [(n, 2 * n) for n in due]
    assert evaluations(tmp_path, "n") == [(10, 9), (20, 19), (30, 29)]
    assert logs.load_progress(tmp_path)["step"].is_unique
    assert result.evaluation == {"n": 30, "nested": {"twice": 60}}


@pytest.mark.parametrize("devices", [None, 4])
def test_training_is_the_same_with_and_without_it(tmp_path, devices):
    program = resumable.sharded(jax.make_mesh((devices,), ("env",))) if devices else ()
    plain = run(tmp_path / "plain", *program)
    evaluated = run(tmp_path / "evaluated", *program, evaluate=resumable.evaluate, evaluate_every=7)
    chex.assert_trees_all_equal(evaluated.state, plain.state)
    assert plain.evaluation is None
    table, steps = logs.load_progress(tmp_path / "evaluated"), "time/total_timesteps"
    trained = table.drop(columns=["eval/return", steps]).iloc[1:].to_dict("records")
    assert trained == logs.load_progress(tmp_path / "plain").to_dict("records")
    assert table[steps].dropna().tolist() == [
        n * resumable.NUM_ENVS for n in (0, 7, 14, 21, 28, 30)
    ]


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_no_key_is_used_twice_by_any_seed(tmp_path, make):
    def draw(key):
        return {"bits": jax.random.bits(key, dtype="uint32")}

    update, evaluate = jax.vmap(lambda s, key: (s, draw(key))), jax.vmap(lambda _, key: draw(key))
    keys = jax.random.split(make(0), 3)
    run(tmp_path, update, {"n": jnp.zeros(3)}, keys, evaluate=evaluate, evaluate_every=1)
    table = logs.load_progress(tmp_path)
    assert table["run"].tolist() == [0, 1, 2] * 31
    assert len({*table["bits"].dropna(), *table["eval/bits"]}) == 3 * (30 + 31)


def test_under_vmap_it_runs_only_when_due(tmp_path):
    calls = []

    def evaluate(state, key):
        jax.debug.callback(lambda n: calls.append(int(n)), state["n"])
        return total(state, key)

    state, keys = {"n": jnp.array([0, 100])}, jax.random.split(KEY, 2)
    run(tmp_path, jax.vmap(count), state, keys, evaluate=jax.vmap(evaluate), evaluate_every=20)
    assert evaluations(tmp_path) == [(0, 0), (0, 100), (20, 20), (20, 120), (30, 30), (30, 130)]
    assert sorted(calls) == [0, 20, 30, 100, 120, 130]


def test_a_resumed_run_has_the_evaluations_of_an_unbroken_one(tmp_path):
    options = {"evaluate": resumable.evaluate, "evaluate_every": 4}
    run(tmp_path / "whole", **options)
    with pytest.raises(Crash):
        run(tmp_path / "cut", checkpoint_every=10, chunk_size=1, callback=crash_at(17), **options)
    for _ in range(2):  # The second time, the run has finished.
        run(tmp_path / "cut", resume=True, **options)
        assert_same_logs(tmp_path / "cut", tmp_path / "whole")


@settings(max_examples=8)
@given(st.integers(1, 13), st.integers(1, 13), st.sets(st.integers(1, 12), max_size=2))
def test_each_result_is_logged_once_wherever_the_run_crashes(every, save_every, crashes):
    options = {"evaluate": total, "evaluate_every": every, "checkpoint_every": save_every}
    options |= {"num_updates": 12, "log_every": 5, "chunk_size": 1, "resume": True}
    with tempfile.TemporaryDirectory() as out:
        for at in sorted(crashes):
            with pytest.raises(Crash):
                run(out, count, {"n": 0}, callback=crash_at(at), **options)
        run(out, count, {"n": 0}, **options)
        assert evaluations(Path(out)) == [(n, n) for n in range(13) if n % every == 0 or n == 12]


def test_an_evaluation_that_fails_keeps_the_state_and_is_not_skipped(tmp_path):
    def failing(state, key):
        if state["n"] == 20:
            raise Crash
        return total(state, key)

    options = {"evaluate_every": 10, "checkpoint_every": 10, "compile": False, "resume": True}
    with pytest.raises(Crash) as caught:
        run(tmp_path, count, {"n": 0}, evaluate=failing, **options)
    assert caught.value.result.state["n"] == logs.load_progress(tmp_path)["step"].max() == 20
    run(tmp_path, count, {"n": 0}, evaluate=total, **options)
    assert evaluations(tmp_path) == [(0, 0), (10, 10), (20, 20), (30, 30)]


@pytest.mark.parametrize("at", [0, 20])
def test_an_evaluation_that_sigterm_breaks_off_is_made_up_for(tmp_path, at):
    calls = iter([0, 20])

    def dying(state, key):
        if next(calls) != at:
            return resumable.evaluate(state, key)
        os.kill(os.getpid(), signal.SIGTERM)
        raise BrokenPipeError

    options = {"evaluate_every": 20, "compile": False, "resume": True}
    run(tmp_path / "whole", evaluate=resumable.evaluate, **options)
    with pytest.raises(SystemExit, match="143"):
        run(tmp_path / "cut", evaluate=dying, **options)
    seen = []
    run(tmp_path / "cut", evaluate=resumable.evaluate, callback=seen.append, **options)
    assert seen[0].num_updates == at + 1
    for column in ("eval/return", "time/total_timesteps", "w"):
        assert evaluations(tmp_path / "cut", column) == evaluations(tmp_path / "whole", column)


def test_it_cannot_change_the_state():
    def evaluate(state, key):
        state["n"] += 1000
        return {}

    result = run(None, count, {"n": 0}, evaluate=evaluate, evaluate_every=1, compile=False)
    assert result.state["n"] == 30


def episodes(state, key):
    return collector.evaluate(walk(), stop_with_chance, 0.5, key, num_episodes=2)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"evaluate_every": 5}, ValueError, "needs a function"),
        ({"evaluate": total, "evaluate_every": 0}, ValueError, "evaluate_every must be at least 1"),
        ({"evaluate": total, "evaluate_every": 2.5}, TypeError, "evaluate_every must be an int"),
        ({"evaluate": count}, TypeError, "a dict of metrics, and no state"),
        ({"evaluate": episodes}, TypeError, "Reduce them"),
        ({"evaluate": lambda *_: {"n": np.int64(2**40)}}, ValueError, "evaluate's metrics"),
    ],
)
def test_mistakes_are_found_before_training(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        run(tmp_path, count, {"n": 0}, callback=crash_at(0), **options)


def test_a_metric_of_the_same_name_is_not_overwritten(tmp_path):
    with pytest.raises(ValueError, match="eval/n"):
        run(tmp_path, lambda s, _: (s, {"eval": {"n": -1}}), {"n": 0}, evaluate=total)
