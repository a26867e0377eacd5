import chex
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxroll import collector, envs, episodes, monitor
from tests.support import assert_trees_close, at, stop_with_chance, walk

KEY = jax.random.key(0)


def test_each_episode_replays_alone_in_the_raw_environment():
    env = envs.make("CartPole-v1", max_steps_in_episode=20)
    policy = collector.random_policy(env)
    batch = collector.collect_episodes(env, policy, None, KEY, num_episodes=12, max_steps=30)
    assert batch.complete.all() and batch.truncated.any() and batch.terminated.any()
    raw, _ = gymnax.make("CartPole-v1")
    with jax.numpy_dtype_promotion("standard"):
        _, blank = raw.reset(KEY, env.params)
        for episode in episodes.unpad(batch):
            start = zip(("x", "x_dot", "theta", "theta_dot"), episode.obs[0], strict=True)
            state = blank.replace(**dict(start))
            for t, action in enumerate(episode.action):
                _, state, *outcome, info = raw.step(KEY, state, action, env.params)
                step = at(episode, t)
                assert outcome == [step.reward, step.terminated, step.truncated]
                np.testing.assert_allclose(info["final_observation"], step.next_obs, atol=1e-4)


def test_collection_stops_when_every_episode_has_ended():
    calls = []

    def policy(chance, obs, key):
        jax.debug.callback(lambda _: calls.append(1), obs)
        return stop_with_chance(chance, obs, key)

    collector.collect_episodes(walk(), policy, 0.0, KEY, num_episodes=4, max_steps=100)
    jax.effects_barrier()
    assert len(calls) == 3


@pytest.mark.parametrize("num_envs", [None, 7, 5000])
def test_evaluation_is_unbiased_for_any_number_of_environments(num_envs):
    records = collector.evaluate(
        walk(200), stop_with_chance, 0.1, KEY, num_episodes=2000, num_envs=num_envs
    )
    length = np.asarray(records.length)
    assert records.valid.sum() == records.complete.sum() == len(length) == 2000
    assert length.mean() == pytest.approx(10, abs=4 * np.sqrt(90 / 2000))
    np.testing.assert_array_equal(records.episode_return, length * (length + 1) / 2)
    np.testing.assert_array_equal(records.info["time"], length)
    np.testing.assert_array_equal(np.asarray(records.step), length.cumsum())


def costly_step(key, time, action):
    x = jax.random.normal(key, (2,), jnp.float32) - 2
    values = {"x": x, "flag": x[0] > -2, "narrow": jnp.int8(100)}
    info = dict.fromkeys(["sum", "max", "last"], values)
    return time + 1, time, 1.0, x[1] > -1.3, info


def test_evaluation_reduces_info_as_a_monitor_and_numpy_do():
    env = envs.from_functions(lambda key: (0, 0), costly_step, max_steps=4)
    reduce, arguments = {"sum": "sum", "max": "max"}, (env, stop_with_chance, 0.0, KEY)
    records = collector.evaluate(*arguments, num_episodes=11, num_envs=4, reduce=reduce)
    records = jax.device_get(records)
    assert records.truncated.any() and 1 in records.length
    batch = collector.collect_episodes(*arguments, num_episodes=11, max_steps=4)
    for i, episode in enumerate(episodes.unpad(batch)):
        own = episode.info["last"]
        expected = {f: {name: getattr(x, f)(0) for name, x in own.items()} for f in reduce}
        assert_trees_close(at(records.info, i), expected | {"last": at(own, -1)}, 1e-6)
    example = collector.example(*arguments[:3])
    kept = jax.eval_shape(lambda: monitor.recent(monitor.init(example=example, reduce=reduce)))
    chex.assert_trees_all_equal_dtypes(records.info, kept.info)


def test_an_integer_sum_that_overflows_makes_the_return_nan():
    def step(key, time, action):
        return time + 1, time, 1.0, time == 2, action

    def policy(params, obs, key):
        return params, None

    env, costs = envs.from_functions(lambda key: (0, 0), step, max_steps=9), np.int32([1, -1, 0])
    records = collector.evaluate(env, policy, costs * 10**9, KEY, num_episodes=3, reduce="sum")
    np.testing.assert_array_equal(records.episode_return, [np.nan, np.nan, 3])


@pytest.mark.parametrize(
    ("reduce", "message"),
    [
        ({"tim": "sum"}, "Did you mean 'time'"),
        (["time"], "reduce must be"),
        ({"time": None}, "got None"),
    ],
)
def test_a_bad_reduce_is_named(reduce, message):
    with pytest.raises(ValueError, match=message):
        collector.evaluate(walk(), stop_with_chance, 0.1, KEY, num_episodes=2, reduce=reduce)


def count_up(limit, obs, key, carry):
    return (carry + 1 >= limit).astype(jnp.int32), None, carry + 1


def test_populations_of_recurrent_policies_and_episodes_cut_off():
    def both(limit):
        options = {"num_episodes": 3, "max_steps": 4, "carry": 0}
        return (
            collector.evaluate(walk(9), count_up, limit, KEY, num_envs=2, **options),
            collector.collect_episodes(walk(9), count_up, limit, KEY, **options),
        )

    records, batch = jax.device_get(jax.vmap(both)(jnp.array([2, 4, 5])))
    for result in (records, batch):
        assert result.length.tolist() == [[2] * 3, [4] * 3, [4] * 3]
        assert result.complete.tolist() == [[True] * 3, [True] * 3, [False] * 3]
        assert result.episode_return[:, 0].tolist() == [3, 10, 10]
    assert records.truncated[:, 0].tolist() == [False, False, True]


def test_a_deterministic_policy_scores_the_same_at_any_batch_size():
    env = envs.make("CartPole-v1")
    policy = lambda _, obs, key: ((obs[:, 2] > 0).astype(int), None)  # noqa: E731
    lengths = [
        collector.evaluate(env, policy, None, KEY, num_episodes=5, num_envs=n).length
        for n in (2, 5)
    ]
    assert_trees_close(*lengths)


def test_max_steps_defaults_to_each_environment_s_limit():
    env = envs.per_env(envs.make("Pendulum-v1"), max_steps_in_episode=[3, 300])
    records = collector.evaluate(env, collector.random_policy(env), None, KEY, num_episodes=3)
    assert records.length.tolist() == [3, 300, 3]
    assert records.complete.all() and records.truncated.all()
    with pytest.raises(ValueError, match="needs max_steps"):
        collector.evaluate(walk(None), stop_with_chance, 0.1, KEY, num_episodes=1)


def test_a_policy_may_need_its_own_batch_size():
    def policy(sides, obs, key):
        return jnp.where(sides > obs[:, 0], 1, 0), None

    env, sides = envs.make("CartPole-v1"), jnp.array([-9.0, 9.0, 9.0])
    batch = collector.collect_episodes(env, policy, sides, KEY, num_episodes=3, max_steps=2)
    assert batch.action.tolist() == [[0, 1, 1]] * 2
    assert collector.evaluate(env, policy, sides, KEY, num_episodes=5, num_envs=3).complete.all()
    assert collector.example(env, policy, sides, num_envs=3).action.shape == ()


class Pusher(nnx.Module):
    def __init__(self):
        self.side = nnx.Param(jnp.int32(0))

    def __call__(self, params, obs, key):
        return jnp.full(len(obs), self.side[...]), None


@pytest.mark.parametrize("method", [False, True])
def test_a_module_as_the_policy_acts_with_its_current_weights(method):
    env, module = envs.make("CartPole-v1"), Pusher()
    for side in (0, 1):
        module.side[...] = jnp.int32(side)
        policy = module.__call__ if method else module
        batch = collector.collect_episodes(env, policy, None, KEY, num_episodes=2, max_steps=1)
        assert batch.action.tolist() == [[side, side]]
