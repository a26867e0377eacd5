import gymnax
import numpy as np
import pytest
from gymnax.environments.environment import Environment
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import GymnaxWrapper

from jaxroll import envs
from tests.envs.support import OldWalk, WalkParams, always, assert_same, run


class OldWalkOnNewBase(Environment):
    """Written for gymnax 0.0.9, and run on a later one."""

    reset_env, step_env, action_space = OldWalk.reset_env, OldWalk.step_env, OldWalk.action_space

    def is_terminal(self, state, params):
        return (state[0] >= params.goal) | (state[1] >= params.max_steps_in_episode)


class Doubled(GymnaxWrapper):
    def step(self, *args):
        obs, state, reward, done, info = self._env.step(*args)
        return obs, state, 2 * reward, done, info


def walk(env):
    """The goals come before the limit of 4 steps, exactly at it, and after it."""
    env = envs.per_env(envs.from_gymnax(env, WalkParams()), goal=[2.0, 4.0, 9.0])
    _, steps = run(env, always(0))
    assert steps.terminated.T.astype(int).tolist() == [[0, 1] * 4, [0, 0, 0, 1] * 2, [0] * 8]
    assert steps.truncated.T.astype(int).tolist() == [[0] * 8, [0] * 8, [0, 0, 0, 1] * 2]
    assert np.floor(steps.obs[:, 2]).tolist() == [0, 1, 2, 3] * 2
    return steps


@pytest.mark.parametrize("kind", [OldWalk, OldWalkOnNewBase])
def test_a_bare_environment_is_exact(kind):
    steps = walk(kind())
    assert_same(steps.next_obs, steps.obs + 1)


def test_through_a_wrapper_the_limit_and_its_final_observation_are_recovered():
    with pytest.warns(UserWarning, match="next_obs of a terminated step"):
        steps = walk(Doubled(OldWalk()))
    assert_same(steps.next_obs[~steps.terminated], steps.obs[~steps.terminated] + 1)
    assert (steps.reward == 2).all()


def test_a_hidden_limit_counts_as_termination_with_a_warning():
    class Hidden(OldWalk):
        default_params = None

        def step_env(self, key, state, action, params):
            return super().step_env(key, state, action, WalkParams())

    with pytest.warns(UserWarning, match="time limit, if it has one, counts as termination"):
        _, steps = run(envs.from_gymnax(Hidden()))
    assert steps.terminated[3::4].all() and not steps.truncated.any()


def test_the_legacy_wrapper_gives_the_steps_of_six_values():
    pendulum, params = gymnax.make("Pendulum-v1")
    params = params.replace(max_steps_in_episode=3)
    _, five = run(envs.from_gymnax(LegacyStepAPIWrapper(pendulum), params))
    _, six = run(envs.from_gymnax(GymnaxWrapper(pendulum), params))
    assert_same(five, six)
    assert five.truncated[2::3].all() and not five.terminated.any()
