import dataclasses

import jax
import jax.numpy as jnp
import pytest

from jaxroll import collector, envs
from tests.envs.support import SUITE_MARKS, numpy_rules, trace

pytestmark = SUITE_MARKS
NAME = "Craftax-Classic-Symbolic-v1"


def test_death_is_told_from_the_time_limit():
    # The sizes are those of the contract test, so that the game is compiled once.
    env, key = envs.from_craftax(NAME, max_timesteps=4), jax.random.key(0)
    col = collector.init(env, key, num_envs=3)
    worlds = col._env_state.replace(
        player_health=jnp.array([0, 9, 0], jnp.int32), timestep=jnp.array([0, 3, 3], jnp.int32)
    )
    col = dataclasses.replace(col, _env_state=worlds)
    col, steps = collector.collect(col, env, collector.random_policy(env), None, key, num_steps=1)
    assert steps.terminated[0].tolist() == [True, False, True]
    assert steps.truncated[0].tolist() == [False, True, True]
    health = -10  # its place in an observation, where it is divided by 10
    assert steps.next_obs[0, :, health].tolist() == pytest.approx([0.0, 0.9, 0.0], abs=1e-3)
    assert col.obs[:, health].tolist() == pytest.approx([0.9] * 3, abs=1e-3)


def test_an_auto_resetting_environment_traces_with_x64():
    from craftax.craftax_env import make_craftax_env_from_name

    with numpy_rules():
        made = make_craftax_env_from_name(NAME, auto_reset=True)
    with jax.enable_x64(True):
        steps = trace(envs.from_craftax(made, info_keys=["score"]))
    assert steps.info["score"].shape == (3, 2) and steps.obs.dtype == jnp.float32


def test_the_full_game_traces():
    env = envs.from_craftax("Craftax-Symbolic-v1")
    assert collector.example(env, collector.random_policy(env), None).obs.shape == (8268,)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=f"Did you mean '{NAME}'"):
        envs.from_craftax("Craftax-Classic-Symbolic")
    with pytest.raises(ValueError, match="Did you mean 'max_timesteps'"):
        envs.from_craftax(NAME, max_steps=5)
    with pytest.raises(TypeError, match="unwrapped Craftax environment, got object"):
        envs.from_craftax(object())
