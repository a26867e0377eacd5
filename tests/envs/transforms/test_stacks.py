"""Stacks of transforms against a model in plain Python, in which each is a few lines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from jaxroll import collector, envs
from jaxroll.envs import _env
from tests.support import assert_trees_close, at

KEY = jax.random.key(0)
NUM_ENVS, NUM_STEPS = 4, 16


def observe(position, time):
    return {"x": jnp.stack([position, time]), "legal": jnp.arange(3) != position % 3}


def track_reset(key):
    start = jax.random.randint(key, (), 0, 100, jnp.int32)
    return {"start": start, "position": start, "time": 0}, observe(start, 0)


def track_step(key, state, action):
    position, time = state["position"] + 1 + action["move"], state["time"] + 1
    reward = jnp.stack([position % 4, action["push"]])
    state = {**state, "position": position, "time": time}
    return state, observe(position, time), reward, position % 9 == 0, position % 13 == 0, state


def track():
    """Has a random start, masked and continuous actions, two rewards, and three ways to end."""
    return envs.from_functions(
        track_reset,
        track_step,
        max_steps=7,
        action_space={"move": envs.Discrete(3), "push": envs.Box(2.0, 6.0, ())},
        action_mask=lambda obs: {"move": obs["legal"], "push": None},
    )


class Track:
    """`track`. `step` returns `(obs, reward, terminated, truncated, info)`."""

    max_steps, bounds = 7, (2.0, 6.0)

    def reset(self, start):
        self.state = {"start": start, "position": start, "time": 0}
        return self.observe()

    def observe(self):
        x = np.array([self.state["position"], self.state["time"]])
        return {"x": x, "legal": np.array([self.allows(move) for move in range(3)])}

    def step(self, move, push):
        position, time = self.state["position"] + 1 + move, self.state["time"] + 1
        self.state = {**self.state, "position": position, "time": time}
        flags = position % 9 == 0, position % 13 == 0 or time >= 7
        return self.observe(), np.array([position % 4, push]), *flags, self.state

    def allows(self, move):
        return move != self.state["position"] % 3

    def mask(self, obs):
        """Reads the legal moves from an observation, for the real `map_action`."""
        return obs["legal"]


class Layer:
    """A model of one transform with the number `n`. `apply` is the real one."""

    def __init__(self, inner, n):
        self.inner, self.n = inner, n

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Observer(Layer):
    def reset(self, start):
        return self.observe(self.inner.reset(start))

    def step(self, move, push):
        obs, *rest = self.inner.step(move, push)
        return self.observe(obs), *rest

    def mask(self, obs):
        return self.inner.mask(obs["obs"])


def add_total(obs):
    return {"obs": obs, "total": sum(x.sum() for x in jax.tree.leaves(obs))}


class MapObs(Observer):
    observe = staticmethod(add_total)

    def apply(self, env):
        return envs.map_obs(env, add_total)


class WithState(Observer):
    def apply(self, env):
        return envs.with_state(env, lambda raw: raw["position"] - raw["start"])

    def observe(self, obs):
        return {"obs": obs, "state": np.array(self.state["position"] - self.state["start"])}


class StackFrames(Observer):
    def apply(self, env):
        return envs.stack_frames(env, self.n)

    def reset(self, start):
        self.frames = []
        return super().reset(start)

    def observe(self, obs):
        self.frames = [*self.frames[1:], obs] if self.frames else [obs] * self.n
        return jax.tree.map(lambda *x: np.hstack(x), *self.frames)

    def mask(self, obs):
        return self.inner.mask(jax.tree.map(lambda x: x[-len(x) // self.n :], obs))


class WithPrevious(Observer):
    def apply(self, env):
        return envs.with_previous(env)

    def reset(self, start):
        return self.join(self.inner.reset(start), 0, 0.0, np.zeros(2))

    def step(self, move, push):
        obs, reward, *rest = self.inner.step(move, push)
        return self.join(obs, move, push, reward), reward, *rest

    def join(self, obs, move, push, reward):
        action = {"move": np.array(move), "push": np.array(push)}
        return {"obs": obs, "action": action, "reward": reward}


class MapAction(Layer):
    """Turns the moves by `n`, and takes pushes from 0 to 4 that run from high to low."""

    bounds = (0.0, 4.0)

    def apply(self, env):
        return envs.map_action(
            env,
            lambda action: dict(zip(("move", "push"), self.convert(**action), strict=True)),
            action_space={"move": envs.Discrete(3), "push": envs.Box(*self.bounds, ())},
            action_mask=lambda obs: {"move": self.mask(obs), "push": None},
        )

    def convert(self, move, push):
        low, high = self.inner.bounds
        return (move + self.n) % 3, high - (high - low) * push / 4

    def step(self, move, push):
        return self.inner.step(*self.convert(move, push))

    def allows(self, move):
        return self.inner.allows((move + self.n) % 3)

    def mask(self, obs):
        return jnp.roll(self.inner.mask(obs), -self.n)


class RescaleAction(Layer):
    bounds = (-1.0, 1.0)

    def apply(self, env):
        return envs.rescale_action(env)

    def step(self, move, push):
        return self.inner.step(move, np.interp(push, self.bounds, self.inner.bounds))


class RepeatAction(Layer):
    def apply(self, env):
        self.max_steps = int(np.ceil(self.inner.max_steps / self.n))
        return envs.repeat_action(env, self.n)

    def step(self, move, push):
        total = 0
        for _ in range(self.n):
            obs, reward, terminated, truncated, info = self.inner.step(move, push)
            total += reward
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


class TimeLimit(Layer):
    def apply(self, env):
        self.max_steps = min(self.inner.max_steps, self.n + 1)
        return envs.time_limit(env, self.n + 1)

    def reset(self, start):
        self.left = self.n + 1
        return self.inner.reset(start)

    def step(self, move, push):
        obs, reward, terminated, truncated, info = self.inner.step(move, push)
        self.left -= 1
        return obs, reward, terminated, truncated or self.left == 0, info


KINDS = [
    *(MapObs, WithState, StackFrames, WithPrevious),
    *(MapAction, RescaleAction, RepeatAction, TimeLimit),
]
stacks = st.lists(st.tuples(st.sampled_from(KINDS), st.integers(1, 3)), min_size=2, max_size=6)
modes = st.sampled_from(["lazy", "always"])


def build(layers):
    env, model = track(), Track()
    for kind, n in layers:
        model = kind(model, n)
        env = model.apply(env)
    return env, model


def assert_as_model(model, steps):
    """Replays one environment's actions in the model. Its starts are read from `info`."""
    obs = None
    for step in (at(steps, t) for t in range(len(steps.reward))):
        if obs is None:
            obs, length = model.reset(step.info["start"]), 0
        assert_trees_close(step.obs, obs, 1e-4)
        assert model.allows(step.action["move"])
        assert model.bounds[0] <= step.action["push"] <= model.bounds[1]
        expected, length = model.step(**step.action), length + 1
        got = step.next_obs, step.reward, step.terminated, step.truncated, step.info
        assert_trees_close(got, expected, 1e-4)
        obs = None if step.terminated or step.truncated else expected[0]
        assert obs is None or length < model.max_steps


def check(layers, reset):
    env, model = build(layers)
    assert env.max_steps == model.max_steps

    @jax.jit
    def collect(env):
        col, policy = collector.init(env, KEY, num_envs=NUM_ENVS), collector.random_policy(env)
        return collector.collect(col, env, policy, None, KEY, num_steps=NUM_STEPS, reset=reset)[1]

    steps = jax.device_get(collect(env))
    for i in range(NUM_ENVS):
        assert_as_model(model, at(steps, slice(None), i))
        at_limit = steps.truncated[:, i] & (steps.info["position"][:, i] % 13 != 0)
        gaps = np.diff(np.flatnonzero(at_limit), prepend=-1)
        assert (gaps >= _env.shortest_truncation(env)).all()
    return steps


@pytest.mark.parametrize(("order", "reset"), [(1, "lazy"), (-1, "always")])
def test_all_transforms_at_once_equal_the_model(order, reset):
    steps = check([(kind, 2) for kind in KINDS[::order]], reset)
    assert steps.terminated.any() and (steps.truncated & ~steps.terminated).any()


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])  # shrinking would compile for minutes
@given(stacks, modes)
def test_any_stack_equals_the_model(layers, reset):
    check(layers, reset)


@pytest.mark.slow
def test_all_transforms_with_x64():
    with jax.enable_x64(True):
        check([(kind, 2) for kind in KINDS], "auto")
