"""Environments on the host: `collector.collect` against a Python loop with a jitted policy."""

import functools
import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks._harness import Comparison, Side
from benchmarks._nets import init_mlp, mlp
from jaxroll import collector, envs

NUM_STEPS = 128
WARM_UP = 9  # calls. After 1,024 steps, jaxroll compiles a small EnvPool into its loop.


def policy(params, obs, key):
    log_probs = jax.nn.log_softmax(mlp(params, obs / 255 if obs.dtype == jnp.uint8 else obs))
    action = jax.random.categorical(key, log_probs)
    return action, {"log_prob": jnp.take_along_axis(log_probs, action[:, None], 1)[:, 0]}


def init_policy(vector):
    features = math.prod(vector.single_observation_space.shape)
    return init_mlp(jax.random.key(0), features, 64, int(vector.single_action_space.n))


def envpool(name, num_envs):
    import envpool

    return envpool.make_gymnasium(name, num_envs=num_envs)


def collection(make):
    env, vector = envs.from_gymnasium(make()), make()
    params, key = init_policy(vector), jax.random.key(1)
    split = jax.jit(lambda key: tuple(jax.random.split(key)))

    def ours(state):
        col, key, _ = state
        key, use = split(key)
        col, steps = collector.collect(col, env, policy, params, use, num_steps=NUM_STEPS)
        return col, key, steps

    @jax.jit
    def act(params, obs, key):
        key, use = jax.random.split(key)
        return *policy(params, obs, use), key

    def theirs(state):
        obs, key, _ = state
        seen, rows = [obs], []
        for _ in range(NUM_STEPS):
            action, extras, key = act(params, obs, key)
            action = np.asarray(action)
            obs, reward, terminated, truncated, _ = vector.step(action)
            seen.append(obs)
            rows.append((action, reward, terminated, truncated, np.asarray(extras["log_prob"])))
        return obs, key, jax.device_put([np.stack(x) for x in (seen, *zip(*rows, strict=True))])

    def warmed_up(step, start):
        state = start, key, None
        for _ in range(WARM_UP):
            state = step(state)
        return Side(step, state, compiled=False)

    return Comparison(
        warmed_up(ours, collector.init(env, key, num_envs=vector.num_envs)),
        warmed_up(theirs, vector.reset()[0]),
        peer="a Python loop",
        per_call=NUM_STEPS,
        rounds=31,
    )


def rows():
    vectors = {
        "Gymnasium CartPole-v1, 16 envs": lambda: gymnasium.make_vec("CartPole-v1", 16, "sync"),
        "Gymnasium's vector CartPole-v1, 16 envs": lambda: gymnasium.make_vec("CartPole-v1", 16),
        "EnvPool CartPole-v1, 64 envs": lambda: envpool("CartPole-v1", 64),
        "EnvPool Breakout-v5, 16 envs": lambda: envpool("Breakout-v5", 16),
    }
    for name, make in vectors.items():
        yield f"host collect {name}", functools.partial(collection, make)
