import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxroll
from jaxroll import Transition, reward_scaler
from tests.support import at, random_steps


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize(
    ("agents", "gamma"), [((), 0.9), ((2,), 0.9), ((2, 3), np.float32([[[0.9, 0.0, -0.5]]]))]
)
@given(seed=st.integers(0, 10**6))
def test_matches_a_python_loop(agents, gamma, seed):
    steps = random_steps(seed, (7, 3), agents)
    running, seen = np.zeros((3, *agents)), []
    for reward, done in zip(steps.reward, np.asarray(steps.done), strict=True):
        running = gamma * running + reward
        seen.extend(running.copy())
        running[done] = 0
    state = reward_scaler.init(num_envs=3, example=at(steps, 0, 0))
    over_time = gamma[None] if np.ndim(gamma) else gamma
    state, _ = reward_scaler.apply(state, at(steps, slice(6)), gamma=over_time)
    state, scaled = reward_scaler.apply(state, at(steps, 6), gamma=gamma)
    np.testing.assert_allclose(state.scale, np.std(seen, 0), rtol=1e-5)
    np.testing.assert_allclose(scaled.reward, steps.reward[6] / np.std(seen, 0), rtol=1e-5)


@pytest.mark.usefixtures("both_sides")
def test_a_terminal_reward_counts_in_its_own_episode():
    ends = np.array([True, False])
    steps = Transition(None, None, np.array([100.0, 0.0]), ends, ends & False, None)
    assert reward_scaler.apply(reward_scaler.init(), steps, gamma=0.5)[0].scale == 50


def test_clip_bounds_the_first_rewards_and_leaves_the_statistics_alone():
    no = np.zeros(2, bool)
    steps = Transition(None, None, np.float32([1, 1.001]), no, no, None)
    state = reward_scaler.init(num_envs=2)
    for sign in (1, -1):
        signed = steps.replace(reward=sign * steps.reward)
        free, unclipped = reward_scaler.apply(state, signed, gamma=0.99)
        bound, clipped = reward_scaler.apply(state, signed, gamma=0.99, clip=5)
        assert np.abs(unclipped.reward).min() > 9 and clipped.reward.tolist() == [sign * 5] * 2
        assert free.scale == bound.scale
        wide = reward_scaler.apply(state, signed, gamma=0.99, clip=1e4)[1]
        np.testing.assert_array_equal(wide.reward, unclipped.reward)


@pytest.mark.parametrize("shape", [(2,), (1, 2), (2, 1, 1), (1, 2, 1), (1, 1, 3)], ids=str)
def test_no_axis_of_gamma_is_guessed(shape):
    steps = random_steps(0, (2, 2), (2,))
    state = reward_scaler.init(num_envs=2, example=at(steps, 0, 0))
    with pytest.raises(ValueError, match=r"all the axes of \(1, 1, 2\), each of that size or 1"):
        reward_scaler.apply(state, steps, gamma=np.full(shape, 0.5))


def test_a_traced_gamma_out_of_range_is_counted():
    steps = random_steps(0, (2, 2), (2,))
    state = reward_scaler.init(num_envs=2, example=at(steps, 0, 0))
    state, _ = reward_scaler.apply(state, steps, gamma=jnp.array([[[0.5, 2.0]]]))
    with pytest.raises(jaxroll.FaultError, match="returns were NaN"):
        jaxroll.check(state)


def test_the_wrong_number_of_environments_is_refused():
    with pytest.raises(ValueError, match=r"steps\.reward: expected shape \(7, 4\)"):
        reward_scaler.apply(reward_scaler.init(num_envs=4), random_steps(0, (7, 3)), gamma=0.9)
