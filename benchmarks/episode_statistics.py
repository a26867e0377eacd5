"""The monitor and the reward scaler, against the scans that a script would write for them."""

import functools

import jax
import jax.numpy as jnp

from benchmarks._harness import Comparison, with_outputs
from jaxroll import Transition, monitor, reward_scaler

T, GAMMA = 128, 0.99


def running_sums(first, steps, decay):
    def step(total, row):
        total = decay * total + row[0]
        return jnp.where(row[1], 0, total), total

    return jax.lax.scan(step, first, (steps.reward, steps.done))


def mean_return(running, steps):
    running, returns = running_sums(running, steps, 1)
    return running, returns.mean(where=steps.done)


def scale(running, steps):
    running, returns = running_sums(running, steps, GAMMA)
    return running, steps.reward / returns.std()


def our_scale(scaler, steps):
    scaler, steps = reward_scaler.apply(scaler, steps, gamma=GAMMA)
    return scaler, steps.reward


def build(init, ours, theirs, peer, num_envs):
    reward, end = jax.random.uniform(jax.random.key(0), (2, T, num_envs))
    steps = Transition(None, None, reward, end < 0.02, end > 0.99, None)
    ids = 2**16 * jnp.arange(num_envs, dtype=jnp.uint32) + jnp.arange(T, dtype=jnp.uint32)[:, None]
    steps = steps.replace(step_id=ids | jnp.uint32(2**31))  # as collected ones have

    def side(function, state):
        def step(carry):
            state, output = function(*carry[:2])
            return state, carry[1], output

        return with_outputs(step, (state, steps, None))

    return Comparison(side(ours, init(num_envs=num_envs)), side(theirs, jnp.zeros(num_envs)), peer)


def rows():
    row = functools.partial
    extend = monitor.init, lambda mon, steps: (monitor.extend(mon, steps), None), mean_return
    peer = "a scan that keeps only the mean return"
    for n in (64, 1024):
        yield f"monitor.extend, {T} x {n}", row(build, *extend, peer, n)
    peer = "a scan that keeps no running statistics"
    yield (
        f"reward_scaler.apply, {T} x 1024",
        row(build, reward_scaler.init, our_scale, scale, peer, 1024),
    )
