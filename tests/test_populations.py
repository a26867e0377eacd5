"""The recipes of docs/populations.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import Transition, collector, driver, envs, logs, monitor
from tests.recipes import recipe

KEY, RUNS = jax.random.key(0), 10


@pytest.fixture(scope="module")
def generation():
    """Each run plays one episode if it is `active`, and its return is the learner's `skill`."""
    exploit_and_explore = recipe("populations.md", "exploit_and_explore")

    def one(state, key):
        learner, hyper, mon, active = state
        mon = monitor.add(mon, Transition(None, None, learner["skill"], active, False, None))
        learner = learner | {"skill": learner["skill"] + hyper["lr"]}
        learner, hyper, mon = exploit_and_explore(learner, hyper, mon, key)
        return (learner, hyper, mon, active), {**learner, **hyper}

    return jax.jit(jax.vmap(one, axis_name="runs"))


def population(seed):
    rng = np.random.default_rng(seed)
    learner = {"skill": rng.normal(size=RUNS).astype("f"), "origin": np.arange(RUNS, dtype="i")}
    hyper = {"lr": rng.random(RUNS, "f"), "entropy": rng.random(RUNS, "f")}
    mon = jax.vmap(lambda: monitor.init(capacity=8), axis_size=RUNS)()
    return learner | {"weight": np.ones(RUNS, "f")}, hyper, mon, np.arange(RUNS) != seed


@pytest.mark.slow
def test_the_worst_fifth_copies_the_best_in_a_sweep_and_each_log_stays_its_own(
    generation, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxroll.plot.learning_curve", lambda *_, **__: None)
    learner, hyper, _, active = state = population(3)
    options = {"num_updates": 6, "log_every": 1, "out": tmp_path, "progress": False}
    driver.run(generation, state, jax.random.split(KEY, RUNS), **options)
    rows = logs.load_progress(tmp_path)

    skill, played, window, factors = learner["skill"], [], [[] for _ in range(RUNS)], []
    for _, row in rows.groupby("step"):
        after = {name: row[name].to_numpy() for name in ("skill", *hyper)}
        played.append(skill)
        for run in np.flatnonzero(active):
            window[run].append(skill[run])
        ranked = sorted(np.flatnonzero(active), key=lambda run: np.mean(window[run]))
        skill = skill + hyper["lr"]
        for run in range(RUNS):
            loses = run in ranked[:2]
            sources = ranked[-2:] if loses else [run]
            source = min(sources, key=lambda i, run=run: abs(skill[i] - after["skill"][run]))
            assert after["skill"][run] == pytest.approx(skill[source], abs=1e-5)
            ratios = tuple(round(float(after[x][run] / hyper[x][source]), 3) for x in hyper)
            assert set(ratios) <= ({0.8, 1.2} if loses else {1})
            if loses:
                window[run] = []
                factors.append(ratios)
        skill, hyper = after["skill"], {name: after[name] for name in hyper}
    assert len(played) == 6 and len(set(factors)) == 4
    episodes = [x["r"].to_numpy() for x in logs.load_runs(tmp_path).values() if len(x)]
    np.testing.assert_allclose(episodes, np.transpose(played)[active], atol=1e-5)


def test_a_learner_with_nan_is_replaced_and_never_copied(generation):
    state = population(RUNS)
    order = np.argsort(state[0]["skill"])
    state[0]["weight"][order[-1]] = np.nan
    after = generation(state, jax.random.split(KEY, RUNS))[1]
    assert np.isfinite(after["weight"]).all()
    assert set(np.flatnonzero(after["origin"] != np.arange(RUNS))) == {order[0], order[-1]}


def observe(player):
    return player, {"player": player}


def move(key, player, action):
    """A game ends at random, and then player 0 wins, loses or draws."""
    end_key, result_key = jax.random.split(key)
    ends = jax.random.bernoulli(end_key, 0.3)
    result = jnp.where(ends, jax.random.choice(result_key, jnp.array([-2.0, 0, 2, 2])), 0)
    return *observe(1 - player), jnp.stack([result, -result]), ends, None


def test_a_league_draws_by_win_counts_and_keeps_the_opponent_for_an_episode():
    def network(weights, obs):  # Each agent has one action of its own.
        return 1e3 * jax.nn.one_hot(weights["action"], 5)

    names = "league_policy", "count_games", "enrol"
    policy, count_games, enrol = (recipe("populations.md", x, network=network) for x in names)
    pool, counts = {"action": jnp.zeros(4, jnp.int32)}, jnp.zeros((2, 4))
    for place in range(3):
        pool, counts = jax.jit(enrol)(pool, counts, {"action": place}, place)
    assert counts.tolist() == [[1, 1, 1, 0]] * 2
    counts = np.float32([[3, 1, 1, 0], [1, 1, 3, 0]])

    env = envs.from_functions(
        lambda key: observe(jax.random.randint(key, (), 0, 2)), move, max_steps=4
    )
    col, parts = collector.init(env, KEY, num_envs=4096, carry=jnp.int32(-1)), []
    for key in jax.random.split(KEY):
        params = {"action": 4}, pool, counts
        col, steps = collector.collect(col, env, policy, params, key, num_steps=15)
        parts.append(steps)
    s = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    assert s.terminated.any() and (s.truncated & ~s.terminated).any()

    opponent, done = s.extras["opponent"], s.terminated | s.truncated
    np.testing.assert_array_equal(s.action, np.where(s.obs["player"] == 0, 4, opponent))
    assert (opponent[1:] == opponent[:-1])[~done[:-1]].all()
    chances = np.array([1, 4, 9, 0]) / 14  # the squares of 1/4, 1/2 and 3/4
    before, after = opponent[:-1][done[:-1]], opponent[1:][done[:-1]]
    pairs = np.bincount(4 * before + after, minlength=16).reshape(4, 4) / len(after)
    np.testing.assert_allclose(pairs, np.outer(chances, chances), atol=0.01)
    assert opponent.max() == 2

    expected = counts.copy()
    for t, n in np.argwhere(done):
        result = s.reward[t, n, 0]
        expected[:, opponent[t, n]] += (0.5, 0.5) if result == 0 else (result > 0, result < 0)
    np.testing.assert_array_equal(jax.jit(count_games)(counts, s), expected)
