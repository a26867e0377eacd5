"""What users compile: JAX's own flags and device, an outer `jit`, and numbers that are not whole.

The other tests turn off the optimizations that fuse and round differently.
"""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers.purerl import FlattenObservationWrapper
from scipy.stats import chisquare

import jaxroll
from jaxroll import (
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
from jaxroll._core import platforms
from tests.default_compiler import oracles
from tests.support import assert_trees_close, at

pytestmark = pytest.mark.default_compiler
KEY, GAMMA, LAM = jax.random.key(0), 0.97, 0.83
T, N, LIMIT = 60, 8, 13
PENDULUM = envs.make("Pendulum-v1")


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


def value_of(obs):
    return 1.7 * obs[..., 0] - 0.3 * obs[..., 1]


def _observe(x):
    return jnp.stack([jnp.sin(1.3 * x + 0.2), 0.7 * x * x + 0.1])


def _reset(key):
    x = jax.random.uniform(key, (), jnp.float32, -0.3, 0.3)
    return x, _observe(x)


def _step(key, x, action):
    x = 0.9 * x + 0.6 * action
    return x, _observe(x), 0.37 - x * x, jnp.abs(x) > 0.9, None


DRIFT = envs.from_functions(_reset, _step, max_steps=LIMIT, action_space=envs.Box(-1.0, 1.0, ()))


def collect(col, env, key, num_steps, **options):
    policy = collector.random_policy(env)
    return collector.collect(col, env, policy, None, key, num_steps=num_steps, **options)


def in_chunks(store, empty, chunk=12):
    """Collects and stores in one compiled loop. Returns the state, and the steps on the host."""

    @jax.jit
    def program(key):
        def update(carry, key):
            col, steps = collect(carry[0], DRIFT, key, chunk)
            return (col, store(carry[1], steps)), steps

        first = collector.init(DRIFT, key, num_envs=N), empty()
        (_, state), steps = jax.lax.scan(update, first, jax.random.split(key, T // chunk))
        return state, jax.tree.map(lambda x: x.reshape(T, *x.shape[2:]), steps)

    state, steps = program(KEY)
    jaxroll.check(state)
    return state, jax.device_get(steps).replace(step_id=None)


@pytest.fixture(scope="module")
def steps():
    steps = in_chunks(lambda *_: None, lambda: None)[1]
    assert steps.terminated.sum() > 10 and (steps.truncated & ~steps.terminated).sum() > 5
    return steps


@pytest.fixture(scope="module")
def example():
    return collector.example(DRIFT, collector.random_policy(DRIFT), None)


def assert_chained(steps):
    going_on = ~np.asarray(steps.done)[:-1]
    for obs, next_obs in zip(*map(jax.tree.leaves, (steps.obs, steps.next_obs)), strict=True):
        np.testing.assert_array_equal(np.asarray(next_obs)[:-1][going_on], obs[1:][going_on])


TRANSFORMED = envs.stack_frames(envs.map_obs(envs.repeat_action(PENDULUM, 2), jnp.tanh), 2)
LARGE = envs.map_obs(PENDULUM, lambda obs: jnp.outer(obs, jnp.linspace(0.1, 1.3, 16)) + 0.7)


@pytest.mark.parametrize(
    ("env", "num_envs", "side"),
    [
        (PENDULUM, 8, None),
        (PENDULUM, 64, None),
        (PENDULUM, 8, "cuda"),
        (PENDULUM, 8, "tpu"),
        (TRANSFORMED, 8, None),
        (LARGE, 8, None),
        (LARGE, 8, "cuda"),
        (envs.make("Acrobot-v1"), 8, None),
        (envs.make("Breakout-MinAtar"), 8, None),
        (
            envs.from_gymnax(FlattenObservationWrapper(gymnax.make("Pendulum-v1")[0])),
            8,
            None,
        ),
    ],
)
def test_next_obs_is_the_following_obs_bit_for_bit(env, num_envs, side):
    with platforms.forced(side):
        col = collector.init(env, KEY, num_envs=num_envs)
        assert_chained(jax.jit(lambda col, key: collect(col, env, key, 220)[1])(col, KEY))


@pytest.mark.parametrize("num_steps", [1, 2, 10])
@pytest.mark.parametrize("side", [None, "cuda"])
def test_and_from_one_call_to_the_next_under_scan_and_vmap(num_steps, side):
    def run(key):
        col, keys = collector.init(PENDULUM, key, num_envs=8), jax.random.split(key, 100)
        _, steps = jax.lax.scan(lambda col, key: collect(col, PENDULUM, key, num_steps), col, keys)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), steps)

    with platforms.forced(side):
        assert_chained(jax.jit(run)(KEY))
        assert_chained(jax.jit(jax.vmap(run, out_axes=1))(jax.random.split(KEY, 2)))


def test_a_tracked_buffer_keeps_pendulum_s_episodes_whole():
    @jax.jit
    def program(key):
        _, steps = collect(collector.init(PENDULUM, key, num_envs=8), PENDULUM, key, 200)
        buf = replay.init(at(steps, 0, 0), capacity=1600, num_envs=8, track_episodes=True)
        return replay.sample_episodes(replay.extend(buf, steps), key, 32, max_steps=200)

    assert program(KEY).valid.all()


def test_the_collector_follows_the_environment(steps):
    x = np.float64(np.arcsin(steps.obs[0, :, 0]) - 0.2) / 1.3
    time = np.zeros(N, int)
    for t in range(T):
        x, time = 0.9 * x + 0.6 * steps.action[t], time + 1
        close(steps.reward[t], 0.37 - x * x)
        close(steps.next_obs[t, :, 0], np.sin(1.3 * x + 0.2))
        np.testing.assert_array_equal(steps.terminated[t], np.abs(x) > 0.9)
        np.testing.assert_array_equal(steps.truncated[t], time == LIMIT)
        done, start = steps.done[t], (np.arcsin(steps.obs[(t + 1) % T, :, 0]) - 0.2) / 1.3
        x, time = np.where(done, start, x), np.where(done, 0, time)


def test_whole_episodes_and_evaluation_agree_with_their_steps():
    @jax.jit
    def program(key):
        args = DRIFT, collector.random_policy(DRIFT), None, key
        batch = collector.collect_episodes(*args, num_episodes=N, max_steps=LIMIT)
        return episodes.to_steps(batch), collector.evaluate(*args, num_episodes=N)

    (steps, mask), records = jax.device_get(program(KEY))
    close(records.episode_return, np.float64(steps.reward).sum(0))
    np.testing.assert_array_equal(records.length, mask.sum(0))
    np.testing.assert_array_equal(steps.done.argmax(0) + 1, records.length)
    close(steps.next_obs[mask][:, 1], 0.7 * (0.37 - steps.reward[mask]) + 0.1)


@pytest.mark.usefixtures("both_sides")
def test_estimators(steps):
    value, next_value = value_of(steps.obs), value_of(steps.next_obs)
    log_ratio = 0.8 * steps.action

    @jax.jit
    def program(steps, value, next_value, log_ratio):
        flags, r = (steps.terminated, steps.truncated), steps.reward
        options = {"gamma": GAMMA, "lam": LAM}
        return {
            "gae": returns.gae(r, value, next_value, *flags, **options),
            "lambda": returns.lambda_returns(r, next_value, *flags, **options),
            "discounted": returns.discounted(r, next_value, *flags, gamma=GAMMA),
            "n_step": returns.n_step(r, next_value, *flags, gamma=GAMMA, n=5),
            "vtrace": returns.vtrace(r, value, next_value, *flags, log_ratio, **options)[0],
            "retrace": returns.retrace(r, value, next_value, *flags, log_ratio, **options),
        }

    got = program(steps, value, next_value, log_ratio)
    target, rho = oracles.td_target(steps, next_value, GAMMA), np.minimum(np.exp(log_ratio), 1)

    def corrected(weight, baseline):
        def step(t, n, later):
            trace = 0 if later is None else weight(t, n) * (later - baseline(t, n))
            return target[t, n] + GAMMA * trace

        return oracles.backwards(steps, step)

    def vtrace_error(t, n, later):
        return rho[t, n] * (target[t, n] - value[t, n] + GAMMA * LAM * (later or 0))

    def n_step(t, n, later):
        reward, discount, last = oracles.n_step(steps, t, n, 5, GAMMA)
        return reward + discount * next_value[last, n]

    close(got["gae"], oracles.gae(steps, value, next_value, GAMMA, LAM))
    close(got["lambda"], corrected(lambda t, n: LAM, lambda t, n: next_value[t, n]))
    close(got["discounted"], corrected(lambda t, n: 1, lambda t, n: next_value[t, n]))
    close(got["retrace"], corrected(lambda t, n: LAM * rho[t + 1, n], lambda t, n: value[t + 1, n]))
    close(got["vtrace"], value + oracles.backwards(steps, vtrace_error))
    close(got["n_step"], oracles.backwards(steps, n_step))


def test_a_rollout_s_targets_and_minibatches(example):
    buf, steps = in_chunks(rollout.extend, lambda: rollout.init(example, num_steps=T, num_envs=N))

    @jax.jit
    def program(buf):
        value = value_of(buf.steps.obs)
        buf = rollout.finish(buf, value, lambda s: value_of(s.next_obs), gamma=GAMMA, lam=LAM)
        return rollout.scan(buf, KEY, lambda _, batch: (None, batch), None, num_minibatches=4)[1]

    batches = program(buf)
    advantage = oracles.gae(steps, value_of(steps.obs), value_of(steps.next_obs), GAMMA, LAM)
    got, wanted = (
        np.argsort(np.ravel(x), kind="stable") for x in (batches.steps.action, steps.action)
    )
    np.testing.assert_array_equal(batches.steps.action.ravel()[got], steps.action.ravel()[wanted])
    close(batches.advantage.ravel()[got], advantage.ravel()[wanted])


@pytest.mark.usefixtures("both_sides")
def test_a_monitor_a_normalizer_a_scaler_and_statistics(example):
    def empty():
        return (
            monitor.init(num_envs=N),
            normalizer.init(example.obs),
            reward_scaler.init(num_envs=N),
        )

    def store(state, steps):
        scaler, _ = reward_scaler.apply(state[2], steps, gamma=GAMMA)
        return monitor.extend(state[0], steps), normalizer.update(state[1], steps.obs), scaler

    (mon, norm, scaler), steps = in_chunks(store, empty)
    finished = oracles.episodes(steps)
    totals = np.array([steps.reward[first : t + 1, n].sum(dtype=float) for t, n, first in finished])
    records, summary = jax.jit(lambda mon: (monitor.recent(mon), monitor.summary(mon)))(mon)
    close(records.episode_return[records.valid], totals)
    env = np.array([n for _, n, _ in finished])
    close(summary["return_mean"], np.mean([totals[env == n][-13:].mean() for n in range(N)]))

    obs = np.float64(steps.obs)
    close(jax.jit(normalizer.apply)(norm, steps.obs), (obs - obs.mean((0, 1))) / obs.std((0, 1)))
    close(scaler.scale, oracles.running_returns(steps, GAMMA).std())
    kept = np.float64(steps.reward[~steps.terminated])
    standard = jax.jit(stats.standardize)(steps.reward, ~steps.terminated)
    close(standard[~steps.terminated], (kept - kept.mean()) / kept.std())


def test_a_queue_and_a_batch_of_episodes(example):
    def empty():
        batch = episodes.init(example, max_steps=LIMIT, num_envs=N)
        return fifo.init(example, capacity=T * N, num_envs=N), batch

    def store(state, steps):
        return fifo.push(state[0], steps), episodes.add(state[1], at(steps, 0))

    (q, batch), steps = in_chunks(store, empty, chunk=1)
    taken = jax.jit(lambda q: fifo.pop(q, length=T)[1])(q)
    assert_trees_close(taken.data.replace(step_id=None), steps)
    for n, episode in enumerate(episodes.unpad(batch)):
        assert_trees_close(episode, at(steps, oracles.window(steps, 0, n, LIMIT), n))


@pytest.mark.parametrize(
    ("options", "chunk"),
    [
        ({}, 1),
        ({"priority_exponent": 0.7}, 12),
        ({"compact": True}, 1),
        ({"compact": True, "priority_exponent": 0.7}, 12),
        ({"sequence_length": 4}, 12),
    ],
    ids=str,
)
def test_every_sampler_of_a_buffer(example, options, chunk):
    def empty():
        return replay.init(example, capacity=40 * N, num_envs=N, track_episodes=True, **options)

    def store(buf, steps):
        priority = steps.reward if "priority_exponent" in options else None
        return replay.extend(buf, steps, priority=priority)

    @jax.jit
    def program(buf):
        single = replay.sample(buf, KEY, 20_000, beta=0.4)
        return {
            "single": single,
            "epoch": replay.sample_epoch(buf, KEY, 0, batch_size=buf.capacity),
            "n_step": replay.sample_n_step(buf, KEY, 200, n=4, gamma=GAMMA),
            "sequences": replay.sample_sequences(buf, KEY, 200, length=4),
            "within": replay.sample_sequences(buf, KEY, 200, length=4, within_episode=True),
            "episodes": replay.sample_episodes(buf, KEY, 200, max_steps=LIMIT),
            "goals": replay.sample_goals(buf, KEY, single.index[:200]),
        }

    buf, steps = in_chunks(store, empty, chunk)
    drawn = jax.device_get(program(buf))
    held = np.arange(T * N - int(buf.size), T * N)
    assert len(held) > 10 * N

    for name in ("single", "goals"):
        assert_trees_close(drawn[name].data, at(steps, *np.divmod(drawn[name].index, N)))
    assert sorted(drawn["epoch"].index[drawn["epoch"].valid]) == held.tolist()
    starts = held[: len(held) - N * (options.get("sequence_length", 1) - 1)]
    mass = np.abs(np.float64(steps.reward.ravel())) ** options.get("priority_exponent", 0)
    chance, single = mass / mass[starts].sum(), drawn["single"]
    counts = np.bincount(single.index, minlength=T * N)[starts]
    assert counts.sum() == 20_000 and chisquare(counts, 20_000 * chance[starts]).pvalue > 1e-4
    np.testing.assert_allclose(single.probability, chance[single.index], 1e-4)
    weight = chance[single.index] ** -0.4
    np.testing.assert_allclose(single.weight, weight / weight.max(), 1e-4)

    windows = drawn["n_step"]
    for i, (t, n) in enumerate(zip(*np.divmod(windows.index, N), strict=True)):
        reward, discount, last = oracles.n_step(steps, t, n, 4, GAMMA)
        close((windows.data.reward[i], windows.discount[i]), (reward, discount))
        np.testing.assert_array_equal(windows.data.next_obs[i], steps.next_obs[last, n])
    for start, goal in zip(single.index[:200], drawn["goals"].index, strict=True):
        assert goal % N == start % N and goal // N in oracles.window(steps, *divmod(start, N), T)

    assert drawn["sequences"].valid.all()
    whole = {(n, first, t) for t, n, first in oracles.episodes(steps)}
    for name in ("sequences", "within", "episodes"):
        batch = drawn[name]
        time, env = np.divmod(batch.step_index[batch.valid], N)
        assert_trees_close(at(batch.data.replace(step_id=None), batch.valid), at(steps, time, env))
        for index, valid in zip(batch.step_index.T, batch.valid.T, strict=True):
            (t, n), length = divmod(index[0], N), valid.sum()
            assert (index[:length] // N).tolist() == list(range(t, t + length))
            assert name == "sequences" or length == len(oracles.window(steps, t, n, len(valid)))
            assert name != "episodes" or (n, t, t + length - 1) in whole
