"""Curves and summaries of policies whose true score is known, and whose successes are short."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from jaxroll import collector, envs, logs, monitor, plot
from jaxroll._cli import main

HEADER = '#{"t_start": 0, "env_id": "Lottery-v0"}\n'


def simulate(num_envs, time_steps, chance=0.1, *, seed=0, quick=10, limit=500):
    """The log of environments stepped together. `chance` may depend on when an episode began."""
    rng = np.random.default_rng(seed)
    now, env, rounds = np.zeros(num_envs, int), np.arange(num_envs), []
    while len(env):
        won = rng.random(len(env)) < (chance(now) if callable(chance) else chance)
        length = np.where(won, rng.integers(quick // 2, quick + 1, len(env)), limit)
        now = now + length
        rounds.append(np.stack([won, length, now, env])[:, now <= time_steps])
        now, env = now[now < time_steps], env[now < time_steps]
    r, length, end, env = np.concatenate(rounds, 1)
    columns = {"r": r * 1.0, "l": length, "t": end / 100, "step": end * num_envs, "env": env}
    return pd.DataFrame(columns).sort_values(["step", "env"], ignore_index=True)


def save(table, file, header=HEADER):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(header + table.to_csv(index=False, na_rep="nan"))
    return file.parent


def drawn(source, **options):
    return plot.learning_curve(source, ax=Figure().subplots(), **options)


def scores(source, **options):
    return drawn(source, **options).lines[0].get_ydata()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def summary(capsys, *args):
    assert main(["summary", *map(str, args)]) == 0
    names, *lines = capsys.readouterr().out.split("\n\n")[0].splitlines()
    count = len(names.split()) - 1
    return [dict(zip(names.split(), x.split(None, count), strict=False)) for x in lines]


@pytest.mark.parametrize("x", ["steps", "episodes", "time"])
@pytest.mark.parametrize(("num_envs", "time_steps"), [(1, 10**6), (64, 20_200), (4096, 1_300)])
def test_a_fixed_policy_is_flat(num_envs, time_steps, x):
    xs, ys = drawn(simulate(num_envs, time_steps), x=x).lines[0].get_data()
    assert len(ys) > 2
    assert np.all(np.diff(xs) >= 0)
    np.testing.assert_allclose(ys, 0.1, atol=0.06)
    assert ys.mean() == pytest.approx(0.1, abs=0.015)


@settings(max_examples=25, derandomize=True)
@given(
    st.integers(0, 12).map(lambda power: 2**power),
    st.sampled_from([0.1, 0.5, 0.9]),
    st.integers(0, 49),
    st.sampled_from(["steps", "episodes", "time"]),
)
def test_every_point_is_near_the_true_score(num_envs, chance, extra, x):
    time_steps = 50 + extra + 40_000 // num_envs
    ys = scores(simulate(num_envs, time_steps, chance, seed=extra, quick=4, limit=50), x=x)
    deviation = (chance * (1 - chance)) ** 0.5
    np.testing.assert_allclose(ys, chance, atol=0.4 * deviation)
    assert ys.mean() == pytest.approx(chance, abs=0.12 * deviation)


@pytest.mark.parametrize("num_envs", [1, 8])
def test_few_episodes_are_right_on_average(num_envs):
    """A handful that began in one bin usually ends with a long one, which halves the mean."""
    runs = [simulate(num_envs, 2400 // num_envs, quick=2, limit=50, seed=i) for i in range(60)]
    assert scores(runs).mean() == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize("num_envs", [16, 1024])
def test_learning_keeps_its_shape(num_envs):
    def chance(time):
        return np.interp(time, [1000, 2500, 4000, 4500], [0.1, 0.9, 0.9, 0.4])

    table = simulate(num_envs, 6000, chance, quick=20, limit=50)
    xs, ys = drawn(table).lines[0].get_data()
    assert len(xs) > 15
    assert xs[-1] > 5600 * num_envs
    np.testing.assert_allclose(ys, chance(xs / num_envs), atol=0.2 if num_envs == 16 else 0.05)


def test_episodes_of_one_length_lie_where_they_ended():
    table = simulate(8, 1700, chance=0).assign(r=lambda x: x["step"] / 4000)
    assert drawn(table).lines[0].get_xydata().tolist() == [[4000, 1], [8000, 2], [12000, 3]]
    assert drawn(table[-8:]).lines[0].get_xydata().tolist() == [[12000, 3]]


def test_one_episode_for_each_environment_is_one_point():
    table = simulate(64, 500).drop_duplicates("env")
    assert scores(table).tolist() == [table["r"].mean()]


def test_a_run_with_only_its_quick_episodes_has_no_score(tmp_path, capsys):
    table = simulate(64, 300)
    assert set(table["r"]) == {1}
    ax = drawn(table)
    assert not len(ax.lines[0].get_ydata())
    unfinished = 64 - table["env"].nunique()
    assert legend(ax) == [f"1 seed, 1 too short to score, {unfinished} env(s) unfinished"]
    [line] = summary(capsys, save(table, tmp_path / "monitor.csv"))
    assert (line["return_mean"], line["note"][:18]) == ("NaN", "too short to score")


@pytest.mark.parametrize(("env", "since"), [(0, 0), (63, 0), (5, 2000)])
def test_an_environment_that_hangs_is_named_and_not_waited_for(env, since):
    table = simulate(64, 20_000)
    ax = drawn(table[(table["env"] != env) | (table["step"] < since * 64)])
    xs, ys = ax.lines[0].get_data()
    assert xs[-1] > 17_000 * 64
    np.testing.assert_allclose(ys, 0.1, atol=0.06)
    assert legend(ax) == ["1 seed, 1 env(s) unfinished"]


@pytest.mark.parametrize(("chance", "time_steps"), [(0.75, 200), (0.9, 400)])
def test_environments_in_their_first_long_episode_have_not_hung(chance, time_steps):
    table = simulate(64, time_steps, chance)
    assert set(table["r"]) == {1}
    assert "too short to score" in legend(drawn(table))[0]


def test_a_filtered_table_is_drawn_whole(tmp_path):
    table = logs.load_results(save(simulate(64, 20_000), tmp_path / "monitor.csv"))
    for part, low, high in [(table["r"] > 0, 5, 10), (table["env"] == 0, 300, 500)]:
        ax = drawn(table[part], y="l")
        xs, ys = ax.lines[0].get_data()
        assert low <= ys.mean() <= high and xs[-1] > 14_000 * 64 and not ax.get_legend()


def test_a_log_may_start_in_mid_run():
    table = simulate(4096, 2200, chance=0.5)
    np.testing.assert_allclose(scores(table[table["step"] > 990 * 4096]), 0.5, atol=0.08)
    assert legend(drawn(table[-100:])) == ["1 seed, 1 too short to be fair"]


def test_a_column_that_varies_by_episode_may_split_the_curve():
    table = simulate(1024, 1300)
    ax = drawn(table.assign(half=table["env"] // 512), by="half")
    assert legend(ax) == ["half=0 (1 seed)", "half=1 (1 seed)"]
    np.testing.assert_allclose(np.concatenate([x.get_ydata() for x in ax.lines]), 0.1, atol=0.07)


def test_stable_baselines3_s_workers(tmp_path, capsys):
    for env, rows in simulate(64, 5200).groupby("env"):
        save(rows[["r", "l", "t"]], tmp_path / f"{env}.monitor.csv")
    table = logs.load_results(tmp_path)
    assert list(table) == list(logs.load_runs(tmp_path)["."]) == ["index", "r", "l", "t"]
    for ys in scores(tmp_path), scores(tmp_path, x="time"), scores(table):
        np.testing.assert_allclose(ys, 0.1, atol=0.1)
        assert ys.mean() == pytest.approx(0.1, abs=0.025)
    assert float(summary(capsys, tmp_path)[0]["return_mean"]) == pytest.approx(0.1, abs=0.06)


def test_stable_baselines3_s_workers_that_have_no_episode_yet(tmp_path):
    table = simulate(64, 300)
    for env in range(64):
        save(table.loc[table["env"] == env, ["r", "l", "t"]], tmp_path / f"{env}.monitor.csv")
    assert legend(drawn(tmp_path)) == legend(drawn(table))


@pytest.mark.parametrize("time_steps", [1000, 1015, 1300])
def test_the_summary_does_not_swing_with_the_waves_of_timeouts(tmp_path, capsys, time_steps):
    table = simulate(4096, time_steps)
    [line] = summary(capsys, save(table, tmp_path / "monitor.csv"), "--last", 400)
    assert int(line["episodes"]) == len(table)
    assert float(line["return_mean"]) == pytest.approx(0.1, abs=0.04)
    assert float(line["length_mean"]) == pytest.approx(451, abs=20)


def test_the_real_collector_monitor_and_evaluation():
    def reset(key):
        return (jax.random.bernoulli(key, 0.1), jnp.int32(0)), 0.0

    def step(key, state, action):
        wins, time = state
        won = wins & (time == 1)
        return (wins, time + 1), 0.0, won.astype(jnp.float32), won, None

    env = envs.from_functions(reset, step, max_steps=50, action_space=envs.Discrete(2))
    policy, key = collector.random_policy(env), jax.random.key(0)
    col = collector.init(env, key, num_envs=512)
    _, steps = collector.collect(col, env, policy, None, key, num_steps=420)
    _, records = monitor.drain(monitor.extend(monitor.init(num_envs=512, capacity=8192), steps))
    assert logs.to_dataframe(records)["r"][:40].mean() == 1
    np.testing.assert_allclose(scores(records), 0.1, atol=0.05)
    records = collector.evaluate(env, policy, None, key, num_episodes=300, num_envs=128)
    assert scores(records, bins=1).tolist() == pytest.approx([float(records.episode_return.mean())])


@pytest.mark.parametrize("release", ["ae5eb31", "eaba4f0"])
def test_stored_logs(release, request):
    """One environment scores 2.25 in two steps, and the other 2.5 in four."""
    ys = scores(request.config.rootpath / f"tests/checkpoint/run-{release}/mon", bins=1)
    assert ys.tolist() == pytest.approx([(2 * 2.25 + 2.5) / 3])
