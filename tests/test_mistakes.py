"""Common mistakes get an error that says what to change."""

import jax
import jax.numpy as jnp
import pytest

from jaxroll import Transition, collector, driver, envs, monitor, replay, rollout

KEY = jax.random.key(0)
ENV = envs.make("CartPole-v1")
POLICY = collector.random_policy(ENV)
ZEROS = jnp.zeros((4, 2))


def start():
    return collector.init(ENV, KEY, num_envs=2)


def finished(bootstrap=ZEROS):
    steps = Transition(ZEROS, ZEROS, ZEROS, ZEROS > 0, ZEROS > 0, ZEROS)
    return rollout.finish(rollout.from_steps(steps), ZEROS, bootstrap, gamma=0.9, lam=0.9)


TAKE_ONE_KEY = {
    "init": lambda key: collector.init(ENV, key, num_envs=2),
    "collect": lambda key: collector.collect(start(), ENV, POLICY, None, key, num_steps=1),
    "evaluate": lambda key: collector.evaluate(ENV, POLICY, None, key, num_episodes=2),
    "collect_episodes": lambda key: collector.collect_episodes(
        ENV, POLICY, None, key, num_episodes=2, max_steps=2
    ),
    "minibatches": lambda key: rollout.minibatches(finished(), key, num_minibatches=2),
    "rollout.sample": lambda key: rollout.sample(finished(), key, 0, num_minibatches=2),
    "replay.sample": lambda key: replay.sample(replay.init(0.0, capacity=4), key, 2),
}


@pytest.mark.parametrize("call", TAKE_ONE_KEY.values(), ids=TAKE_ONE_KEY)
def test_a_seed_params_or_many_keys_in_place_of_the_key(call):
    for wrong in (0, None, {"weights": ZEROS}, ZEROS):
        with pytest.raises(TypeError, match="key must be a PRNG key"):
            call(wrong)
    for many in (jax.random.split(KEY), jax.random.split(jax.random.PRNGKey(0))):
        with pytest.raises(ValueError, match="key must be one key"):
            call(many)


def test_state_and_key_swapped_in_the_driver():
    with pytest.raises(TypeError, match=r"key must be a PRNG key.*got Monitor"):
        driver.run(lambda state, key: (state, {}), KEY, monitor.init(), num_updates=1)


def test_metrics_and_state_swapped_names_the_states():
    with pytest.raises(TypeError, match=r"Expected .*\(Monitor\(num_envs=2.*, \*\).*loss") as error:
        driver.run(
            lambda s, _: ({"loss": 0.0}, s), (monitor.init(num_envs=2), 0), KEY, num_updates=1
        )
    assert len(str(error.value)) < 250


def test_a_policy_without_params():
    with pytest.raises(TypeError, match=r"policy\(params, obs, key\), with obs \[2, ...\]"):
        collector.collect(start(), ENV, lambda obs, key: (obs, None), None, KEY, num_steps=1)


@pytest.mark.parametrize("critic", [lambda obs: obs.sum(-1), jnp.tanh])
def test_a_bootstrap_that_expects_observations(critic):
    with pytest.raises((TypeError, AttributeError), match="pass their next_obs"):
        finished(critic)
