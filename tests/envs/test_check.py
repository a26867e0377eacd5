"""`envs.check` names each planted mistake, and nothing else, and passes what is sound."""

import itertools
import random
from typing import NamedTuple

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxroll import collector, envs
from jaxroll.envs import _purity
from jaxroll.envs._check import _play
from tests.envs.support import run

RNG = np.random.default_rng(0)
RESETS = "step starts a new episode"
SWAPPED = "The state and the observation are swapped: "


@pytest.fixture(autouse=True)
def quickly(monkeypatch, request):
    """Only the tests that need them pay for long play and for many traces."""
    if "python_chooses" not in request.node.name:
        monkeypatch.setattr(_purity, "_MOST_TRACES", 2)
    if "a_late" not in request.node.name:
        monkeypatch.setattr(_play, "_STEPS", (40, 40))
        monkeypatch.setattr(_play, "_HOST_STEPS", (40, 40))


def problems(env, key=None):
    try:
        assert envs.check(env, key) is None
    except ValueError as error:
        head, *found = str(error).split("\n- ")
        assert head.startswith(f"{env.name} has {len(found)} problem")
        return found
    return []


def assert_finds(env, *starts):
    found = problems(env)
    assert len(found) == len(starts) and all(map(str.startswith, found, starts)), found


def make(reset, step, **options):
    return envs.from_functions(reset, step, **{"action_space": envs.Discrete(2), **options})


def where(flag, a, b):
    return jax.tree.map(lambda x, y: jnp.where(flag, x, y), a, b)


def start(key):
    x = jax.random.uniform(key)
    return x, x


def origin(key):
    return 0.0, 0.0


def walk(key, x, action):
    x += action - 0.4
    return x, x, -1.0, x > 3, None


def ring(key, x, action):
    x = (x + 1 + action) % 4
    return x, x, -1.0, x == 0, None


def changing(index, change, step=walk):
    """Returns a step with one result changed by `change(result, state)`."""

    def changed(*args):
        results = list(step(*args))
        results[index] = change(results[index], results[0])
        return tuple(results)

    return changed


class State(struct.PyTreeNode):
    x: float
    time: int


class Walk(environment.Environment):
    default_params = environment.EnvParams(20)

    def reset_env(self, key, params):
        x = jax.random.uniform(key)
        return x, State(x, 0)

    def step_env(self, key, state, action, params):
        x = state.x + action - 0.4
        return x, State(x, state.time + 1), -1.0, x > 3, {}

    def action_space(self, params):
        return spaces.Discrete(2)


def subclass(reset=lambda *results: results, step=lambda *results: results, **options):
    """Returns a gymnax class of one's own, whose results go through these functions."""

    class Own(Walk):
        def reset_env(self, *args):
            return reset(*super().reset_env(*args))

        def step_env(self, *args):
            return step(*super().step_env(*args))

    return envs.from_gymnax(Own(), **options)


# Randomness and state that Python holds


def noisy_branch(x):
    return x + RNG.normal()


@pytest.mark.parametrize(
    "draw",
    [
        np.random.uniform,
        random.random,
        lambda: RNG.integers(2),
        lambda: jnp.arange(2.0)[random.randrange(2)],
        lambda: jax.random.uniform(jax.random.key(np.random.randint(100))),
        jax.jit(lambda: jnp.sum(RNG.normal(size=3))),
        lambda: jax.lax.cond(True, noisy_branch, noisy_branch, 0.0),
        itertools.count().__next__,
    ],
)
def test_a_number_that_python_chooses_in_reset(draw):
    np.random.seed(0)
    random.seed(0)
    assert_finds(make(lambda key: (jnp.float32(draw()),) * 2, walk), "reset gives other results")


def test_a_number_that_python_chooses_elsewhere():
    assert_finds(make(start, changing(2, lambda r, _: r + random.random())), "step gives other")
    assert_finds(subclass(reset=lambda obs, s: (obs + np.random.rand(), s)), "reset gives other")
    cartpole = envs.map_obs(envs.make("CartPole-v1"), lambda obs: obs + RNG.normal())
    assert_finds(cartpole, "reset gives other", "step gives other")


def test_a_state_kept_in_an_attribute():
    class Game:
        def reset(self, key):
            self.x = jax.random.uniform(key)
            return 0, self.x

        def step(self, key, state, action):
            self.x += action
            return state, self.x, 0.0, False, None

    game = Game()
    assert_finds(make(game.reset, game.step), "It keeps an array in a Python variable")


# Numbers that are not finite


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (2, lambda r, x: jnp.sqrt(x), "reward was nan at step"),
        (2, lambda r, x: jnp.stack([r, jnp.where(x > 3, -jnp.inf, r)]), "reward was -inf"),
        (1, lambda obs, x: jnp.where(x > 3, jnp.nan, obs), "obs was nan"),  # only at the end
        (1, lambda obs, x: jnp.exp(-20 * x), "obs was inf"),
        (1, lambda obs, x: jnp.log(jnp.maximum(x, 0)), "obs was -inf"),
    ],
)
def test_numbers_that_are_not_finite(index, change, message):
    assert_finds(make(start, changing(index, change)), message)


def test_a_late_or_rare_nan_is_found_with_its_leaf_and_step():
    def step(key, t, action):
        reward = jnp.where(jax.random.uniform(key) < 1e-4, jnp.nan, 0.0)
        return t + 1, {"rate": 1 / (1500.0 - (t + 1))}, reward, False, None

    env = make(lambda key: (0, {"rate": 0.0}), step, max_steps=1500)
    assert_finds(env, "reward was nan", "obs['rate'] was inf at step 1500 of")


def test_nan_at_a_start_or_for_one_value_of_a_parameter():
    assert_finds(subclass(reset=lambda obs, s: (obs * jnp.nan, s)), "obs was nan after reset")
    env = make(
        lambda key, p: start(key),
        lambda key, x, action, p: (x, x, 1 / p["mass"], False, None),
        params={"mass": 1.0},
    )
    assert_finds(envs.per_env(env, mass=[1.0, 0.0]), "reward was inf")


# The order of results


def flipped(function):
    def flip(*args):
        first, second, *rest = function(*args)
        return second, first, *rest

    return flip


def dict_start(key):
    x = jax.random.uniform(key)
    return {"x": x}, jnp.stack([x, -x])


def dict_walk(key, state, action):
    x, _, *rest = walk(key, state["x"], action)
    return {"x": x}, jnp.stack([x, -x]), *rest


def scaled_start(key):
    x = jax.random.uniform(key)
    return x, x / 3


scaled_walk = jax.jit(changing(1, lambda obs, x: x / 3))


@pytest.mark.parametrize(
    ("reset", "step", "cure"),
    [
        (flipped(dict_start), flipped(dict_walk), "reset must return (state, obs) and step must"),
        (flipped(dict_start), dict_walk, "reset must return (state, obs). It raised"),
        (dict_start, flipped(dict_walk), "step must return (state, obs, reward"),
        (lambda key: (0.0, 0), flipped(changing(1, lambda obs, x: x / 4, ring)), "reset must"),
        (flipped(scaled_start), scaled_walk, "reset must return (state, obs)."),
        (scaled_start, flipped(scaled_walk), "step must return (state, obs, reward"),
    ],
)
def test_state_and_observation_swapped(reset, step, cure):
    assert_finds(make(reset, step), SWAPPED + cure)


def test_other_orders():
    def gymnasium_step(key, x, action):
        return x + action, 1.0, x > 3, False, {}

    told = "step must return (state, obs, reward, terminated, info), and not Gymnasium's"
    assert_finds(make(start, gymnasium_step), told)
    # This step could not even run on the observation that it would get as its state.
    [found] = problems(make(lambda key: (jnp.zeros(2), {}), dict_walk))
    assert "not Gymnasium's (obs, info)" in found and "before (reward, terminated, info)" in found
    swap = flipped(lambda *results: results)
    assert_finds(subclass(swap, swap), SWAPPED + "reset_env must return (obs, state) and step_env")
    assert_finds(subclass(step=lambda o, s, r, d, i: (o, r, d, False, i)), "step_env must return")
    assert_finds(subclass(step=lambda o, s, r, d, i: (o, s, d, r, i)), "The reward is a bool")


# A reset inside step


class Keyed(NamedTuple):
    x: float
    goal: float
    key: jax.Array


def keyed_start(key):
    key, *keys = jax.random.split(key, 3)
    state = Keyed(*map(jax.random.uniform, keys), key)
    return state, state[:2]


def with_kept_key(key, state, action):
    key, reset_key = jax.random.split(state.key)
    x = state.x + action - 0.4
    done = x > 3 + state.goal
    x = jax.lax.cond(done, lambda: jax.random.uniform(reset_key), lambda: x)
    return Keyed(x, state.goal, key), (x, state.goal), -1.0, done, None


def with_step_key(key, x, action):
    x, _, reward, done, _ = walk(key, x, action)
    return *where(done, start(key), (x, x)), reward, done, None


def after_observing(key, x, action):
    x, obs, reward, done, _ = walk(key, x, action)
    return where(done, start(key)[0], x), obs, reward, done, None


def written_twice_and_out_of_reach(key, x, action):
    x += action
    return *where(x > 1e6, origin(key), (x, x)), -1.0, x > 1e6, None


def by_multiplying(key, x, action):
    x += action - 0.4
    alive = (x > -2) & (x < 3)
    return x * alive, x * alive, -1.0, ~alive, None


def in_branches(key, x, action):
    x += action - 0.4
    return jax.lax.cond(
        x > 3, lambda: (*start(key), 1.0, True, None), lambda: (x, x, 0.0, False, None)
    )


def at_truncation_to_one_point(key, state, action):
    state = {"x": state["x"] + action, "t": state["t"] + 1}
    cut = state["t"] >= 9
    state = where(cut, {"x": 0.5, "t": 0}, state)
    return state, state["x"], -1.0, False, cut, None


def told_by_the_reward(key, x, action):
    x, _, _, won, _ = walk(key, x, action)
    reward = jnp.where(won, 1.0, 0.0)
    return *where(won, start(key), (x, x)), reward, reward > 0, None


def through_gymnax_step():
    game, params = gymnax.make("CartPole-v1")
    return make(flipped(lambda key: game.reset(key, params)), flipped(game.step))


@pytest.mark.parametrize(
    "build",
    [
        lambda: envs.stack_frames(make(start, with_step_key, max_steps=9), 2, axis=0),
        lambda: make(keyed_start, with_kept_key),
        lambda: make(start, after_observing),
        lambda: make(origin, written_twice_and_out_of_reach),
        lambda: make(origin, by_multiplying),
        lambda: make(start, in_branches),
        lambda: make(start, told_by_the_reward),
        lambda: make(
            lambda k: ({"x": start(k)[0], "t": 0}, start(k)[0]), at_truncation_to_one_point
        ),
        lambda: subclass(
            step=lambda o, s, r, d, i: (*where(d, (0.5, State(0.5, 0)), (o, s)), r, d, i)
        ),
        through_gymnax_step,
    ],
)
def test_a_reset_inside_step(build):
    assert_finds(build(), RESETS)


def test_a_gymnax_class_that_terminates_at_its_limit():
    class Limited(Walk):
        def step_env(self, key, state, action, params):
            obs, state, reward, done, info = super().step_env(key, state, action, params)
            return obs, state, reward, done | (state.time >= params.max_steps_in_episode), info

    assert_finds(envs.from_gymnax(Limited()), "step_env reports the time limit as terminated")
    assert_finds(envs.from_gymnax(Limited(), done_terminates=True))


def test_a_wrapper_that_leaves_the_final_observation_alone():
    class Doubled(GymnaxWrapper):
        def reset(self, key, params):
            return self._env.reset(key, params)

        def step(self, *args):
            obs, *rest = self._env.step(*args)
            return 2 * obs, *rest

    assert_finds(envs.from_gymnax(Doubled(Walk())), "Some steps had an info['final_observation']")


def test_all_problems_come_in_one_error():
    step = changing(2, lambda r, x: jnp.sqrt(x) + np.random.rand(), with_step_key)
    assert_finds(make(start, step), "step gives other", "reward was nan", RESETS)


def test_what_cannot_be_played_is_named():
    assert_finds(make(start, walk, action_space=None), "It has no action space")
    with pytest.raises(ValueError, match="It raised KeyError: 'y'") as caught:
        envs.check(make(dict_start, lambda key, state, action: state["y"]))
    assert isinstance(caught.value.__cause__, KeyError) and "swapped" not in str(caught.value)
    branching = make(start, lambda key, x, action: walk(key, 0.0 if x > 3 else x, action))
    assert_finds(branching, "It reads an array's value in Python")
    key_last = make(start, lambda x, action, key: walk(key, x, action))
    assert_finds(key_last, "step is called as step(key, state, action), for one environment. It")
    with pytest.raises(TypeError, match="env must be of type Env"):
        envs.check(Walk())
    with pytest.raises(TypeError, match="key must be a PRNG key"):
        envs.check(make(start, walk), 0)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda: envs.check(make(start, walk)))()


# Sound environments


def cliff(key, x, action):
    x += action - 0.4
    fell = x < -1
    return *where(fell, origin(key), (x, x)), -1.0, fell | (x > 1e6), None


def docking(key, state, action):
    x = state["x"] + action - 0.4
    away = state["away"] | (x > 50)
    done = away & (abs(x) < 0.5)
    x = jnp.where(done, 0.0, x)
    return {"x": x, "away": away}, x, -1.0, done, None


def bandit(key, x, action):
    pulled = action >= 0
    return *where(pulled, start(key), (x, x)), x * action, pulled, None


def with_callback(key, x, action):
    x = jax.pure_callback(lambda x: x + 1, x, x, vmap_method="expand_dims")
    return x, x + 0 * np.random.randn() + np.random.default_rng(0).random(), 0.0, False, None


def masked(legal):
    """Pays NaN for an illegal action, and shows the legal ones in three ways."""
    logits = jnp.where(legal, 0.0, -jnp.inf)
    obs = {"legal": legal, "prior": logits - 1, "flat": jnp.append(logits, 1.0)}
    return (legal, jnp.nan), obs


def masked_step(key, state, action):
    reward = jnp.where(state[0][action], 1.0, jnp.nan)
    return *masked(~state[0]), jnp.stack([reward, -reward]), False, {"best": -jnp.inf}


SOUND = {
    "the goal is the start": lambda: make(origin, ring),
    "a fall leads to the start": lambda: make(origin, cliff),
    "it docks at the start": lambda: make(lambda key: ({"x": 0.0, "away": False}, 0.0), docking),
    "a special first observation": lambda: make(
        lambda key: (jnp.int32(0), jnp.int32(2)), changing(1, lambda obs, x: x // 3, ring)
    ),
    "a bandit": lambda: make(start, bandit),
    "an involution": lambda: make(
        lambda k: (start(k)[0], -start(k)[0]), changing(1, lambda o, x: -x)
    ),
    "a callback and constant draws": lambda: make(origin, with_callback),
    "masks, agents and a search": lambda: envs.with_state(
        make(
            lambda key: masked(jnp.array([True, False])),
            masked_step,
            action_mask=lambda obs: obs["legal"],
        )
    ),
    "no bounds": lambda: make(start, walk, action_space=envs.Box(2.0, np.inf, ())),
    "trials": lambda: envs.trials(subclass(), num_episodes=2, same_start=False),
    "randomize": lambda: envs.randomize(
        envs.make("CartPole-v1"), lambda key, _: {"gravity": 9 + jax.random.uniform(key)}
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_but_odd(name):
    assert_finds(SOUND[name]())


ENDINGS = {  # what a sound step may do to `(x, obs)` at an end, given the `x` before
    "nothing": lambda old, x: (x, x),
    "hides the observation": lambda old, x: (x, 0.0),
    "stays": lambda old, x: (old, old),
    "is absorbed": lambda old, x: (-9.0, -9.0),
    "snaps to the goal": lambda old, x: (0.7, 0.7),
}


@settings(max_examples=6)
@given(
    spread=st.sampled_from([0.0, 1.0]),
    goal=st.sampled_from([-1.0, 0.7, 3.0, np.inf]),
    noise=st.sampled_from([0.0, 0.1]),
    ending=st.sampled_from(sorted(ENDINGS)),
    box=st.sampled_from([lambda x: x, lambda x: {"x": x}, lambda x: State(x, 0)]),
    x64=st.booleans(),
    new_key=st.sampled_from([jax.random.key, jax.random.PRNGKey]),
)
def test_generated_sound_environments(spread, goal, noise, ending, box, x64, new_key):
    def reset(key):
        x = spread * jax.random.uniform(key)
        return box(x), x

    def step(key, state, action):
        old = jax.tree.leaves(state)[0]
        x = old + action - 0.4 + noise * jax.random.normal(key)
        done = x > goal
        x, obs = where(done, ENDINGS[ending](old, x), (x, x))
        return box(x), obs, -1.0, done, None

    with jax.enable_x64(x64):
        assert not problems(make(reset, step, max_steps=7), new_key(1))


# On the host


class Host(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, ())
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, is_sound):
        self.is_sound = is_sound

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32((self.np_random if self.is_sound else np.random).random()), {}

    def step(self, action):
        self.time += 1
        last = np.float32(np.nan if self.time == 3 and not self.is_sound else 0)
        return last, last, self.time == 3, False, {}


def on_host(is_sound):
    return envs.from_gymnasium(gymnasium.vector.SyncVectorEnv([lambda: Host(is_sound)] * 3))


def test_on_the_host():
    assert_finds(on_host(False), "reset draws", "obs was nan at step 3", "reward was nan at step 3")


def test_a_host_collector_refuses_to_go_on_and_a_new_one_is_as_before():
    env = on_host(True)
    col, before = run(env)
    assert_finds(env)
    with pytest.raises(ValueError, match="out of date"):
        collector.collect(
            col, env, collector.random_policy(env), None, jax.random.key(0), num_steps=1
        )
    np.testing.assert_array_equal(run(env)[1].obs, before.obs)


def test_a_gymnax_class_with_numpys_randomness_is_refused_with_no_check():
    class Unseeded(Walk):
        def reset_env(self, key, params):
            x = jnp.float32(np.random.rand())
            return x, State(x, 0)

    with pytest.raises(ValueError, match="reset_env gives other results"):
        envs.reset(envs.from_gymnax(Unseeded()), jax.random.key(0))
