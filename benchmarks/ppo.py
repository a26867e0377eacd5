"""A whole PPO update on CartPole, against the same update written by hand.

Both sides share the networks, the loss and the optimizer: 4 epochs of 4 minibatches. The peer is
the usual single-file program: a scan over `vmap(env.step)` with a logging wrapper, GAE that treats
a time limit as a termination, and `permutation` + `take` in each epoch.
"""

import functools

import gymnax
import jax
import jax.numpy as jnp
import optax
from gymnax.wrappers.purerl import LogWrapper

from benchmarks._harness import Side, compare
from benchmarks._nets import init_mlp, mlp
from jaxroll import collector, envs, monitor, rollout

EPOCHS = MINIBATCHES = 4
GAMMA, LAM = 0.99, 0.95
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4))


def critic(params, obs):
    return mlp(params["critic"], obs)[:, 0]


def log_probs(params, obs):
    return jax.nn.log_softmax(mlp(params["actor"], obs))


def pick(logits, action):
    return jnp.take_along_axis(logits, action[:, None], 1)[:, 0]


def policy(params, obs, key):
    logits = log_probs(params, obs)
    action = jax.random.categorical(key, logits)
    return action, (pick(logits, action), critic(params, obs))


def sgd_step(learner, batch):
    obs, action, old_log_prob, advantage, target = batch
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

    def loss(params):
        logits = log_probs(params, obs)
        ratio = jnp.exp(pick(logits, action) - old_log_prob)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        entropy = -(jnp.exp(logits) * logits).sum(1)
        return (0.25 * (critic(params, obs) - target) ** 2 - gain - 0.01 * entropy).mean()

    params, opt_state = learner
    updates, opt_state = OPTIMIZER.update(jax.grad(loss)(params), opt_state)
    return (optax.apply_updates(params, updates), opt_state), None


def with_jaxroll(learner, num_envs, num_steps):
    env = envs.make("CartPole-v1")

    def update(state):
        learner, col, mon, key, _ = state
        key, collect_key, batch_key = jax.random.split(key, 3)
        params = learner[0]
        col, steps = collector.collect(col, env, policy, params, collect_key, num_steps=num_steps)
        mon = monitor.extend(mon, steps)
        buf = rollout.finish(
            rollout.from_steps(steps),
            steps.extras[1],
            lambda last: critic(params, last.next_obs),
            gamma=GAMMA,
            lam=LAM,
        )
        b = rollout.minibatches(buf, batch_key, num_minibatches=MINIBATCHES, num_epochs=EPOCHS)
        batches = b.steps.obs, b.steps.action, b.steps.extras[0], b.advantage, b.target
        learner, _ = jax.lax.scan(sgd_step, learner, batches)
        return learner, col, mon, key, monitor.summary(mon)["return_mean"]

    key = jax.random.key(1)
    col = collector.init(env, key, num_envs=num_envs)
    return Side(update, (learner, col, monitor.init(num_envs=num_envs), key, jnp.float32(0)))


def by_hand(learner, num_envs, num_steps):
    env, env_params = gymnax.make("CartPole-v1")
    env = LogWrapper(env)

    def update(state):
        learner, obs, env_state, key, _ = state

        def env_step(carry, _):
            obs, env_state, key = carry
            key, action_key, step_key = jax.random.split(key, 3)
            action, (log_prob, value) = policy(learner[0], obs, action_key)
            new_obs, env_state, reward, terminated, truncated, info = jax.vmap(
                env.step, (0, 0, 0, None)
            )(jax.random.split(step_key, num_envs), env_state, action, env_params)
            row = obs, action, log_prob, value, reward, terminated | truncated
            return (new_obs, env_state, key), (*row, info["returned_episode_returns"])

        (obs, env_state, key), trajectory = jax.lax.scan(
            env_step, (obs, env_state, key), length=num_steps
        )
        *seen, value, reward, done, returns = trajectory

        def gae_step(carry, row):
            (later, next_value), (value, reward, done) = carry, row
            now = reward + GAMMA * (1 - done) * (next_value + LAM * later) - value
            return (now, value), now

        last = jnp.zeros(num_envs), critic(learner[0], obs)
        _, advantage = jax.lax.scan(gae_step, last, (value, reward, done), reverse=True)
        flat = [x.reshape(-1, *x.shape[2:]) for x in (*seen, advantage, advantage + value)]

        def epoch(learner, key):
            order = jax.random.permutation(key, num_steps * num_envs)
            batches = [jnp.take(x, order, 0).reshape(MINIBATCHES, -1, *x.shape[1:]) for x in flat]
            return jax.lax.scan(sgd_step, learner, batches)

        key, batch_key = jax.random.split(key)
        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(batch_key, EPOCHS))
        return learner, obs, env_state, key, returns.mean(where=done)

    key = jax.random.key(1)
    start = jax.vmap(env.reset, (0, None))(jax.random.split(key, num_envs), env_params)
    return Side(update, jax.jit(update)((learner, *start, key, None)))


def measure(num_envs, num_steps):
    keys = jax.random.split(jax.random.key(0))
    params = {"actor": init_mlp(keys[0], 4, 64, 64, 2), "critic": init_mlp(keys[1], 4, 64, 64, 1)}
    learner = params, OPTIMIZER.init(params)
    sides = [build(learner, num_envs, num_steps) for build in (with_jaxroll, by_hand)]
    return compare(*sides, peer="the same PPO by hand", target=1.4)


def rows():
    for num_envs, num_steps in ((64, 128), (1024, 64)):
        name = f"whole PPO update, {num_envs} envs x {num_steps}"
        yield name, functools.partial(measure, num_envs, num_steps)
