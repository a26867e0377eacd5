"""Small environments and shortcuts that the tests of the adapters share."""

import contextlib
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from jaxroll import Transition, collector, envs
from jaxroll.envs import _env, _wrapper
from jaxroll.transition import without_ids
from tests.recipes import BLOCK, ROOT

# The suites warn of their own upkeep, and of what they use that is deprecated.
SUITE_MARKS = [
    pytest.mark.suites,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:Brax System, piplines and environments:UserWarning"),
    pytest.mark.filterwarnings("ignore:.*precision lowered by casting:UserWarning"),
]


@contextlib.contextmanager
def numpy_rules():
    """For calling a suite directly: the tests' strict promotion is not for its code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def run_recipe(word):
    """Runs the one block of docs/environments.md that has `word` in it. Returns its names."""
    page = (ROOT / "docs" / "environments.md").read_text(encoding="utf-8")
    [recipe] = [block[2] for block in BLOCK.finditer(page) if word in block[2]]
    names = {}
    with numpy_rules():
        exec(recipe, names)
    return names


def run(env, policy=None, *, num_envs=3, num_steps=8, seed=0):
    """Returns the last collector, and the steps as NumPy arrays."""
    start_key, key = jax.random.split(jax.random.key(seed))
    col = collector.init(env, start_key, num_envs=num_envs)
    policy = policy or collector.random_policy(env)
    col, steps = collector.collect(col, env, policy, None, key, num_steps=num_steps)
    return col, jax.device_get(steps)


def trace(env):
    """Returns the shapes that `run` would give, with nothing compiled."""

    def program(key):
        col = collector.init(env, key, num_envs=2)
        return collector.collect(col, env, collector.random_policy(env), None, key, num_steps=3)[1]

    return jax.eval_shape(program, jax.random.key(0))


def always(action):
    """Returns a policy that takes one action."""

    def policy(params, obs, key):
        size = len(jax.tree.leaves(obs)[0])
        return jnp.broadcast_to(jnp.asarray(action), (size, *np.shape(action))), None

    return policy


def assert_same(actual, expected, tolerance=0.0):
    def compare(a, b):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)

    jax.tree.map(compare, without_ids(actual), without_ids(expected))


def assert_as_alone(vector, alone, choose, num_steps, *, info_keys=(), is_reset=None, **options):
    """Collects from `vector`, and compares with a plain loop over `alone`, its next-step twin.

    `choose(obs)` gives the actions. `is_reset(old_info, info)` tells the twin's dummy steps,
    which by default are those after an end. Returns the collected steps.
    """
    seeds, reset, size = [], vector.reset, vector.num_envs
    env = envs.from_gymnasium(vector, info_keys=info_keys, **options)
    vector.reset = lambda **options: seeds.append(options.get("seed")) or reset(**options)
    col, parts = collector.init(env, jax.random.key(0), num_envs=size), []

    def policy(params, obs, key):
        return choose(obs), None

    for length in (num_steps // 2, num_steps - num_steps // 2):
        col, part = collector.collect(col, env, policy, None, jax.random.key(1), num_steps=length)
        parts.append(part)
    steps = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    assert (np.diff(steps.step_id, axis=0) == 1).all()
    steps = without_ids(steps)

    (obs, info), ended, real = alone.reset(seed=seeds[0]), np.zeros(size, bool), {}
    while len(real) < size or min(map(len, real.values())) < num_steps:
        action, old_info = np.asarray(choose(np.asarray(obs, steps.obs.dtype))), info
        next_obs, reward, terminated, truncated, info = alone.step(action)
        kept = {key: info[key] for key in info_keys} or None
        step = Transition(obs, action, reward, terminated, truncated, next_obs, None, kept)
        for i in np.flatnonzero(~(is_reset(old_info, info) if is_reset else ended)):
            real.setdefault(i, []).append(jax.tree.map(lambda x, i=i: np.array(x[i]), step))
        obs, ended = next_obs, terminated | truncated
    for i, rows in real.items():
        expected = jax.tree.map(lambda x, *y: np.array(y, x.dtype), steps, *rows[:num_steps])
        jax.tree.map(lambda x, y, i=i: np.testing.assert_array_equal(x[:, i], y), steps, expected)
    return steps


class _ShowKeys(_wrapper.Wrapper):
    """Shows the key that made each observation."""

    def reset(self, key, params):
        state, obs = super().reset(key, params)
        return state, (obs, jax.random.key_data(key))

    def step(self, key, state, action, params):
        out = super().step(key, state, action, params)
        return out._replace(next_obs=(out.next_obs, jax.random.key_data(key)))

    def random_action(self, key, obs, params):
        return super().random_action(key, obs[0], params)


def assert_as_package(env, reset, step, *, num_steps, num_envs=4, tolerance=0.0):
    """Collects random play, and replays its keys and actions in a plain loop over the package.

    `reset(key) -> (state, obs)` and `step(key, state, action) -> (state, obs, reward, terminated,
    truncated)` call the package, whose flags decide when it is reset. Returns the collected steps.
    """
    _, steps = run(_env.wrap(env, _ShowKeys), num_envs=num_envs, num_steps=num_steps)
    (obs, start_keys), (next_obs, keys) = steps.obs, steps.next_obs
    steps = steps.replace(obs=obs, next_obs=next_obs)
    assert steps.done[:-1].any(0).all()
    for i in range(num_envs):
        flags = [True]
        for t in range(num_steps):
            got = jax.tree.map(lambda x, at=(t, i): x[at], steps.replace(info=None))
            with numpy_rules():
                if any(flags):
                    state, obs = reset(jax.random.wrap_key_data(start_keys[t, i]))
                key = jax.random.wrap_key_data(keys[t, i])
                state, next_obs, reward, *flags = step(key, state, got.action)
            assert_same(got, Transition(obs, got.action, reward, *flags, next_obs), tolerance)
            obs = next_obs
    return steps


class WalkState(NamedTuple):
    position: float
    time: int


class WalkParams(struct.PyTreeNode):
    goal: float = 100.0
    max_steps_in_episode: int = 4


class OldBase:
    """The base class of gymnax 0.0.9, as other packages copied it."""

    default_params = WalkParams()

    def reset(self, key, params):
        return self.reset_env(key, params)

    def step(self, key, state, action, params):
        obs, state, reward, done, info = self.step_env(key, state, action, params)
        fresh = self.reset_env(key, params)
        obs, state = jax.tree.map(lambda a, b: jnp.where(done, a, b), fresh, (obs, state))
        return obs, state, reward, done, info

    def reset_env(self, key, params):
        raise NotImplementedError

    def step_env(self, key, state, action, params):
        raise NotImplementedError


@dataclasses.dataclass
class Choices:
    n: int


class OldWalk(OldBase):
    """Starts in [0, 1) and moves by 1 + action. `done` includes the time limit."""

    def reset_env(self, key, params):
        position = jax.random.uniform(key)
        return position, WalkState(position, 0)

    def step_env(self, key, state, action, params):
        position, time = state[0] + 1 + action, state[1] + 1
        done = (position >= params.goal) | (time >= params.max_steps_in_episode)
        return position, WalkState(position, time), 1, done, {}

    def action_space(self, params):
        return Choices(2)
