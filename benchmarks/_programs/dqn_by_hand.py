"""Double DQN on CartPole, written by hand as one compiled function.

python benchmarks/_programs/dqn_by_hand.py [NUM_ENVS TOTAL_STEPS]
"""

import sys

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from gymnax.wrappers.purerl import LogWrapper

NUM_ENVS, TOTAL_STEPS = map(int, sys.argv[1:] or (16, 65_536))
CAPACITY, WARM_UP, BATCH_SIZE = 65_536, 2048, 256

env, env_params = gymnax.make("CartPole-v1")
env = LogWrapper(env)
reset_envs, step_envs = jax.vmap(env.reset, (0, None)), jax.vmap(env.step, (0, 0, 0, None))
network = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(2)])
optimizer = optax.chain(optax.clip(10.0), optax.adam(1e-3))
schedule = optax.linear_schedule(1.0, 0.05, TOTAL_STEPS // 10)


def pick(values, action):
    return jnp.take_along_axis(values, action[:, None], 1)[:, 0]


def epsilon_greedy(params, epsilon, obs, key):
    x = jax.random.uniform(key, (len(obs),))
    random = (x < epsilon / 2).astype(int)
    return jnp.where(x < epsilon, random, network.apply(params, obs).argmax(1))


def loss(params, target, obs, action, reward, last, next_obs):
    best = network.apply(params, next_obs).argmax(1)
    goal = reward + 0.99 * ~last * pick(network.apply(target, next_obs), best)
    return optax.l2_loss(pick(network.apply(params, obs), action), goal).mean()


def update(state, key):
    (params, opt_state), target, obs, env_state, buffer, count = state
    action_key, step_key, batch_key = jax.random.split(key, 3)
    action = epsilon_greedy(params, schedule(count), obs, action_key)
    next_obs, env_state, reward, terminated, truncated, info = step_envs(
        jax.random.split(step_key, NUM_ENVS), env_state, action, env_params
    )
    done = terminated | truncated
    buffer = [
        jax.lax.dynamic_update_slice_in_dim(old, new, count % CAPACITY, 0)
        for old, new in zip(buffer, (obs, action, reward, done, next_obs), strict=True)
    ]

    def learn(params, opt_state):
        size = jnp.minimum(count + NUM_ENVS, CAPACITY)
        index = jax.random.randint(batch_key, (BATCH_SIZE,), 0, size)
        grads = jax.grad(loss)(params, target, *(x[index] for x in buffer))
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state

    learner = jax.lax.cond(count > WARM_UP, learn, lambda *same: same, params, opt_state)
    target = optax.incremental_update(learner[0], target, 0.05)
    state = learner, target, next_obs, env_state, buffer, count + NUM_ENVS
    return state, (info["returned_episode_returns"].sum(where=done), done.sum())


@jax.jit
def train(key):
    env_key, network_key, train_key = jax.random.split(key, 3)
    obs, env_state = reset_envs(jax.random.split(env_key, NUM_ENVS), env_params)
    params = network.init(network_key, obs)
    columns = (obs.shape[1:], float), ((), int), ((), float), ((), bool), (obs.shape[1:], float)
    buffer = [jnp.zeros((CAPACITY, *shape), dtype) for shape, dtype in columns]
    state = (params, optimizer.init(params)), params, obs, env_state, buffer, 0
    return jax.lax.scan(update, state, jax.random.split(train_key, TOTAL_STEPS // NUM_ENVS))


if __name__ == "__main__":
    total, episodes = jax.device_get(train(jax.random.key(0))[1])
    print(total[-1000:].sum() / episodes[-1000:].sum())
