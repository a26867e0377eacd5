"""The base of wrappers: forwarding, and state and parameters for each layer."""

import dataclasses
import inspect
import pickle

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroll import checkpoint, collector, envs, sharding
from jaxroll._core import platforms
from jaxroll.envs import _env
from jaxroll.envs._dynamics import Dynamics, Outcome
from jaxroll.envs._params import Layer
from jaxroll.envs._transforms._time_limit import TimeLimit
from jaxroll.envs._wrapper import Wrapper
from tests.envs.support import run
from tests.support import assert_trees_close, at

KEY = jax.random.key(0)
METHODS = [name for name, x in vars(Dynamics).items() if inspect.isfunction(x) and name[0] != "_"]
FIELDS = [field.name for field in dataclasses.fields(Dynamics)]


class Shift(Wrapper):
    """Doubles the observation and adds its parameter, so that the order of layers shows."""

    def reset(self, key, params):
        state, obs = super().reset(key, params)
        return state, 2 * obs + params.own["offset"]

    def step(self, key, state, action, params):
        out = super().step(key, state, action, params)
        return out._replace(next_obs=2 * out.next_obs + params.own["offset"])


class Tally(Wrapper):
    """Shows the sum of the episode's observations so far, which it holds in its state."""

    def reset(self, key, params):
        state, obs = super().reset(key, params)
        return {**state, "sum": obs}, obs

    def step(self, key, state, action, params):
        out = super().step(key, state, action, params)
        total = state["sum"] + out.next_obs
        return out._replace(state={**out.state, "sum": total}, next_obs=total)


def line_reset(key, params):
    return params["offset"], params["offset"]


def line_step(key, position, action, params):
    return position + 1, position + 1, 1.0, action == 1, None


def line(*layers):
    """Counts up from its parameter, and ends on action 1. A layer is a kind and a number."""
    env = envs.from_functions(
        line_reset, line_step, action_space=envs.Discrete(2), params={"offset": jnp.int32(1)}
    )
    for kind, number in layers:
        params = {"offset": jnp.int32(number)} if kind is Shift else None
        env = _env.wrap(env, kind, params, **({"limit": number} if kind is TimeLimit else {}))
    return env


class Model:
    """One `line` in plain Python."""

    def __init__(self, layers, offset=1):
        self.layers, self.offset, self.sums = layers, offset, [0] * len(layers)

    def reset(self):
        self.time, obs = 0, self.offset
        for i, (kind, number) in enumerate(self.layers):
            if kind is Shift:
                obs = 2 * obs + number
            self.sums[i] = obs
        return obs

    def step(self):
        self.time += 1
        obs, truncated = self.offset + self.time, False
        for i, (kind, number) in enumerate(self.layers):
            if kind is Shift:
                obs = 2 * obs + number
            elif kind is Tally:
                obs = self.sums[i] = self.sums[i] + obs
            else:
                truncated |= self.time >= number
        return obs, truncated

    def check(self, steps):
        obs = self.reset()
        for step in (at(steps, t) for t in range(len(steps.obs))):
            assert step.obs == obs
            obs, truncated = self.step()
            assert (step.next_obs, step.truncated) == (obs, truncated)
            if truncated or step.action == 1:
                obs = self.reset()


def sometimes_stop(params, obs, key):
    return jax.random.bernoulli(key, 0.3, obs.shape).astype(jnp.int32), None


def collect_twice(env, num_envs, **options):
    with platforms.forced(None):  # these are the same on all platforms, so compile them once
        col = collector.init(env, KEY, num_envs=num_envs)
        keys = list(jax.random.split(KEY))
    parts = []
    for key in keys:
        col, steps = collector.collect(col, env, sometimes_stop, None, key, num_steps=6, **options)
        parts.append(steps)
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


STACK = [(Tally, 0), (Shift, 3), (TimeLimit, 3), (Tally, 0), (Shift, 5)]


def test_the_interface_is_only_methods_and_fields():
    """A property or a plain attribute would escape the two tests below."""
    assert {name for name in dir(Dynamics) if name[0] != "_"} <= {*METHODS, *FIELDS}


def test_a_renderer_gets_the_innermost_state_and_parameters():
    spy = type("Spy", (Dynamics,), {"renderer": lambda _, cleanup: lambda *x: (cleanup, *x)})
    draw = Wrapper(spy(name="spy"), name="spy").renderer("cleanup")
    assert draw({"inner": "state"}, Layer("params", {})) == ("cleanup", "state", "params")
    assert Wrapper(Dynamics(name="bare"), name="bare").renderer("cleanup") is None


@pytest.mark.parametrize(
    "name", sorted({*METHODS} - {"action_mask", "without_auto_reset", "renderer"})
)
def test_every_method_is_forwarded(name):
    """All but the two that only an adapter has, and the one above."""
    calls = []
    result = {"reset": ("new", "obs"), "step": Outcome("new", "obs", 1.0, False, True, "info")}
    result = result.get(name, "result")
    spy = type("Spy", (Dynamics,), {name: lambda _, *args: calls.append(args) or result})
    inner = list(inspect.signature(getattr(Dynamics, name)).parameters)[1:]
    outer = {"state": {"inner": "state"}, "params": Layer("params", {})}

    got = getattr(Wrapper(spy(name="spy"), name="spy"), name)(*(outer.get(x, x) for x in inner))

    assert calls == [tuple(inner)]
    assert jax.tree.leaves(got) == jax.tree.leaves(result)


@pytest.mark.parametrize("name", sorted({*FIELDS} - {"on_host"}))  # which cannot be wrapped
def test_every_field_is_forwarded(name):
    value = object()
    env = _env.new(Dynamics(**{"name": "spy", name: value}))
    assert getattr(_env.wrap(_env.wrap(env, Wrapper), TimeLimit, limit=1)._dynamics, name) is value


def test_a_plain_wrapper_changes_no_step_and_adds_no_operation():
    env = envs.make("CartPole-v1", max_steps_in_episode=5)
    wrapped = _env.wrap(env, Wrapper)
    assert_trees_close(run(wrapped)[1], run(env)[1])

    def length(env):
        col, policy = collector.init(env, KEY, num_envs=2), collector.random_policy(env)
        program = jax.jit(lambda: collector.collect(col, env, policy, None, KEY, num_steps=3)[1])
        return program.lower().as_text().count("stablehlo.")

    assert length(wrapped) == length(env)


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.sampled_from([Shift, Tally, TimeLimit]), st.integers(1, 4)), max_size=4),
    st.sampled_from(["lazy", "always"]),
)
def test_any_stack_equals_the_model(layers, reset):
    steps = collect_twice(line(*layers), 3, reset=reset)
    for i in range(3):
        Model(layers).check(at(steps, slice(None), i))


@pytest.mark.usefixtures("three_sides")
@pytest.mark.parametrize("reset", ["auto", "lazy", "always"])
def test_each_environment_keeps_its_own_state_and_parameters(reset):
    own = np.arange(35, dtype=np.int32)
    env = envs.per_env(line(*STACK), offset=own, outer_outer_offset=100 - own)
    steps = collect_twice(env, 35, reset=reset)
    for i in range(35):
        Model([*STACK[:-1], (Shift, 100 - i)], offset=i).check(at(steps, slice(None), i))


def test_a_layer_s_parameter_is_traced_and_keeps_its_name_under_more_layers():
    def first_obs(number):
        env = envs.per_env(line((Shift, number), (Shift, 0)), outer_outer_offset=jnp.array([1, 2]))
        return collector.init(_env.wrap(env, Shift, {"offset": 0}), KEY, num_envs=2).obs

    assert jax.vmap(first_obs)(jnp.array([0, 10])).tolist() == [[10, 12], [50, 52]]
    assert line(*STACK).params == {"offset": 1}


def test_whole_episodes_equal_the_model():
    env, options = line(*STACK), {"num_episodes": 6, "max_steps": 3}
    batch = jax.device_get(collector.collect_episodes(env, sometimes_stop, None, KEY, **options))
    for i, length in enumerate(batch.length.tolist()):
        model = Model(STACK)
        expected = [model.reset(), *(model.step()[0] for _ in range(length))]
        assert batch.obs[: length + 1, i].tolist() == expected
    records = collector.evaluate(env, sometimes_stop, None, KEY, num_episodes=6, num_envs=2)
    assert records.complete.all() and records.length.max() == 3


def test_a_wrapper_s_state_is_sharded():
    env, mesh = line(*STACK), jax.sharding.Mesh(jax.devices()[:2], ("env",))

    def update(col, key):
        return collector.collect(col, env, never_stop, None, key, num_steps=7, reset="lazy")[0], {}

    def never_stop(params, obs, key):
        return jnp.zeros_like(obs), None

    col = sharding.create(lambda key: collector.init(env, key, num_envs=4), KEY, mesh=mesh)
    expected = update(collector.init(env, KEY, num_envs=4), KEY)[0]
    assert_trees_close(sharding.data_parallel(update, col, mesh=mesh)(col, KEY)[0], expected)


def test_wrappers_are_saved_and_pickled(tmp_path):
    env = line(*STACK)
    col = run(env)[0]
    checkpoint.save(tmp_path / "run", (env, col))
    other = line(*STACK[:-1], (Shift, 0))
    restored = checkpoint.restore(tmp_path / "run", (other, collector.init(other, KEY, num_envs=3)))
    assert_trees_close(restored, (env, col))
    assert_trees_close(pickle.loads(pickle.dumps(env)), env)


def test_what_cannot_be_wrapped_is_refused():
    with pytest.raises(TypeError, match="CartPole-v1 runs on the host"):
        _env.wrap(envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", 2)), Wrapper)
