import numpy as np
import pytest

from jaxroll import envs
from tests.envs.support import SUITE_MARKS, always, assert_same, run

pytestmark = SUITE_MARKS


def make(name="CartPole-v1", **options):
    import envpool

    return envpool.make_gymnasium(name, num_envs=3, seed=5, **options)


def test_steps_are_the_pools_own_without_its_dummy_steps():
    env = envs.from_gymnasium(make(max_episode_steps=9))
    _, steps = run(env, always(1), num_steps=60)
    assert env.name == "CartPole" and steps.terminated.any() and steps.truncated.any()

    pool, real = make(max_episode_steps=9), [[], [], []]
    obs, ended = pool.reset()[0], np.zeros(3, bool)
    for _ in range(70):
        next_obs, reward, terminated, truncated, _ = pool.step(np.ones(3, np.int32))
        for i in np.flatnonzero(~ended):
            real[i].append((obs[i], reward[i], terminated[i], truncated[i], next_obs[i]))
        obs, ended = next_obs, terminated | truncated
    got = steps.obs, steps.reward, steps.terminated, steps.truncated, steps.next_obs
    for t, i in np.ndindex(60, 3):
        assert_same(tuple(x[t, i] for x in got), real[i][t])


def test_atari_frames_and_info():
    env = envs.from_gymnasium(make("Pong-v5", max_episode_steps=3), info_keys=["elapsed_step"])
    _, steps = run(env, num_steps=4)
    assert steps.obs.shape == (4, 3, 4, 84, 84) and steps.obs.dtype == np.uint8
    assert steps.info["elapsed_step"][:, 0].tolist() == [1, 2, 3, 1]


def test_an_asynchronous_pool_is_refused():
    with pytest.raises(ValueError, match="batch_size == num_envs"):
        envs.from_gymnasium(make(batch_size=2))
