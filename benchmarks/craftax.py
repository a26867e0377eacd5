"""Collection in Craftax-Classic, where generating a world costs far more than a step.

All sides run one 64-unit policy and keep observations, actions, rewards and flags. They start
from the same worlds, played for long enough that episodes end at their steady rate.
"""

import functools

import jax
import jax.numpy as jnp

from benchmarks._harness import Comparison, Side
from jaxroll import collector, envs

NAME = "Craftax-Classic-Symbolic-v1"
NUM_ENVS, NUM_STEPS, WARM_UP_STEPS = 128, 16, 640
ENVS_PER_RESET = 16


def policy(params, obs, key):
    return jax.random.categorical(key, jnp.tanh(obs @ params[0]) @ params[1]), None


@functools.cache
def ours():
    env = envs.from_craftax(NAME)

    def step(state):
        col, params, key, _ = state
        key, collect_key = jax.random.split(key)
        col, steps = collector.collect(col, env, policy, params, collect_key, num_steps=NUM_STEPS)
        return col, params, key, (steps.obs, steps.action, steps.reward, steps.done)

    keys = jax.random.split(jax.random.PRNGKey(0), 4)
    col = collector.init(env, keys[0], num_envs=NUM_ENVS)
    shapes = (col.obs.shape[1], 64), (64, env.action_space.n)
    params = [
        0.01 * jax.random.normal(k, shape) for k, shape in zip(keys[1:], shapes, strict=False)
    ]
    state = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, (col, params, keys[3], None))[3])
    state = (col, params, keys[3], state)
    warm_up = jax.jit(step, donate_argnums=0)
    for _ in range(WARM_UP_STEPS // NUM_STEPS):
        state = warm_up(state)
    return Side(step, state)


def by_hand(step_envs):
    """`step_envs(key, worlds, actions) -> (obs, worlds, reward, done)`, resets included."""

    def step(state):
        current, params, key, _ = state

        def one(current, keys):
            obs, worlds = current
            action, _ = policy(params, obs, keys[0])
            *current, reward, done = step_envs(keys[1], worlds, action)
            return tuple(current), (obs, action, reward, done)

        key, scan_key = jax.random.split(key)
        current, steps = jax.lax.scan(one, current, jax.random.split(scan_key, (NUM_STEPS, 2)))
        return current, params, key, steps

    col, *rest = ours().state
    return Side(step, ((col.obs, col._env_state), *rest))


def make(auto_reset):
    from craftax.craftax_env import make_craftax_env_from_name

    return make_craftax_env_from_name(NAME, auto_reset)


def resetting_every_step():
    env = make(auto_reset=True)

    def step_envs(key, worlds, action):
        return jax.vmap(env.step)(jax.random.split(key, NUM_ENVS), worlds, action)[:4]

    return by_hand(step_envs)


def resetting_optimistically():
    """A few worlds per step go to the environments that ended, and are shared if too many did."""
    env, num_resets = make(auto_reset=False), NUM_ENVS // ENVS_PER_RESET

    def step_envs(key, worlds, action):
        keys = jax.random.split(key, NUM_ENVS + num_resets)
        *stepped, reward, done, _ = jax.vmap(env.step)(keys[:NUM_ENVS], worlds, action)
        fresh = jax.vmap(env.reset)(keys[NUM_ENVS:])
        which = (jnp.cumsum(done) - 1) % num_resets

        def choose(new, old):
            return jnp.where(done.reshape(-1, *[1] * (old.ndim - 1)), new[which], old)

        return *jax.tree.map(choose, fresh, tuple(stepped)), reward, done

    return by_hand(step_envs)


def rows():
    def measure(theirs, peer, rounds):
        note = "time per step of the batch"
        options = {"peer": peer, "per_call": NUM_STEPS, "rounds": rounds}
        return Comparison(ours(), theirs(), note=note, **options)

    name = f"collect: Craftax-Classic, {NUM_ENVS} envs"
    every_step = (resetting_every_step, "a reset computed every step", 5)
    optimistic = (resetting_optimistically, f"one reset per {ENVS_PER_RESET} envs, shared", 15)
    yield f"{name}, against auto-reset", functools.partial(measure, *every_step)
    yield f"{name}, against optimistic resets", functools.partial(measure, *optimistic)
