"""Each estimator against rlax's under `vmap`, from the same rewards, values and flags."""

import functools

import jax
import jax.numpy as jnp
import rlax

from benchmarks._harness import Comparison, Side
from jaxroll import returns

T, N = 128, 1024
GAMMA, LAM = 0.99, 0.95


def over_envs(function, *arrays):
    return jax.vmap(function, 1, 1)(*arrays)


def discounts(terminated, truncated):
    return jnp.where(terminated | truncated, 0, GAMMA)


def rlax_gae(r, v, terminated, truncated, log_ratio):
    gae = rlax.truncated_generalized_advantage_estimation
    return over_envs(lambda r, d, v: gae(r, d, LAM, v), r, discounts(terminated, truncated), v)


def rlax_vtrace(r, v, terminated, truncated, log_ratio):
    arrays = v[:-1], v[1:], r, discounts(terminated, truncated), jnp.exp(log_ratio)
    out = over_envs(rlax.vtrace_td_error_and_advantage, *arrays)
    return out.errors + v[:-1], out.pg_advantage


def rlax_retrace(r, v, terminated, truncated, log_ratio):
    c = LAM * jnp.minimum(1, jnp.exp(log_ratio[1:]))
    arrays = v[1:-1], v[1:], r, discounts(terminated, truncated), c
    return over_envs(rlax.general_off_policy_returns_from_q_and_v, *arrays)


def plain(ours, theirs):
    """For the estimators that take rewards, next values and flags."""
    return (
        lambda r, v, a, b, _: ours(r, v[1:], a, b, gamma=GAMMA),
        lambda r, v, a, b, _: over_envs(theirs, r, discounts(a, b), v[1:]),
    )


PAIRS = {
    "GAE": (
        lambda r, v, a, b, _: returns.gae(r, v[:-1], v[1:], a, b, gamma=GAMMA, lam=LAM),
        rlax_gae,
    ),
    "discounted returns": plain(returns.discounted, rlax.discounted_returns),
    "lambda returns": plain(
        functools.partial(returns.lambda_returns, lam=LAM),
        functools.partial(rlax.lambda_returns, lambda_=LAM),
    ),
    "5-step returns": plain(
        functools.partial(returns.n_step, n=5),
        functools.partial(rlax.n_step_bootstrapped_returns, n=5),
    ),
    "V-trace": (
        lambda r, v, *rest: returns.vtrace(r, v[:-1], v[1:], *rest, gamma=GAMMA),
        rlax_vtrace,
    ),
    "Retrace": (
        lambda r, v, *rest: returns.retrace(r, v[:-1], v[1:], *rest, gamma=GAMMA, lam=LAM),
        rlax_retrace,
    ),
}


def measure(ours, theirs):
    keys = jax.random.split(jax.random.key(0), 5)
    data = (
        jax.random.normal(keys[0], (T, N)),
        jax.random.normal(keys[1], (T + 1, N)),
        jax.random.bernoulli(keys[2], 0.02, (T, N)),
        jax.random.bernoulli(keys[3], 0.01, (T, N)),
        jax.random.normal(keys[4], (T, N)),
    )
    sides = [Side(lambda s, f=f: (s[0], f(*s[0])), (data, f(*data))) for f in (ours, theirs)]
    return Comparison(*sides, peer="rlax")


def rows():
    for name, pair in PAIRS.items():
        yield f"{name}, {T} x {N}", functools.partial(measure, *pair)
