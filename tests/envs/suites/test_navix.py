import jax
import numpy as np
import pytest

from jaxroll import checkpoint, collector, envs
from jaxroll.envs._suites import _adapter
from tests.envs.support import SUITE_MARKS, assert_as_package, assert_same, trace

pytestmark = SUITE_MARKS
NAME, KEY = "Navix-Empty-Random-5x5-v0", jax.random.key(0)


@pytest.fixture
def navix(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    return _adapter.load("navix", "navix")


def test_there_is_no_dummy_step_and_a_tie_terminates(navix):
    moves = navix.actions.rotate_cw, navix.actions.forward
    game = navix.make(NAME, max_steps=2, action_set=moves)
    start, move, ties = jax.jit(game.reset), jax.jit(game.step), []

    def reset(key):
        timestep = start(_adapter.raw_key(key))
        return timestep, timestep.observation

    def step(key, timestep, action):
        after = move(timestep, action)
        kind = int(after.step_type)
        ties.append(kind == 2 and int(after.t) == 2)
        return after, after.observation, after.reward, kind == 2, kind == 1

    env = envs.from_navix(game, info_keys=["return"])
    steps = assert_as_package(env, reset, step, num_steps=30, num_envs=8)
    assert any(ties) and steps.truncated.any()
    assert_same(steps.info["return"][steps.done], steps.terminated[steps.done])


def test_options_reach_the_constructor_and_x64_changes_nothing(navix):
    with jax.enable_x64(True):
        env = envs.from_navix(NAME, observation_fn=navix.observations.categorical)
        steps = trace(env)
    assert steps.obs.shape == (3, 2, 5, 5) and steps.obs.dtype == np.int32
    assert env.max_steps == 100 and env.action_space == envs.Discrete(7)


def test_a_collector_is_checkpointed(navix, tmp_path):
    env = envs.from_navix(NAME)
    col, other = (collector.init(env, key, num_envs=2) for key in jax.random.split(KEY))
    checkpoint.save(tmp_path / "saved", col)
    assert_same(checkpoint.restore(tmp_path / "saved", other), col)


def test_equal_environments_share_compiled_code(navix):
    from navix.environments.wrappers import ToGymnax

    game, form = navix.make(NAME), jax.tree.structure
    assert form(envs.from_navix(ToGymnax(game))) == form(envs.from_navix(game))
    assert form(envs.from_navix(game.replace(max_steps=3))) != form(envs.from_navix(game))


def test_bad_input_is_named(navix):
    with pytest.raises(ValueError, match="Did you mean 'Navix-DoorKey-5x5-v0'"):
        envs.from_navix("Navix-DoorKey-5x5")
    with pytest.raises(TypeError, match="got int"):
        envs.from_navix(3)
