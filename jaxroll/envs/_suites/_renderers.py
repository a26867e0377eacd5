"""Getting a picture of one state out of the suites that need more than a call for it."""

import contextlib
import copy
import functools
import io
from typing import Any

import jax
import numpy as np

from jaxroll._core import extras
from jaxroll._core.trees import PyTree
from jaxroll.envs._dynamics import Draw
from jaxroll.envs._suites import _adapter

_PIXELS = 480  # the width of a picture, where we can choose it
_GRID_GAMES = ("-MinAtar", "Catch-bsuite", "DeepSea-bsuite", "Pong-misc")


def gymnax(env: Any) -> Draw | None:
    """Draws the innermost environment."""
    core = _adapter.layers(env, "_env")[-1]
    draw = _bare_gymnax(core)
    if draw is None:
        return None
    # A wrapper that has a state keeps the one inside it as `env_state`.
    return lambda state, params: draw(_adapter.layers(state, "env_state")[-1], params)


def _bare_gymnax(env: Any) -> Draw | None:
    modules = [kind.__module__ for kind in type(env).__mro__]
    if _adapter.comes_from(env, "gymnax") and env.name.endswith(_GRID_GAMES):
        observe = jax.jit(env.get_obs)
        return lambda state, params: np.asarray(observe(state), bool)
    if hasattr(env, "render"):
        return env.render
    if not any(x.startswith("gymnax.environments.classic_control") for x in modules):
        return None
    pygame = extras.require("pygame", "video", f"Drawing {env.name}")
    import gymnasium
    from gymnax.visualize import vis_gym

    if env.name not in vis_gym.SUPPORTED_GYM_ENVS:
        return None
    # gymnax's own `render_gym_frame` starts and quits pygame for every frame.
    twin: Any = gymnasium.make(env.name, render_mode="rgb_array").unwrapped
    # Given a surface, it does not start pygame, which would open the sound card and catch SIGTERM.
    twin.screen = pygame.Surface((600, 400) if hasattr(twin, "screen_width") else (500, 500))

    def draw(state: PyTree, params: PyTree) -> Any:
        vis_gym.set_gym_params(twin, env.name, params)
        twin.state = vis_gym.get_gym_state(state, env.name)
        twin.last_u = float(getattr(state, "last_u", 0))  # Pendulum shows its torque.
        return twin.render()

    return draw


def mujoco(env: Any, cleanup: contextlib.ExitStack) -> Draw | None:
    """Draws a Brax or Playground state.

    Their own `render` opens a GL context at each call, and lets the robot walk out of view.
    """
    model = getattr(getattr(env, "sys", env), "mj_model", None)
    if model is None:
        return None
    suite = _adapter.load("mujoco", "brax")
    model = copy.copy(model)
    try:
        renderer = cleanup.enter_context(suite.Renderer(model))
    except Exception as error:  # Each backend fails in its own way.
        raise RuntimeError(
            f"MuJoCo cannot draw here ({error}). With no display, start Python with MUJOCO_GL=egl, "
            "or with MUJOCO_GL=osmesa. They need Debian's libegl1 or libosmesa6, or the like."
        ) from error
    data = suite.MjData(model)
    modes = suite.mjtCamLight
    following = np.isin(model.cam_mode, [modes.mjCAMLIGHT_TRACK, modes.mjCAMLIGHT_TRACKCOM])
    camera = int(following.argmax()) if following.any() else -1

    def draw(state: PyTree, params: PyTree) -> Any:
        for name, value in getattr(params, "changes", {}).items():
            if name.startswith(("geom_", "body_", "site_")):
                getattr(model, name)[:] = value
        physics = state.data if hasattr(state, "data") else state.pipeline_state
        data.qpos = physics.qpos if hasattr(physics, "qpos") else physics.q
        if model.nmocap and hasattr(physics, "mocap_pos"):
            data.mocap_pos = physics.mocap_pos
            data.mocap_quat = physics.mocap_quat
        suite.mj_forward(model, data)
        renderer.update_scene(data, camera)
        return renderer.render()

    return draw


def jumanji(env: Any, cleanup: contextlib.ExitStack) -> Draw | None:
    """Uses a copy of the environment's viewer, which keeps its figure off the screen."""
    from jumanji import Environment
    from jumanji.viewer import MatplotlibViewer
    from matplotlib import pyplot

    name = next((k for k, x in vars(env).items() if isinstance(x, MatplotlibViewer)), None)
    if name is None:
        has_own = type(env).render is not Environment.render
        return (lambda state, params: env.render(state)) if has_own else None
    shown: list[Any] = []
    viewer = copy.copy(getattr(env, name))
    vars(viewer).update(
        _display=shown.append,
        _clear_display=lambda: None,
        _get_fig_ax=functools.partial(viewer._get_fig_ax, show=False),
    )
    twin = _adapter.rebuild([(type(env), {**vars(env), name: viewer})])
    cleanup.enter_context(pyplot.ioff())  # On leaving, this undoes the viewer's own `ioff`.

    def draw(state: PyTree, params: PyTree) -> Any:
        twin.render(state)
        figure = shown.pop()
        figure.set_dpi(_PIXELS / figure.get_figwidth())
        return figure

    return draw


def pgx(env: Any) -> Draw | None:
    """Draws a game's SVG picture. MinAtar has none, and its observation serves."""
    if env.id.startswith("minatar"):
        return lambda state, params: np.asarray(state.observation, bool)
    if env.id not in _adapter.load("pgx", "pgx").available_envs() and not env.id.startswith("go_"):
        return None
    resvg = extras.require("resvg_py", "video", f"Drawing {env.id}")
    import matplotlib
    from PIL import Image

    # A server may have no fonts, and matplotlib brings some.
    fonts = {"font_dirs": [f"{matplotlib.get_data_path()}/fonts/ttf"], "skip_system_fonts": True}
    fonts |= dict.fromkeys(["font_family", "serif_family"], "DejaVu Sans")

    def draw(state: PyTree, params: PyTree) -> Any:
        svg = jax.device_get(state).to_svg()  # It reads cell by cell, which is quicker in NumPy.
        png = resvg.svg_to_bytes(svg, width=_PIXELS, background="white", **fonts)
        return Image.open(io.BytesIO(png))

    return draw


def jaxmarl(env: Any, kinds: frozenset[str], cleanup: contextlib.ExitStack) -> Draw | None:
    """Each family of games has its own way."""
    core = _adapter.layers(env, "_env")[-1]
    if "MABraxEnv" in kinds:
        return mujoco(core.env, cleanup)
    if "OvercookedV2" in kinds:
        from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer

        visualizer = OvercookedV2Visualizer()
        return lambda state, params: visualizer.render_sequence(_as_batch(state))[0]
    drawers = {"SimpleMPE": _mpe, "SMAX": _smax, "JaxNav": _jaxnav, "Overcooked": _overcooked}
    for kind, draw in drawers.items():
        if kind in kinds:
            return lambda state, params: draw(core, state)
    # JaxMARL's other games only print, or fail with today's NumPy and matplotlib.
    if hasattr(core, "render") and not core.render.__module__.startswith("jaxmarl."):
        return lambda state, params: core.render(state)
    return None


def _as_batch(state: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], state)


def _mpe(env: Any, state: PyTree) -> Any:
    from jaxmarl.environments.mpe.mpe_visualizer import MPEVisualizer

    with contextlib.redirect_stdout(io.StringIO()):  # It prints as it starts.
        return MPEVisualizer(env, [state]).fig


def _smax(env: Any, state: PyTree) -> Any:
    state = getattr(state, "state", state)  # Scripted enemies add a layer.
    ax = _square_axes()
    actions = dict(zip(env.agents, state.prev_attack_actions, strict=True))
    # It also lays a screenshot over the axes, for its own animation.
    env.init_render(ax, (None, state, actions), 0, int(state.step)).remove()
    return ax


def _jaxnav(env: Any, state: PyTree) -> Any:
    ax = _square_axes()
    env.init_render(ax, state, lidar=False)
    return ax


def _overcooked(env: Any, state: PyTree) -> Any:
    from jaxmarl.viz.overcooked_visualizer import TILE_PIXELS, OvercookedVisualizer

    # Its public methods draw only into a window or a file.
    margin = env.agent_view_size - 2
    grid = np.asarray(state.maze_map)[margin:-margin, margin:-margin]
    agents = {"agent_dir_idx": state.agent_dir_idx, "agent_inv": state.agent_inv}
    return OvercookedVisualizer._render_grid(grid, TILE_PIXELS, highlight_mask=None, **agents)


def _square_axes() -> Any:
    from matplotlib.figure import Figure

    return Figure((_PIXELS / 100, _PIXELS / 100), dpi=100).subplots()
