"""Double DQN on CartPole, with jaxroll.

python benchmarks/_programs/dqn_jaxroll.py [NUM_ENVS TOTAL_STEPS]
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxroll import collector, driver, envs, monitor, replay

NUM_ENVS, TOTAL_STEPS = map(int, sys.argv[1:] or (16, 65_536))
CAPACITY, WARM_UP, BATCH_SIZE = 65_536, 2048, 256

env = envs.make("CartPole-v1")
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


def policy(params, obs, key):
    return epsilon_greedy(*params, obs, key), None


def update(state, key):
    (params, opt_state), target, col, buf, mon, count = state
    collect_key, batch_key = jax.random.split(key)
    acting = params, schedule(count)
    col, steps = collector.collect(col, env, policy, acting, collect_key, num_steps=1)
    buf = replay.extend(buf, steps)
    mon = monitor.extend(mon, steps)

    def learn(params, opt_state):
        batch = replay.sample(buf, batch_key, BATCH_SIZE).data
        used = batch.obs, batch.action, batch.reward, batch.terminated, batch.next_obs
        updates, opt_state = optimizer.update(jax.grad(loss)(params, target, *used), opt_state)
        return optax.apply_updates(params, updates), opt_state

    learner = jax.lax.cond(count > WARM_UP, learn, lambda *same: same, params, opt_state)
    target = optax.incremental_update(learner[0], target, 0.05)
    return (learner, target, col, buf, mon, count + NUM_ENVS), monitor.summary(mon)


@jax.jit
def init(key):
    env_key, network_key, train_key = jax.random.split(key, 3)
    col = collector.init(env, env_key, num_envs=NUM_ENVS)
    params = network.init(network_key, col.obs)
    example = collector.example(env, policy, (params, 1.0))
    buf = replay.init(example, capacity=CAPACITY, num_envs=NUM_ENVS)
    mon = monitor.init(num_envs=NUM_ENVS)
    return ((params, optimizer.init(params)), params, col, buf, mon, jnp.int32(0)), train_key


if __name__ == "__main__":
    result = driver.run(update, *init(jax.random.key(0)), num_updates=TOTAL_STEPS // NUM_ENVS)
    print(float(result.metrics["return_mean"]))
