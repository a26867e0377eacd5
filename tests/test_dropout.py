"""NNX's changes in place, and the dropout and batch statistics of docs/networks.md."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from jaxroll import checkpoint, collector, debug, driver, envs, rollout, sharding
from tests.actors.support import clocks
from tests.recipes import recipe
from tests.support import assert_trees_close, compilations
from tests.test_networks import finished

KEY = jax.random.key(0)
WIDTH = 64  # Two masks are the same by chance once in 2**64.
NOISE = envs.from_functions(
    lambda key: (0.0, jax.random.normal(key, (WIDTH,))),
    lambda key, state, action: (state, 2 + jax.random.normal(key, (WIDTH,)), 0.0, False, None),
    max_steps=2,
)
pytestmark = pytest.mark.usefixtures("default_promotion")  # The libraries' layers broadcast.


def nnx_model(**streams):
    rngs = nnx.Rngs(**streams or {"default": 0})
    return nnx.Sequential(
        nnx.BatchNorm(WIDTH, momentum=0.9, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )


def equinox_model():
    norm = eqx.nn.BatchNorm(WIDTH, "batch", momentum=0.9, mode="batch")
    return eqx.nn.make_with_state(eqx.nn.Sequential)([norm, eqx.nn.Dropout(0.5)])


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        return linen.Dropout(0.5, deterministic=False)(x)


def assert_all_differ(outputs):
    masks = np.asarray(outputs).reshape(-1, WIDTH) == 0
    assert len(np.unique(masks, axis=0)) == len(masks)


@pytest.mark.parametrize(
    ("library", "make"),
    [
        ("nnx", nnx_model),
        ("nnx", functools.partial(nnx_model, params=0, dropout=1)),
        ("equinox", equinox_model),
        ("linen", lambda: Linen().init(KEY, jnp.ones((1, WIDTH)), train=False)),
    ],
)
def test_the_recipes(library, make):
    names = {"nnx": nnx, "eqx": eqx, "network": Linen()}
    logits = recipe("networks.md", f"{library}_logits", **names)
    statistics = recipe("networks.md", f"{library}_statistics", **names)
    acted = []

    def noting(*args):
        acted.append(logits(*args))
        return acted[-1]

    def policy(params, obs, key):
        action, extras = recipe("networks.md", "dropout_policy")(noting)(params, obs, key)
        return action, extras | {"logits": acted[-1]}

    @eqx.filter_jit
    def update(params, col, key):
        col, steps = collector.collect(col, NOISE, policy, params, key, num_steps=3)
        flat = jax.tree.map(lambda x: x.reshape(6, *x.shape[2:])[::-1], steps)
        again = logits(params, flat.obs, flat.extras["keys"])
        return statistics(params, flat.obs, key), col, flat.obs, flat.extras["logits"], again

    params, col = make(), collector.init(NOISE, KEY, num_envs=2)
    mean, variance, outputs = 0.0, 1.0, []
    for i in range(3):
        params, col, obs, output, again = update(params, col, jax.random.key(i))
        # Equinox takes its statistics for averages that began at zero.
        scale = 1 - 0.9**i if library == "equinox" and i else 1
        expected = 2 * (np.asarray(obs) - mean / scale) / np.sqrt(variance / scale + 1e-5)
        np.testing.assert_allclose(output, np.where(output == 0, 0, expected), 1e-4, 1e-4)
        np.testing.assert_allclose(again, output, 1e-5, 1e-5)
        mean = 0.9 * mean + 0.1 * np.asarray(obs).mean(0)
        variance = 0.9 * variance + 0.1 * np.asarray(obs).var(0)
        outputs.append(output)
    assert_all_differ(outputs)


def ones(obs):
    return jnp.ones((len(obs), WIDTH))


def directly(model, obs, key, *carry):
    model.set_attributes(use_running_average=True)
    return jnp.zeros(len(obs), jnp.int32), model(ones(obs)), *carry


def cloned(model, obs, key):
    return directly(nnx.clone(model), obs, key)


def transformed(model, obs, key):
    return nnx.jit(directly)(model, obs, key)


class Actor(nnx.Module):
    def __init__(self):
        self.model = nnx_model()

    def act(self, params, obs, key):
        return directly(self.model, obs, key)


@pytest.mark.parametrize("policy", [directly, cloned, transformed, Actor().act])
def test_nnx_dropout_has_a_new_mask_at_each_step(policy):
    model, col = nnx_model(), collector.init(NOISE, KEY, num_envs=2)
    keys = [KEY, KEY, jax.random.key(1)]
    masks = [collector.collect(col, NOISE, policy, model, keys[0], num_steps=3)[1].extras]
    with compilations() as compiled:
        masks += [
            collector.collect(col, NOISE, policy, model, x, num_steps=3)[1].extras for x in keys[1:]
        ]
    assert_all_differ(masks[1:])
    np.testing.assert_array_equal(masks[0], masks[1])
    assert compiled == [] and collector.example(NOISE, policy, model).extras.shape == (WIDTH,)
    assert not model.layers[0].use_running_average and model.layers[1].rngs.count[...] == 0


def evaluating(model, obs, *carry):
    model.eval()
    return model(ones(obs))[:, 0]


def test_on_the_host_with_and_without_a_critic():
    env, model = clocks(2, 2), nnx_model()
    start = functools.partial(collector.init, env, KEY, num_envs=2, carry=0.0)
    _, steps = collector.collect(start(), env, directly, model, KEY, num_steps=3)
    assert_all_differ(steps.extras)
    _, same, value, _ = collector.collect_with_values(
        start(), env, directly, evaluating, model, KEY, num_steps=3
    )
    np.testing.assert_array_equal(same.extras, steps.extras)
    np.testing.assert_allclose(value, 1, 1e-4)


@pytest.mark.parametrize("host", [False, True])
def test_what_would_be_lost_or_repeated_is_refused(host):
    env, model = clocks(2) if host else NOISE, nnx_model()
    col = collector.init(env, KEY, num_envs=1)

    def training(model, obs, key):
        return jnp.zeros(len(obs), jnp.int32), model(ones(obs))

    def dropping(model, obs):
        return cloned(model, obs, None)[1][:, 0]

    def counting(model, obs):
        model.layers[0].scale[...] += 1
        return evaluating(model, obs)

    for policy, critic, message in [
        (training, evaluating, r"policy changes params.layers\S+\.mean, and .* lost"),
        (nnx.jit(training), evaluating, r"policy changes params.layers\S+\.mean"),
        (directly, dropping, r"critic draws from params.layers\S+\.rngs.key"),
        (directly, counting, r"critic changes params.layers\S+\.scale"),
    ]:
        with pytest.raises(TypeError, match=message):
            collector.collect_with_values(col, env, policy, critic, model, KEY, num_steps=1)


def test_any_write_to_a_variable_is_refused_but_not_one_that_hands_it_back():
    class Memory(nnx.Module):
        def __init__(self):
            self.last = nnx.Variable(jnp.zeros((2, WIDTH)))
            self.other = nnx.Variable(jnp.ones((2, WIDTH)))
            self.empty = nnx.Variable(None)

    def example(use):
        def policy(model, obs, key):
            use(model, obs)
            return obs[:, 0], None

        collector.example(NOISE, policy, Memory(), num_envs=2)

    for write in [
        lambda model, obs: model.last.set_value(obs),
        nnx.jit(lambda model, obs: model.last.set_value(obs)),
        lambda model, obs: model.last.set_value(np.ones((2, WIDTH), np.float32)),
        lambda model, obs: model.last.set_value(-model.last[...]),
        lambda model, obs: model.last.set_value(model.other[...]),
        lambda model, obs: model.empty.set_value(obs),
    ]:
        with pytest.raises(TypeError, match=r"policy changes params\.(last|empty)"):
            example(write)
    for transform in nnx.jit, nnx.remat, functools.partial(nnx.vmap, in_axes=1):
        example(transform(lambda model, obs: model.last[...] + obs))
    example(nnx.jit(lambda model, obs: jax.debug.print("{}", model.last[...] + obs)))


SGD = optax.sgd(0.1, momentum=0.5)
DATA = np.random.default_rng(0).normal(size=(4, WIDTH)).astype(np.float32)


def learner():
    model = nnx_model()
    return model, nnx.Optimizer(model, SGD, wrt=nnx.Param)


def learn(state, _):
    model, optimizer = state
    optimizer.update(model, nnx.grad(lambda model: (model(DATA) ** 2).mean())(model))
    return state, {}


@pytest.mark.parametrize("compile", [True, False])
def test_an_update_in_place_is_resumed_and_matches_a_plain_loop(compile, tmp_path):
    buf = finished()

    def update(state, key):
        if compile:
            return rollout.scan(buf, key, learn, state, num_minibatches=1)[0], {}
        nnx.update(state, nnx.state(jitted(state, None)[0]))
        return state, {}

    jitted, expected, given = jax.jit(learn), learner(), learner()
    options = {"out": tmp_path, "resume": True, "compile": compile, "progress": False}
    for updates in (1, 2):
        result = driver.run(update, given, KEY, num_updates=updates, **options)
        expected, _ = jitted(expected, None)
    assert_trees_close(result.state, expected, 1e-5)
    assert_trees_close(given, learner())
    restored = checkpoint.restore(tmp_path / "checkpoint", nnx.eval_shape(learner))
    assert_trees_close(restored, result.state)
    assert restored[1].step[...] == restored[0].layers[1].rngs.count[...] == 2
    np.testing.assert_allclose(restored[0].layers[0].mean[...], 0.19 * DATA.mean(0), 1e-4, 1e-6)


@pytest.mark.parametrize("compile", [True, False])
def test_an_update_that_leaves_the_model_in_another_mode_is_named(compile):
    def update(state, key):
        state["model"].eval()
        return state, {}

    with pytest.raises(TypeError, match=r"attributes of state\['model'\].layers\S+, as eval"):
        driver.run(update, {"model": nnx_model()}, KEY, num_updates=1, compile=compile)


def test_a_shared_layer_is_not_trained_as_two():
    layer = nnx_model().layers[0]
    tied, mesh = nnx.Sequential(layer, layer), jax.sharding.Mesh(jax.devices(), ("env",))

    def keep(state, key):
        return state, {}

    for call in [
        lambda: driver.run(keep, tied, KEY, num_updates=1),
        lambda: rollout.scan(finished(), KEY, keep, tied, num_minibatches=1),
        lambda: sharding.create(lambda: tied, mesh=mesh),
        lambda: sharding.data_parallel(keep, tied, mesh=mesh),
    ]:
        with pytest.raises(ValueError, match=r"0.?\.bias and \S+1.?\.bias are one parameter"):
            call()
    driver.run(keep, (layer, layer), KEY, num_updates=1, progress=False)  # a network and its target


def test_an_encoder_that_two_models_share_is_not_trained_as_two():
    rngs = nnx.Rngs(0)
    encoder = nnx.Linear(1, 1, rngs=rngs)
    models = {x: nnx.Sequential(encoder, nnx.Linear(1, 1, rngs=rngs)) for x in ("actor", "critic")}
    with pytest.raises(ValueError, match=r"\['actor'\]\S+ and state\['critic'\]\S+ are one param"):
        driver.run(lambda state, key: (state, {}), models, KEY, num_updates=1)


def test_assert_in_place_takes_the_jit_of_nnx():
    def step(model, x):
        return x + model.bias[0]

    args = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), jnp.zeros(1000)
    debug.assert_in_place(nnx.jit(step, donate_argnums=1), *args)
    with pytest.raises(AssertionError, match=r"args\[1\] .* is copied on every call"):
        debug.assert_in_place(nnx.jit(step), *args)
