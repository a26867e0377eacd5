"""Stepping by hand, and wrapping an environment that resets itself."""

import pickle

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers.purerl import LogWrapper

import jaxroll
from jaxroll import checkpoint, collector, envs, sharding
from tests.envs.suites.test_gymnax import Shifted
from tests.envs.support import always, numpy_rules, run
from tests.support import assert_trees_close, walk

KEY = jax.random.key(0)
CARTPOLE = gymnax.make("CartPole-v1")[0]


def test_an_episode_ends_with_no_reset_and_old_states_stay_valid():
    env = walk(max_steps=2)
    first = envs.reset(env, KEY)
    second, one = envs.step(first, env, 0, KEY)
    last, two = envs.step(second, env, 0, KEY)
    assert [x.raw[0] for x in (first, second, last)] == [0, 1, 2]
    assert (one.done, two.terminated, two.truncated, two.info) == (False, False, True, {"time": 2})
    assert_trees_close((two.obs, two.next_obs), (second.obs, last.obs))
    assert envs.step(first, env, 1, KEY)[1].terminated


@pytest.mark.parametrize("wrap", [lambda env: env, LogWrapper], ids=["bare", "wrapped"])
def test_the_last_state_is_the_one_that_gymnax_reached(wrap):
    params = CARTPOLE.default_params.replace(max_steps_in_episode=1)
    env = envs.from_gymnax(wrap(CARTPOLE), params)
    first = envs.reset(env, KEY)
    last, step = envs.step(first, env, 1, KEY)
    before, after = (getattr(x.raw, "env_state", x.raw) for x in (first, last))
    with numpy_rules():
        obs, expected, *_ = jax.jit(CARTPOLE.step_env)(KEY, before, 1, params)
    assert step.truncated
    assert_trees_close((step.next_obs, last.obs, after), (obs, obs, expected), 1e-6)


def test_a_batch_has_its_own_parameters_and_is_sharded_and_saved(tmp_path):
    env = envs.per_env(envs.make("CartPole-v1"), max_steps_in_episode=[1, 2, 1, 2])

    def update(pair, key):
        state, _ = envs.step(*pair, jnp.zeros(len(pair[0].obs), jnp.int32), key)
        return (state, pair[1]), {}

    start = envs.reset(env, KEY, num_envs=4)
    state, step = envs.step(start, env, np.zeros(4, np.int32), KEY)
    assert step.truncated.tolist() == [True, False] * 2 and len(set(start.raw.x.tolist())) == 4
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",))
    pair = sharding.create(lambda key: (envs.reset(env, key, num_envs=4), env), KEY, mesh=mesh)
    assert_trees_close(
        sharding.data_parallel(update, pair, mesh=mesh)(pair, KEY)[0][0], state, 1e-6
    )
    checkpoint.save(tmp_path / "run", state)
    assert_trees_close(checkpoint.restore(tmp_path / "run", start), state)


def test_shards_of_a_batch_draw_their_own_numbers():
    env = envs.from_functions(
        lambda key: (0, 0.0), lambda key, x, action: (x, jax.random.uniform(key), 0.0, False, None)
    )

    def update(state, key):
        return envs.step(state, env, state.obs, key)[0], {}

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",))
    state = sharding.create(lambda key: envs.reset(env, key, num_envs=4), KEY, mesh=mesh)
    state, _ = sharding.data_parallel(update, state, mesh=mesh)(state, KEY)
    assert len(set(state.obs.tolist())) == 4


class OwnStep(type(CARTPOLE)):
    """Its reset cannot be left out."""

    def step(self, *args):
        return super().step(*args)


@pytest.mark.parametrize("core", [CARTPOLE, OwnStep()], ids=["gymnax's step", "its own step"])
def test_a_transform_ends_the_episodes_of_an_environment_that_resets_itself(core):
    logged = envs.from_gymnax(LogWrapper(core), info_keys=["returned_episode_lengths"])
    env = envs.time_limit(envs.per_env(logged, max_steps_in_episode=[2, 9]), 3)
    col, steps = run(pickle.loads(pickle.dumps(env)), always(1), num_envs=2, num_steps=6)
    assert steps.truncated.T.astype(int).tolist() == [[0, 1] * 3, [0, 0, 1] * 2]
    assert steps.info["returned_episode_lengths"][1::2, 0].tolist() == [2] * 3
    speed = np.round(steps.next_obs[..., 1].T / 0.195)  # each push adds that much
    assert speed.tolist() == [[1, 2] * 3, [1, 2, 3] * 2]
    jaxroll.check(col)


def test_a_forgotten_final_observation_is_still_reported():
    env = envs.repeat_action(envs.from_gymnax(Shifted(CARTPOLE)), 2)
    with pytest.raises(jaxroll.FaultError, match="6 steps had"):
        jaxroll.check(run(env, always(1), num_steps=2)[0])
    with pytest.raises(jaxroll.FaultError, match="1 steps had"):
        jaxroll.check(envs.step(envs.reset(env, KEY), env, 1, KEY)[0])


def start(env, **options):
    return envs.reset(env, KEY, **options)


def host():
    return envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: start(host()), "envs.reset: .* on the host.*Gymnasium"),
        (lambda: envs.step(start(walk()), host(), 0, KEY), "envs.step: .* on the host"),
        (lambda: envs.step(walk(), start(walk()), 0, KEY), "envs.reset makes one"),
        (lambda: envs.step(start(walk()), walk(), KEY, 0), "order of the arguments"),
        (lambda: envs.step(start(walk()), walk(), 0.5, KEY), "action: expected dtype int32"),
        (lambda: envs.step(start(walk()), walk(None), 0, KEY), "custom in TimeLimit, but env is"),
        (lambda: envs.step(start(walk(), num_envs=2), walk(), 0, KEY), r"leading axes \(2,\)"),
        (lambda: start(envs.per_env(envs.make("CartPole-v1"), tau=[1.0] * 3)), "num_envs=3"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)


def test_shards_that_share_a_key_start_apart():
    def starts(key):
        return envs.reset(walk(), key, num_envs=2, axis_name="env").obs

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",))
    obs = jax.shard_map(starts, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("env"))(KEY)
    assert len(set(np.asarray(obs)[:, 1].tolist())) == 4


def test_a_trial_ends_when_its_number_of_episodes_is_lowered_past_it():
    long, short = (envs.trials(walk(max_steps=1), num_episodes=n) for n in (4, 2))
    state = envs.reset(long, KEY)
    for _ in range(2):
        state, step = envs.step(state, long, 0, KEY)
    assert not step.done and envs.step(state, short, 0, KEY)[1].truncated


def goals(**per_env):
    """Sees the `goal` that its reset was given, and is paid the `pay` of its step."""
    env = envs.from_functions(
        lambda key, params: (params["goal"], params["goal"]),
        lambda key, goal, action, params: (goal, goal, params["pay"], False, None),
        params={"goal": 0.0, "pay": 0.0},
        max_steps=2,
    )
    return envs.per_env(env, **per_env)


@pytest.mark.parametrize(
    "call",
    [
        lambda col, env: collector.collect(col, env, always(0), None, KEY, num_steps=1),
        lambda col, env: collector.collect_with_values(
            col, env, always(0), lambda params, obs: obs, None, KEY, num_steps=1
        ),
        lambda col, env: collector.reset(col, env, KEY),
        lambda col, env: envs.step(col.env_state, env, jnp.zeros(2), KEY),
        lambda col, env: envs.step(start(goals(goal=[1.0, 2.0]), num_envs=2), env, col.obs, KEY),
    ],
    ids=["collect", "collect_with_values", "reset", "col.env_state", "envs.reset"],
)
def test_per_env_values_that_a_later_call_lacks_are_named(call):
    col = collector.init(goals(goal=[1.0, 2.0]), KEY, num_envs=2)
    for env in (goals(), goals(pay=[1.0, 2.0])):
        with pytest.raises(ValueError, match=r"per_env values of 'goal'.*envs\.per_env returned"):
            jax.eval_shape(call, col, env)
    jax.eval_shape(call, col, goals(goal=[3.0, 3.0], pay=[1.0, 2.0]))


def test_per_env_values_may_come_later_as_any_change_of_parameters():
    col = collector.init(goals(), KEY, num_envs=2)
    env = goals(goal=[1.0, 2.0], pay=[3.0, 4.0])
    new, steps = collector.collect(col, env, always(0), None, KEY, num_steps=3)
    assert steps.obs.tolist() == [[0, 0], [0, 0], [1, 2]] and steps.reward.tolist() == [[3, 4]] * 3
    assert jax.tree.structure(new) == jax.tree.structure(col)  # so it can be a scan's carry
