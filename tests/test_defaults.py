"""The shortest call gives the right value, a refusal that names the cause, or a fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxroll
from jaxroll import (
    FaultError,
    Transition,
    collector,
    envs,
    episodes,
    fifo,
    monitor,
    normalizer,
    replay,
    returns,
    reward_scaler,
    rollout,
    stats,
)
from tests.support import at, random_steps, walk

KEY, STEPS = jax.random.key(0), random_steps(0, (6, 4))
ONE = at(STEPS, 0, 0)


def rewarded(reward, done):
    return Transition(None, None, np.float32(reward), done, done & False, None)


@pytest.mark.parametrize("way", [jax.jit, lambda function: function], ids=["jit", "eager"])
class TestBootstrap:
    def finish(self, way, bootstrap):
        def targets(steps):
            buf, value = rollout.from_steps(steps), steps.extras["value"]
            return rollout.finish(buf, value, bootstrap, gamma=0.9, lam=0.8).target

        extras = {"value": STEPS.obs[..., 0], "next_value": STEPS.next_obs[..., 0]}
        return way(targets)(STEPS.replace(extras=extras, info={"state": STEPS.next_obs}))

    @pytest.mark.parametrize(
        "bootstrap",
        [
            lambda s: s.obs[:, 0],
            lambda s: jnp.ones(4),
            lambda s: s.reward,
            lambda s: s.obs[:, 0] + s.extras["next_value"],
            lambda s: s.extras["value"],
        ],
    )
    def test_one_that_reads_nothing_of_the_successor_is_refused(self, way, bootstrap):
        with pytest.raises(ValueError, match=r"must return V\(next_obs\)"):
            self.finish(way, bootstrap)

    def test_the_successor_may_come_from_extras_or_info(self, way):
        wanted = self.finish(way, lambda s: s.next_obs[:, 0])
        for bootstrap in (lambda s: s.extras["next_value"], lambda s: s.info["state"][:, 0]):
            np.testing.assert_array_equal(self.finish(way, bootstrap), wanted)


class TestNormalizer:
    def test_bools_and_parts_left_out_pass_unchanged(self):
        x = {"board": np.float32([1, 3]), "legal": np.array([True, False]), "id": (np.arange(2),)}
        state = normalizer.update(normalizer.init({"board": 0.0, "legal": True, "id": None}), x)
        normalized = normalizer.apply(state, x)
        assert normalized["board"].tolist() == [-1, 1]
        for result in (normalized, normalizer.invert(state, normalized)):
            assert result["legal"].dtype == bool and result["legal"].tolist() == [True, False]
            assert result["id"][0].tolist() == [0, 1]

    def test_what_has_hardly_varied_stays_within_ten(self):
        state = normalizer.update(normalizer.init(0.0), np.float32([0.999, 1.001]))
        assert normalizer.apply(state, np.float32([0, 2])).tolist() == [-10, 10]
        assert float(normalizer.apply(state, 2.0, clip=None)) == pytest.approx(995, 0.01)


def test_a_scaler_s_first_sparse_rewards_stay_within_ten_and_keep_their_ratio():
    reward, done = np.zeros((32, 1024)), np.zeros((32, 1024), bool)
    reward[-1, :2] = 3, -1
    scaler, steps = reward_scaler.apply(
        reward_scaler.init(num_envs=1024), rewarded(reward, done), gamma=0.99
    )
    assert float(steps.reward.max()) <= 10
    np.testing.assert_allclose(steps.reward[-1, :2], [10, -10 / 3], 1e-6)
    _, later = reward_scaler.apply(scaler, rewarded(reward / 2, done), gamma=0.99)
    assert float(later.reward.max()) == pytest.approx(5)


class TestSummary:
    def test_environments_that_end_together_all_count(self):
        reward = np.linspace(-2000, -500, 1024)
        mon = monitor.add(monitor.init(num_envs=1024, capacity=64), rewarded(reward, reward < 0))
        summary = monitor.summary(mon)
        assert float(summary["return_mean"]) == pytest.approx(-1250)
        assert (float(summary["return_min"]), float(summary["return_max"])) == (-2000, -500)

    @pytest.mark.parametrize("num_envs", [64, 1024])
    def test_quick_successes_among_waves_of_timeouts(self, num_envs):
        def reset(key):
            return (jax.random.uniform(key) < 0.1, 0), 0.0

        def step(key, state, action):
            wins = state[0] & (state[1] == 4)
            return (state[0], state[1] + 1), 0.0, jnp.float32(wins), wins, None

        env = envs.from_functions(reset, step, max_steps=50, action_space=envs.Discrete(2))

        def update(state, key):
            col, steps = collector.collect(
                state[0], env, collector.random_policy(env), None, key, num_steps=5
            )
            mon = monitor.extend(state[1], steps)
            return (col, mon), monitor.summary(mon)["return_mean"]

        @jax.jit
        def run(key):
            state = collector.init(env, key, num_envs=num_envs), monitor.init(num_envs=num_envs)
            return jax.lax.scan(update, state, jax.random.split(key, 60))[1]

        means = np.asarray(run(KEY))[9:]
        assert np.abs(means - 0.1).max() < 4 * 0.3 / np.sqrt(num_envs)
        assert float(means.mean()) == pytest.approx(0.1, abs=0.03)

    @settings(max_examples=12)
    @given(st.integers(0, 99), st.sampled_from([(1, 1024), (3, 7), (5, 4)]))
    def test_like_a_python_model(self, seed, sizes):
        num_envs, capacity = sizes
        steps = random_steps(seed, (24, num_envs), end_rate=0.1)
        mon = monitor.init(num_envs=num_envs, capacity=capacity)
        for t in (0, 8, 16):
            mon = monitor.extend(mon, at(steps, slice(t, t + 8)))
        means = []
        for reward, done in zip(steps.reward.T, np.asarray(steps.done).T, strict=True):
            finished = np.split(reward, np.flatnonzero(done) + 1)[:-1]
            latest = finished[-int(np.ceil(min(capacity, 100) / num_envs)) :]
            means += [np.mean([(x.sum(), len(x)) for x in latest], 0)] if latest else []
        summary = monitor.summary(mon)
        got = summary["return_mean"], summary["length_mean"]
        np.testing.assert_allclose(got, np.mean(means, 0) if means else np.nan, atol=1e-5)

    def test_a_mean_over_rows_with_no_episode_is_nan(self):
        mon = monitor.add(monitor.init(num_envs=4, per_env=2), rewarded([10] * 4, np.ones(4, bool)))
        for records in (monitor.recent(mon), monitor.per_env(mon), monitor.drain(mon)[1]):
            assert np.isnan(records.episode_return.mean())
            assert float(records.episode_return[records.valid].mean()) == 10

    def test_a_team_s_return_is_the_one_in_its_log(self, tmp_path):
        steps = rewarded([[[1, 2, 6]], [[4, 2, 2]]], np.ones((2, 1), bool))
        mon = monitor.extend(monitor.init(num_envs=1, example=at(steps, 0, 0)), steps)
        with jaxroll.logs.MonitorWriter(tmp_path) as writer:
            writer.write(monitor.recent(mon))
        logged, summary = jaxroll.logs.load_results(tmp_path)["r"], monitor.summary(mon)
        got = [float(summary[f"return_{name}"]) for name in ("mean", "best", "last")]
        assert got == [logged.mean(), logged.max(), logged.iloc[-1]] == [8.5, 9, 8]
        assert summary["return_mean_by_agent"].tolist() == [2.5, 2, 4]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "store",
    [
        lambda x: monitor.extend(monitor.init(num_envs=4), x),
        lambda x: replay.extend(replay.init(ONE, capacity=99, num_envs=4), x),
        lambda x: replay.add(replay.init(ONE, capacity=99), at(x, 0, 1)),
        lambda x: replay.overwrite(buffer(), STEPS.action, {"reward": x.reward}),
        lambda x: fifo.push(fifo.init(ONE, capacity=99, num_envs=4), x),
        lambda x: rollout.from_steps(x),
        lambda x: rollout.add(rollout.init(ONE, num_steps=2), at(x, 0, 1)),
        lambda x: episodes.add(episodes.init(ONE, max_steps=2, num_envs=4), at(x, 0)),
    ],
)
def test_a_reward_that_is_not_finite_is_a_fault(store, value):
    jaxroll.check(store(STEPS))
    with pytest.raises(FaultError, match="1 or more rewards were NaN or inf"):
        jaxroll.check(store(STEPS.replace(reward=np.where(STEPS.action == 1, value, STEPS.reward))))


def test_but_not_under_a_mask():
    steps, mask = STEPS.replace(reward=STEPS.reward * np.nan), np.zeros((6, 4), bool)
    buf = replay.extend(replay.init(ONE, capacity=99, num_envs=4), steps, mask=mask[:, 0])
    mon = monitor.extend(monitor.init(num_envs=4), steps, mask=mask)
    jaxroll.check((buf, mon, rollout.from_steps(steps, mask=mask)))


def test_an_action_outside_a_discrete_space_is_a_fault():
    env = envs.make("CartPole-v1")

    def policy(first, obs, key):
        return jnp.array([first, 1]), None

    def run(first):
        col = collector.init(env, KEY, num_envs=2)
        return (
            collector.collect(col, env, policy, first, KEY, num_steps=1)[0],
            collector.collect_episodes(env, policy, first, KEY, num_episodes=2, max_steps=1),
            envs.step(envs.reset(env, KEY), env, first, KEY)[0],
        )

    jaxroll.check(run(0))
    for action in (7, 2, -1):
        for state in run(action):
            with pytest.raises(FaultError, match="1 actions were outside their Discrete space"):
                jaxroll.check(state)
        records = collector.evaluate(env, policy, action, KEY, num_episodes=2)
        assert np.isnan(records.episode_return).tolist() == [True, False]


@pytest.mark.parametrize(("n", "dtype"), [(256, np.uint8), (128, np.int8), (300, np.uint8)])
def test_a_narrow_action_within_a_wide_space_is_no_fault(n, dtype):
    env = envs.map_action(walk(), lambda action: action * 0, action_space=envs.Discrete(n))
    state, step = envs.step(envs.reset(env, KEY), env, dtype(100), KEY)
    jaxroll.check(state)
    assert step.action.dtype == dtype


def gae(**options):
    flags, options = (STEPS.terminated, STEPS.truncated), {"gamma": 0.9, "lam": 0.9} | options
    return returns.gae(STEPS.reward, STEPS.reward, STEPS.reward, *flags, **options)


def buffer(**options):
    return replay.extend(replay.init(ONE, capacity=24, num_envs=4, **options), STEPS)


def prioritized_weight(beta):
    buf = replay.update_priorities(buffer(priority_exponent=1.0), STEPS.action, STEPS.reward)
    return replay.sample(buf, KEY, 8, beta=beta).weight


def finished(gamma):
    buf = rollout.from_steps(STEPS)
    return rollout.finish(buf, STEPS.reward, lambda s: s.next_obs[:, 0], gamma=gamma, lam=1).target


def scaled(**options):
    options = {"gamma": 0.9} | options
    return reward_scaler.apply(reward_scaler.init(num_envs=4), STEPS, **options)[1].reward


@pytest.mark.parametrize(
    ("name", "call", "good", "bad"),
    [
        ("lam", lambda x: gae(lam=x), 1.0, 95.0),
        ("gamma", lambda x: gae(gamma=x), -1.0, 1.01),
        ("gamma", lambda x: gae(gamma=x * np.ones((1, 4), np.float32)), 1.0, 1.01),
        ("gamma", finished, 0.0, -2.0),
        (
            "gamma",
            lambda x: replay.sample_n_step(buffer(), KEY, 9, n=2, gamma=x).discount,
            1.0,
            2.0,
        ),
        ("beta", prioritized_weight, 0.0, -1.0),
        ("clip", lambda x: normalizer.apply(normalizer.init(0.0), 1.0, clip=x), 0.0, -1.0),
        ("clip", lambda x: scaled(clip=x), 5.0, -1.0),
        ("eps", lambda x: stats.standardize(STEPS.reward, eps=x), 0.0, -1.0),
    ],
)
def test_a_hyperparameter_out_of_range_is_refused_or_if_traced_gives_nan(name, call, good, bad):
    for given_as in (float, np.float32):
        with pytest.raises(ValueError, match=f"{name} must be .*, got {bad}"):
            call(given_as(bad))
    compiled = jax.jit(call)
    assert np.isfinite(compiled(good)).all() and np.isnan(compiled(bad)).any()


def test_a_python_number_through_one_s_own_jit_is_not_wrapped():
    with pytest.raises(TypeError, match=r"expected dtype uint8.*range cannot be checked"):
        jax.jit(replay.add)(replay.init(np.uint8(0), capacity=2), 300)


def test_a_step_in_gymnasium_s_order_is_refused():
    def step(key, x, action):
        return x + 1, jnp.float32(1), x > 3, x > 9, {}

    env = envs.from_functions(lambda key: (0.0, 0.0), step)
    with pytest.raises(TypeError, match="not Gymnasium's five values"):
        envs.step(envs.reset(env, KEY), env, 0, KEY)


def with_a_batched_carry():
    def policy(params, obs, key, carry):
        return (carry.sum(-1) > 0).astype(jnp.int32), None, carry

    col = collector.init(walk(), KEY, num_envs=4, carry=jnp.zeros((4, 8)))
    collector.collect(col, walk(), policy, None, KEY, num_steps=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (with_a_batched_carry, "carry= has a first axis of 4"),
        (
            lambda: jax.jit(lambda n: replay.sample_n_step(buffer(), KEY, 1, n=n, gamma=1))(3),
            "n is fixed at compile time",
        ),
        (lambda: jax.jit(replay.sample)(buffer(), KEY, 3), "batch_size is fixed at compile time"),
        (
            lambda: collector.init(walk(), KEY, num_envs=1, carry=0).replace(carry=1),
            "Collector.carry is read-only",
        ),
        (lambda: envs.trials(walk(), num_episodes=2**31), r"num_episodes must be below 2\*\*31"),
        (lambda: envs.repeat_action(walk(), 2**31), r"n must be below 2\*\*31"),
        (lambda: walk(max_steps=2**31), r"max_steps must be below 2\*\*31"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
