import functools
import itertools
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

from jaxroll import returns
from jaxroll._core import platforms
from tests.support import random_steps

T, N = 7, 3
NAMES = ["gae", "lambda_returns", "discounted", "n_step", "vtrace", "retrace"]


def data(seed, end_rate=0.2):
    s = random_steps(seed, (T, N), end_rate=end_rate)
    return {
        "reward": s.reward,
        "value": s.obs[..., 0],
        "next_value": s.next_obs[..., 0],
        "terminated": s.terminated,
        "truncated": s.truncated,
        "log_ratio": s.obs[..., 1],
    }


def estimate(name, d, gamma=0.9, lam=0.8, **options):
    d = dict(d)
    if name not in ("vtrace", "retrace"):
        del d["log_ratio"]
        if name != "gae":
            del d["value"]
    options |= {"discounted": {}, "n_step": {"n": 3}}.get(name, {"lam": lam})
    out = getattr(returns, name)(**d, gamma=gamma, **options)
    return jnp.stack(out, -1) if name == "vtrace" else out


def forward_view(name, d, t, gamma, lam):
    """Each estimate from its definition as a sum over the rest of the episode, for one env."""
    r, v, rho = d["reward"], d["value"], np.minimum(1, np.exp(d["log_ratio"]))
    nv = np.where(d["terminated"], 0, d["next_value"])
    end = next(k for k in range(t, T) if d["terminated"][k] or d["truncated"][k] or k == T - 1)
    g, lam = np.broadcast_to(gamma, T), np.broadcast_to(lam, T)
    delta, rest = r + g * nv - v, range(t, end + 1)

    def trace(first, k):
        return (g * lam)[first:k].prod()

    def up_to(last):
        return (
            sum(g[t:k].prod() * r[k] for k in range(t, last + 1))
            + g[t : last + 1].prod() * nv[last]
        )

    def error(s):
        terms = range(s, end + 1)
        return sum(trace(s, k) * rho[s : k + 1].prod() * delta[k] for k in terms)

    return {
        "gae": lambda: sum(trace(t, k) * delta[k] for k in rest),
        "discounted": lambda: up_to(end),
        "n_step": lambda: up_to(min(end, t + 2)),
        "lambda_returns": lambda: (
            sum((1 - lam[k]) * lam[t:k].prod() * up_to(k) for k in rest[:-1])
            + lam[t:end].prod() * up_to(end)
        ),
        "vtrace": lambda: [v[t] + error(t), rho[t] * (delta[t] + g[t] * lam[t] * error(t + 1))],
        "retrace": lambda: (
            v[t] + sum(trace(t, k) * rho[t + 1 : k + 1].prod() * delta[k] for k in rest)
        ),
    }[name]()


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("name", NAMES)
@given(seed=st.integers(0, 10**6), gamma=st.floats(0, 1), lam=st.floats(0, 1))
def test_matches_its_definition(name, seed, gamma, lam):
    d = data(seed)
    columns = [{key: x[:, n] for key, x in d.items()} for n in range(N)]
    expected = [[forward_view(name, c, t, gamma, lam) for c in columns] for t in range(T)]
    np.testing.assert_allclose(estimate(name, d, gamma, lam), expected, atol=1e-5)


@jax.jit
def all_estimates(d, gamma, lam):
    return {name: estimate(name, d, gamma, lam) for name in NAMES}


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize(
    ("axes", "lam_axes", "per_agent"),
    [((T, N, 1), (T, N, N), "terminated"), ((1, 1, N), (1, N, 1), "truncated")],
    ids=["step", "head"],
)
def test_gamma_lam_and_flags_that_vary_match_the_definitions(axes, lam_axes, per_agent):
    for seed in range(3):
        heads = [data(N * seed + head, end_rate=0.1) for head in range(N)]  # as many as envs
        d = jax.tree.map(lambda *x: np.stack(x, -1), *heads)
        shared = {key: heads[0][key] for key in {"terminated", "truncated"} - {per_agent}}
        gamma = np.random.default_rng(seed).uniform(-1, 1, axes).astype(np.float32)
        lam = np.random.default_rng(seed + 1).random(lam_axes, np.float32)
        got = jax.device_get(all_estimates(d | shared, gamma, lam))
        for name, n, head in itertools.product(NAMES, range(N), range(N)):
            column = {key: x[:, n] for key, x in (heads[head] | shared).items()}
            own = [np.broadcast_to(x, (T, N, N))[:, n, head] for x in (gamma, lam)]
            expected = [forward_view(name, column, t, *own) for t in range(T)]
            np.testing.assert_allclose(got[name][:, n, head], expected, atol=1e-5, err_msg=name)


@pytest.mark.usefixtures("both_sides")
def test_a_discount_is_ignored_where_terminated_and_stays_in_its_episode():
    ones, ends = np.ones(4, np.float32), np.array([False, True, False, False])

    def first_episode(gamma):
        out = returns.discounted(ones, ones, ends, ends & False, gamma=gamma, stop_gradient=False)
        return out[:2].sum()

    total, slope = jax.jit(jax.value_and_grad(first_episode))(np.float32([0.5, *[np.nan] * 3]))
    assert (total, slope.tolist()) == (2.5, [1, 0, 0, 0])


@pytest.mark.parametrize(("varying", "side"), [("gamma", None), ("lam", "cuda")])
def test_nan_in_gamma_or_lam_reaches_neither_an_earlier_episode_nor_the_other(varying, side):
    d = data(1, end_rate=0)
    d["truncated"][3] = True

    @jax.jit
    @jax.value_and_grad
    def first_episode(settings):
        names = "gae", "lambda_returns", "vtrace", "retrace"
        return sum(estimate(x, d, **settings, stop_gradient=False)[:4].sum() for x in names)

    clean = np.full((T, N), 0.7, np.float32)
    dirty = clean.copy()
    dirty[3 if varying == "lam" else 4 :] = np.nan  # A truncated step still has a discount.
    with platforms.forced(side):
        results = [first_episode({"gamma": 0.9, "lam": 0.8, varying: x}) for x in (clean, dirty)]
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(results))
    chex.assert_trees_all_equal(*results)


@pytest.mark.parametrize("shape", [(T,), (T, T), (1,), (T, T, 2), (T, T, T, 1)], ids=str)
@pytest.mark.parametrize("name", ["gamma", "lam"])
def test_no_axis_of_gamma_or_lam_is_guessed(name, shape):
    x, no = np.zeros((T, T, T)), np.zeros((T, T), bool)
    with pytest.raises(ValueError, match=f"{name} must be a scalar, or have all the axes"):
        returns.lambda_returns(x, x, no, no, **{"gamma": 1, "lam": 1, name: np.ones(shape)})


@pytest.mark.parametrize(
    ("terminal", "lam"), [(False, 0.8), (True, 0.8), (False, np.linspace(0, 1, T, dtype="f"))]
)
def test_one_episode_agrees_with_rlax(terminal, lam):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import rlax
    d = {key: jnp.asarray(x[:, 0]) for key, x in data(0, end_rate=0).items()}
    v = jnp.append(d["value"], 0.7)
    d |= {"next_value": v[1:], "terminated": d["terminated"].at[-1].set(terminal)}
    r, g, rho = d["reward"], jnp.where(d["terminated"], 0, 0.9), jnp.exp(d["log_ratio"])
    with jax.numpy_dtype_promotion("standard"):
        vtrace = rlax.vtrace_td_error_and_advantage(v[:-1], v[1:], r, g, rho, lam)
        c = np.broadcast_to(lam, T)[:-1] * jnp.minimum(1, rho[1:])
        expected = {
            "gae": rlax.truncated_generalized_advantage_estimation(r, g, lam, v),
            "lambda_returns": rlax.lambda_returns(r, g, v[1:], lam),
            "discounted": rlax.discounted_returns(r, g, v[1:]),
            "n_step": rlax.n_step_bootstrapped_returns(r, g, v[1:], 3),
            "vtrace": jnp.stack([vtrace.errors + v[:-1], vtrace.pg_advantage], -1),
            "retrace": rlax.general_off_policy_returns_from_q_and_v(v[1:-1], v[1:], r, g, c),
        }
    for name in NAMES:
        got = estimate(name, d, lam=lam)
        np.testing.assert_allclose(got, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_truncation_bootstraps_and_termination_wins(terminated, truncated, target):
    flags = np.array([terminated, False]), np.array([truncated, False])
    out = returns.gae(np.ones(2), np.zeros(2), np.array([10.0, 0]), *flags, gamma=0.9, lam=0.95)
    assert out[0] == pytest.approx(target)


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.value_and_grad, argnums=(1, 2))
def first_four_steps(name, floats, settings, flags):
    return estimate(name, floats | flags, **settings, stop_gradient=False)[:4].sum()


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_nothing_leaks_from_the_next_episode(name, flag):
    clean = data(1, end_rate=0)
    clean[flag][3] = True
    flags = {key: clean.pop(key) for key in ("terminated", "truncated")}
    dirty = {key: np.where(np.arange(T)[:, None] > 3, np.nan, x) for key, x in clean.items()}
    if flag == "terminated":
        dirty["next_value"][3] = np.inf

    settings = {"gamma": 0.9, "lam": 0.8}
    if name == "vtrace":
        settings |= {"clip_rho": 1.1, "clip_c": 0.9, "clip_pg_rho": 1.2}
    expected = first_four_steps(name, clean, settings, flags)
    assert expected[1][1]["gamma"] != 0
    chex.assert_trees_all_equal(first_four_steps(name, dirty, settings, flags), expected)


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_finite_differences(name):
    floats = data(4)
    flags = {key: floats.pop(key) for key in ("terminated", "truncated")}

    @jax.jit
    def result(floats, gamma, lam):
        return estimate(name, floats | flags, gamma, lam, stop_gradient=False)

    with jax.enable_x64():
        floats = jax.tree.map(lambda x: jnp.asarray(x, jnp.float64), floats)
        check_grads(result, (floats, 0.9, 0.8), order=1, eps=1e-6)


@pytest.mark.usefixtures("both_sides")
def test_bfloat16_rewards_accumulate_in_float32():
    reward, no = jnp.ones(1000, jnp.bfloat16), jnp.zeros(1000, bool)
    out = returns.discounted(reward, jnp.zeros_like(reward), no, no, gamma=0.999)
    assert out[0] == pytest.approx(632.3, abs=0.1)


@pytest.mark.parametrize("name", NAMES)
def test_gradients_are_stopped_by_default(name):
    d = data(2)
    total = lambda v: estimate(name, d | {"value": v, "next_value": v}).sum()  # noqa: E731
    assert not jax.grad(total)(d["value"]).any()


@pytest.mark.usefixtures("both_sides")
def test_trailing_reward_axes_and_swept_hyperparameters():
    d = data(3)
    both = d | {key: np.stack([d[key], -d[key]], -1) for key in ("reward", "value", "next_value")}
    swept = jax.vmap(functools.partial(estimate, "vtrace", both))(jnp.array([0.5, 0.9]))
    np.testing.assert_allclose(swept[1, :, :, 0], estimate("vtrace", d), atol=1e-6)
    np.testing.assert_allclose(swept[0, :, :, 1], -estimate("vtrace", d, 0.5), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": np.zeros((T, N, 1))}, "value: expected"),
        ({"next_value": np.zeros((T + 1, N))}, "next_value: expected"),
        ({"terminated": np.zeros((T, N))}, "terminated: expected dtype bool"),
        ({"truncated": np.zeros(T, bool)}, "truncated: expected shape"),
        ({"log_ratio": np.zeros(N)}, "log_ratio: expected"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimate("vtrace", data(0) | change)
