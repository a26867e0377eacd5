import functools

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments.classic_control.cartpole import CartPole
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxroll import collector, envs, rollout, sharding
from jaxroll.envs import _env
from tests.support import assert_trees_close, at, walk

KEY = jax.random.key(0)
N, T = 6, 12
START = np.float32([0.5, -1])


def remember(obs, carry, action):
    return 0.5 * carry + obs.reshape(len(obs), -1)[:, :2] + action[:, None].astype("float32")


def policy(params, obs, key, carry):
    action = jax.random.bernoulli(key, params["chance"], obs.shape[:1]).astype(jnp.int32)
    return action, None, remember(obs, carry, action)


def critic(params, obs, carry):
    return params["weight"] * obs.reshape(len(obs), -1).sum(1) + carry[:, 0] * carry[:, 1]


PARAMS = {"chance": np.float32(0.1), "weight": np.float32(3)}


def run(env, key=KEY, params=PARAMS, num_steps=T, **options):
    """Collects twice, so that the second call starts within episodes."""
    col = collector.init(env, key, num_envs=N, carry=START)

    def once(col, key):
        col, *rest = collector.collect_with_values(
            col, env, policy, critic, params, key, num_steps=num_steps, **options
        )
        return col, rest

    both = jax.lax.scan(once, col, jax.random.split(key))[1]
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), both)


def assert_as_numpy(steps, value, next_value, params=PARAMS):
    steps, value, next_value = jax.device_get((steps, value, next_value))
    carry = np.tile(START, (N, 1))
    for t in range(len(value)):
        step = at(steps, t)
        np.testing.assert_allclose(value[t], critic(params, step.obs, carry), 1e-4, 1e-4)
        carry = remember(step.obs, carry, step.action)
        wanted, live = critic(params, step.next_obs, carry), ~step.terminated
        np.testing.assert_allclose(next_value[t][live], wanted[live], 1e-4, 1e-4)
        carry = np.where((step.terminated | step.truncated)[:, None], START, carry)


def cut_at_random():
    def step(key, time, action):
        obs = jax.random.uniform(key, (2,))
        return time + 1, obs, 1.0, action == 1, obs[0] < 0.5, None

    return envs.from_functions(lambda key: (0, jnp.zeros(2)), step, max_steps=50)


class Hurried(CartPole):
    def is_truncated(self, state, params):
        return state.time >= 2


def cartpole(limit):
    return envs.make("CartPole-v1", max_steps_in_episode=limit)


def draw_limit(key, _):
    return {"max_steps_in_episode": jax.random.randint(key, (), 1, 4)}


ENVS = {
    "one row": lambda: cartpole(T),
    "several rows": lambda: cartpole(5),
    "many rows": lambda: cartpole(2),
    "every step": lambda: cartpole(1),
    "per env": lambda: envs.per_env(cartpole(500), max_steps_in_episode=np.arange(N) + 3),
    "drawn": lambda: envs.randomize(cartpole(500), draw_limit),
    "repeated": lambda: envs.repeat_action(cartpole(5), 2),
    "outer limit": lambda: envs.time_limit(cartpole(500), 4),
    "inner limit": lambda: envs.time_limit(cartpole(4), 500),
    "own flag": lambda: envs.map_obs(cut_at_random(), lambda obs: 2 * obs),
    "own class": lambda: envs.from_gymnax(Hurried()),
}


@pytest.mark.parametrize("name", ENVS)
def test_values_equal_numpys_however_episodes_are_cut(name):
    env = ENVS[name]()
    steps, value, next_value = jax.jit(lambda: run(env))()
    assert (steps.truncated & ~steps.terminated)[:-1].any()
    assert_as_numpy(steps, value, next_value)


@pytest.mark.usefixtures("three_sides")
def test_large_observations_and_lazy_resets():
    env = envs.map_obs(walk(4), lambda obs: jnp.tile(obs, (16, 1)))
    assert_as_numpy(*jax.jit(lambda: run(env, reset="lazy"))())


@functools.cache
def with_traced_limit():
    return jax.jit(lambda limit, key, params: run(envs.time_limit(walk(50), limit), key, params))


@given(st.integers(1, 30), st.integers(0, 10**6), st.sampled_from([0.0, 0.2, 1.0]))
def test_a_traced_limit(limit, seed, chance):
    params = PARAMS | {"chance": np.float32(chance)}
    assert_as_numpy(*with_traced_limit()(limit, jax.random.key(seed), params))


@settings(max_examples=4)
@given(st.integers(2, 9), st.integers(1, 20))
def test_any_limit_and_length(limit, num_steps):
    assert_as_numpy(*jax.jit(lambda: run(walk(limit), num_steps=num_steps))())


def test_the_steps_are_collects_also_after_the_limit_is_lowered():
    never = PARAMS | {"chance": np.float32(0)}
    col = collector.init(envs.time_limit(walk(50), 40), KEY, num_envs=N, carry=START)
    for limit in (40, 6):
        env = envs.time_limit(walk(50), limit)
        wanted = collector.collect(col, env, policy, never, KEY, num_steps=T)
        col, steps, _, next_value = collector.collect_with_values(
            col, env, policy, lambda params, obs: obs[:, 0], never, KEY, num_steps=T
        )
        assert_trees_close((col, steps), wanted)
        np.testing.assert_array_equal(next_value, steps.next_obs[..., 0])
    assert steps.truncated[:, 0].nonzero()[0].tolist() == [0, 6]


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in gymnax.registered_envs if "MNIST" not in x])
def test_gymnax_truncates_no_sooner_than_its_limit(name):
    env = envs.make(name, max_steps_in_episode=3)
    # DeepSea has a `step` of its own, so nothing is assumed of it.
    assert _env.shortest_truncation(env) == (1 if name == "DeepSea-bsuite" else 3)
    raw, params = env._dynamics.env, env.params

    def times(key):
        _, state = raw.reset_env(key, params)
        later = state.replace(time=state.time + 1)
        after = raw.step_env(key, later, raw.action_space(params).sample(key), params)[1]
        cut = [raw.is_truncated(state.replace(time=t), params) for t in (2, 3)]
        return state.time, after.time, *cut

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        assert [int(x) for x in jax.jit(times)(KEY)] == [0, 2, 0, 1]


@pytest.mark.usefixtures("both_sides")
def test_seeds_and_gradients():
    def total(weight, key):
        steps, value, next_value = run(walk(5), key, PARAMS | {"weight": weight})
        return jnp.where(steps.terminated, 0, next_value).sum(), (steps, value, next_value)

    each = jax.jit(jax.vmap(jax.grad(total, has_aux=True), (None, 0)))
    gradients, results = jax.device_get(each(PARAMS["weight"], jax.random.split(KEY)))
    for i in range(2):
        steps, *values = at(results, i)
        assert_as_numpy(steps, *values)
        np.testing.assert_allclose(gradients[i], steps.next_obs[~steps.terminated].sum(), 1e-5)


def test_on_two_devices():
    env = walk(5)
    mesh = jax.make_mesh((2,), ("env",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])

    def update(col, key):
        col, steps, _, next_value = collector.collect_with_values(
            col, env, policy, lambda _, obs: obs[:, 0], PARAMS, key, num_steps=T
        )
        wrong = (next_value != steps.next_obs[..., 0]) & ~steps.terminated
        return col, jax.lax.psum((wrong.sum(), steps.truncated.sum()), "env")

    col = sharding.create(lambda k: collector.init(env, k, num_envs=N, carry=START), KEY, mesh=mesh)
    wrong, truncated = jax.jit(sharding.data_parallel(update, col, mesh=mesh))(col, KEY)[1]
    assert wrong == 0 < truncated


@pytest.mark.usefixtures("default_code_generator")
@pytest.mark.parametrize("limit", [1000, "traced"])
def test_observations_are_held_once(limit):
    def program(col, traced, index):
        env = envs.map_obs(
            envs.time_limit(walk(2000), traced if limit == "traced" else limit), large
        )
        _, steps, *values = collector.collect_with_values(
            col, env, policy, critic, PARAMS, KEY, num_steps=256
        )
        buf = rollout.finish(rollout.from_steps(steps), *values, gamma=0.9, lam=0.9)
        return steps.obs[index], buf.target

    def large(obs):
        return jnp.sin(obs[0] * jnp.arange(1024.0))

    env = envs.map_obs(envs.time_limit(walk(2000), 1000), large)
    col = jax.eval_shape(lambda: collector.init(env, KEY, num_envs=N, carry=START))
    memory = jax.jit(program).lower(col, 1000, 0).compile().memory_analysis()
    assert 1 <= memory.temp_size_in_bytes / (256 * N * 1024 * 4) < 1.1


def test_an_edited_critic_is_seen():
    env, scale = walk(), [1.0]

    def scaled(params, obs):
        return scale[0] * obs[:, 1]

    col = collector.init(env, KEY, num_envs=N, carry=START)
    for scale[0] in (1.0, 2.0):
        _, steps, value, _ = collector.collect_with_values(
            col, env, policy, scaled, PARAMS, KEY, num_steps=2
        )
        np.testing.assert_array_equal(value, scale[0] * steps.obs[..., 1])


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (PARAMS, TypeError, "critic must be a function"),
        (lambda params, obs: obs.sum(), ValueError, "critic's value"),
        (lambda params, obs: None, TypeError, r"must return values \[6"),
        (lambda params, obs, carry: obs, TypeError, "only if the collector has carry="),
    ],
)
def test_a_wrong_critic_is_named(bad, error, message):
    env = walk()
    col = collector.init(env, KEY, num_envs=N)
    with pytest.raises(error, match=message):
        collector.collect_with_values(
            col, env, collector.random_policy(env), bad, None, KEY, num_steps=T
        )
