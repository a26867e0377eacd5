"""Common mistakes get an error that says what to change."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import (
    Transition,
    collector,
    driver,
    envs,
    episodes,
    monitor,
    normalizer,
    replay,
    returns,
    reward_scaler,
    rollout,
    stats,
)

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


@pytest.mark.parametrize("name", STORES)
@pytest.mark.parametrize(("dtype", "number"), [("uint8", 300), ("uint32", -1), ("float16", 7e4)])
def test_a_weakly_typed_array_is_never_wrapped(name, dtype, number):
    def store(condition):
        x = jnp.where(condition, number, 1)
        step = with_info(x)
        if name.endswith("extend"):  # `in_time` would lose the weak type
            module = replay if "replay" in name else monitor
            state = (
                replay.init(like, capacity=2) if module is replay else monitor.init(example=like)
            )
            return module.extend(state, in_time(with_info(0)).replace(info={"x": x[None]}))
        return STORES[name](like, step)

    like = with_info(jnp.zeros((), dtype))
    for call in (store, jax.jit(store), lambda c: jax.vmap(store)(c[None])):
        with pytest.raises(TypeError, match=rf"info\['x'\]: expected dtype {dtype}, got"):
            call(jnp.bool_(True))


def test_a_weakly_typed_array_that_is_scanned_over_is_refused():
    buf, xs = replay.init(jnp.uint8(0), capacity=2), jnp.where(ZEROS[0] > 0, 300, -1)
    with pytest.raises(TypeError, match="step: expected dtype uint8, got int32"):
        jax.lax.scan(lambda buf, x: (replay.add(buf, x), None), buf, xs)


def test_a_weakly_typed_carry_is_never_wrapped():
    def policy(params, obs, key, carry):
        return jnp.zeros(2, int), None, jnp.where(obs[:, 0] > 0, 300, -1)

    col = collector.init(ENV, KEY, num_envs=2, carry=jnp.uint8(0))
    with pytest.raises(TypeError, match="carry: expected dtype uint8, got int32"):
        collector.collect(col, ENV, policy, None, KEY, num_steps=1)


def test_python_numbers_and_weak_arrays_that_fit_are_kept():
    buf = replay.init({"a": jnp.uint8(0), "b": jnp.float16(0), "c": jnp.bfloat16(0)}, capacity=4)
    buf = replay.add(buf, {"a": 255, "b": 0.5, "c": 3})
    buf = replay.add(buf, {"a": jnp.asarray(7), "b": jnp.asarray(2), "c": 0})
    buf = jax.jit(lambda b, c: replay.add(b, {"a": 9, "b": 1, "c": jnp.where(c, 4.0, 0)}))(
        buf, True
    )
    held = jax.tree.map(lambda x: x[:3].tolist(), replay.contents(buf).data)
    assert held == {"a": [255, 7, 9], "b": [0.5, 2, 1], "c": [3, 0, 4]}


def prioritized():
    return replay.extend(replay.init(0, capacity=4, priority_exponent=1.0), np.arange(4))


WIDE = np.int64(2**32 + 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: replay.get(prioritized(), WIDE),
        lambda: replay.get(prioritized(), index=np.array([0, WIDE], np.uint64)),
        lambda: replay.update_priorities(prioritized(), np.array([WIDE]), np.ones(1)),
        lambda: rollout.sample(finished(), KEY, WIDE, num_minibatches=2),
        lambda: normalizer.update(normalizer.init({"x": 0.0}), {"x": np.array([WIDE])}),
        lambda: stats.moments(np.array([WIDE])),
        lambda: returns.discounted(WIDE[None], np.zeros(1), *np.ones((2, 1), bool), gamma=1.0),
        lambda: envs.make("CartPole-v1", max_steps_in_episode=WIDE),
        lambda: envs.per_env(ENV, max_steps_in_episode=np.array([WIDE])),
        lambda: collector.init(ENV, KEY, num_envs=2, carry=WIDE),
    ],
)
def test_a_numpy_integer_is_never_wrapped(call):
    with pytest.raises(ValueError, match=r"4294967297 does not fit in u?int32"):
        call()


def test_a_64_bit_array_is_never_wrapped_with_x64():
    buf = replay.init(jnp.int32(0), capacity=2)
    with jax.enable_x64():
        with pytest.raises(ValueError, match="4294967297 does not fit in int32"):
            replay.add(buf, jnp.int64(WIDE))
        assert not rollout.sample(finished(), KEY, WIDE, num_minibatches=2).mask.any()
        assert not replay.get(replay.add(buf, jnp.int64(5)), WIDE - 1).valid


def test_a_transition_class_of_ones_own():
    fields = "obs action reward terminated truncated next_obs"
    mine = collections.namedtuple("Transition", fields, module="agent")(
        0.0, 0, 0.0, True, True, 0.0
    )
    ours = Transition(*mine)
    for call in (
        lambda: rollout.init(mine, num_steps=2),
        lambda: monitor.add(monitor.init(), mine),
        lambda: replay.add(replay.init(ours, capacity=2), mine),
        lambda: replay.truncate(replay.init(mine, capacity=2)),
    ):
        message = (
            r"jaxroll\.transition\.Transition, got agent\.Transition\. Convert .*\(obs=, action="
        )
        with pytest.raises(TypeError, match=message):
            call()


def test_float_flags_are_named_as_such():
    step = Transition(0.0, 0, 0.0, 1.0, 0.0, 0.0)
    with pytest.raises(ValueError, match=r"terminated: expected dtype bool, got float32"):
        replay.init(step, capacity=2)
    with pytest.raises(TypeError, match=r"terminated: expected dtype bool, got float32"):
        rollout.from_steps(in_time(step))


SWAPPED = Transition(ZEROS.T, ZEROS.T, ZEROS.T, ZEROS.T > 0, ZEROS.T > 0, ZEROS.T)


@pytest.mark.parametrize(
    "call",
    [
        lambda: monitor.extend(monitor.init(num_envs=2), SWAPPED),
        lambda: replay.extend(replay.init(0.0, capacity=8, num_envs=2), ZEROS.T),
        lambda: reward_scaler.apply(reward_scaler.init(num_envs=2), SWAPPED, gamma=0.9),
        lambda: rollout.from_steps(SWAPPED.replace(obs=ZEROS)),
        lambda: finished(ZEROS.T),
        lambda: returns.discounted(ZEROS, ZEROS.T, ZEROS > 0, ZEROS > 0, gamma=0.9),
        lambda: returns.discounted(ZEROS, ZEROS, ZEROS.T > 0, ZEROS > 0, gamma=0.9),
    ],
)
def test_environments_before_time(call):
    with pytest.raises(ValueError, match="swap the first two axes"):
        call()


@pytest.mark.parametrize("critic", [lambda _: ZEROS[-1], jax.jit(lambda s: ZEROS[-1] + 1)])
def test_a_bootstrap_that_ignores_its_argument(critic):
    with pytest.raises(ValueError, match="does not read the next_obs"):
        finished(critic)


def test_a_bootstrap_that_returns_a_traced_last_value():
    with pytest.raises(ValueError, match="does not read the next_obs"):
        jax.jit(lambda last: finished(lambda _: last))(ZEROS[-1])
    jax.jit(lambda weight: finished(lambda s: weight * s.next_obs))(1.0)  # and this is not refused


def test_a_bootstrap_sees_values_with_jit_disabled():
    with jax.disable_jit():
        target = finished(lambda s: jnp.asarray(np.asarray(s.next_obs) + 1)).target
    np.testing.assert_allclose(target[-1], 0.9)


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
