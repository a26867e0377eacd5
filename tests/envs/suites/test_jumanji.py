import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxroll import collector, envs
from tests.envs.support import SUITE_MARKS, assert_same, numpy_rules, run, trace

pytestmark = SUITE_MARKS
KEY = jax.random.key(0)


def make(name, **options):
    import jumanji

    with numpy_rules():
        return jumanji.make(name, **options)


def test_a_crash_on_the_last_step_terminates():
    """A snake that goes up hits the wall after as many steps as its row, and one more."""
    snake = make("Snake-v1", num_rows=6, num_cols=6, time_limit=3)
    env = envs.from_jumanji(snake)
    col = collector.init(env, KEY, num_envs=48)
    state, rows = col._env_state, np.asarray(col._env_state.head_position.row)

    def up(params, obs, key):
        return jnp.zeros(48, jnp.int32), None

    steps = jax.device_get(collector.collect(col, env, up, None, KEY, num_steps=3)[1])
    last, each = np.minimum(rows, 2), np.arange(48)
    assert set(rows) == set(range(6))
    assert_same(steps.terminated[last, each], rows <= 2)
    assert_same(steps.truncated[last, each], rows > 2)

    with numpy_rules():
        step = jax.jit(jax.vmap(snake.step))
        for t in range(3):
            state, timestep = step(state, steps.action[t])
            got = jax.tree.map(lambda x, t=t: x[t][last >= t], (steps.next_obs, steps.reward))
            wanted = jax.device_get((timestep.observation, timestep.reward))
            assert_same(got, jax.tree.map(lambda x, t=t: x[last >= t], wanted))


@pytest.mark.parametrize(
    "name", ["LevelBasedForaging-v0", "Maze-v0", "SearchAndRescue-v0", "Tetris-v0"]
)
def test_the_limit_truncates(name):
    _, steps = run(envs.from_jumanji(name, time_limit=2, info_keys=["discount"]), num_steps=4)
    assert steps.truncated.T.tolist() == [[False, True] * 2] * 3
    assert not steps.terminated.any() and steps.info["discount"].all()


def test_the_discount_tells_each_agents_own_end():
    from jumanji.environments.routing.connector.generator import UniformRandomGenerator

    options = {"generator": UniformRandomGenerator(4, 3), "time_limit": 4}
    _, steps = run(envs.from_jumanji("Connector-v3", info_keys=["discount"], **options), num_envs=8)
    can_move = steps.next_obs.action_mask[..., 1:].any(-1)  # neither connected nor blocked
    assert_same(steps.info["discount"], can_move)
    assert set(steps.info["discount"][steps.truncated].ravel()) == {0, 1}


def test_the_end_of_a_task_with_no_limit_terminates():
    from jumanji.environments.routing.tsp.generator import UniformGenerator

    env = envs.from_jumanji("TSP-v1", generator=UniformGenerator(num_cities=4))
    _, steps = run(env, num_steps=4)
    assert np.sort(steps.action.T).tolist() == [[0, 1, 2, 3]] * 3  # the mask allows one tour
    assert steps.terminated[3].all() and not steps.truncated.any() and env.max_steps is None


@pytest.mark.parametrize(
    ("name", "mask", "allowed"),
    [
        ("Game2048-v1", [1, 0, 1, 1], [[0], [2], [3]]),
        ("Game2048-v1", [0, 0, 0, 0], [[0], [1], [2], [3]]),
        ("LevelBasedForaging-v0", [[1, 0, 0, 0, 0, 1], [0, 0, 1, 0, 0, 0]], [[0, 2], [5, 2]]),
        ("Tetris-v0", np.eye(4, 10, 7), [[0, 7], [1, 8], [2, 9]]),
    ],
)
def test_the_random_policy_is_uniform_over_the_mask(name, mask, allowed):
    env, mask = envs.from_jumanji(name), np.array(mask, bool)
    policy = collector.random_policy(env)
    obs = jax.tree.map(lambda x: jnp.zeros(900), collector.example(env, policy, None).obs)
    obs = obs._replace(action_mask=np.broadcast_to(mask, (900, *mask.shape)))
    drawn, counts = np.unique(
        jax.jit(policy)(None, obs, KEY)[0].reshape(900, -1), axis=0, return_counts=True
    )
    assert drawn.tolist() == allowed
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types:FutureWarning")
def test_every_offline_environment_traces():
    import jumanji

    for name in sorted(jumanji.registered_environments() - {"Sokoban-v0"}):
        steps = trace(envs.from_jumanji(name))
        assert steps.reward.shape[:2] == steps.terminated.shape == (3, 2), name


def test_it_runs_with_x64():
    with jax.enable_x64(True):
        _, steps = run(envs.from_jumanji("Snake-v1", time_limit=2), num_steps=2)
    assert steps.truncated[1].all() and steps.obs.grid.dtype == np.float32


def test_wrappers_are_taken_off_or_honoured():
    from jumanji import wrappers

    with numpy_rules():
        team = wrappers.MultiToSingleWrapper(make("Cleaner-v0", time_limit=2))
        made = wrappers.VmapWrapper(wrappers.AutoResetWrapper(team))
    _, steps = run(envs.from_jumanji(made, info_keys=["num_dirty_tiles"]), num_steps=3)
    assert steps.next_obs.step_count[:, 0].tolist() == [1, 2, 1]
    assert steps.truncated[1].all() and not steps.terminated.any()
    assert (steps.info["num_dirty_tiles"] > 0).all()
    with pytest.raises(ValueError, match="VmapWrapper, which cannot be taken off"), numpy_rules():
        envs.from_jumanji(wrappers.Wrapper(made))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="Did you mean 'Snake-v1'"):
        envs.from_jumanji("snake")
    with pytest.raises(TypeError, match="got int"):
        envs.from_jumanji(3)


def test_it_is_imported_in_a_notebook_and_leaves_the_backend_alone():
    program = """
import sys, types
from IPython.core.interactiveshell import InteractiveShell
from jaxroll import envs

sys.modules["ipykernel"] = types.ModuleType("ipykernel")
magics = []
InteractiveShell.instance().run_line_magic = lambda *args: magics.append(args)
envs.from_jumanji("Snake-v1")
assert not magics and __IPYTHON__, magics
"""
    subprocess.run([sys.executable, "-c", program], check=True)
