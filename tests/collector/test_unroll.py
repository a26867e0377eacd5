import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import collector, envs

L, B, A = 6, 2, 3


def count(params, x, carry):
    return carry, carry + x["shared"][:, None, None]


def test_each_agent_is_reset_by_its_own_flag():
    rng = np.random.default_rng(0)
    x, done = rng.random((L, B), np.float32), rng.random((L, B, A)) < 0.3
    initial, start = rng.random((A, A), np.float32), rng.random((B, A, A), np.float32)
    outputs, last = collector.unroll(count, None, {"shared": x}, done, start, carry=initial)
    for b, a in np.ndindex(B, A):
        carry = start[b, a]
        for t in range(L):
            np.testing.assert_allclose(np.asarray(outputs)[t, b, a], carry, 1e-6)
            carry = initial[a] if done[t, b, a] else carry + x[t, b]
        np.testing.assert_allclose(np.asarray(last)[b, a], carry, 1e-6)


def test_flags_per_agent_need_a_carry_per_agent():
    x, done = {"shared": np.zeros((L, B))}, np.zeros((L, B, A), bool)
    with pytest.raises(ValueError, match=r"per agent, carry: expected leading axes \(3,\)"):
        collector.unroll(count, None, x, done, np.zeros((B, 5)), carry=np.zeros(5))


def decay(weight, x, carry):
    carry = weight * carry + x
    return carry, carry


def by_hand(weight, x, next_x, done, start, burn_in):
    """The outputs for x and next_x, each with its derivative by the weight, and the last carry."""
    carry, slope, rows = start, 0.0, []
    for t in range(L):
        learns = t >= burn_in
        carry, slope = weight * carry + x[t], learns * (weight * slope + carry)
        rows.append([carry, weight * carry + next_x[t], slope, learns * (weight * slope + carry)])
        carry, slope = np.where(done[t], 7.0, carry), np.where(done[t], 0.0, slope)
    return np.swapaxes(rows, 0, 1), carry


@pytest.mark.parametrize("burn_in", [0, 1, 3, L - 1])
def test_next_inputs_see_the_carry_before_a_reset_and_a_burn_in_has_no_gradient(burn_in):
    rng = np.random.default_rng(burn_in)
    (x, next_x), start = rng.random((2, L, 8), np.float32), rng.random(8, np.float32)
    done = rng.random((L, 8)) < 0.3
    expected, carry = by_hand(0.5, x, next_x, done, start, burn_in)

    def run(weight, **options):
        return collector.unroll(
            decay, weight, x, done, start, carry=7.0, burn_in=burn_in, **options
        )

    @jax.jit
    def results(weight):
        both = jax.jvp(lambda w: run(w, next_inputs=next_x), [weight], [jnp.ones_like(weight)])
        return both, run(weight)[0], jax.grad(lambda w: run(w)[0].sum())(weight)

    ((outputs, last), (slopes, _)), alone, gradient = jax.device_get(results(0.5))
    np.testing.assert_allclose([*outputs, *slopes], expected, 1e-5)
    np.testing.assert_allclose(last, carry, 1e-5)
    np.testing.assert_allclose(alone, expected[0], 1e-5)
    np.testing.assert_allclose(gradient, expected[2].sum(), 1e-5)


@pytest.mark.parametrize("burn_in", [0, 32])
def test_next_inputs_keep_no_carry_for_each_step(burn_in, default_code_generator):
    def cell(weight, x, memory):
        memory = jnp.concatenate([memory[:, 1:], weight * x[:, None]], 1)
        return memory.std(1), memory

    def run(weight, x, next_x, done, start):
        options = {"carry": jnp.zeros(4096), "burn_in": burn_in, "next_inputs": next_x}
        return collector.unroll(cell, weight, x, done, start, **options)

    x, start = np.zeros((64, 8), np.float32), np.zeros((8, 4096), np.float32)
    compiled = jax.jit(run).lower(0.5, x, x, x > 0, start).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * start.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"burn_in": L}, "burn_in=6 leaves none of the 6 steps"),
        ({"burn_in": -1}, "burn_in"),
        ({"next_inputs": np.zeros((L - 1, B))}, r"next_inputs: expected shape \(6, 2\)"),
    ],
)
def test_bad_options_are_named(options, message):
    x, done = np.zeros((L, B)), np.zeros((L, B), bool)
    with pytest.raises(ValueError, match=message):
        collector.unroll(decay, 0.5, x, done, np.zeros(B), carry=0.0, **options)


def test_an_error_in_a_policy_names_the_arguments_that_shape_its_call():
    def needs_sixteen(params, obs, key, carry):
        return jnp.where(jnp.arange(16) < 8, obs[:, 0] > 0, False), None, carry

    env = envs.make("CartPole-v1")
    with pytest.raises(TypeError, match=r"a carry only if .* has carry="):
        collector.example(env, needs_sixteen, None)
    with pytest.raises(ValueError, match=r"obs \[4, ...\] for num_envs=4"):
        collector.evaluate(env, needs_sixteen, None, jax.random.key(0), num_episodes=4, carry=0.0)
