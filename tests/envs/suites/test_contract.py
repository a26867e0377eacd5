"""What every adapter promises, on environments with a limit of four steps."""

import sys

import gymnasium
import gymnax
import jax
import numpy as np
import pytest
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import LogWrapper

import jaxroll
from jaxroll import collector, envs, monitor
from jaxroll.envs._check import _play
from tests.envs.support import SUITE_MARKS, OldWalk, assert_same, numpy_rules

LIMIT, NUM_ENVS = 4, 3


def functions():
    def reset(key):
        return (jax.random.uniform(key),) * 2

    def step(key, x, action):
        return x + action, x + action, 1.0, False, None

    return envs.from_functions(reset, step, max_steps=LIMIT, action_space=envs.Box(1, 2, ()))


def wrapped(wrapper):
    env, params = gymnax.make("CartPole-v1")
    return envs.from_gymnax(wrapper(env), params.replace(max_steps_in_episode=LIMIT))


def host(name):
    return envs.from_gymnasium(gymnasium.make_vec(name, NUM_ENVS, max_episode_steps=LIMIT))


def pool():
    import envpool

    options = {"num_envs": NUM_ENVS, "max_episode_steps": LIMIT}
    return envs.from_gymnasium(envpool.make_gymnasium("CartPole-v1", **options))


def playground():
    from mujoco_playground import registry

    changes = {"impl": "jax", "episode_length": LIMIT}
    with numpy_rules():
        return envs.from_brax(registry.load("CartpoleBalance", config_overrides=changes))


def maze():
    """The agent's own view is the same from many starts."""
    env = envs.from_xminigrid("MiniGrid-EmptyRandom-16x16", max_steps=LIMIT)
    return envs.with_state(env, lambda timestep: timestep.state.agent)


LIGHT = {
    "functions": functions,
    "gymnax": lambda: envs.make("CartPole-v1", max_steps_in_episode=LIMIT),
    "gymnax-wrapped": lambda: wrapped(LogWrapper),
    "gymnax-legacy": lambda: wrapped(LegacyStepAPIWrapper),
    "five-values": lambda: envs.from_gymnax(OldWalk()),
    "gymnasium-native": lambda: host("CartPole-v1"),
    "gymnasium-sync": lambda: host("Pendulum-v1"),
}
SUITES = {
    "brax": lambda: envs.from_brax("reacher", backend="spring", max_steps=LIMIT),
    "playground": playground,
    "jumanji": lambda: envs.from_jumanji("Snake-v1", time_limit=LIMIT),
    "craftax": lambda: envs.from_craftax("Craftax-Classic-Symbolic-v1", max_timesteps=LIMIT),
    "envpool": pool,
    "jaxmarl": lambda: envs.from_jaxmarl("MPE_simple_spread_v3", max_steps=LIMIT - 1),
    "pgx": lambda: envs.time_limit(envs.from_pgx("2048"), LIMIT),
    "xminigrid": maze,
    "navix": lambda: envs.from_navix("Navix-Empty-Random-16x16-v0", max_steps=LIMIT),
}


def flat(obs):
    leaves = [x.reshape(*x.shape[:2], -1).astype(float) for x in jax.tree.leaves(obs)]
    return np.concatenate(leaves, -1)


@pytest.mark.parametrize(
    "make",
    [pytest.param(make, id=name) for name, make in LIGHT.items()]
    + [pytest.param(make, id=name, marks=SUITE_MARKS) for name, make in SUITES.items()],
)
def test_contract(make, monkeypatch):
    env, (start_key, *keys) = make(), jax.random.split(jax.random.key(0), 3 * LIMIT + 1)
    with monkeypatch.context() as patch:  # A few episodes do, since they are so short.
        patch.setattr(_play, "_STEPS", (3 * LIMIT,) * 2)
        patch.setattr(_play, "_NUM_ENVS", NUM_ENVS)
        envs.check(env)
    policy = collector.random_policy(env)
    col, parts = collector.init(env, start_key, num_envs=NUM_ENVS), []
    for key in keys:
        col, steps = collector.collect(col, env, policy, None, key, num_steps=1)
        parts.append(steps)
    steps = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    jaxroll.check(col)

    example = collector.example(env, policy, None)
    types = jax.tree.map(lambda x: ((3 * LIMIT, NUM_ENVS, *x.shape), x.dtype), example)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), steps) == types
    assert steps.reward.dtype == np.float32

    at_limit = np.arange(3 * LIMIT) % LIMIT == LIMIT - 1
    assert env.max_steps == LIMIT and not steps.terminated.any()
    assert_same(steps.truncated, np.repeat(at_limit[:, None], NUM_ENVS, 1))

    obs, next_obs = flat(steps.obs), flat(steps.next_obs)
    follows = (next_obs[:-1] == obs[1:]).all(-1)
    assert_same(follows, ~steps.truncated[:-1])  # the final observation is not the next start
    starts = obs[::LIMIT].reshape(3 * NUM_ENVS, -1)
    assert len(np.unique(starts, axis=0)) == len(starts)

    mon = monitor.init(num_envs=NUM_ENVS, example=example)
    summary = monitor.summary(monitor.extend(mon, steps))
    assert int(summary["episodes"]) == 3 * NUM_ENVS and summary["length_mean"] == LIMIT


@pytest.mark.parametrize(
    ("extra", "call"),
    [
        ("brax", lambda: envs.from_brax("ant")),
        ("jumanji", lambda: envs.from_jumanji("Snake-v1")),
        ("craftax", lambda: envs.from_craftax("Craftax-Symbolic-v1")),
        ("jaxmarl", lambda: envs.from_jaxmarl("hanabi")),
        ("pgx", lambda: envs.from_pgx("chess")),
        ("xminigrid", lambda: envs.from_xminigrid("MiniGrid-Empty-5x5")),
        ("navix", lambda: envs.from_navix("Navix-Empty-5x5-v0")),
        ("gymnasium", lambda: envs.from_gymnasium(None)),
    ],
)
def test_a_missing_package_names_its_extra(extra, call, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"{extra}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'jaxroll\[{extra}\]'"):
        call()
