"""`collector.collect` against `scan(vmap(env.step))`. Both keep the same six fields."""

import functools
import math

import gymnax
import jax

from benchmarks._harness import Side, compare
from benchmarks._nets import init_mlp, mlp
from jaxroll import collector, envs

STEPS = 128


def policy(params, obs, key):
    return jax.random.categorical(key, mlp(params, obs)), None


def measure(name, num_envs, target, seeds=None):
    env, (raw, env_params) = envs.make(name), gymnax.make(name)
    features = math.prod(raw.observation_space(env_params).shape)
    params = init_mlp(jax.random.key(0), features, 64, raw.num_actions)

    def our_step(state):
        col, params, key, _ = state
        key, use = jax.random.split(key)
        col, steps = collector.collect(col, env, policy, params, use, num_steps=STEPS)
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
        (obs, env_state, key), steps = jax.lax.scan(one, (obs, env_state, key), length=STEPS)
        return (obs, env_state), params, key, steps

    def side(start, step):
        def init(key):
            return step((start(key), params, key, None))

        if seeds is None:
            return Side(step, jax.jit(init)(jax.random.key(1)))
        keys = jax.random.split(jax.random.key(1), seeds)
        return Side(jax.vmap(step), jax.jit(jax.vmap(init))(keys))

    def their_start(key):
        return jax.vmap(raw.reset, (0, None))(jax.random.split(key, num_envs), env_params)

    ours = side(lambda key: collector.init(env, key, num_envs=num_envs), our_step)
    return compare(ours, side(their_start, their_step), peer="a scan by hand", target=target)


def rows():
    targets = {"CartPole-v1": 1.5, "Acrobot-v1": 1.4, "FourRooms-misc": 1.2, "Breakout-MinAtar": 1}
    for name, target in targets.items():
        yield f"collect {name}, 1024 envs x {STEPS}", functools.partial(measure, name, 1024, target)
    yield (
        f"collect CartPole-v1, 32 seeds x 16 envs x {STEPS}",
        functools.partial(measure, "CartPole-v1", 16, 1.0, seeds=32),
    )
