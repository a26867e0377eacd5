"""What `out=` alone keeps, how a run describes itself, and resuming one that has changed."""

import argparse
import dataclasses
import enum
import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import Transition, checkpoint, logs, monitor
from jaxroll.driver import _schedule
from jaxroll.driver._chunks._trace import Trace
from jaxroll.driver._out import _fingerprint, _setup
from jaxroll.logs import _description
from tests.driver.test_resume import KEY, Crash, count, crash_at, no_plots, run, saved

__all__ = ["no_plots"]


def test_out_alone_saves_at_the_end_on_a_signal_and_by_the_clock(tmp_path, monkeypatch):
    def terminate(result):
        os.kill(os.getpid(), signal.SIGTERM)

    run(tmp_path / "end", count, {"n": 0})
    with pytest.raises(SystemExit, match="143"):
        run(tmp_path / "signal", count, {"n": 0}, chunk_size=4, callback=terminate)
    assert timedelta(minutes=10) == _schedule._DEFAULT_SAVES
    monkeypatch.setattr(_schedule, "_DEFAULT_SAVES", timedelta(0))
    with pytest.raises(Crash):
        run(tmp_path / "clock", count, {"n": 0}, chunk_size=4, callback=crash_at(12))
    assert [saved(tmp_path / name) for name in ("end", "signal", "clock")] == [30, 8, 12]
    run(tmp_path / "never", count, {"n": 0}, checkpoint_every=False)
    assert not (tmp_path / "never/checkpoint").exists()
    run(tmp_path / "clock", count, {"n": 0}, checkpoint_every=False, resume=True)
    assert saved(tmp_path / "clock") == 12


@dataclasses.dataclass
class Config:
    lr: float = 0.1
    net: dict = dataclasses.field(default_factory=lambda: {"sizes": (64, 64), "act": jax.nn.gelu})
    mode: enum.Enum = enum.Enum("Mode", "FAST").FAST
    data: Path = Path("café")
    clip: float = np.inf
    rates: object = dataclasses.field(default_factory=lambda: jnp.array([0.1, 0.2], "float32"))
    thing: object = dataclasses.field(default_factory=object)


def test_the_folder_says_what_ran(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=x", "-c", "user.email=x@localhost", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)

    script = tmp_path / "train.py"
    script.write_text("1")
    for arguments in (
        ["init"],
        ["add", "train.py"],
        ["commit", "-m", "x"],
        ["tag", "-am", "1", "v1"],
    ):
        git(*arguments)
    commit = git("rev-parse", "HEAD").stdout.strip()
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    out = tmp_path / "out"
    run(out, count, {"n": 0}, config=Config(), env_id="Task-v0", labels=["lr", "net/act"])
    script.write_text("2")
    options = {"resume": True, "labels": {"lr": 0.1, "net/act": "gelu"}, "num_updates": 31}
    for _ in range(2):  # The second time, there is nothing to do or to record.
        run(out, count, {"n": 0}, **options)
    assert logs.load_config(out) == {
        "lr": 0.1,
        "net": {"sizes": [64, 64], "act": "gelu"},
        "mode": "FAST",
        "data": "café",
        "clip": "inf",
        "rates": [0.1, 0.2],
        "thing": "<object object>",
    }
    first, second = _description.load(out).starts
    assert (first["update"], first["git_commit"], first["env_id"]) == (0, commit, "Task-v0")
    assert (second["update"], second["git_commit"]) == (30, f"{commit}-dirty")
    assert first["command"] == sys.orig_argv and first["devices"] == {"cpu": 8}
    assert first["versions"]["jax"] == jax.__version__ and "flax" in first["versions"]
    assert set(logs.load_progress(out)["lr"]) == {0.1}


def test_another_config_is_refused_by_name(tmp_path):
    def train(resume, **config):
        config = argparse.Namespace(resume=resume, **config)
        return run(tmp_path, count, {"n": 0}, resume=resume, config=config, num_updates=next(ends))

    ends = iter(range(1, 9))
    train(False, opt={"lr": 0.1})
    train(True, opt={"lr": 0.1})
    with pytest.raises(
        ValueError, match=r"config\['opt'\]\['lr'\] was 0.1, and is 0.2.*\"changed\""
    ):
        train(True, opt={"lr": 0.2})
    with pytest.raises(ValueError, match=r"config\['new'\] was None, and is 1"):
        train(True, opt={"lr": 0.1}, new=1)
    train("changed", opt={"lr": 0.2})
    assert train(True, opt={"lr": 0.2}).state["n"] == 6
    starts = _description.load(tmp_path).starts
    assert [x["config"]["opt"]["lr"] for x in starts] == [0.1, 0.1, 0.2, 0.2]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"config": [1]}, TypeError, "a mapping or a dataclass"),
        ({"config": {"a": 1}, "labels": ["b"]}, ValueError, r"labels names \['b'\]"),
        ({"resume": "yes"}, ValueError, 'True, False or "changed"'),
    ],
)
def test_bad_options(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        run(tmp_path, count, {"n": 0}, **options)


def descending(lr):
    return lambda state, key: (state | {"w": state["w"] - lr * state["scale"]}, {})


def weights(scale=1.0):
    return {"w": jnp.float32(0), "scale": jnp.float32(scale)}


@pytest.mark.parametrize("updates", [30, 40], ids=["finished", "unfinished"])
@pytest.mark.parametrize(
    ("edited", "message", "rate"),
    [
        ((descending(2.0), weights()), "update computes something else", 2),
        ((descending(1.0), weights(3.0)), r"the first state\['scale'\] has other values", 1),
    ],
)
def test_an_edited_run_is_refused(tmp_path, updates, edited, message, rate):
    run(tmp_path, descending(1.0), weights())
    before = {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}
    with pytest.raises(ValueError, match=f'{message}.*resume="changed"'):
        run(tmp_path, *edited, resume=True, num_updates=updates)
    assert {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()} == before
    result = run(tmp_path, *edited, resume="changed", num_updates=updates)
    assert result.state["w"] == -30 - rate * (updates - 30)


def test_a_changed_run_that_is_killed_at_once_resumes_as_changed(tmp_path):
    run(tmp_path, descending(1.0), weights())
    with pytest.raises(Crash):
        run(
            tmp_path,
            descending(2.0),
            weights(),
            resume="changed",
            num_updates=40,
            callback=crash_at(0),
        )
    assert run(tmp_path, descending(2.0), weights(), resume=True, num_updates=40).state["w"] == -50


def test_after_an_upgrade_only_the_config_is_compared(tmp_path, monkeypatch, capsys):
    run(tmp_path, descending(1.0), weights(), config={"lr": 1})
    monkeypatch.setattr(_setup, "_source_hash", lambda: "another release, which traces otherwise")
    with pytest.raises(ValueError, match="config"):
        run(tmp_path, descending(1.0), weights(), config={"lr": 2}, resume=True)
    run(tmp_path, descending(1.5), weights(2.0), config={"lr": 1}, resume=True)
    assert "other versions, devices" in capsys.readouterr().err


def fingerprint(function):
    update = jax.jit(lambda x, key: (function(x), {}))
    return _fingerprint.of_update(Trace(update, jnp.ones(300), KEY))


def test_the_fingerprint_follows_what_is_computed():
    table = np.random.default_rng(0).normal(size=(2, 300)).astype("float32")

    def looped(rate, length=3):
        return lambda x: jax.lax.scan(lambda c, _: (c * rate, None), x, length=length)[0]

    def reordered(x):
        b = jnp.cos(x)
        return jax.jit(jnp.sin)(x) - b

    different = [
        *map(looped, (3e-4, 3.1e-4, jnp.float32(0.5), jnp.float32(0.25))),
        looped(3e-4, length=4),
        *(lambda x, row=row: x + row for row in (*table, -table[0], jnp.asarray(table[0] * 1.01))),
        lambda x: jnp.sin(x) - jnp.cos(x),
        lambda x: jnp.cos(x) - jnp.sin(x),
        lambda x: jax.nn.relu(x),
        lambda x: jax.nn.leaky_relu(x),
        lambda x: x**2,
        lambda x: x**3,
    ]
    assert len(set(map(fingerprint, different))) == len(different)
    assert fingerprint(reordered) == fingerprint(different[9])
    rounded = jnp.nextafter(table[0] * 1.01, 9)
    assert fingerprint(lambda x: x + rounded) == fingerprint(different[8])


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_the_order_in_which_a_body_uses_what_it_closes_over_is_free(loop):
    def looping(order, rates=(2.0, 3.0)):
        def function(x):
            outer = [x * rate for rate in rates]

            def body(c):
                parts = {i: c + outer[i] for i in order}
                return parts[0] - parts[1]

            if loop == "scan":
                return jax.lax.scan(lambda c, _: (body(c), None), x, length=2)[0]
            return jax.lax.while_loop(lambda c: c[0] < x[0], body, x)

        return fingerprint(function)

    assert looping([0, 1]) == looping([1, 0]) != looping([0, 1], (3.0, 2.0))


def test_a_large_array_is_sampled_in_all_its_shards(tmp_path):
    def train(scale):
        x = np.ones((2, 256, 256), "float32") * np.float32([1, scale])[:, None, None]
        mesh = jax.make_mesh((2,), ("seed",))
        state = {"x": jax.device_put(x, jax.NamedSharding(mesh, jax.P("seed")))}
        run(tmp_path, lambda x, _: (x, {}), state, resume=True)

    train(1)
    train(1)
    with pytest.raises(ValueError, match="has other values"):
        train(2)


def test_before_any_update_a_changed_first_state_is_used(tmp_path):
    with pytest.raises(Crash):
        run(tmp_path, descending(1.0), weights(), callback=crash_at(0))
    assert run(tmp_path, descending(1.0), weights(3.0), resume="changed").state["w"] == -90


def test_a_new_metric_is_no_edit(tmp_path):
    def scanning(metrics):
        def body(state, key):
            return descending(1.0)(state, key)[0], metrics(state)

        return lambda state, key: jax.lax.scan(body, state, jax.random.split(key))

    run(tmp_path, scanning(lambda _: {}), weights())
    update = scanning(lambda state: {"square": state["w"] ** 2 * 3})
    assert run(tmp_path, update, weights(), resume=True, num_updates=31).state["w"] == -62


def labelled(state, key):
    step = Transition(None, None, 1.0, True, False, None, info={"cost": 2.0})
    return monitor.add(state, step), {"loss": {"actor": 1.0}}


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("name", ["loss/actor", "eval/score", "cost"])
def test_a_label_named_like_a_metric_is_refused_and_the_corrected_call_runs(
    tmp_path, name, compile
):
    example = Transition(None, None, 1.0, True, False, None, info={"cost": 2.0})
    state = monitor.init(capacity=4, example=example)
    options = {"evaluate": lambda *_: {"score": 1.0}, "compile": compile, "num_updates": 2}
    with pytest.raises(ValueError, match=f"The label '{name}' is named like a metric"):
        run(tmp_path, labelled, state, labels={name: 1}, **options)
    if compile:
        assert [x.name for x in tmp_path.iterdir()] == [".lock"]
    result = run(tmp_path, labelled, state, labels={"other": 1}, **options)
    assert logs.load_progress(tmp_path)["step"].tolist() == [0, 1, 2]
    assert len(logs.load_results(tmp_path)) == 2
    assert checkpoint.restore(tmp_path / "checkpoint", result.state).capacity == 4
