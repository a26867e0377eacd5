"""The recipes of docs/memory.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroll import collector, rollout
from tests.recipes import recipe
from tests.support import stop_with_chance, walk

T, N, KEY = 8, 6, jax.random.key(0)


def collect_twice(cell, params, blank):
    """Returns the carry between two rollouts, and the steps of both. Extras are the outputs."""

    def policy(params, obs, key, carry):
        output, after = cell(params, obs, carry)
        return stop_with_chance(0.15, obs, key)[0], output, after

    env = walk(max_steps=6)

    def once(col, key):
        after, steps = collector.collect(col, env, policy, params, key, num_steps=T)
        return after, (col.carry, steps)

    col = collector.init(env, KEY, num_envs=N, carry=blank)
    _, (carries, steps) = jax.lax.scan(once, col, jax.random.split(KEY))
    both = jax.tree.map(lambda x: np.concatenate(np.asarray(x)), steps)
    assert both.terminated[T:].any() and both.truncated[T:].any()
    return *jax.tree.map(lambda x: x[1], (carries, steps)), both


def episode_so_far(steps, t, n):
    """The observations of step t's episode, up to and including its own."""
    ends = np.flatnonzero((steps.terminated | steps.truncated)[:t, n])
    return steps.obs[ends[-1] + 1 if len(ends) else 0 : t + 1, n]


@pytest.mark.parametrize("size", [3, T + 2])
def test_a_step_recalls_the_last_tokens_of_its_own_episode(size):
    remember, recall = (recipe("memory.md", name) for name in ("remember", "recall"))

    def cell(params, obs, memory):
        return remember(memory, obs)

    blank = jnp.zeros((size, 2)), jnp.zeros(size, bool)
    start, steps, both = collect_twice(cell, None, blank)

    @jax.jit
    def look_up(start, steps):
        buf = rollout.with_targets(rollout.from_steps(steps))
        batch = rollout.sample(buf, KEY, 0, num_minibatches=1)
        seq = rollout.sample(buf, KEY, 0, num_minibatches=1, sequence_length=4)
        first = recall(start, steps.extras, tuple(x[0] for x in seq.index))
        _, replayed = collector.unroll(
            lambda _, x, memory: (None, remember(memory, x)[1]),
            *(None, seq.steps.obs[:-1], seq.steps.done[:-1], first),
            carry=blank,
        )
        last = tuple(x[-1] for x in seq.index)
        return (*batch.index, *recall(start, steps.extras, batch.index)), (*last, *replayed)

    for found in jax.device_get(look_up(start, steps)):
        for t, n, tokens, real in zip(*found, strict=True):
            expected = episode_so_far(both, T + t, n)[:-1][-size:]
            np.testing.assert_array_equal(tokens[real], expected)


parallel_scan = jax.jit(recipe("memory.md", "parallel_scan"))


@given(st.integers(0, 2**16), st.sampled_from([0, 0.3, 1]))
def test_the_parallel_scan_equals_a_loop(seed, end_rate):
    rng = np.random.default_rng(seed)
    a, b = (rng.normal(size=(2, 7, N, 3)) + 1j * rng.normal(size=(2, 7, N, 3))).astype("complex64")
    start, blank = rng.normal(size=(N, 3)).astype("complex64"), np.arange(3, dtype="complex64")
    done = rng.random((7, N)) < end_rate
    h, expected = start, []
    for t in range(7):
        expected.append(a[t] * h + b[t])
        h = np.where(done[t, :, None], blank, expected[-1])
    np.testing.assert_allclose(parallel_scan(a, b, done, start, blank), expected, 1e-4, 1e-4)


def test_a_first_carry_comes_from_each_episodes_prompt_and_is_learned():
    def decay(weight, obs, h):
        h = 0.5 * h + obs
        return h, h

    wrapped = recipe("memory.md", "with_first_carry")(decay, lambda weight, obs: weight * obs)
    blank = jnp.zeros(2), True
    start, steps, both = collect_twice(wrapped, 3.0, blank)

    expected, slope = np.zeros((2, T, N, 2))
    for t, n in np.ndindex(T, N):
        seen = episode_so_far(both, T + t, n)
        expected[t, n] = 0.5 ** np.arange(len(seen))[::-1] @ seen + 0.5 ** len(seen) * 3 * seen[0]
        if len(seen) <= t + 1:  # The episode began within the sequence.
            slope[t, n] = 0.5 ** len(seen) * seen[0]

    def replay(weight):
        return collector.unroll(wrapped, weight, steps.obs, steps.done, start, carry=blank)[0]

    outputs, slopes = jax.jit(lambda: jax.jvp(replay, [3.0], [1.0]))()
    np.testing.assert_allclose(steps.extras, expected, 1e-5)
    np.testing.assert_allclose(outputs, expected, 1e-5)
    np.testing.assert_allclose(slopes, slope, 1e-5)
