"""`collector.unroll` with `next_inputs`, against a scan by hand: a large carry, and a small one."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks._harness import Comparison, Side, with_outputs
from jaxroll import collector

FEATURES = 16


class Transformer(nn.Module):
    """Its carry has each layer's keys and values for the last steps, and how many are filled."""

    layers: int = 2
    window: int = 128
    width: int = 64

    def blank(self):
        return [jnp.zeros((self.window, 2 * self.width))] * self.layers, jnp.int32(0)

    @nn.compact
    def __call__(self, obs, carry):
        caches, age = carry
        x, after = nn.Dense(self.width)(obs), []
        seen = jnp.arange(self.window) >= self.window - 1 - age[:, None]
        for cache in caches:
            query, token = jnp.split(nn.Dense(3 * self.width)(x), [self.width], -1)
            after.append(jnp.concatenate([cache[:, 1:], token[:, None]], 1))
            keys, values = jnp.split(after[-1], 2, -1)
            scores = jnp.einsum("bd,bmd->bm", query, keys) / self.width**0.5
            x += jnp.einsum("bm,bmd->bd", nn.softmax(scores, where=seen), values)
            x += nn.Dense(self.width)(nn.relu(nn.Dense(self.width)(x)))
        return nn.Dense(4)(x), (after, age + 1)


class Gru(nn.Module):
    width: int = 128

    def blank(self):
        return jnp.zeros(self.width)

    @nn.compact
    def __call__(self, obs, carry):
        carry, x = nn.GRUCell(self.width)(carry, obs)
        return nn.Dense(4)(x), carry


def ours(net, params, obs, next_obs, done, start):
    options = {"carry": net.blank(), "next_inputs": next_obs}
    return collector.unroll(net.apply, params, obs, done, start, **options)[0]


def by_hand(net, params, obs, next_obs, done, start):
    def step(carry, row):
        q, carry = net.apply(params, row[0], carry)
        next_q, _ = net.apply(params, row[1], carry)
        reset = jax.vmap(lambda x, ended: jnp.where(ended, 0, x))
        return jax.tree.map(lambda x: reset(x, row[2]), carry), (q, next_q)

    return jax.lax.scan(step, start, (obs, next_obs, done))[1]


def gradient(unroll, net, params, *data):
    def loss(params):
        q, next_q = unroll(net, params, *data)
        return ((q - jax.lax.stop_gradient(next_q)) ** 2).mean()

    return jax.grad(loss)(params)


def measure(net, length, size, work):
    key = jax.random.key(0)
    obs = jax.random.normal(key, (2, length, size, FEATURES))
    start = jax.tree.map(lambda x: jnp.stack([x] * size), net.blank())
    done = jax.random.bernoulli(key, 0.01, (length, size))
    data = net.init(key, obs[0, 0], start), *obs, done, start

    def side(unroll):
        return with_outputs(lambda state: (state[0], work(unroll, net, *state[0])), (data, None))

    def megabytes(side: Side):
        compiled = jax.jit(side.step, donate_argnums=0).lower(side.state).compile()
        return f"{compiled.memory_analysis().temp_size_in_bytes / 1e6:,.1f} MB"

    sides = side(ours), side(by_hand)
    note = "temporaries: {} (peer {})".format(*map(megabytes, sides))
    return Comparison(*sides, peer="a scan by hand", note=note)


def rows():
    yield (
        "unroll a transformer with next_inputs, 128 x 64",
        functools.partial(measure, Transformer(), 128, 64, lambda unroll, *args: unroll(*args)),
    )
    yield (
        "unroll a GRU with next_inputs, and its gradient, 128 x 64",
        functools.partial(measure, Gru(), 128, 64, gradient),
    )
