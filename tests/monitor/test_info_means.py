"""The means of info values in `monitor.summary`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import Transition, checkpoint, driver, logs, monitor, sharding
from tests.support import assert_trees_close, at, random_steps

T, N, KEY = 12, 4, jax.random.key(0)


def measured(seed):
    """The environments end episodes at very different rates, and the last one ends none."""
    s = random_steps(seed, (T, N), (2,), end_rate=0)
    s.truncated[:] = np.random.default_rng(seed).random((T, N)) < [[0.9, 0.3, 0.15, 0]]
    nested = {"won": s.obs[..., 0] > 0, "by_agent": s.next_obs, "half": np.float16(s.action)}
    return s.replace(info={"return": s.action.astype(np.int8), "cost": s.obs[..., 1], "a": nested})


def new_monitor():
    example = at(measured(0), 0, 0)
    return monitor.init(num_envs=N, capacity=3 * N, example=example, reduce={"cost": "sum"})


def record(mon, s):
    mon = monitor.extend(monitor.extend(mon, at(s, slice(T // 2))), at(s, slice(T // 2, T)))
    return mon, [monitor.summary(mon), monitor.summary(mon, last=5)]


def assert_matches_a_python_model(summaries, s):
    episodes, start = [], [0] * N
    for t, n in np.argwhere(s.truncated):
        own = {"return": s.action[t, n], "cost": s.info["cost"][start[n] : t + 1, n].sum()}
        episodes.append((n, own | {f"a/{name}": x[t, n] for name, x in s.info["a"].items()}))
        start[n] = t + 1

    def mean(rows):
        return {name: np.mean([row[name] for row in rows], 0, float) for name in rows[0]}

    by_env = [[own for env, own in episodes if env == n][-3:] for n in range(N)]
    means = mean([mean(rows) for rows in by_env if rows]), mean([own for _, own in episodes[-5:]])
    for summary, expected in zip(summaries, means, strict=True):
        got = {name[10:]: x for name, x in summary.items() if name.startswith("info_mean/")}
        assert_trees_close(got, expected, 1e-5)


def test_they_are_weighted_as_the_return_is_in_each_run_of_a_vmap():
    runs = [measured(seed) for seed in range(4)]
    runs[3].truncated[:] = False
    stacked = jax.tree.map(lambda *x: np.stack(x), *runs)
    found = jax.device_get(jax.jit(jax.vmap(lambda s: record(new_monitor(), s)[1]))(stacked))
    for run in range(3):
        assert_matches_a_python_model(at(found, run), runs[run])
    for summary in found:
        assert all(np.isnan(x[3]).all() for name, x in summary.items() if "mean" in name)


@pytest.mark.slow
def test_devices_are_pooled():
    s, mesh = measured(1), jax.make_mesh((2,), ("env",))

    def update(mon, _):
        own = jax.lax.axis_index("env") * 2 + jnp.arange(2)
        return record(mon, jax.tree.map(lambda x: jnp.asarray(x)[:, own], s))

    mon = sharding.create(new_monitor, mesh=mesh)
    _, summaries = jax.jit(sharding.data_parallel(update, mon, mesh=mesh))(mon, KEY)
    assert_matches_a_python_model(summaries, s)


def ending(info, done=True):
    shape = np.shape(done)
    return Transition(None, None, np.ones(shape, "f"), done, np.zeros(shape, bool), None, info=info)


@pytest.mark.parametrize(
    ("info", "names"),
    [
        (1.0, ["info_mean"]),
        ((np.float16(1), np.zeros(3), KEY, np.complex64(1)), ["info_mean/0"]),
        ({"image": np.zeros((2, 2))}, []),
    ],
)
def test_only_real_numbers_of_an_episode_are_averaged(info, names):
    def summary(info):
        return monitor.summary(monitor.add(monitor.init(example=ending(info)), ending(info)))

    assert [name for name in jax.eval_shape(summary, info) if "info" in name] == names


def test_float64_rewards_are_summarized_beside_float32_info():
    step = ending(np.float32(2)).replace(reward=np.float64(1 + 2**-40))
    with jax.enable_x64():
        summarize = jax.jit(lambda s: monitor.summary(monitor.add(monitor.init(example=s), s)))
        summary = jax.device_get(summarize(step))
    names = "return_mean", "length_mean", "info_mean"
    assert [summary[name] for name in names] == [1 + 2**-40, 1, 2]


def as_released(mon):
    return mon.replace(_latest=mon._latest._replace(info=None, has_info=None))


def test_an_older_checkpoint_averages_only_the_episodes_whose_info_it_has(tmp_path):
    like = monitor.init(num_envs=N, capacity=2, example=ending({"x": 0.0}))
    x = {"x": np.float32([1, 2, 4, 8])}
    checkpoint.save(tmp_path, as_released(monitor.add(like, ending(x, np.ones(N, bool)))))
    mon = checkpoint.restore(tmp_path, like)
    assert monitor.summary(mon)["info_mean/x"] == 6
    mon = monitor.add(mon, ending(x, np.arange(N) == 0))
    assert monitor.summary(mon)["info_mean/x"] == pytest.approx(13 / 3)
    assert np.isnan(monitor.summary(monitor.clear(mon))["info_mean/x"])


@pytest.mark.slow
def test_a_run_whose_log_lacks_the_means_resumes_and_gains_their_columns(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxroll.plot.learning_curve", lambda *_, **__: None)
    step = ending({"cost": {"fuel": 2.0}})

    def train(num_updates, shown):
        def update(mon, _):
            mon = monitor.add(mon, step)
            return mon, {name: x for name, x in monitor.summary(mon).items() if shown(name)}

        options = {"num_updates": num_updates, "out": tmp_path, "resume": True, "progress": False}
        driver.run(update, monitor.init(capacity=4, example=step), KEY, **options)

    train(1, lambda name: "info" not in name)
    train(2, lambda name: True)
    np.testing.assert_array_equal(logs.load_progress(tmp_path)["info_mean/cost/fuel"], [np.nan, 2])
    assert logs.load_results(tmp_path)["cost/fuel"].tolist() == [2, 2]
