"""Both directions against the real Stable-Baselines3."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

from jaxroll import logs

pytestmark = pytest.mark.sb3


@pytest.mark.parametrize("agents", [(), (2,)])
def test_sb3_reads_ours(tmp_path, records_of, agents):
    from stable_baselines3.common.monitor import load_results

    returns = np.random.default_rng(0).normal(size=(2, 50, *agents)).astype(np.float32)
    records = jax.vmap(lambda r: records_of(r, {"won": np.arange(50) % 2 == 0}))(returns)
    constants = {"note": 'a, "b"'}
    for _ in range(2):
        with logs.MonitorWriter(tmp_path, num_runs=2, constants=constants, append=True) as writer:
            writer.write(records)
    theirs = load_results(str(tmp_path))
    for run in range(2):
        expected = np.tile(returns[run].reshape(50, -1).sum(1), 2)
        np.testing.assert_allclose(theirs[theirs["run"] == run]["r"], expected, rtol=1e-6)
    pd.testing.assert_frame_equal(logs.load_results(tmp_path), theirs, atol=1e-6)


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_we_read_and_continue_theirs(tmp_path, records_of):
    import gymnasium
    from stable_baselines3.common.monitor import Monitor, load_results
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    single = Monitor(gymnasium.make("CartPole-v1"), str(tmp_path / "single"))
    vector = VecMonitor(DummyVecEnv([lambda: single]), str(tmp_path / "vector"))
    vector.seed(0)
    vector.reset()
    for _ in range(100):
        vector.step(np.zeros(1, int))
    vector.close()
    ours = logs.load_results(tmp_path, strict=True)
    assert sorted(ours["l"]) == sorted(single.get_episode_lengths() * 2)
    pd.testing.assert_frame_equal(ours, load_results(str(tmp_path)), atol=1e-6)
    with logs.MonitorWriter(tmp_path / "single", append=True) as writer:
        writer.write(records_of([-1.0, -2.0]))
    assert load_results(str(tmp_path))["r"].tolist() == [*ours["r"], -1, -2]


def test_we_read_their_progress(tmp_path):
    from stable_baselines3.common.logger import configure

    logger = configure(str(tmp_path), ["csv", "json"])
    for row in [{"a": 1.5}, {"a": 2.5, "late": "x, y"}]:
        for name, value in row.items():
            logger.record(name, value)
        logger.dump()
    logger.close()
    for name in ("progress.csv", "progress.json"):
        frame = logs.load_progress(tmp_path / name, strict=True).fillna("")
        assert frame.to_dict("list") == {"a": [1.5, 2.5], "late": ["", "x, y"]}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_we_read_their_evaluations(tmp_path):
    import gymnasium
    from matplotlib.figure import Figure
    from stable_baselines3 import A2C
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.logger import configure

    from jaxroll import plot

    model = A2C("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    model.set_logger(configure(str(tmp_path), ["csv"]))
    env = gymnasium.make("CartPole-v1")
    model.learn(150, EvalCallback(env, eval_freq=50, log_path=str(tmp_path), verbose=0))
    model.logger.close()
    ours = logs.load_progress(tmp_path / "evaluations.npz")
    theirs = pd.read_csv(tmp_path / "progress.csv")[ours.columns]
    pd.testing.assert_frame_equal(ours, theirs, check_dtype=False)
    assert ours.shape == (3, 3)
    ax = plot.learning_curve(tmp_path, y="eval/mean_reward", ax=Figure().subplots())
    np.testing.assert_allclose(ax.lines[0].get_xydata(), theirs.iloc[:, :2])
    assert not ax.collections  # The two files are one run.


def test_their_folders_are_compared_on_the_scores_that_they_report(tmp_path):
    from stable_baselines3 import A2C, PPO
    from stable_baselines3.common.env_util import make_vec_env

    from jaxroll import _cli

    expected = {}
    limit = {"max_episode_steps": 20}
    for agent, task, seed in itertools.product([A2C, PPO], ["CartPole-v1", "Pendulum-v1"], [1, 2]):
        method = agent.__name__.lower()
        folder = str(tmp_path / method / f"{task}_{seed}")  # as RL Zoo names it
        env = make_vec_env(task, seed=seed, monitor_dir=folder, env_kwargs=limit)
        model = agent("MlpPolicy", env, n_steps=64, seed=seed, device="cpu").learn(64)
        env.close()
        expected[method, task, folder] = np.mean([x["r"] for x in model.ep_info_buffer])
    folders = [str(tmp_path / "a2c"), str(tmp_path / "ppo")]
    scores = logs.load_scores(*folders).set_index(["method", "task", "run"])["score"]
    assert scores.to_dict() == pytest.approx(expected)
    assert _cli.main(["compare", *folders, "--out", str(tmp_path / "both.png")]) == 0
    assert "a2c over ppo" in (tmp_path / "both.md").read_text(encoding="utf-8")
