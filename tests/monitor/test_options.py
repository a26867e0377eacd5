"""A monitor's `reduce`, `logged_return`, masks and `clear`."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxroll
from jaxroll import Transition, checkpoint, driver, logs, monitor, plot, sharding
from jaxroll._core import platforms
from tests.support import assert_trees_close, at, random_steps

T, N = 5, 4
REDUCE = {"sum": "sum", "max": "max", "other": {"id": "last"}}


def measured_steps(seed, end_rate=0.2):
    s = random_steps(seed, (3 * T, N), (3,), end_rate)
    x = s.obs[..., 0]
    values = {
        "float": np.where(x > 1.8, np.nan, s.next_obs[..., 0] - 2).astype(np.float32),
        "bool": x > 0.5,
        "narrow": (np.tanh(s.next_obs) * 127).astype(np.int8),
    }
    return s.replace(info={"sum": values, "max": values, "other": {"id": s.action, "x": x}})


@functools.cache
def example():
    return at(measured_steps(0), 0, 0)


def new_monitor(**options):
    options = {"reduce": REDUCE, "logged_return": "mean"} | options
    return monitor.init(num_envs=N, capacity=64, example=example(), **options)


@functools.cache
def empty_monitor():
    return jax.jit(lambda: new_monitor(per_env=2))()


def python_model(s, mask, abandoned):
    """Each finished episode: its step's number, return, length and info."""
    running, episodes = [[] for _ in range(N)], []
    for t, n in np.ndindex(mask.shape):
        if t == T and abandoned[n]:
            running[n] = []
        if mask[t, n]:
            running[n].append(t)
            if s.terminated[t, n] or s.truncated[t, n]:
                own = at(s, running[n], n)
                info = {
                    "sum": {name: x.sum(0) for name, x in own.info["sum"].items()},
                    "max": {name: x.max(0) for name, x in own.info["max"].items()},
                    "other": at(own.info["other"], -1),
                }
                episodes.append((t * N + n, own.reward.sum(0), len(own.reward), info))
                running[n] = []
    return episodes


def listed(records):
    r = jax.device_get(records)
    columns = r.info["other"]["id"], r.episode_return, r.length, r.info
    return [at(columns, i) for i in np.flatnonzero(r.valid)]


@pytest.mark.usefixtures("both_sides")
@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([0.03, 0.3]), st.sampled_from([0.7, 1.0]))
def test_matches_a_python_model(seed, end_rate, density):
    s, rng = measured_steps(seed, end_rate), np.random.default_rng(seed + 1)
    mask = rng.random((3 * T, N)) < density
    abandoned, cleared = rng.random((2, N)) < 0.5
    s.reward[~mask] = s.info["sum"]["float"][~mask] = np.nan
    mon = monitor.extend(empty_monitor(), at(s, slice(T)), mask=mask[:T])
    with platforms.forced(None):  # These are alike on both sides, so they compile once.
        mon = monitor.clear(monitor.abandon(mon, abandoned), per_env=cleared)
        for t in range(T, 2 * T):
            mon = monitor.add(mon, at(s, t), mask=mask[t])
    mon = monitor.extend(mon, at(s, slice(2 * T, None)), mask=mask[2 * T :])

    with platforms.forced(None):
        assert_reads_as(mon, python_model(s, mask, abandoned), cleared)


def assert_reads_as(mon, episodes, cleared):
    later = [episode for episode in episodes if episode[0] >= T * N]
    assert_trees_close(listed(monitor.drain(mon)[1]), episodes, 1e-4)
    assert_trees_close(listed(monitor.recent(mon)), later, 1e-4)
    each = jax.device_get(monitor.per_env(mon))
    for n in range(N):
        own = [episode for episode in (later if cleared[n] else episodes) if episode[0] % N == n]
        assert_trees_close(listed(at(each, slice(None), n)), own[-2:], 1e-4)
    summary = monitor.summary(mon, last=100)
    assert (int(summary["episodes"]), int(summary["steps"])) == (len(episodes), 3 * T * N)
    if later:
        means = np.array([episode[1].mean() for episode in later])
        expected = {f"return_{f}": getattr(means, f)() for f in ("mean", "std", "min", "max")}
        expected |= {"return_last": means[-1], "return_best": max(e[1].mean() for e in episodes)}
        assert_trees_close({name: summary[name] for name in expected}, expected, 1e-4)
    else:
        assert np.isnan(summary["return_mean"]) and np.isnan(monitor.summary(mon)["return_mean"])
    jaxroll.check(mon)


def test_shards_and_a_checkpoint_change_nothing(tmp_path):
    s, mesh = measured_steps(1), jax.make_mesh((2,), ("env",))
    mask, nobody = np.ones((3 * T, N), bool), np.zeros(N, bool)

    def update(mon, _):
        own = jax.lax.axis_index("env") * 2 + jnp.arange(2)
        steps = jax.tree.map(lambda x: jnp.asarray(x)[:, own], s)
        mon = monitor.extend(monitor.clear(mon), steps)
        return mon, monitor.summary(mon, axis_name="env")

    def like(**options):
        return jax.eval_shape(lambda: new_monitor(shards=2, **options))

    mon = sharding.create(new_monitor, mesh=mesh)
    mon, summary = jax.jit(sharding.data_parallel(update, mon, mesh=mesh))(mon, jax.random.key(0))
    episodes = python_model(s, mask, nobody)
    assert_trees_close(listed(monitor.recent(jax.device_get(mon))), episodes, 1e-4)
    assert summary["return_best"] == pytest.approx(max(e[1].mean() for e in episodes))
    checkpoint.save(tmp_path / "mon", mon)
    assert_trees_close(checkpoint.restore(tmp_path / "mon", like()), mon)
    with pytest.raises(ValueError, match="was saved with reduce="):
        checkpoint.restore(tmp_path / "mon", like(reduce="max"))


@pytest.mark.parametrize("x64", [False, True])
def test_sums_are_wide_and_maxima_keep_their_type(x64):
    info = {"a": True, "b": np.uint8(0), "c": np.uint32(0), "d": np.float16(0)}
    step = Transition(None, None, 0.0, False, False, None, info={"sum": info, "max": info})
    with jax.enable_x64(x64):
        rules = {"sum": "sum", "max": "max"}
        mon = jax.eval_shape(lambda: monitor.init(capacity=2, example=step, reduce=rules))
        after = jax.eval_shape(monitor.add, mon, step)
        kept = jax.eval_shape(monitor.recent, after).info
    assert [x.dtype for x in jax.tree.leaves(after)] == [x.dtype for x in jax.tree.leaves(mon)]
    assert [x.dtype for x in kept["sum"].values()] == ["int32", "int32", "uint32", "float32"]
    assert [x.dtype for x in kept["max"].values()] == ["bool", "uint8", "uint32", "float16"]


@pytest.mark.parametrize("sign", [1, -1])
def test_an_integer_sum_that_overflows_is_a_fault(sign):
    step = Transition(None, None, 0.0, False, False, None, info=np.int32(sign * 10**9))
    mon = monitor.init(capacity=2, example=step, reduce="sum")
    mon = monitor.add(monitor.add(mon, step), step)
    jaxroll.check(mon)
    with pytest.raises(jaxroll.FaultError, match="1 environments had a sum"):
        jaxroll.check(monitor.add(mon, step))


@pytest.mark.parametrize("kind", [collections.OrderedDict, FrozenDict])
def test_rules_follow_names_in_any_dict(kind):
    step = Transition(None, None, 0.0, False, False, None, info=kind(z=True, a=True))
    mon = monitor.init(capacity=2, example=step, reduce={"z": "sum"})
    kept = jax.eval_shape(monitor.recent, mon).info
    assert (kept["z"].dtype, kept["a"].dtype) == ("int32", "bool")


def test_rules_that_change_nothing_cost_nothing():
    last, plain = jax.eval_shape(lambda: (new_monitor(reduce="last"), new_monitor(reduce=None)))
    assert jax.tree.structure(last) == jax.tree.structure(plain)


TEAM = Transition(None, None, np.float32([1, 2, 6]), True, False, None)


@pytest.mark.parametrize(("choice", "shown"), [(None, 9), (0, 1)])
def test_the_driver_shows_one_return_everywhere(tmp_path, capsys, monkeypatch, choice, shown):
    curves, draw = [], plot.learning_curve
    monkeypatch.setattr(plot, "learning_curve", lambda *a, **k: curves.append(draw(*a, **k)))
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)

    def update(mon, _):
        mon = monitor.add(mon, TEAM)
        return mon, monitor.summary(mon)

    resume = choice is not None

    def train(choice, num_updates):
        mon = monitor.init(capacity=4, example=TEAM, logged_return=choice)
        options = {"num_updates": num_updates, "out": tmp_path, "resume": resume}
        driver.run(update, mon, jax.random.key(0), progress=True, **options)

    if resume:
        train(choice, 1)
        with pytest.raises(ValueError, match="saved with logged_return=0"):
            train("sum", 2)
    train(choice, 2)
    episodes, progress = logs.load_results(tmp_path), logs.load_progress(tmp_path)
    assert episodes[["r", "r/0", "r/1", "r/2"]].to_numpy().tolist() == [[shown, 1, 2, 6]] * 2
    assert curves[-1].lines[0].get_ydata().tolist() == [shown] * 2
    assert f"return {shown}]" in capsys.readouterr().err
    columns = {"return_mean": shown, "return_best": shown}
    columns |= {"return_mean_by_agent/2": 6} if choice is None else {}
    assert progress.iloc[-1][list(columns)].to_dict() == columns


def test_records_can_be_given_a_logged_return():
    records = monitor.recent(monitor.add(monitor.init(capacity=4, example=TEAM), TEAM))
    for choice, shown in {"sum": 9, "mean": 3, 2: 6}.items():
        assert logs.to_dataframe(records.replace(logged_return=choice))["r"].tolist() == [shown]
    with pytest.raises(ValueError, match="logged_return must be"):
        logs.to_dataframe(records.replace(logged_return="max"))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: monitor.init(reduce={"cost": "sum"}), "reduce needs an example"),
        (lambda: new_monitor(reduce={"others": "sum"}), "Did you mean 'other'"),
        (lambda: new_monitor(reduce={"other": {"x": "mean"}}), r"reduce\['other'\]\['x'\] must"),
        (lambda: new_monitor(reduce={"other": {"x": {"y": "sum"}}}), "is a dict, but"),
        (
            lambda: monitor.init(example=TEAM.replace(info=jax.random.key(0)), reduce="max"),
            "has no max",
        ),
        (lambda: new_monitor(logged_return=3), r"reward has shape \(3,\)"),
        (lambda: new_monitor(logged_return=True), "logged_return must be an int"),
        (lambda: monitor.init(logged_return=0), "one trailing axis"),
        (lambda: monitor.clear(new_monitor(), per_env=np.ones(3, bool)), "per_env: expected"),
        (
            lambda: monitor.add(new_monitor(), at(measured_steps(0), 0).replace(info={})),
            r"step\.info\['max'\]\['bool'\] is missing",
        ),
        (
            lambda: monitor.extend(new_monitor(), measured_steps(0), mask=np.ones(N, bool)),
            "mask: expected shape",
        ),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(misuse)
