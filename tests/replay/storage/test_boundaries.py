"""Where two episodes meet in a buffer, and where frames lie."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxroll
from jaxroll import checkpoint, replay, returns
from tests.replay.storage.test_storage import KEY, STEP, assert_same, episode, holding


def first_drawn(batch, index):
    return np.asarray(batch.index).tolist().index(index)


def test_a_sequence_that_reaches_the_newest_step_bootstraps_there():
    steps = episode([0, 1, 2, 3], [1, 2, 3, 4], [1] * 4, [0] * 4, [0] * 4)
    buf = holding(steps, priority_exponent=1.0)
    batch = jax.device_get(replay.sample_sequences(buf, KEY, 32, length=4, pad=True))
    data, i = batch.data, first_drawn(batch, 2)
    assert batch.valid[:, i].tolist() == [True, True, False, False]
    assert data.truncated[:, i].tolist() == [False, True, False, False]
    assert not data.truncated[:, first_drawn(batch, 0)].any()
    value = np.where(batch.valid, np.float32(100), 0)
    target = returns.n_step(data.reward, value, data.terminated, data.truncated, gamma=0.99, n=4)
    np.testing.assert_allclose(np.asarray(target)[batch.valid], 100, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"compact": True}])
def test_a_new_collector_starts_a_new_episode(options):
    buf = holding(episode([0, 1], [1, 2], [1, 1], [0, 0], [0, 0]), **options)
    buf = buf if options else replay.truncate(buf)
    buf = replay.extend(buf, episode([50, 51], [51, 52], [100, 100], [0, 0], [0, 0]))
    batch = jax.device_get(replay.sample_n_step(buf, KEY, 32, n=2, gamma=1.0))
    i = first_drawn(batch, 1)
    assert (batch.data.reward[i], batch.discount[i], batch.data.next_obs[i]) == (1, 1, 2)
    batch = replay.sample_sequences(buf, KEY, 1, length=4)
    assert batch.data.truncated.ravel().tolist() == [False, True, False, False]
    assert batch.same_episode.ravel().tolist() == [True, True, False, False]


def test_truncate_finds_its_flag_among_many():
    flags = {f"{i:02}": np.array([i % 2, 1], bool) for i in range(40)}
    steps = episode([0, 1], [1, 2], [1, 1], [0, 0], [0, 0]).replace(action=flags)
    held = replay.contents(replay.truncate(holding(steps, 2))).data
    assert_same(held, steps.replace(truncated=np.array([False, True])))


def stacked_steps(rng, shapes, axes, stack=3, length=9):
    """Two episodes. A leaf with an axis slides along it, and the others change at random."""

    def leaf(shape, axis):
        frames = rng.integers(0, 255, (2, length + stack, *shape), np.uint8)
        if axis is None:
            return frames[:, : length + 1]
        windows = [[x[t : t + stack] for t in range(length + 1)] for x in frames]
        return np.array([[np.concatenate(w, axis) for w in run] for run in windows])

    seen = {name: leaf(shapes[name], axes[name]) for name in shapes}
    obs, next_obs = (
        {name: np.concatenate(x[:, part]) for name, x in seen.items()}
        for part in (np.s_[:-1], np.s_[1:])
    )
    ends = np.arange(2 * length) == length - 1
    return episode(*[ends] * 5).replace(obs=obs, next_obs=next_obs)


@pytest.mark.usefixtures("both_sides")
@settings(max_examples=5)
@given(image=st.integers(-3, 2), other=st.sampled_from([None, 0]), seed=st.integers(0, 99))
def test_frames_along_any_axis_beside_unstacked_leaves(image, other, seed):
    shapes = {"image": (2, 1, 5), "joints": (7,), "clock": ()}
    axes = {"image": image, "joints": other, "clock": None}
    steps = stacked_steps(np.random.default_rng(seed), shapes, axes)
    buf = holding(steps, 16, frame_stack=3, frame_axis=axes)
    assert_same(replay.contents(buf).data, jax.tree.map(lambda x: x[2:], steps))
    jaxroll.check(buf)


def test_a_checkpoint_knows_the_frame_axes(tmp_path):
    axes = {"image": 0, "joints": None}
    steps = stacked_steps(np.random.default_rng(0), {"image": (1, 3), "joints": (2,)}, axes)
    buf = holding(steps, 18, frame_stack=3, frame_axis=axes)
    checkpoint.save(tmp_path / "saved", buf)
    assert_same(replay.contents(checkpoint.restore(tmp_path / "saved", buf)).data, steps)
    other = holding(steps, 18, frame_stack=3, frame_axis={"image": 1, "joints": None})
    with pytest.raises(ValueError, match="frame_axis"):
        checkpoint.restore(tmp_path / "saved", other)


@pytest.mark.parametrize("shape", [(4, 84, 84), (12, 84, 84), (4, 84, 84, 3), (4, 210, 160)])
def test_screens_with_their_frames_first_need_the_keyword(shape):
    screen = jax.ShapeDtypeStruct(shape, np.uint8)
    example = STEP.replace(obs=screen, next_obs=screen)
    with pytest.raises(ValueError, match="frame_axis"):
        replay.init(example, capacity=8, frame_stack=4)
    buf = jax.eval_shape(lambda: replay.init(example, capacity=999, frame_stack=4, frame_axis=0))
    assert sum(x.size for x in jax.tree.leaves(buf)) < 0.16 * 999 * 2 * screen.size


def test_the_wrong_axis_of_a_small_observation_is_reported():
    steps = stacked_steps(np.random.default_rng(0), {"x": (1, 6)}, {"x": 0})
    with pytest.raises(jaxroll.FaultError, match=r"18 steps lost.*frame_axis"):
        jaxroll.check(holding(steps, 18, frame_stack=3, episode_capacity=18))
