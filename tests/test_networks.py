"""Models that hold functions and Python settings, as Equinox's do, work with no partitioning."""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

import jaxroll
from jaxroll import actors, checkpoint, collector, debug, driver, envs, monitor, rollout, sharding
from jaxroll._core import platforms
from tests.actors.support import clocks
from tests.support import compilations, random_steps

KEY = jax.random.key(0)
ECHO = envs.from_functions(
    lambda key: (0.0, 0.0), lambda key, state, action: (state, state, action, True, None)
)
run = functools.partial(driver.run, key=KEY, progress=False)


class Net(eqx.Module):
    """Needs each of its leaves but `weight` to be a Python value."""

    weight: jax.Array
    activation: Callable = jnp.square
    repeats: int = 2
    shift: float = 1.0
    kind: str = "add"
    dropout: eqx.nn.Dropout = eqx.nn.Dropout(0.5, inference=True)

    def output(self):
        x = sum(self.dropout(self.activation(self.weight)) for _ in range(self.repeats))
        return x + self.shift if self.kind == "add" and self.shift > 0 else x

    def __call__(self, params, obs, key, *carry):
        action = jnp.full(len(obs), self.output())
        return action if obs.ndim == 1 else action.astype(jnp.int32), None, *carry

    def act(self, params, obs, key):
        return self(params, obs, key)

    def value(self, params, obs):
        return jnp.full(len(obs), -self.output())


NET = Net(jnp.float32(3))  # gives 2 * 3**2 + 1


def policy(net, obs, key, *carry):
    return net(None, obs, key, *carry)


def critic(net, obs, *carry):
    return net.value(None, obs)


def finished():
    steps = random_steps(0, (4,))
    return rollout.finish(rollout.from_steps(steps), steps.reward, steps.reward, gamma=1, lam=1)


FORMS = {
    "params": lambda net: (policy, critic, net),
    "itself": lambda net: (net, net.value, None),
    "method": lambda net: (net.act, net.value, None),
}


@pytest.mark.parametrize("form", FORMS)
def test_new_weights_compile_nothing(form):
    col = collector.init(ECHO, KEY, num_envs=2)
    nets = [NET, Net(jnp.float32(4))]
    for net, expected, count in zip(nets, (19, 33), (1, 0), strict=True):
        with compilations() as compiled:
            result = collector.collect_with_values(col, ECHO, *FORMS[form](net), KEY, num_steps=1)
        assert result[1].reward.tolist() == [[expected] * 2]
        assert result[2].tolist() == [[-expected] * 2]
        assert len(compiled) == count
    act, _, params = FORMS[form](NET)
    assert collector.example(ECHO, act, params).action.dtype == jnp.float32


def test_each_setting_and_what_a_function_closes_over_count_at_once():
    col, gain = collector.init(ECHO, KEY, num_envs=1), [1.0]

    def reward(**changes):
        net = dataclasses.replace(NET, **changes)
        return collector.collect(col, ECHO, policy, net, KEY, num_steps=1)[1].reward.item()

    def scaled(x):
        return gain[0] * x

    assert [reward(), reward(repeats=1), reward(kind=""), reward(activation=scaled)] == [
        19,
        10,
        18,
        7,
    ]
    gain[0] = 2.0
    assert reward(activation=scaled) == 13


def test_whole_episodes():
    sizes = {"num_episodes": 1, "max_steps": 1}
    assert collector.evaluate(ECHO, policy, NET, KEY, **sizes).episode_return.tolist() == [19]
    assert collector.collect_episodes(ECHO, NET, None, KEY, **sizes).action.tolist() == [[19]]


def test_on_the_host_and_in_a_pool():
    env, other = clocks(2), dataclasses.replace(NET, activation=jnp.abs)
    assert collector.example(env, policy, NET).action.dtype == jnp.int32
    records = collector.evaluate(env, policy, NET, KEY, num_episodes=1, max_steps=2)
    assert records.episode_return.tolist() == [38]
    col = collector.init(env, KEY, num_envs=1, carry=0.0)
    _, steps, value, _ = collector.collect_with_values(
        col, env, policy, critic, NET, KEY, num_steps=1
    )
    assert (steps.action.item(), value.item()) == (19, -19)
    with actors.Pool(env, policy, NET, KEY, num_steps=1) as pool:
        assert [pool.collect(other).action.item() for _ in range(2)] == [19, 7]


class Greedy(struct.PyTreeNode):
    weight: jax.Array
    epsilon: float


class Tempered(eqx.Module):
    weight: jax.Array
    epsilon: float


def test_other_python_numbers_stay_traced():
    col, one = collector.init(ECHO, KEY, num_envs=1), jnp.float32(1)

    def act(params, obs, key):
        return obs + params["plain"] + params["flax"].epsilon + params["floats"].epsilon, None

    for x, count in ((1.0, 1), (2.0, 0)):
        params = {"plain": x, "flax": Greedy(one, x), "floats": Tempered(one, x), "net": NET}
        with compilations() as compiled:
            _, steps = collector.collect(col, ECHO, act, params, KEY, num_steps=1)
        assert (steps.reward.item(), len(compiled)) == (3 * x, count)


def test_a_policy_of_another_library_that_holds_a_function_may_loop_over_its_int():
    class Repeating(struct.PyTreeNode):
        weight: jax.Array
        activation: Callable
        repeats: int

        def __call__(self, params, obs, key):
            return obs + sum(self.activation(self.weight) for _ in range(self.repeats)), None

    col, act = collector.init(ECHO, KEY, num_envs=1), Repeating(NET.weight, jnp.square, 2)
    assert collector.collect(col, ECHO, act, None, KEY, num_steps=1)[1].reward.item() == 18


SGD = optax.sgd(0.01, momentum=0.5)


def first(net=NET):
    opt_state = SGD.init(eqx.filter(net, eqx.is_array))
    return {"net": net, "opt": opt_state, "count": 0, "name": "a", "rule": jnp.add}


def update(state, key):
    loss, gradient = eqx.filter_value_and_grad(Net.output)(state["net"])
    change, opt_state = SGD.update(gradient, state["opt"])
    net = eqx.apply_updates(state["net"], change)
    return state | {"net": net, "opt": opt_state, "count": state["count"] + 1}, {"loss": loss}


def trained(updates, weight=3.0):
    velocity = 0
    for _ in range(updates):
        velocity = 0.5 * velocity + 4 * weight
        weight -= 0.01 * velocity
    return weight


def assert_whole(state, updates, weight=3.0):
    np.testing.assert_allclose(state["net"].weight, trained(updates, weight), 1e-5)
    settings = [eqx.filter(x, eqx.is_array, inverse=True) for x in (state["net"], NET)]
    assert eqx.tree_equal(*settings) is True
    assert (state["name"], state["rule"]) == ("a", jnp.add)
    assert isinstance(state["count"], jax.Array) and (state["count"] == updates).all()


def test_the_carry_of_a_rollouts_scan():
    state, _ = rollout.scan(finished(), KEY, update, first(), num_minibatches=2)
    assert_whole(state, 2)


@pytest.mark.parametrize("way", ["compiled", "ahead", "eager"])
def test_a_run_is_evaluated_saved_and_resumed(way, tmp_path):
    def evaluate(state, key):
        return {"output": state["net"].output()}

    seen = []
    options = {"out": tmp_path, "resume": True, "compile": way != "eager", "evaluate": evaluate}
    with platforms.forced("cuda" if way == "ahead" else None):
        run(update, first(), num_updates=2, callback=lambda x: seen.append(x.state), **options)
        with compilations() as compiled:
            result = run(update, first(), num_updates=4, **options)
        assert set(compiled) <= {"jit(convert_element_type)"}  # a weak type
        for change in ({"activation": jnp.abs}, {"repeats": 3}):
            with pytest.raises(ValueError, match=f"state.'net'..{next(iter(change))} has other"):
                run(update, first(dataclasses.replace(NET, **change)), num_updates=5, **options)
    assert_whole(result.state, 4)
    assert seen[0]["net"].activation is jnp.square
    np.testing.assert_allclose(result.evaluation["output"], 2 * trained(4) ** 2 + 1, 1e-5)
    like = first() | {"count": jnp.int32(0)}
    assert_whole(checkpoint.restore(tmp_path / "checkpoint", like), 4)
    if way == "eager":
        state = first(dataclasses.replace(NET, repeats=3))
        net = run(update, state, num_updates=4, **options | {"resume": "changed"}).state["net"]
        assert (net.weight, net.repeats) == (result.state["net"].weight, 3)


def test_the_next_run_has_its_own_activation():
    for activation, loss in ((jnp.square, 19), (jnp.abs, 7)):
        state = first(dataclasses.replace(NET, activation=activation))
        assert run(update, state, num_updates=1).metrics["loss"] == loss


def test_a_sweep_in_which_one_run_diverges():
    weights = jnp.array([1.0, jnp.inf])
    state = eqx.filter_vmap(lambda x: first(Net(x)) | {"count": jnp.int32(0)})(weights)
    with pytest.warns(UserWarning, match=r"Run 1 diverged: state\['net'\].weight"):
        result = run(eqx.filter_vmap(update), state, key=jax.random.split(KEY), num_updates=2)
    assert_whole(jax.tree.map(lambda x: x[0] if eqx.is_array(x) else x, result.state), 2, 1.0)


def test_several_devices():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",))
    state = sharding.create(lambda x: first(x) | {"mon": monitor.init(num_envs=2)}, NET, mesh=mesh)
    parallel = sharding.data_parallel(update, state, mesh=mesh)
    state, _ = parallel(state, KEY)
    with compilations() as compiled:
        state, _ = parallel(state, KEY)
    assert compiled == [] and len(state["net"].weight.devices()) == 2
    assert_whole(run(parallel, state, num_updates=2).state, 4)
    jaxroll.check(state)


def test_assert_in_place():
    debug.assert_in_place(lambda x, net: (x + net.output(), net), jnp.zeros(1000), NET)


def test_assert_in_place_takes_the_jit_of_equinox():
    def step(net, x):
        return x + net.output()

    debug.assert_in_place(eqx.filter_jit(step, donate="all-except-first"), NET, jnp.zeros(1000))
    with pytest.raises(AssertionError, match=r"args\[1\] .* is copied on every call"):
        debug.assert_in_place(eqx.filter_jit(step), NET, jnp.zeros(1000))


def in_a_scan(step, state):
    return rollout.scan(finished(), KEY, step, state, num_minibatches=2)[0]


LOOPS = {
    "compiled": lambda step, state: run(step, state, num_updates=2).state,
    "eager": lambda step, state: run(step, state, num_updates=2, compile=False).state,
    "scan": in_a_scan,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_change_of_a_fixed_leaf_is_named(loop):
    for change, message in [
        (lambda net: dataclasses.replace(net, activation=jnp.abs), "activation from .*square"),
        (lambda net: dataclasses.replace(net, kind="b", repeats=3), "kind from 'add' to 'b'"),
        (lambda net: eqx.nn.inference_mode(net, False), "dropout.inference from True to False"),
    ]:
        with pytest.raises(TypeError, match=rf"changes (state|carry)\.{message}"):
            LOOPS[loop](lambda net, _, change=change: (change(net), {}), NET)


class Counter(eqx.Module):
    steps: int
    rate: float
    size: int


@pytest.mark.parametrize("loop", LOOPS)
def test_a_modules_number_that_changes_is_traced(loop):
    def step(x, _):
        return Counter(x.steps + len(jnp.zeros(x.size)), x.rate / 2, x.size), {}

    if loop == "eager":
        with pytest.raises(TypeError, match=r"state.steps from 0 to 3.*must start as an array"):
            LOOPS[loop](step, Counter(0, 1.0, 3))
        return
    last = LOOPS[loop](step, Counter(0, 1.0, 3))
    assert (last.steps.item(), last.rate.item(), type(last.size)) == (6, 0.25, int)


def test_an_object_that_may_hide_arrays_is_not_taken_for_a_function():
    class Learner:
        def __call__(self):
            pass

    with pytest.raises(TypeError):
        run(lambda state, key: (state, {}), Learner(), num_updates=1)


def test_a_checkpoint_stores_numbers_and_takes_the_rest_from_like(tmp_path):
    checkpoint.save(tmp_path, {"net": dataclasses.replace(NET, repeats=5), "rule": jnp.add})
    like = eqx.filter_eval_shape(Net, jnp.float32(0), jnp.abs, kind="other")
    tree = checkpoint.restore(tmp_path, {"net": like, "rule": max})
    assert eqx.tree_equal(tree, {"net": Net(NET.weight, jnp.abs, 5, kind="other"), "rule": max})
    assert checkpoint.restore(tmp_path, like, at="net").output() == 15


def test_weights_that_are_bound_to_a_function_are_not_silently_left_out(tmp_path):
    @struct.dataclass
    class Scale:
        weight: jax.Array

        def apply(self, x):
            return self.weight * x

    for policy in functools.partial(jnp.multiply, jnp.ones(2)), Scale(jnp.ones(2)).apply:
        with pytest.raises(TypeError, match="policy"):
            checkpoint.save(tmp_path, {"policy": policy})
    checkpoint.save(tmp_path, {"activation": functools.partial(jax.nn.elu, alpha=0.5), "n": 1})
