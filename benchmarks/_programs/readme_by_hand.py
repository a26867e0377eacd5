"""The README's actor-critic, written by hand as one compiled function.

python benchmarks/_programs/readme_by_hand.py [NUM_ENVS TOTAL_STEPS]
"""

import sys

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from gymnax.wrappers.purerl import LogWrapper

NUM_ENVS, TOTAL_STEPS = map(int, sys.argv[1:] or (32, 307_200))
NUM_STEPS, MINIBATCHES = 32, 2
NUM_UPDATES = TOTAL_STEPS // (NUM_ENVS * NUM_STEPS)

env, env_params = gymnax.make("CartPole-v1")
env = LogWrapper(env)
reset_envs, step_envs = jax.vmap(env.reset, (0, None)), jax.vmap(env.step, (0, 0, 0, None))
actor, critic = (nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(n)]) for n in (2, 1))
optimizer = optax.adam(optax.linear_schedule(1e-2, 0, NUM_UPDATES * MINIBATCHES))


def value(params, obs):
    return 10 * critic.apply(params[1], obs)[:, 0]


def loss(params, obs, action, advantage, target):
    log_prob = -optax.softmax_cross_entropy_with_integer_labels(actor.apply(params[0], obs), action)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    return (0.01 * (value(params, obs) - target) ** 2 - log_prob * advantage).mean()


def sgd_step(learner, batch):
    params, opt_state = learner
    updates, opt_state = optimizer.update(jax.grad(loss)(params, *batch), opt_state)
    return (optax.apply_updates(params, updates), opt_state), None


def update(state, key):
    learner, obs, env_state = state
    params = learner[0]
    collect_key, batch_key = jax.random.split(key)

    def env_step(carry, key):
        obs, env_state = carry
        action_key, step_key = jax.random.split(key)
        action = jax.random.categorical(action_key, actor.apply(params[0], obs))
        next_obs, env_state, reward, terminated, truncated, info = step_envs(
            jax.random.split(step_key, NUM_ENVS), env_state, action, env_params
        )
        row = obs, action, value(params, obs), reward, terminated | truncated
        return (next_obs, env_state), (*row, info["returned_episode_returns"])

    keys = jax.random.split(collect_key, NUM_STEPS)
    (obs, env_state), rows = jax.lax.scan(env_step, (obs, env_state), keys)
    *seen, values, reward, done, returns = rows

    def gae_step(carry, row):
        (later, next_value), (now, reward, done) = carry, row
        advantage = reward + 0.99 * ~done * (next_value + 0.98 * later) - now
        return (advantage, now), advantage

    last = jnp.zeros(NUM_ENVS), value(params, obs)
    _, advantage = jax.lax.scan(gae_step, last, (values, reward, done), reverse=True)
    flat = [x.reshape(-1, *x.shape[2:]) for x in (*seen, advantage, advantage + values)]
    order = jax.random.permutation(batch_key, NUM_STEPS * NUM_ENVS).reshape(MINIBATCHES, -1)
    learner, _ = jax.lax.scan(sgd_step, learner, [x[order] for x in flat])
    return (learner, obs, env_state), (returns.sum(where=done), done.sum())


@jax.jit
def train(key):
    env_key, actor_key, critic_key, train_key = jax.random.split(key, 4)
    obs, env_state = reset_envs(jax.random.split(env_key, NUM_ENVS), env_params)
    params = actor.init(actor_key, obs), critic.init(critic_key, obs)
    state = (params, optimizer.init(params)), obs, env_state
    return jax.lax.scan(update, state, jax.random.split(train_key, NUM_UPDATES))


if __name__ == "__main__":
    total, episodes = jax.device_get(train(jax.random.key(0))[1])
    print(total[-10:].sum() / episodes[-10:].sum())
