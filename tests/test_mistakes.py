"""Common mistakes get an error that says what to change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import Transition, collector, driver, envs, episodes, monitor, replay, rollout, stats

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


def with_info(x):
    return Transition(0.0, 0, 0.0, True, False, 0.0, info={"x": x})


def in_time(step):
    return jax.tree.map(lambda x: np.asarray(x)[None], step)


STORES = {
    "replay.add": lambda like, step: replay.add(replay.init(like, capacity=2), step=step),
    "replay.extend": lambda like, step: replay.extend(replay.init(like, capacity=2), in_time(step)),
    "rollout.add": lambda like, step: rollout.add(rollout.init(like, num_steps=2), step),
    "episodes.add": lambda like, step: episodes.add(episodes.init(like, max_steps=2), step),
    "monitor.add": lambda like, step: monitor.add(monitor.init(example=like), step),
    "monitor.extend": lambda like, step: monitor.extend(monitor.init(example=like), in_time(step)),
}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        ("uint8", 256),
        ("uint8", -1),
        ("int32", np.int64(2**31)),
        ("int32", 2**62),
        ("float16", 7e4),
        ("float16", 70_000),
        ("bfloat16", 1e39),
        ("float32", np.float64(-1e39)),
    ],
)
def test_a_host_number_is_never_wrapped(store, dtype, number):
    with pytest.raises(ValueError, match=rf"info\['x'\]: .* does not fit in {dtype}"):
        store(with_info(jnp.zeros((), dtype)), with_info(number))


def test_host_numbers_at_the_limits_are_kept():
    with pytest.raises(ValueError, match="2147483648 does not fit in int32"):
        rollout.from_steps(in_time(with_info(2**31)))
    values = {"uint8": 255, "int32": np.int64(-(2**31)), "float16": 65504.0, "float32": -np.inf}
    buf = replay.init({dtype: jnp.zeros((), dtype) for dtype in values}, capacity=1)
    stored = replay.get(replay.add(buf, values), 0).data
    assert {dtype: x.item() for dtype, x in stored.items()} == values


def test_lists_serve_as_tuples():
    buf = replay.add(replay.init({"a": 0, "b": 0, "c": 0}, capacity=1), {"a": 1, "b": 2, "c": 3})
    assert replay.sample(buf, KEY, 1, fields=["a", "c"]).data == {"a": 1, "c": 3}
    assert stats.moments(jnp.arange(8.0).reshape(2, 2, 2), axis=[0, 2])[0].tolist() == [2.5, 4.5]
