"""One epoch of `rollout.minibatches` against `jax.random.permutation` and `take`."""

import functools

import jax
import jax.numpy as jnp

from benchmarks._harness import Comparison, with_outputs
from jaxroll import Transition, rollout


def measure(num_steps, num_envs):
    shape, key = (num_steps, num_envs), jax.random.key(0)
    x, no = jax.random.normal(key, shape), jnp.zeros(shape, bool)
    steps = Transition(jax.random.normal(key, (*shape, 4)), x.astype(int), x, no, no, None, x)
    buf = rollout.finish(rollout.from_steps(steps), x, x, gamma=0.99, lam=0.95)

    def used_by_ppo(b):
        return b.steps.obs, b.steps.action, b.steps.extras, b.value, b.advantage, b.target

    def ours(buf, key):
        return used_by_ppo(rollout.minibatches(buf, key, num_minibatches=4))

    def theirs(buf, key):
        order = jax.random.permutation(key, num_steps * num_envs)
        flat = [x.reshape(-1, *x.shape[2:]) for x in used_by_ppo(buf)]
        return [jnp.take(x, order, axis=0).reshape(4, -1, *x.shape[1:]) for x in flat]

    def side(epoch):
        def step(state):
            buf, key, _ = state
            key, use = jax.random.split(key)
            return buf, key, epoch(buf, use)

        return with_outputs(step, (buf, key, None))

    size = sum(x.nbytes for x in used_by_ppo(buf))
    return Comparison(side(ours), side(theirs), peer="permutation + take", bytes_moved=size)


def rows():
    for steps, envs in ((128, 128), (128, 2048), (100, 200), (127, 1996)):
        name = f"shuffle and gather {steps * envs:,} rows"
        yield name, functools.partial(measure, steps, envs)
