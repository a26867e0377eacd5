"""Holds the counts in docs/performance.md to the real CUDA compiler. Nothing runs on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import (
    Transition,
    collector,
    driver,
    envs,
    monitor,
    replay,
    returns,
    reward_scaler,
    rollout,
)
from jaxroll._core import platforms
from jaxroll.driver import _programs
from tests.counting import cost, example_cost, row_cost
from tests.support import at, random_steps, stop_with_chance, walk

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("default_promotion")]
KEY = jax.random.key(0)
h100 = functools.partial(cost, "h100")
deterministic = functools.partial(cost, "h100", deterministic=True)


def test_the_counter_sees_passes_waits_and_serial_scatters():
    def loop(passes):
        return h100(lambda x: jax.lax.fori_loop(0, passes, lambda _, y: jnp.sin(y), x), x)

    x = np.ones(64, np.float32)
    assert (loop(30).launches - loop(20).launches, loop(20).waits) == (
        10 * 2,
        0,
    )  # with its counter
    assert h100(lambda x: jax.lax.while_loop(lambda y: y[0] < 9, jnp.exp, x), x).waits == 2
    assert h100(lambda x: jax.lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x), x).waits == 1
    assert deterministic(lambda x, i: x.at[i].set(2 * x), x, x.astype(int)).serial_scatters == 1


def test_the_counter_sees_cuda_graphs():
    def nested(passes, products, **options):
        def inner(_, y):
            return functools.reduce(lambda y, _: jnp.sin(y) @ y, range(products), y)

        def outer(_, y):
            return jax.lax.fori_loop(0, passes, inner, y).T

        x = np.ones((64, 64), np.float32)
        return h100(lambda x: jax.lax.fori_loop(0, 3, outer, x), x, compiler_options=options)

    graphs = nested(10, 6)
    assert nested(20, 6).submissions - graphs.submissions == 3 * 10  # one for each pass
    assert graphs.submissions < 50 < 3 * 10 * 6 < graphs.launches
    without = nested(10, 6, xla_gpu_enable_command_buffer="")
    assert without.submissions == without.launches
    with_loops = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    whole = nested(10, 6, xla_gpu_enable_command_buffer=with_loops, xla_gpu_graph_min_graph_size=1)
    assert whole.submissions == 1


@pytest.mark.parametrize(
    ("module", "name", "launches", "submissions"),
    [
        ("collection", "CartPole-v1, 1024 envs x 128", 917, 130),
        ("collection", "CartPole-v1, 1024 envs x 100", 721, 102),
        ("collection", "32 seeds", 913, 130),
        ("collection", "Breakout", 3478, 386),
        ("transforms", "Pendulum", 1682, 130),
        ("returns", "GAE", 4, 4),
        ("returns", "discounted", 4, 4),
        ("returns", "lambda", 4, 4),
        ("returns", "5-step", 1, 1),
        ("returns", "V-trace", 4, 4),
        ("returns", "Retrace", 4, 4),
        ("episode_statistics", "monitor.extend, 128 x 1024", 26, 1),
        ("episode_statistics", "reward_scaler", 22, 1),
        ("shuffling", "16,384", 6, 1),
        # These hold 100 operations.
        ("replay", "add + sample 256: 128 envs", 949, 104),
        ("replay", "prioritized sample", 3349, 104),
        ("replay", "whole DQN step", 7349, 104),
    ],
)
def test_launches_with_no_wait(module, name, launches, submissions):
    found = row_cost("h100", module, name)
    assert found.submissions <= submissions
    assert found.launches <= launches
    assert found.waits == 0


@pytest.mark.parametrize(
    ("name", "launches", "submissions"),
    [("64 envs x 128", 2114, 50), ("64 envs x 100", 1851, 43), ("8 seeds", 2036, 50)],
)
def test_a_ppo_update(name, launches, submissions):
    found = row_cost("h100", "ppo", name)
    assert found.submissions <= submissions
    assert found.launches <= launches
    assert found.waits == 0


@pytest.mark.parametrize("kind", ["monitor", "scaler", "rollout", "replay"])
def test_step_ids_cost_at_most_two_kernels(kind):
    steps = random_steps(0, (128, 1024))
    one = at(steps, 0, 0)
    state, store = {
        "monitor": (monitor.init(num_envs=1024), monitor.extend),
        "scaler": (
            reward_scaler.init(num_envs=1024),
            lambda scaler, steps: reward_scaler.apply(scaler, steps, gamma=0.9)[0],
        ),
        "rollout": (
            rollout.init(one, num_steps=4, num_envs=1024),
            lambda buf, steps: rollout.add(buf, at(steps, 0)),
        ),
        "replay": (
            replay.init(one, capacity=2**18, num_envs=1024),
            lambda buf, steps: replay.add(buf, at(steps, 0)),
        ),
    }[kind]
    stamped = steps.replace(step_id=np.zeros((128, 1024), np.uint32))
    assert h100(store, state, stamped).launches <= h100(store, state, steps).launches + 2


def test_large_float_observations_are_chained_without_a_third_stack():
    env = envs.make("Asterix-MinAtar")

    def program(col, index):
        policy = collector.random_policy(env)
        col, steps = collector.collect(col, env, policy, None, KEY, num_steps=128)
        return col, steps.obs[index], steps.next_obs[index]

    col = jax.eval_shape(lambda: collector.init(env, KEY, num_envs=256))
    stack = 128 * col.obs.size * col.obs.dtype.itemsize
    assert h100(program, col, np.int32(0)).temporary_bytes < 2.3 * stack


def test_a_ppo_update_on_images_holds_one_minibatch():
    ours, theirs = (row_cost("h100", "ppo", "Breakout", side) for side in ("ours", "theirs"))
    assert ours.temporary_bytes <= 0.85 * theirs.temporary_bytes
    assert 1.7 * ours.launches <= theirs.launches
    assert ours.temporary_bytes <= 320e6 and ours.waits == 0
    assert row_cost("h100", "ppo", "as bools").temporary_bytes <= 120e6


def test_the_ppo_example():
    found = example_cost("h100", "ppo")
    assert found.launches <= 2356
    assert found.waits == 0


@pytest.mark.parametrize("name", ["ppo", "recurrent_ppo", "dqn", "sac", "pqn", "her"])
def test_no_example_has_a_serial_scatter(name):
    assert example_cost("h100", name, deterministic=True).serial_scatters == 0


def test_lazy_resets_monitors_and_whole_episodes_have_no_serial_scatter():
    def program(state):
        col, steps = collector.collect(
            state[0], walk(), stop_with_chance, 0.1, KEY, num_steps=8, reset="lazy"
        )
        mon = monitor.add(monitor.extend(state[1], steps), at(steps, 0))
        batch = collector.collect_episodes(
            walk(), stop_with_chance, 0.1, KEY, num_episodes=8, max_steps=3
        )
        return (col, mon), monitor.drain(mon), batch

    state = collector.init(walk(), KEY, num_envs=64), monitor.init(num_envs=64, per_env=9, shards=2)
    assert deterministic(program, state).serial_scatters == 0


def test_awkward_sizes_need_no_loop():
    def program(buf, stored):
        x, flags = buf.steps.reward, (buf.steps.terminated, buf.steps.truncated)
        buf = rollout.finish(buf, x, x, gamma=0.9, lam=0.9)
        return (
            (buf.steps, buf.size, buf._dropped, buf._last_id, buf._bad_rewards),
            rollout.minibatches(buf, KEY, num_minibatches=1).target,
            returns.n_step(x, x, *flags, gamma=0.9, n=100),
            replay.sample(stored, KEY, 32, replace=False).data,
        )

    found = h100(
        program, rollout.from_steps(random_steps(0, (4099, 1))), replay.init(0, capacity=999)
    )
    assert found.waits == 0
    assert found.launches <= 45


def test_a_large_field_that_nothing_reads_is_not_kept():
    env = envs.make("Breakout-MinAtar")

    def program(col):
        col, steps = collector.collect(
            col, env, collector.random_policy(env), None, KEY, num_steps=128
        )
        return col, steps.reward

    col = jax.eval_shape(lambda: collector.init(env, KEY, num_envs=256))
    assert h100(program, col).temporary_bytes < 0.1 * 128 * col.obs.size * col.obs.dtype.itemsize


@pytest.fixture
def driver_cost(monkeypatch):
    """Runs the driver as on a GPU, and gives the cost of the program that each update calls."""
    calls = []

    class Spy(_programs.Program):
        def __init__(self, function, *args, **options):
            super().__init__(function, *args, **options)
            self.function = function

        def __call__(self, *args):
            calls.append((self.function, *jax.eval_shape(lambda: args)))
            return super().__call__(*args)

    def cost_of(update, state, **options):
        calls.clear()
        with platforms.forced("cuda"):
            driver.run(update, state, KEY, num_updates=3, chunk_size=3, progress=False, **options)
            assert len(calls) == 3
            return h100(*calls[0])

    monkeypatch.setattr(_programs, "Program", Spy)
    monkeypatch.setattr("jaxroll.driver._out._logs.Logs.plot", lambda self: None)
    return cost_of


def test_the_driver_adds_no_wait_to_an_update(driver_cost, tmp_path):
    def update(mon, key):
        done = jax.random.bernoulli(key, 0.1, (64,))
        mon = monitor.add(mon, Transition(None, None, jnp.ones(64), done, done, None))
        return mon, {"ended": done.sum()}

    mon = monitor.init(num_envs=64)
    alone = h100(update, mon, KEY)
    for options in ({}, {"out": tmp_path, "checkpoint_every": False}):
        found = driver_cost(update, mon, **options)
        assert (found.waits, found.submissions) == (0, 1)
        assert found.launches <= alone.launches + 3


def test_the_driver_writes_many_metrics_in_one_kernel(driver_cost):
    def launches(names):
        def update(x, key):
            return x + 1, {name: x[i] for i, name in enumerate(names)}

        return driver_cost(update, jnp.ones(9)).launches

    assert launches("abcdefgh") == launches("ab")
