"""The small networks that both sides of a benchmark use."""

import itertools

import jax
import jax.numpy as jnp


def init_mlp(key, *sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(k, (a, b)) / a**0.5, jnp.zeros(b))
        for k, (a, b) in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def mlp(layers, x):
    x = x.reshape(len(x), -1).astype(jnp.float32)
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]
