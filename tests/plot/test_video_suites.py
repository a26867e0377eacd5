"""`plot.video` with each suite's renderer, against that renderer called directly."""

import importlib
import re

import gymnasium
import jax
import numpy as np
import pytest
from matplotlib import pyplot

from jaxroll import collector, envs, plot
from tests.envs.support import SUITE_MARKS, numpy_rules

pytestmark = [*SUITE_MARKS, pytest.mark.filterwarnings("ignore:pkg_resources is deprecated")]
KEY = jax.random.key(0)


def play(env, **options):
    return plot.video(env, collector.random_policy(env), None, KEY, **options)


def states_of(env):
    states = []
    play(env, render=lambda state: states.append(state) or np.zeros((1, 1)))
    return states


def assert_shows(env, draw):
    """Checks that a short episode, in which something moves, looks as `draw` has it."""
    env = envs.time_limit(env, 3)
    video = play(env)
    with numpy_rules():
        wanted = [np.asarray(draw(state))[..., :3] for state in states_of(env)]
    np.testing.assert_array_equal(video.frames, wanted)
    assert (video.frames != video.frames[0]).any()
    return video


@pytest.mark.parametrize(("name", "fps"), [("CartPole-v1", 50), ("Pendulum-v1", 20)])
def test_classic_control(name, fps):
    env = envs.make(name)
    from gymnax.visualize.vis_gym import render_gym_frame

    assert assert_shows(env, lambda state: render_gym_frame(name, state, env.params)).fps == fps


def test_a_drawn_parameter_shows():
    env = envs.randomize(envs.make("CartPole-v1"), lambda key, _: {"length": 1.0})
    from gymnax.visualize.vis_gym import render_gym_frame

    params = env.params.replace(length=1.0)
    assert_shows(env, lambda state: render_gym_frame("CartPole-v1", state, params))


def test_xminigrid():
    import xminigrid

    suite, params = xminigrid.make("MiniGrid-Empty-5x5")
    assert_shows(envs.from_xminigrid(suite, params), lambda state: suite.render(params, state))


def test_navix():
    import navix

    draw = jax.jit(lambda timestep: navix.observations.rgb(timestep.state))
    assert_shows(envs.from_navix("Navix-Empty-5x5-v0"), draw)


def test_jumanji_leaves_pyplot_as_it_was():
    from jumanji.environments.logic.game_2048.viewer import Game2048Viewer

    def draw(state):
        with pyplot.rc_context({"figure.dpi": 48, "interactive": True}):
            viewer = Game2048Viewer(name="oracle", render_mode="rgb_array")
            image = viewer.render(state).copy()
        viewer.close()
        return image

    before = pyplot.get_fignums()
    with pyplot.ion():
        assert_shows(envs.from_jumanji("Game2048-v1"), draw)
        assert pyplot.isinteractive() and pyplot.get_fignums() == before


def test_pgx():
    env = envs.from_pgx("tic_tac_toe")
    frames = play(env).frames
    marked = [np.asarray(state.legal_action_mask) == 0 for state in states_of(env)[:-1]]
    cells = frames[:-1, 60:420, 60:420, 0].reshape(-1, 3, 120, 3, 120)[:, :, 10:-10, :, 10:-10]
    np.testing.assert_array_equal((cells.min((2, 4)) < 128).reshape(-1, 9), marked)


def test_jaxmarl():
    env = envs.from_jaxmarl("MPE_simple_v3", max_steps=2)
    for frame, state in zip(play(env).frames, states_of(env), strict=True):
        rows, columns = np.nonzero((frame == (115, 243, 115)).all(-1))  # the agent's colour
        # The axes span from -2 to 2, within matplotlib's default margins.
        place = (columns.mean() - 62.5) / 387.5 * 4 - 2, 2 - (rows.mean() - 60) / 385 * 4
        np.testing.assert_allclose(place, state.p_pos[0], atol=0.02)


def test_mujoco(monkeypatch):
    from mujoco.rendering.classic import gl_context

    env = envs.from_brax("inverted_pendulum", backend="spring")
    monkeypatch.setattr(gl_context, "GLContext", lambda *size: 1 / 0)
    with pytest.raises(RuntimeError, match="MUJOCO_GL=egl"):
        play(env)
    try:  # MuJoCo chose its backend when it was imported.
        monkeypatch.setenv("PYOPENGL_PLATFORM", "egl")
        context = importlib.import_module("mujoco.egl").GLContext
        context(1, 1).free()
    except (ImportError, AttributeError):
        pytest.skip("needs the system's EGL")
    monkeypatch.setattr(gl_context, "GLContext", context)
    from brax.envs import get_environment

    with numpy_rules():
        suite = get_environment("inverted_pendulum", backend="spring")
    video = assert_shows(env, lambda state: suite.render(state.pipeline_state))
    assert video.fps == pytest.approx(1 / suite.dt)


@pytest.mark.parametrize("mode", ["vector_entry_point", "async"])
def test_gymnasium_ends_on_the_fallen_pole(mode):
    options = {"vector_kwargs": {"context": "spawn"}} if mode == "async" else {}
    vector = gymnasium.make_vec("CartPole-v1", 1, mode, render_mode="rgb_array", **options)
    env = envs.from_gymnasium(vector)
    try:
        video = play(env)
        policy = collector.random_policy(env)
        batch = collector.collect_episodes(env, policy, None, KEY, num_episodes=1, max_steps=99)
    finally:
        vector.close()
    twin = gymnasium.make("CartPole-v1", render_mode="rgb_array").unwrapped
    for frame, obs in zip(video.frames, batch.obs[: batch.length[0] + 1, 0], strict=True):
        twin.state = np.asarray(obs, float)
        assert (frame != twin.render()).any(-1).sum() < 40  # from the rounding of observations
    twin.close()


def test_atari_shows_the_newest_frame_or_the_screen():
    import ale_py
    import envpool

    gymnasium.register_envs(ale_py)
    ale = gymnasium.make_vec("ALE/Pong-v5", 1, max_num_frames_per_episode=80)
    for vector in (ale, envpool.make_gymnasium("Pong-v5", max_episode_steps=20)):
        env = envs.from_gymnasium(vector)
        video = play(env)
        policy = collector.random_policy(env)
        batch = collector.collect_episodes(env, policy, None, KEY, num_episodes=1, max_steps=30)
        np.testing.assert_array_equal(video.frames[..., 0], batch.obs[: batch.length[0] + 1, 0, -1])
    ale.close()
    pool = envpool.make_gymnasium("Pong-v5", max_episode_steps=20, render_mode="rgb_array")
    assert re.search("21 frames of 160x210, 15 fps", repr(play(envs.from_gymnasium(pool))))
