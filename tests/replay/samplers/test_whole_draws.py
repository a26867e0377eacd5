"""By default a draw is whole: no lost frame, no padding, and no piece of an episode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import jaxroll
from jaxroll import Transition, collector, envs, replay, returns
from jaxroll.replay._samplers import _descent, _sum_tree
from tests.support import assert_trees_close, at

KEY = jax.random.key(0)


def counting(*lengths, running=0):
    """Episodes of these lengths, and then part of one. Both `obs` and `action` count the steps."""
    time = np.arange(sum(lengths) + running, dtype=np.int32)
    ends = np.isin(time + 1, np.cumsum(lengths))
    return Transition(time, time, np.ones(len(time), np.float32), ends, ends & False, time + 1)


def holding(steps, capacity=None, **options):
    buf = replay.init(at(steps, 0), capacity=capacity or len(steps.reward), **options)
    return replay.extend(buf, steps)


@functools.cache
def collected(name, stack):
    env = envs.make(name) if stack is None else envs.stack_frames(envs.make(name), stack)
    col = collector.init(env, KEY, num_envs=4)
    _, steps = collector.collect(col, env, collector.random_policy(env), None, KEY, num_steps=300)
    return jax.device_get(steps)


@pytest.mark.slow
@pytest.mark.parametrize("exponent", [None, 0.6])
@pytest.mark.parametrize(("name", "stack"), [("Catch-bsuite", None), ("Breakout-MinAtar", 4)])
def test_short_episodes_shorten_a_compact_buffer_and_every_draw_is_exact(name, stack, exponent):
    steps = collected(name, stack)
    options = {"compact": True, "frame_stack": stack, "priority_exponent": exponent}
    buf = replay.init(at(steps, 0, 0), capacity=960, num_envs=4, track_episodes=True, **options)
    buf = replay.extend(buf, steps)
    steps = steps.replace(step_id=None)
    jaxroll.check(buf)
    size = int(jax.jit(lambda buf: buf.size)(buf))
    assert 200 < size < 960

    batch = jax.device_get(replay.sample(buf, KEY, 8000))
    assert batch.valid.all() and set(batch.index.tolist()) == set(range(1200 - size, 1200))
    assert_trees_close(at(batch.data, slice(500)), at(steps, *divmod(batch.index[:500], 4)))
    np.testing.assert_allclose(batch.probability, 1 / size, 1e-4)
    windows = jax.device_get(replay.sample_sequences(buf, KEY, 50, length=20))
    assert windows.valid.all()
    assert_trees_close(windows.data, at(steps, windows.step_index // 4, windows.step_index % 4))
    assert np.asarray(replay.sample_n_step(buf, KEY, 500, n=5, gamma=0.9).valid).all()
    assert np.asarray(replay.sample_episodes(buf, KEY, 20, max_steps=120).valid)[0].all()
    assert np.asarray(replay.contents(buf).valid).sum() == size


@pytest.mark.usefixtures("both_sides")
@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([3, 21, 64]))
def test_a_span_of_a_sum_tree_is_drawn_like_a_python_model(seed, length):
    rng = np.random.default_rng(seed)
    first, size = rng.integers(0, [[length], [length + 1]], (2, 3)).astype(np.int32)
    inside = (np.arange(length)[:, None] - first) % length < size
    # What lies outside is huge, so that subtracting it would leave nothing.
    priority = np.where(inside, rng.uniform(1, 2, inside.shape), 1e20).astype(np.float32)
    slot, env, _, total = jax.device_get(draw(priority, first, size))
    assert float(total) == pytest.approx(priority[inside].sum(), 1e-5)
    if inside.sum() > 1:
        counts = np.zeros(inside.shape)
        np.add.at(counts, (slot, env), 1)
        assert counts[~inside].sum() == 0
        share = np.float64(priority[inside])
        assert chisquare(counts[inside], 8000 * share / share.sum()).pvalue > 1e-4


@jax.jit
def draw(priority, first, size):
    forest = _sum_tree.build(priority)
    return _descent.draw(forest, len(priority), KEY, 8000, size, None, (first, size))


@pytest.mark.parametrize("options", [{"compact": True}, {"track_episodes": True}], ids=str)
def test_a_seam_truncates_the_last_step_of_a_window_too(options):
    steps = counting(running=2).replace(obs=np.int32([0, 5]), next_obs=np.int32([1, 6]))
    buf = holding(steps, **options)
    for n in (1, 2):
        batch = jax.device_get(replay.sample_n_step(buf, KEY, 20, n=n, gamma=1.0))
        np.testing.assert_array_equal(batch.data.truncated, batch.index == 0)
    batch = jax.device_get(replay.sample_sequences(buf, KEY, 20, length=1))
    np.testing.assert_array_equal(batch.data.truncated[0], batch.index == 0)
    assert replay.contents(buf).data.truncated.tolist() == [True, False]


def test_returns_of_a_part_full_buffer_bootstrap_at_its_newest_step():
    held = replay.contents(holding(counting(running=3), capacity=8)).data
    next_value = jnp.where(held.next_obs == 3, 7.0, 11.0)
    got = returns.discounted(held.reward, next_value, held.terminated, held.truncated, gamma=1.0)
    assert float(got[0]) == 10


def starts(buf, **options):
    batch = jax.device_get(replay.sample_sequences(buf, KEY, 6000, length=6, **options))
    np.testing.assert_array_equal(batch.weight, 1)
    return np.bincount(batch.data.action[0]) / 6000, batch


@pytest.mark.parametrize("exponent", [None, 0.0, 1.0])
@pytest.mark.parametrize("within_episode", [False, True])
def test_pad_has_one_meaning_whatever_the_priorities(exponent, within_episode):
    buf = holding(counting(8), capacity=11, track_episodes=True, priority_exponent=exponent)
    shares, batch = starts(buf, within_episode=within_episode)
    np.testing.assert_allclose(shares, [1 / 3] * 3, atol=0.03)
    assert batch.valid.all()
    shares, batch = starts(buf, within_episode=within_episode, pad=True)
    np.testing.assert_allclose(shares, [1 / 8] * 8, atol=0.03)
    np.testing.assert_array_equal(batch.valid.sum(0, dtype=int), np.minimum(8 - batch.index, 6))


@pytest.mark.parametrize("exponent", [None, 1.0])
def test_only_a_whole_short_episode_comes_padded(exponent):
    steps = counting(5, 7, 3, running=4)  # the first has lost two steps
    buf = holding(steps, capacity=17, track_episodes=True, priority_exponent=exponent)
    shares, batch = starts(buf, within_episode=True)
    np.testing.assert_allclose(shares, [0] * 5 + [0.35, 0.35] + [0] * 5 + [0.3], atol=0.03)
    assert ((batch.step_index == batch.index[None]) & batch.valid).any(0).all()


def test_a_window_within_an_episode_holds_the_step_that_has_the_priority():
    buf = holding(counting(20), track_episodes=True, priority_exponent=1.0)
    for step in (0, 9, 19):
        only = replay.update_priorities(buf, np.arange(20), np.float32(np.arange(20) == step))
        _, batch = starts(only, within_episode=True)
        assert (batch.index == step).all() and (batch.data.action == step).any(0).all()


def test_fixed_starts_within_an_episode_need_pad():
    buf = holding(counting(8), track_episodes=True, sequence_length=6, period=2)
    with pytest.raises(ValueError, match=r"period=2.*pad=True"):
        starts(buf, within_episode=True)


def test_from_steps_drops_no_step():
    with pytest.raises(ValueError, match=r"num_envs=64 .* does not divide the 1000 steps"):
        replay.from_steps(counting(1000), num_envs=64)


def test_from_steps_never_offers_a_piece_as_a_whole_episode():
    steps = counting(4, 5, 3, 2, 16, 2)  # in stretches of 8: 4 4|1 3 2 2|8|6 2
    buf = replay.from_steps(steps, capacity=64, num_envs=4, track_episodes=True)

    def whole_episodes(buf):
        batch = jax.device_get(replay.sample_episodes(buf, KEY, 300, max_steps=16))
        assert batch.valid[0].all()
        return set(zip(batch.data.action[0].tolist(), batch.valid.sum(0).tolist(), strict=True))

    assert whole_episodes(buf) == {(0, 4), (9, 3), (12, 2), (30, 2)}
    assert replay.episode_bounds(buf, np.array([0, 4 * 4]))[2].tolist() == [True, False]
    online = jax.tree.map(
        lambda x: np.stack([x] * 4, 1), counting(6).replace(action=np.full(6, 99))
    )
    buf = replay.extend(buf, online)
    assert whole_episodes(buf) == {(0, 4), (9, 3), (12, 2), (30, 2), (99, 6)}
    for _ in range(6):
        buf = replay.extend(buf, online)
    assert whole_episodes(buf) == {(99, 6)}
