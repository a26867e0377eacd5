"""How often each step is drawn, and with what weight."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxroll
from jaxroll import Transition, replay
from jaxroll._math.bits import below
from jaxroll.replay._samplers import _descent, _sum_tree

KEY = jax.random.key(0)
DRAWS = 60_000


def numbered(rows, num_envs=3, length=21, **options):
    """A buffer whose steps hold their own index."""
    buf = replay.init(0, capacity=length * num_envs, num_envs=num_envs, **options)
    return replay.extend(buf, np.arange(rows * num_envs).reshape(rows, num_envs))


def assert_frequencies(drawn, values, weights=None):
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, np.float64)
    counts = np.bincount(np.asarray(drawn).ravel(), minlength=max(values) + 1)[values]
    assert counts[weights > 0].sum() == drawn.size
    expected = weights[weights > 0] / weights.sum() * drawn.size
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 1e-3


@pytest.mark.parametrize("rows", [5, 30])
def test_uniform_over_what_is_stored(rows):
    batch = replay.sample(numbered(rows), KEY, DRAWS)
    assert_frequencies(batch.data, np.arange(max(rows - 21, 0) * 3, rows * 3))
    np.testing.assert_array_equal(batch.index, batch.data)


def test_uniform_sequences_take_every_full_window():
    batch = replay.sample_sequences(numbered(30), KEY, DRAWS, length=4)
    assert_frequencies(batch.data[0], np.arange(9 * 3, 27 * 3))
    assert batch.same_episode is None


def test_no_modulo_bias():
    limit = 2**32 * 2 // 9  # 32 bits modulo this would put 5/9 of the draws in the lower half
    bits = jax.random.bits(KEY, (2, DRAWS), jnp.uint32)
    drawn = np.asarray(jax.jit(below)(bits, np.int32(limit)), np.int64)
    assert_frequencies(drawn * 10 // limit, np.arange(10))
    high, low = np.asarray(bits).astype(object)
    np.testing.assert_array_equal(drawn, (high * 2**32 + low) * limit >> 64)


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("rows", [0, 5, 30])
def test_no_repeats(rows):
    buf, stored = numbered(rows), np.arange(max(rows - 21, 0) * 3, rows * 3)
    draw = jax.vmap(lambda key: replay.sample(buf, key, 20, replace=False))
    batch = jax.device_get(draw(jax.random.split(KEY, 2000)))
    for data, valid in zip(batch.data, batch.valid, strict=True):
        assert len(set(data[valid])) == valid.sum() == min(20, len(stored))
    assert not batch.data[~batch.valid].any()
    if rows:
        assert_frequencies(batch.data[:, 0], stored)


@pytest.mark.usefixtures("both_sides")
def test_in_proportion_to_priority():
    stored = np.arange(27, 90)
    priority = np.random.default_rng(0).choice([0, 1, -2, 5, 30], 63).astype(np.float32)
    buf = replay.update_priorities(numbered(30, priority_exponent=0.6), stored, priority)
    chance = np.abs(priority) ** 0.6
    batch = replay.sample(buf, KEY, DRAWS, beta=0.4)
    assert_frequencies(batch.data, stored, chance)
    weight = chance[np.asarray(batch.data) - 27] ** -0.4
    np.testing.assert_allclose(batch.weight, weight / weight.max(), rtol=1e-5)


@functools.cache
def prioritized_batches():
    buf = numbered(5, priority_exponent=1.0)
    draw = jax.vmap(lambda key: replay.sample(buf, key, 32).data)
    return np.asarray(draw(jax.random.split(KEY, 20_000)))


@pytest.mark.parametrize("lag", [1, 2, 16])
def test_prioritized_draws_of_one_batch_are_independent(lag):
    data = prioritized_batches()
    assert_frequencies(data[:, 0] * 15 + data[:, lag], np.arange(225))


def test_priorities_one_and_three_in_different_envs():
    step = Transition(0.0, 0, 0.0, False, False, 0.0)
    buf = replay.init(step, capacity=8, num_envs=2, priority_exponent=1)
    buf = replay.add(buf, jax.tree.map(lambda x: np.array([x, x]), step))
    buf = replay.update_priorities(buf, np.array([0, 1]), np.array([1.0, 3.0]))
    batch = replay.sample_n_step(buf, KEY, 4000, n=2, gamma=0.9)
    assert_frequencies(batch.index, [0, 1], [1, 3])
    np.testing.assert_allclose(batch.weight, np.where(batch.index == 0, 1, 1 / 3), rtol=1e-6)


def test_all_priorities_zero_draws_stored_steps():
    buf = numbered(5, priority_exponent=0.6)
    buf = replay.update_priorities(buf, np.arange(15), np.zeros(15))
    batch = replay.sample(buf, KEY, DRAWS, beta=0.4)
    assert_frequencies(batch.data, np.arange(15))
    assert (np.asarray(batch.weight) == 1).all()


def test_a_huge_priority_leaves_no_trace():
    buf = numbered(5, priority_exponent=1.0)
    for priority in (1e8, 1.0):
        buf = replay.update_priorities(buf, 7, priority)
    assert np.asarray(buf._sampler.forest[-1]).sum() == 15
    assert_frequencies(replay.sample(buf, KEY, DRAWS, beta=0.4).data, np.arange(15))


@pytest.mark.usefixtures("both_sides")
def test_refused_priorities_are_reported_and_change_nothing():
    before = numbered(30, priority_exponent=1.0)
    stale = replay.update_priorities(before, 0, 5.0)
    jaxroll.check(stale)
    index, priority = np.array([40, 41, 42, -1, 90]), np.array([np.nan, np.inf, 3e38, 2, 2])
    after = replay.update_priorities(stale, index, priority)
    for field in ("forest", "largest"):
        pair = (getattr(buf._sampler, field) for buf in (before, after))
        jax.tree.map(np.testing.assert_array_equal, *pair)
    with pytest.raises(jaxroll.FaultError, match=r"(?s)2 .*out of range.*3 .*not finite"):
        jaxroll.check(after)


def test_updating_a_sample_of_an_empty_buffer_is_no_fault():
    buf = numbered(0, priority_exponent=1.0)
    batch = replay.sample(buf, KEY, 5)
    buf = replay.update_priorities(buf, batch.index, np.full(5, np.nan))
    jaxroll.check(buf)
    assert not np.asarray(buf._sampler.forest).any()


@jax.jit
def rebuilt(forest):
    return _sum_tree.build(_sum_tree.leaves(forest, 5000))


# Small batches update several levels node by node; large ones sum whole levels.
@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("shape", [(20_000, 100), (5000, 2)])
def test_the_tree_does_not_drift(shape):
    rng = np.random.default_rng(0)
    index = rng.integers(0, 15_000, shape)
    priority = np.exp(rng.uniform(-15, 15, index.shape))
    buf = numbered(5000, length=5000, priority_exponent=1.0)
    buf, _ = jax.lax.scan(
        lambda b, x: (replay.update_priorities(b, *x), None), buf, (index, priority)
    )
    forest = buf._sampler.forest
    np.testing.assert_array_equal(forest, rebuilt(forest))


def test_a_deep_tree_draws_its_last_level_evenly():
    # One float32 uniform for the whole descent would reach at most half of 2**24 leaves.
    forest = jax.jit(lambda: _sum_tree.build(jnp.ones((2**24, 1), jnp.float32)))()
    time = jax.jit(_descent.draw, static_argnums=(1, 3))(forest, 2**24, KEY, DRAWS, 2**24)[0]
    assert_frequencies(np.asarray(time) % 16, np.arange(16))


def test_rounding_never_reaches_a_leaf_of_priority_zero():
    children = np.float32([[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 2, 0], [0, 1, 0, 0]])
    child = jax.jit(_descent._choose)(list(children.T), np.float32([1, 1, 1, 0]))
    assert child.tolist() == [0, 1, 2, 1]
