"""Small environments and shortcuts that the tests of the adapters share."""

import contextlib
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from jaxroll import collector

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

    jax.tree.map(compare, actual, expected)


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
