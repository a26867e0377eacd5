"""Sequence starts, strata, epochs, priorities given on adding, and joining samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import replay
from jaxroll._math import bits
from jaxroll.replay._samplers import _sampler
from tests.replay.samplers.test_draws import DRAWS, KEY, assert_frequencies, numbered


@pytest.mark.parametrize("exponent", [None, 1.0])
def test_every_period_th_step_with_a_full_window_is_a_start(exponent):
    buf = numbered(50, sequence_length=6, period=4, priority_exponent=exponent)
    starts = np.array([3 * t + e for t in (32, 36, 40, 44) for e in range(3)])
    if exponent:
        buf = replay.update_priorities(buf, np.arange(150), np.arange(150.0))
    batch = jax.device_get(replay.sample_sequences(buf, KEY, DRAWS, length=6))
    assert batch.valid.all()
    assert_frequencies(batch.data[0], starts, starts if exponent else None)
    np.testing.assert_array_equal(batch.step_index, batch.data)


def test_the_period_and_the_count_hold_after_billions_of_steps():
    buf, laps = numbered(21, sequence_length=2, period=11), 2**32 - 3
    buf = buf.replace(_cursor=buf._cursor.replace(laps=jnp.uint32(laps)))
    assert int(buf.num_added) == laps * 63
    rows = np.asarray(replay.sample(buf, KEY, 200).data) // 3
    assert set(rows) == {row for row in range(20) if (21 * (laps - 1) + row) % 11 == 0}


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("exponent", [None, 1.0])
def test_strata_keep_the_chances_and_even_out_the_batch(exponent):
    buf, weights = numbered(21, priority_exponent=exponent), np.ones(63)
    if exponent:
        weights = np.random.default_rng(0).choice([0, 0.2, 1, 9], 63)
        buf = replay.update_priorities(buf, np.arange(63), weights)
    draw = jax.vmap(lambda key: replay.sample(buf, key, 20, stratified=True).data)
    batches = np.asarray(draw(jax.random.split(KEY, 4000)))
    for position in (0, 19):
        assert_frequencies(batches[:, position], np.arange(63), weights)
    counts = (batches[..., None] == np.arange(63)).sum(1)
    assert np.abs(counts - 20 * weights / weights.sum()).max() < 2


@pytest.mark.parametrize(("size", "choices"), [(7, 3), (100_003, 2**30 - 1), (100_003, 100_002)])
def test_strata_are_exact_where_products_overflow(size, choices):
    request = _sampler.Request(size, 1.0, None, stratified=True)

    @jax.jit
    def draw(choices):
        stratum, key = _sampler.strata(KEY, request)
        within = bits.below(jax.random.bits(key, (2, size), jnp.uint32), choices)
        return stratum, within, _sampler.uniform(KEY, choices, request)[0]

    stratum, within, drawn = jax.device_get(draw(np.int32(choices)))
    np.testing.assert_array_equal(drawn, (stratum.astype(np.int64) * choices + within) // size)


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize(
    ("rows", "options"),
    [(0, {}), (5, {}), (30, {"priority_exponent": 1.0, "sequence_length": 3, "period": 2})],
)
def test_an_epoch_holds_every_step_once(rows, options):
    buf, stored = numbered(rows, **options), list(range(max(rows - 21, 0) * 3, rows * 3))

    def epoch(key):
        index = np.int32([*range(9), -1, 2**31 - 1, 2**29])
        batch = jax.vmap(lambda i: replay.sample_epoch(buf, key, i, batch_size=8))(index)
        batch = jax.device_get(batch)
        assert batch.valid.ravel().tolist() == [i < len(stored) for i in range(96)]
        assert not batch.data[~batch.valid].any()
        return batch.data[batch.valid].tolist()

    first, second = map(epoch, jax.random.split(KEY))
    assert sorted(first) == sorted(second) == stored
    assert not stored or first != second


def test_one_priority_for_all_new_steps():
    buf = replay.init(0, capacity=8, num_envs=2, priority_exponent=0.5)
    buf = replay.extend(buf, np.zeros((2, 2), int), priority=9.0)
    buf = replay.add(replay.add(buf, np.zeros(2, int), priority=0.25), np.zeros(2, int))
    np.testing.assert_allclose(replay.priorities(buf, np.arange(8)), [9] * 4 + [0.25] * 2 + [9] * 2)


def test_priorities_in_a_list_or_of_a_narrow_integer():
    buf = replay.init(0, capacity=4, num_envs=2, priority_exponent=1.0)
    for priority in ([3.0, -2.0], np.int8([-128, 1])):
        buf = replay.add(buf, np.zeros(2, int), priority=priority)
    assert replay.priorities(buf, np.arange(4)).tolist() == [3, 2, 128, 1]


def test_joined_samples_keep_their_parts():
    a, b = numbered(9), numbered(30, priority_exponent=1.0, sequence_length=4)
    parts = [replay.sample_sequences(x, KEY, n, length=4) for x, n in ((a, 2), (b, 3))]
    expected = jax.tree.map(lambda *xs: np.concatenate(xs, -1), *parts)
    jax.tree.map(np.testing.assert_array_equal, replay.concatenate(parts), expected)
    drawn = replay.sample(a, KEY, 2)
    joined = replay.concatenate([drawn, replay.get(a, np.array([5]))])
    assert joined.data.tolist() == [*drawn.data.tolist(), 5] and joined.probability[2] == 1


def pair(example):
    return [replay.sample(replay.init(x, capacity=2), KEY, 2) for x in ({"x": 0}, example)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: numbered(0, period=2), "period only applies with sequence_length"),
        (lambda: numbered(0, sequence_length=20, period=3), "need 22 steps of each environment"),
        (lambda: numbered(0, sequence_length=1, period=2**16 + 1), r"at most 2\*\*16"),
        (
            lambda: replay.sample_sequences(numbered(0, sequence_length=2), KEY, 1, length=3),
            "more than the buffer's sequence_length=2",
        ),
        (lambda: replay.sample(numbered(0), KEY, 1, stratified=True, replace=False), "not both"),
        (lambda: replay.add(numbered(0), np.arange(3), priority=1.0), "has no priorities"),
        (lambda: replay.priorities(numbered(0), 0), "has no priorities"),
        (
            lambda: replay.add(numbered(0, priority_exponent=1), np.arange(3), priority=np.ones(2)),
            r"priority: expected shape \(3,\) or \(\)",
        ),
        (lambda: replay.sample_epoch(numbered(0), KEY, 0.5, batch_size=2), "index: expected dtype"),
        (lambda: replay.concatenate(pair({"x": 0, "y": 0})), r"samples\[1\].data\['y'\] is not in"),
        (lambda: replay.concatenate(pair({"x": 0.0})), r"samples\[1\].data\['x'\]: expected dtype"),
        (lambda: replay.concatenate([]), "one or more Samples"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("write", [replay.add, replay.extend])
def test_a_priority_that_would_wrap_is_refused(write):
    buf = replay.init(0, capacity=4, priority_exponent=1.0)
    step = np.zeros(() if write is replay.add else 1, np.int32)
    with pytest.raises((ValueError, OverflowError), match="priority"):
        write(buf, step, priority=np.int64(2**32))
