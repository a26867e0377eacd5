"""A traced `n`, and a discount for each head."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxroll
from jaxroll import replay
from tests.support import assert_trees_close, at, compilations, random_steps

T, N, B, MAX_N = 9, 2, 64, 7
KEY = jax.random.key(0)
GAMMA = np.float32([[0.5, -0.9]])
KINDS = {
    "plain": {},
    "compact": {"compact": True, "episode_capacity": 12, "track_episodes": True},
    "stacked": {"frame_stack": 2, "episode_capacity": 12, "priority_exponent": 1.0},
}


def make_steps():
    steps = random_steps(3, (T, N), (2,), end_rate=0.1)
    for t in range(T):
        if t:
            goes_on = ~(steps.terminated | steps.truncated)[t - 1]
            steps.obs[t, goes_on] = steps.next_obs[t - 1, goes_on]
        steps.next_obs[t, :, 0] = steps.obs[t, :, 1]
    return steps


STEPS = make_steps()


def filled(**options):
    """The ring has wrapped, and is shorter than the longest window."""
    return replay.extend(replay.init(at(STEPS, 0, 0), capacity=6 * N, num_envs=N, **options), STEPS)


def window(index, n):
    first, env = divmod(index, N)
    reward, discount = 0, 1
    for t in range(first, min(first + n, T)):
        last = at(STEPS, t, env)
        reward, discount = reward + discount * last.reward, discount * GAMMA[0]
        if last.terminated or last.truncated:
            break
    step = last.replace(obs=STEPS.obs[first, env], action=index, reward=reward)
    return step, discount * (not last.terminated)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sweep_over_n_matches_a_python_loop(kind):
    def draw(buf, n):
        return replay.sample_n_step(buf, KEY, B, n=n, max_n=MAX_N, gamma=GAMMA)

    ns = np.int32([*range(1, MAX_N + 1), 0, -1, MAX_N + 1])
    batches = jax.device_get(jax.jit(jax.vmap(draw, (None, 0)))(filled(**KINDS[kind]), ns))
    drawn = batches.data.terminated[MAX_N - 1], batches.data.truncated[MAX_N - 1]
    assert all(flag.any() for flag in drawn)
    for i, n in enumerate(ns[:MAX_N]):
        batch = at(batches, i)
        expected = jax.tree.map(lambda *xs: np.stack(xs), *(window(x, n) for x in batch.index))
        assert_trees_close((batch.data, batch.discount), expected, 1e-6)
        assert batch.valid.all() and batch.weight.all()
    outside = at(batches, slice(MAX_N, None))
    assert np.isnan(outside.discount).all()
    assert not any(x.any() for x in jax.tree.leaves((outside.data, outside.valid, outside.weight)))


def test_one_program_gives_what_each_fixed_n_gives():
    buf = filled(priority_exponent=1.0)
    fixed = replay.sample_n_step(buf, KEY, B, n=2, gamma=0.5)
    replay.sample_n_step(buf, KEY, B, n=3, max_n=3, gamma=0.5)
    with compilations() as compiled:
        assert_trees_close(replay.sample_n_step(buf, KEY, B, n=2, max_n=3, gamma=0.5), fixed, 1e-6)
    assert not compiled and fixed.discount.shape == (B,)

    bad = jax.jit(lambda n: replay.sample_n_step(buf, KEY, B, n=n, max_n=3, gamma=0.5))(4)
    with pytest.raises(jaxroll.FaultError, match="finite"):
        jaxroll.check(replay.update_priorities(buf, bad.index, bad.discount))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": jnp.int32(2)}, "also give max_n"),
        ({"n": 4, "max_n": 3}, "With max_n=3, n must be from 1 to 3, got 4"),
        ({"n": jnp.int32(0), "max_n": 3}, "n must be from 1 to 3, got 0"),
        ({"n": 2.0, "max_n": 3}, "n must be an int"),
        ({"n": jnp.float32(2), "max_n": 3}, "n: expected dtype int32"),
        ({"n": jnp.ones(2, int), "max_n": 3}, r"n: expected shape \(\)"),
        ({"max_n": 0}, "max_n must be at least 1"),
        ({"gamma": [0.5, 0.5]}, r"all the axes of \(1, 2\), each of that size or 1"),
        ({"gamma": np.ones((2, 1))}, r"got shape \(2, 1\)"),
        ({"gamma": np.ones((1, 3))}, r"got shape \(1, 3\)"),
        ({"gamma": np.float32([[0.5, 2]])}, "gamma must be from -1 to 1, got 2"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replay.sample_n_step(filled(), KEY, 2, **{"n": 1, "gamma": 0.5} | options)
