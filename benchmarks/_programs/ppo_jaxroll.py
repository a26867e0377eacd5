"""PPO on CartPole, with jaxroll.

python benchmarks/_programs/ppo_jaxroll.py [NUM_ENVS TOTAL_STEPS]
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxroll import collector, driver, envs, monitor, rollout

NUM_ENVS, TOTAL_STEPS = map(int, sys.argv[1:] or (4, 500_000))
NUM_STEPS, EPOCHS, MINIBATCHES = 128, 4, 4
NUM_UPDATES = TOTAL_STEPS // (NUM_ENVS * NUM_STEPS)

env = envs.make("CartPole-v1")


def mlp(outputs):
    return nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(outputs)])


actor, critic = mlp(2), mlp(1)
optimizer = optax.chain(optax.clip(0.5), optax.adam(1e-3))


def value(params, obs):
    return critic.apply(params[1], obs)[:, 0]


def pick(log_probs, action):
    return jnp.take_along_axis(log_probs, action[:, None], 1)[:, 0]


def loss(params, obs, action, old_log_prob, old_value, advantage, target):
    log_probs = nn.log_softmax(actor.apply(params[0], obs))
    ratio = jnp.exp(pick(log_probs, action) - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(1)
    new_value = value(params, obs)
    clipped = old_value + (new_value - old_value).clip(-0.2, 0.2)
    error = jnp.maximum((new_value - target) ** 2, (clipped - target) ** 2)
    return (0.25 * error - gain - 0.01 * entropy).mean()


def policy(params, obs, key):
    log_probs = nn.log_softmax(actor.apply(params[0], obs))
    action = jax.random.categorical(key, log_probs)
    return action, pick(log_probs, action)


def sgd_step(learner, batch):
    params, opt_state = learner
    seen = batch.steps.obs, batch.steps.action, batch.steps.extras
    grads = jax.grad(loss)(params, *seen, batch.value, batch.advantage, batch.target)
    updates, opt_state = optimizer.update(grads, opt_state)
    return (optax.apply_updates(params, updates), opt_state), None


def update(state, key):
    learner, col, mon = state
    collect_key, batch_key = jax.random.split(key)
    col, steps, values, next_values = collector.collect_with_values(
        col, env, policy, value, learner[0], collect_key, num_steps=NUM_STEPS
    )
    buf = rollout.finish(rollout.from_steps(steps), values, next_values, gamma=0.99, lam=0.95)
    learner, _ = rollout.scan(
        buf, batch_key, sgd_step, learner, num_minibatches=MINIBATCHES, num_epochs=EPOCHS
    )
    mon = monitor.extend(mon, steps)
    return (learner, col, mon), monitor.summary(mon)


@jax.jit
def init(key):
    env_key, actor_key, critic_key, train_key = jax.random.split(key, 4)
    col = collector.init(env, env_key, num_envs=NUM_ENVS)
    params = actor.init(actor_key, col.obs), critic.init(critic_key, col.obs)
    return ((params, optimizer.init(params)), col, monitor.init(num_envs=NUM_ENVS)), train_key


def main():
    result = driver.run(update, *init(jax.random.key(0)), num_updates=NUM_UPDATES)
    print(float(result.metrics["return_mean"]))


if __name__ == "__main__":
    main()
