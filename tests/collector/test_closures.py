"""Policies and environments act on what they close over now, and compile only when they must."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments.classic_control import CartPole

from jaxroll import actors, collector, envs
from tests.actors.support import clocks
from tests.support import compilations

KEY = jax.random.key(0)
ECHO = envs.from_functions(
    lambda key: (0.0, 0.0), lambda key, state, action: (state, state, action, True, None)
)


def rewards(way, env, policy):
    """The reward of one step of two environments, by each way to run a policy."""
    if way == "evaluate":
        records = collector.evaluate(env, policy, None, KEY, num_episodes=2, max_steps=1)
        return records.episode_return
    if way == "collect_episodes":
        batch = collector.collect_episodes(env, policy, None, KEY, num_episodes=2, max_steps=1)
        return batch.episode_return
    col = collector.init(env, KEY, num_envs=2)

    def collect(key):
        return collector.collect(col, env, policy, None, key, num_steps=1)[1].reward[0]

    if way == "vmap":
        return jax.vmap(collect)(KEY[None])[0]
    return jax.jit(collect)(KEY) if way == "a new jit" else collect(KEY)


@pytest.mark.parametrize("way", ["collect", "a new jit", "vmap", "evaluate", "collect_episodes"])
@pytest.mark.parametrize("kind", [float, lambda x: jnp.full(2, x), lambda x: np.full(2, x, "f4")])
def test_a_policy_acts_with_the_attribute_as_it_is_now(way, kind):
    agent = types.SimpleNamespace()

    def policy(params, obs, key):
        return obs + agent.weight, None

    for value in (1.5, 2.5, 2.75):
        agent.weight = kind(value)
        assert rewards(way, ECHO, policy).tolist() == [value] * 2


def test_a_numpy_array_that_is_changed_in_place():
    weight = np.zeros(2, np.float32)

    def policy(params, obs, key):
        return obs + weight, None

    for value in (1, 2, 3):
        weight[:] = value
        assert rewards("collect", ECHO, policy).tolist() == [value] * 2


def test_a_branch_and_a_constant_within_a_loop():
    settings = {"doubles": False, "gain": 1.0}

    def policy(params, obs, key):
        x = jax.lax.fori_loop(0, 2, lambda _, x: x + settings["gain"], obs)
        return 2 * jax.nn.relu(x) if settings["doubles"] else x, None

    for change, expected in (({}, 2), ({"gain": 3.0}, 6), ({"doubles": True}, 12)):
        settings |= change
        assert rewards("collect", ECHO, policy).tolist() == [expected] * 2


def test_changing_weights_compile_once_more_and_unchanged_ones_never():
    agent, col = types.SimpleNamespace(), collector.init(ECHO, KEY, num_envs=2)

    def policy(params, obs, key):
        return jax.nn.relu(obs + agent.weight) + np.zeros(2, np.float32), None

    counts, weights = [], [jnp.full(2, x) for x in (1.0, 2.0, 3.0, 4.0)]
    for agent.weight in [weights[0], *weights]:
        with compilations() as compiled:
            _, steps = collector.collect(col, ECHO, policy, None, KEY, num_steps=1)
        counts.append(len(compiled))
        np.testing.assert_array_equal(steps.reward[0], agent.weight)
    assert counts == [1, 0, 1, 0, 0]


@pytest.mark.parametrize("part", ["reset", "step", "map_obs", "map_action", "randomize"])
def test_an_environment_s_functions_see_their_closure_change(part):
    added = dict.fromkeys(["reset", "step", "map_obs", "map_action", "randomize"], jnp.zeros(1))

    def reset(key, params):
        return added["reset"][0], added["reset"][0]

    def step(key, state, action, params):
        return state, state, action + added["step"][0] + params["bonus"], True, None

    env = envs.from_functions(reset, step, params={"bonus": jnp.float32(0)})
    env = envs.map_obs(env, lambda obs: obs + added["map_obs"][0])
    space = envs.Box(0.0, 9.0, ())
    env = envs.map_action(env, lambda a: a + added["map_action"][0], action_space=space)
    env = envs.randomize(env, lambda key, settings: {"bonus": added["randomize"][0]})

    def policy(params, obs, key):
        return obs, None

    for value in (0.0, 1.5, 2.5):
        added[part] = jnp.full(1, value)
        assert rewards("collect", env, policy).tolist() == [value] * 2
        state = envs.reset(env, KEY)
        assert float(envs.step(state, env, state.obs, KEY)[1].reward) == value


def test_a_gymnax_class_of_one_s_own_sees_its_attribute_change():
    class Paid(CartPole):
        def step_env(self, *args):
            obs, state, _, *rest = super().step_env(*args)
            return obs, state, jnp.float32(self.pay), *rest

    raw = Paid()
    env = envs.from_gymnax(raw)
    for raw.pay in (2.0, 3.0):
        assert rewards("collect", env, collector.random_policy(env)).tolist() == [raw.pay] * 2


def test_on_the_host_and_in_a_pool():
    agent, env = types.SimpleNamespace(action=jnp.ones(1, jnp.int32)), clocks(3)

    def policy(params, obs, key):
        return agent.action, None

    col = collector.init(env, KEY, num_envs=1)
    for value in (1, 2, 3):
        agent.action = jnp.full(1, value, jnp.int32)
        col, steps = collector.collect(col, env, policy, None, KEY, num_steps=1)
        assert steps.action.tolist() == [[value]]
    with actors.Pool(env, policy, None, KEY, num_steps=1) as pool:
        for value in (4, 5, 6):  # one call behind, as parameters are
            agent.action = jnp.full(1, value, jnp.int32)
            assert pool.collect(None).action.tolist() == [[value - 1]]
