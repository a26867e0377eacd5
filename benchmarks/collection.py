"""`collector.collect` against `scan(vmap(env.step))`. Both keep the same six fields."""

import functools
import math

import gymnax
import jax

from benchmarks._harness import Comparison, with_outputs
from benchmarks._nets import init_mlp, mlp
from jaxroll import collector, envs


def policy(params, obs, key):
    return jax.random.categorical(key, mlp(params, obs)), None


def build(name, num_envs, num_steps, seeds=None):
    env, (raw, env_params) = envs.make(name), gymnax.make(name)
    features = math.prod(raw.observation_space(env_params).shape)
    params = init_mlp(jax.random.key(0), features, 64, raw.num_actions)

    def our_step(state):
        col, params, key, _ = state
        key, use = jax.random.split(key)
        col, steps = collector.collect(col, env, policy, params, use, num_steps=num_steps)
        return col, params, key, steps

    def their_step(state):
        def one(carry, _):
            obs, env_state, key = carry
            key, action_key, step_key = jax.random.split(key, 3)
            action, _ = policy(params, obs, action_key)
            new_obs, env_state, *outcome, info = jax.vmap(raw.step, (0, 0, 0, None))(
                jax.random.split(step_key, num_envs), env_state, action, env_params
            )
            return (new_obs, env_state, key), (obs, action, *outcome, info["final_observation"])

        (obs, env_state), params, key, _ = state
        (obs, env_state, key), steps = jax.lax.scan(one, (obs, env_state, key), length=num_steps)
        return (obs, env_state), params, key, steps

    def side(start, step):
        def init(key):
            return start(key), params, key, None

        if seeds is None:
            return with_outputs(step, jax.jit(init)(jax.random.key(1)))
        keys = jax.random.split(jax.random.key(1), seeds)
        return with_outputs(jax.vmap(step), jax.jit(jax.vmap(init))(keys))

    def their_start(key):
        start = jax.vmap(raw.reset, (0, None))(jax.random.split(key, num_envs), env_params)
        return jax.tree.map(lambda x: x.astype(x.dtype), start)  # no weak types in a carry

    ours = side(lambda key: collector.init(env, key, num_envs=num_envs), our_step)
    return Comparison(ours, side(their_start, their_step), peer="a scan by hand")


def rows():
    for name in ("CartPole-v1", "Acrobot-v1", "FourRooms-misc", "Breakout-MinAtar"):
        yield f"collect {name}, 1024 envs x 128", functools.partial(build, name, 1024, 128)
    yield "collect CartPole-v1, 1024 envs x 100", functools.partial(build, "CartPole-v1", 1024, 100)
    yield (
        "collect CartPole-v1, 32 seeds x 16 envs x 128",
        functools.partial(build, "CartPole-v1", 16, 128, seeds=32),
    )
