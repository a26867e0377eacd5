"""Recurrences at the lengths that users run, against float64 loops."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroll._math import recurrence

pytestmark = pytest.mark.usefixtures("both_sides")
SEEDS, RATES = st.integers(0, 10**6), st.sampled_from([0.0, 0.02, 0.5])
backward, running = jax.jit(recurrence.backward), jax.jit(recurrence.running)
repeat = jax.jit(recurrence.repeat, static_argnums=1)


def data(seed, length, rate):
    """Two environments, with one NaN that must reach exactly the steps it does in a loop."""
    rng = np.random.default_rng(seed)
    x = rng.normal(1, 1, (length, 2)).astype(np.float32)
    x[rng.integers(length), 0] = np.nan
    return x, rng.uniform(0.98, 1, x.shape).astype(np.float32), rng.random(x.shape) < rate


@pytest.mark.parametrize(("length", "scalar"), [(1, True), (2, False), (100, False), (1025, True)])
@given(seed=SEEDS, rate=RATES)
def test_backward(length, scalar, seed, rate):
    own, decay, cut = data(seed, length, rate)
    decay, cut[-1] = decay[0, 0] if scalar else decay, True
    expected, decays = np.zeros((length + 1, 2)), np.broadcast_to(decay, own.shape)
    for t in reversed(range(length)):
        expected[t] = own[t] + np.where(cut[t], 0, decays[t] * expected[t + 1])
    found = backward(recurrence.Backup(own, decay, cut))
    np.testing.assert_allclose(found, expected[:-1], rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("count", [0, 1, 6, 21, 39])
@given(seed=SEEDS, rate=RATES)
def test_repeat(count, seed, rate):
    own, decay, cut = data(seed, 40, rate)
    cut[-1], expected = True, decay.astype(float)
    for _ in range(count):
        expected = own + np.where(cut, 0, 0.9 * np.roll(expected, -1, 0))
    found = repeat(recurrence.Backup(own, np.float32(0.9), cut), count, decay)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("length", "decay"), [(1, 0.9), (100, 0.99), (129, None)])
@given(seed=SEEDS, rate=RATES)
def test_running(length, decay, seed, rate):
    x, starts, done = data(seed, length, rate)
    total, expected = starts[0].astype(float), []
    for t in range(length):
        expected.append((decay or 1) * total + x[t])
        total = np.where(done[t], 0, expected[-1])
    (last,), (found,) = running((starts[0],), (x,), done, decay)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(last, total, rtol=1e-5, atol=1e-5)
