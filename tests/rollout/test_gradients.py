"""`finish(stop_gradient=False)`, against finite differences of a NumPy model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxroll import collector, envs, rollout
from tests.support import assert_trees_close, random_steps, stop_with_chance, walk

T, N, KEY = 6, 4, jax.random.key(0)


def critic(weight, obs, xp=jnp):
    """At an observation of zeros, as under a mask, its gradient is NaN."""
    return xp.sqrt(obs**2 @ weight)


def python_loss(x, s, mask):
    total = 0
    for n in range(N):
        advantage = 0
        for t in reversed(range(T)):
            if not mask[t, n]:
                continue
            if s.terminated[t, n]:
                future = 0
            elif s.truncated[t, n] or t == T - 1 or not mask[t + 1, n]:
                future = critic(x["weight"], s.next_obs[t, n], np)
            else:
                future = x["value"][t + 1, n] + x["lam"][t, n] * advantage
            advantage = x["reward"][t, n] + x["gamma"] * future - x["value"][t, n]
            total += np.sin(advantage) + (advantage + x["value"][t, n]) ** 2 + x["value"][t, n]
    return total


def finite_differences(function, x):
    x = {name: np.array(value, np.float64) for name, value in x.items()}
    slopes = {name: np.zeros(value.shape) for name, value in x.items()}
    for name, value in x.items():
        for index in np.ndindex(value.shape):
            step = np.zeros(value.shape)
            step[index] = 1e-6
            ahead, behind = (function(x | {name: value + d}) for d in (step, -step))
            slopes[name][index] = (ahead - behind) / 2e-6
    return slopes


def batch_loss(batch):
    return (jnp.sin(batch.advantage) + batch.target**2 + batch.value).sum()


def loss(x, s, mask, read="minibatches", **options):
    buf = rollout.from_steps(s.replace(reward=x["reward"]), mask=mask)
    options = {"gamma": x["gamma"], "lam": x["lam"], "stop_gradient": False} | options
    buf = rollout.finish(buf, x["value"], lambda s: critic(x["weight"], s.next_obs), **options)
    if read == "minibatches":
        return batch_loss(rollout.minibatches(buf, KEY, num_minibatches=2, axis_name=None))
    if read == "sample":
        sizes = {"num_minibatches": 2, "sequence_length": 3}
        return sum(batch_loss(rollout.sample(buf, KEY, i, **sizes)) for i in range(2))
    return rollout.scan(buf, KEY, lambda c, b: (c, batch_loss(b)), None, num_minibatches=2)[1].sum()


def problem(seed):
    """All that the estimates ignore is NaN. With the seed 0, no step needs the critic."""
    s, rng = random_steps(seed, (T, N), end_rate=0.15), np.random.default_rng(seed + 1)
    mask = rng.random((T, N)) < 0.8
    followed = np.concatenate([mask[1:], np.zeros((1, N), bool)]) & ~s.truncated
    if not seed:
        s.terminated[~followed] = True
    s.next_obs[s.terminated | followed] = np.nan
    x = {"reward": s.reward, "value": s.obs[..., 0], "lam": rng.random((T, N), np.float32)}
    x["lam"][s.terminated | ~followed] = np.nan
    x = {name: np.where(mask, value, np.nan) for name, value in x.items()}
    return x | {"gamma": np.float32(0.9), "weight": np.float32([0.5, 2])}, s, mask


def assert_matches_the_model(gradient, seeds):
    for x, s, mask in map(problem, seeds):
        total, slopes = gradient(x, s, mask)
        assert total == pytest.approx(python_loss(x, s, mask), rel=1e-4)
        expected = finite_differences(lambda x, s=s, mask=mask: python_loss(x, s, mask), x)
        assert_trees_close(slopes, expected, 1e-3)


@pytest.mark.usefixtures("both_sides")
def test_gradients_reach_everything_through_scan_and_no_nan_reaches_them():
    gradient = jax.jit(jax.value_and_grad(lambda *args: loss(*args, "scan")))
    assert_matches_the_model(gradient, range(5))


def test_gradients_pass_through_shard_map_and_minibatches():
    def on_shards(x, s, mask):
        specs = {name: P(None, "env") if np.ndim(value) == 2 else P() for name, value in x.items()}
        return jax.shard_map(
            lambda *args: jax.lax.psum(loss(*args), "env"),
            mesh=jax.sharding.Mesh(jax.devices()[:2], ("env",)),
            in_specs=(specs, P(None, "env"), P(None, "env")),
            out_specs=P(),
        )(x, s, mask)

    assert_matches_the_model(jax.jit(jax.value_and_grad(on_shards)), range(3))


def test_gradients_pass_through_vmap_and_sample_with_no_environment_axis():
    def per_env(x, s, mask):
        axes = {name: 1 if np.ndim(value) == 2 else None for name, value in x.items()}
        return jax.vmap(lambda *args: loss(*args, "sample"), (axes, 1, 1))(x, s, mask).sum()

    assert_matches_the_model(jax.jit(jax.value_and_grad(per_env)), range(3))


def test_by_default_a_loss_takes_targets_as_constants_even_with_a_learned_discount():
    slopes = jax.jit(jax.grad(lambda *args: loss(*args, stop_gradient=True)))(*problem(1))
    assert not any(x.any() for x in slopes.values())


def test_a_function_that_reads_no_successor_is_refused_here_too():
    s = random_steps(0, (T, N))
    options = {"gamma": 1, "lam": 1, "stop_gradient": False}
    with pytest.raises(ValueError, match="does not read the next_obs"):
        rollout.finish(rollout.from_steps(s), s.reward, lambda s: s.obs[:, 0], **options)


@pytest.mark.slow
@pytest.mark.parametrize("traced_limit", [False, True], ids=["table", "each step"])
def test_a_meta_gradient_passes_through_collected_values_and_an_inner_update(traced_limit):
    def outer(x, limit):
        env = envs.time_limit(walk(None), limit) if traced_limit else walk(3)
        _, s, value, next_value = collector.collect_with_values(
            collector.init(env, KEY, num_envs=N),
            env,
            lambda _, obs, key: stop_with_chance(0.2, obs, key),
            critic,
            x["weight"],
            KEY,
            num_steps=T,
        )
        options = {"gamma": x["gamma"], "lam": x["lam"], "stop_gradient": False}
        buf = rollout.finish(rollout.from_steps(s), value, next_value, **options)
        learned = -0.01 * jax.grad(lambda bias: ((bias - buf.target) ** 2).sum())(0.0)
        return learned**2, s

    def python_outer(x):
        total, target = 0, np.zeros(N)
        for t in reversed(range(T)):
            lam = np.where(s.truncated[t] | (t == T - 1), 0, x["lam"])
            future = (1 - lam) * critic(x["weight"], s.next_obs[t], np) + lam * target
            target = s.reward[t] + np.where(s.terminated[t], 0, x["gamma"] * future)
            total += target.sum()
        return (0.02 * total) ** 2

    x = {"gamma": 0.9, "lam": 0.8, "weight": np.float32([0.5, 2])}
    slopes, s = jax.device_get(jax.jit(jax.grad(outer, has_aux=True))(x, 3))
    assert s.terminated.any() and s.truncated.any()
    assert_trees_close(slopes, finite_differences(python_outer, x), 1e-3)


@pytest.mark.parametrize("limit", [3, 1], ids=["table", "each step"])
def test_nan_in_a_terminal_observation_reaches_no_gradient_of_collected_values(limit):
    def step(key, time, action):
        obs = jnp.where(time + 1 == limit, jnp.nan, jnp.ones(2))
        return time + 1, obs, 1.0, time + 1 == limit, None

    env = envs.from_functions(lambda key: (0, jnp.ones(2)), step, max_steps=limit)

    def total(weight):
        col = collector.init(env, KEY, num_envs=N)
        _, s, *values = collector.collect_with_values(
            col, env, stop_with_chance, lambda _, obs: critic(weight, obs), 0.0, KEY, num_steps=T
        )
        options = {"gamma": 1, "lam": 0, "stop_gradient": False}
        return rollout.finish(rollout.from_steps(s), *values, **options).target.sum()

    bootstrapped = N * (T - T // limit)
    assert jax.jit(jax.grad(total))(np.float32([2, 2])).tolist() == [bootstrapped / 4] * 2
