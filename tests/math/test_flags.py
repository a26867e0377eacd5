import jax
import numpy as np
import pytest

from jaxroll._math import flags

SHARES = 0, 0.02, 0.5, 1


@pytest.mark.parametrize("shape", [(16,), (17,), (64, 3), (1001,)])
def test_counts_are_a_cumulative_sum(shape):
    counts = jax.jit(flags.counts)
    for share in SHARES:
        x = np.random.default_rng(0).random(shape) < share
        total, so_far = counts(x)
        np.testing.assert_array_equal(total, x.sum(0))
        np.testing.assert_array_equal(so_far, x.cumsum(0))


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("size", [2, 64, 1001])
def test_last_finds_the_last_true_flags(size):
    last, rank = jax.jit(flags.last), np.roll(np.arange(40, dtype=np.int32), 7)
    for share in SHARES:
        x = np.random.default_rng(0).random(size) < share
        total, place = jax.device_get(last(x, rank))
        expected = np.flatnonzero(x)[-40:]
        found = rank < len(expected)
        assert total == x.sum()
        np.testing.assert_array_equal(place[found], expected[rank[found]])
        assert 0 <= place.min() <= place.max() < size
