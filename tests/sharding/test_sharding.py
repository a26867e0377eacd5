import contextlib
import dataclasses
import functools
import inspect
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxroll import (
    Transition,
    collector,
    envs,
    episodes,
    monitor,
    normalizer,
    replay,
    returns,
    reward_scaler,
    rollout,
    sharding,
    stats,
)

T = N = 16  # equal, so that no axis can be recognised by its length
EXAMPLE = Transition(np.zeros(3, np.float32), 0, 0.0, False, False, np.zeros(3, np.float32))
COLLECTIVE = re.compile(r"all-reduce|all-gather|all-to-all|collective-|reduce-scatter")
KEY = jax.random.key(0)


def make_mesh(kind=AxisType.Explicit, size=8):
    return jax.make_mesh((size,), ("env",), (kind,))


def make_steps():
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(T + 1, N, 3)).astype(np.float32)
    reward = rng.normal(size=(T, N)).astype(np.float32)
    ids = np.arange(T * N, dtype=np.int32).reshape(T, N)
    return Transition(obs[:-1], ids, reward, *(rng.random((2, T, N)) < 0.15), obs[1:])


def split(steps, mesh):
    return jax.device_put(steps, NamedSharding(mesh, P(None, "env")))


def walk_env():
    def step(key, x, action):
        x = x + jax.random.normal(key, (3,), jnp.float32)
        return x, x, x[0], x[0] > 1, None

    return envs.from_functions(lambda key: (jax.random.uniform(key, (3,), jnp.float32),) * 2, step)


ENV = walk_env()


def policy(params, obs, key):
    return jax.random.randint(key, obs.shape[:1], 0, 2**30, jnp.int32), None


INITS = {
    "collector": lambda: collector.init(ENV, KEY, num_envs=N),
    "monitor": lambda: monitor.init(num_envs=N, capacity=64, per_env=2),
    "replay": lambda: replay.init(EXAMPLE, capacity=32 * N, num_envs=N, priority_exponent=1.0),
    "compact": lambda: replay.init(EXAMPLE, capacity=32 * N, num_envs=N, compact=True),
    "rollout": lambda: rollout.init(EXAMPLE, num_steps=T, num_envs=N),
    "episodes": lambda: episodes.init(EXAMPLE, max_steps=T, num_envs=N),
    "normalizer": lambda: normalizer.init(EXAMPLE.obs),
    "scaler": lambda: reward_scaler.init(num_envs=N),
    "weights": lambda: jnp.ones(3, jnp.float32),
}


def fresh_states(names=INITS):
    return {name: INITS[name]() for name in names}


@jax.jit
def states_for_eight_devices():
    return fresh_states() | {"monitor": monitor.init(num_envs=N, capacity=64, per_env=2, shards=8)}


def abstract_states(mesh):
    shapes = jax.eval_shape(states_for_eight_devices)
    return jax.tree.map(
        lambda x, spec: x.update(sharding=NamedSharding(mesh, spec)), shapes, sharding.specs(shapes)
    )


def test_specs_split_the_environment_axis_and_nothing_else():
    specs = sharding.specs(jax.eval_shape(fresh_states), axis_name="x")
    assert specs["collector"].obs == specs["scaler"]._return == P("x")
    assert specs["rollout"].steps.obs == specs["episodes"].obs == P(None, "x")
    assert specs["rollout"].size == specs["weights"] == P()
    assert set(jax.tree.leaves(specs["normalizer"])) == {P()}
    assert set(jax.tree.leaves(sharding.specs(replay.init(0, capacity=8)))) == {P()}


def test_specs_of_vmapped_states_skip_the_axis_of_runs():
    one = jax.eval_shape(fresh_states)
    many = jax.eval_shape(jax.vmap(lambda _: fresh_states()), jnp.arange(N))
    expected = jax.tree.map(lambda spec: P(None, *spec) if spec else spec, sharding.specs(one))
    assert jax.tree.leaves(sharding.specs(many)) == jax.tree.leaves(expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_create_gives_the_one_device_values_split_over_devices(kind):
    mesh = make_mesh(kind)

    def init(key, num_envs):
        return collector.init(ENV, key, num_envs=num_envs), monitor.init(num_envs=num_envs), key

    with jax.set_mesh(mesh):
        col, mon, key = sharding.create(init, KEY, N, mesh=mesh)
    assert col.obs.sharding.mesh == mesh
    assert col.obs.sharding.shard_shape(col.obs.shape) == (N // 8, 3)
    assert key.sharding == NamedSharding(mesh, P())
    chex.assert_trees_all_equal(*jax.device_get((col, collector.init(ENV, KEY, num_envs=N))))
    wide = jax.eval_shape(lambda: monitor.init(num_envs=N, shards=8))
    assert [x.shape for x in jax.tree.leaves(mon)] == [x.shape for x in jax.tree.leaves(wide)]


def test_create_never_holds_a_whole_buffer_on_one_device(monkeypatch):
    programs, jit = [], jax.jit

    def spy(function, **options):
        jitted = jit(function, **options)
        if "out_shardings" in options:
            programs.append(jitted.lower({}).compile().memory_analysis())
        return jitted

    monkeypatch.setattr(jax, "jit", spy)
    example, mesh = np.zeros(256, np.float32), make_mesh()
    with jax.set_mesh(mesh):
        sharding.create(lambda: replay.init(example, capacity=8192, num_envs=N), mesh=mesh)
    [memory] = programs
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < 1.1 * 8192 * 1024 / 8


def test_create_keeps_the_episodes_of_a_used_monitor():
    def used():
        return monitor.extend(monitor.init(num_envs=N, capacity=128), make_steps())

    mon = sharding.create(used, mesh=make_mesh())
    expected = jax.jit(lambda: monitor.recent(used()))()
    chex.assert_trees_all_equal(*jax.device_get((monitor.recent(mon), expected)))


@pytest.mark.parametrize(
    ("init", "options", "message"),
    [
        (lambda: {"m": monitor.init(num_envs=12)}, {}, r"Monitor at \['m'\]: num_envs=12 .* 8 dev"),
        (lambda: monitor.init(num_envs=N, shards=2), {}, "shards=2 does not divide among 8"),
        (lambda: 0, {"axis_name": "data"}, "no axis 'data'"),
    ],
)
def test_create_names_what_does_not_fit(init, options, message):
    with pytest.raises(ValueError, match=message):
        sharding.create(init, mesh=make_mesh(), **options)


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (lambda x: x, [{"a": np.array([2**40])}], r"args\[0\]\['a'\]: 1099511627776 .* int32"),
        (lambda x: x, [np.array([1e300])], r"args\[0\]: 1e\+300 .* float32"),
        (lambda x: [x], [np.int64(2**40)], r"fn\(\*args\)\[0\]: 1099511627776"),
        (lambda: np.array([2**32], np.uint64), [], "4294967296 .* uint32"),
        (lambda: 1e300, [], "float32"),
    ],
)
def test_create_narrows_no_host_number(fn, args, message):
    with pytest.raises(ValueError, match=message):
        sharding.create(fn, *args, mesh=make_mesh())
    with jax.enable_x64(True):
        chex.assert_trees_all_equal(sharding.create(fn, *args, mesh=make_mesh()), fn(*args))


def test_create_takes_a_large_constant_that_it_does_not_store():
    assert sharding.create(lambda n: jnp.int32(n >> 38), 2**40, mesh=make_mesh()) == 4


@dataclasses.dataclass(frozen=True)
class MockGpu:
    id: int
    slice_index: int
    process_index: int
    platform = device_kind = "gpu"


@pytest.mark.parametrize(
    "file",
    [
        "docs/scaling.md",
        "docs/checkpoints.md",
        "jaxroll/sharding/_api.py",
        "notebooks/5_sharding.ipynb",
    ],
)
def test_the_advised_mesh_spans_several_nodes(file, monkeypatch):
    devices = [MockGpu(i, i // 2, i) for i in range(4)]
    with pytest.raises(ValueError, match="multi-slice"):
        jax.make_mesh((4,), ("env",), devices=devices)
    monkeypatch.setattr(jax, "devices", lambda: devices)
    text = (Path(__file__).parents[2] / file).read_text().replace('\\"', '"')
    advised = re.findall(r"mesh = (jax\..*\))", text)
    assert advised
    for code in advised:
        assert eval(code).devices.tolist() == devices


def test_data_parallel_names_what_differs_between_devices():
    mesh = make_mesh()
    state = abstract_states(mesh)

    def trace(update):
        jax.eval_shape(sharding.data_parallel(update, state, mesh=mesh), state, KEY)

    with pytest.raises(ValueError, match=r"state\['weights'\] differs between devices"):
        trace(lambda s, key: ({**s, "weights": s["collector"].obs[0]}, {}))
    with pytest.raises(ValueError, match=r"metrics\['episodes'\].* differs between devices"):
        trace(lambda s, key: (s, monitor.summary(s["monitor"], axis_name=None)))
    with pytest.raises(TypeError, match="must return a pair"):
        trace(lambda s, key: s)
    with pytest.raises(ValueError, match="shards=1 does not divide"):
        sharding.data_parallel(lambda s, key: (s, {}), monitor.init(num_envs=N), mesh=mesh)


@pytest.fixture(scope="module")
def split_states():
    names = ("collector", "monitor", "replay", "compact", "episodes")
    return sharding.create(fresh_states, names, mesh=make_mesh())


@pytest.mark.slow
@pytest.mark.usefixtures("both_sides")
def test_data_stays_on_its_device_and_devices_draw_different_numbers(split_states):
    mesh, state = make_mesh(), split_states

    def local(state, key):
        col, steps = collector.collect(state["collector"], ENV, policy, None, key, num_steps=T)
        first = jax.tree.map(lambda x: x[0], steps)
        buf, compact = replay.extend(state["replay"], steps), replay.add(state["compact"], first)
        # Priorities are drawn locally; making their weights global is a reduction, tested below.
        own_key = jax.random.fold_in(key, jax.lax.axis_index("env"))
        drawn = replay.sample_n_step(buf, own_key, 32, n=3, gamma=0.9, axis_name=None)
        uniform = replay.sample(compact, key, 32, axis_name="env")
        finished = rollout.finish(
            rollout.from_steps(dataclasses.replace(steps, extras=np.arange(T * 2).reshape(T, 2))),
            steps.reward,
            lambda s: s.next_obs[:, 0],
            gamma=0.9,
            lam=0.9,
        )
        batches = rollout.minibatches(finished, key, num_minibatches=2, axis_name="env")
        _, scanned = rollout.scan(
            finished,
            key,
            lambda _, b: (None, b.steps.extras),
            None,
            num_minibatches=2,
            axis_name="env",
        )
        state = {
            "collector": col,
            "monitor": monitor.extend(state["monitor"], steps),
            "replay": replay.update_priorities(buf, drawn.index, drawn.data.reward),
            "compact": compact,
            "episodes": episodes.add(state["episodes"], first),
        }
        draws = (
            steps.action,
            steps.reward,
            drawn.index,
            uniform.index,
            batches.steps.extras,
            scanned,
        )
        return state, jax.tree.map(lambda x: x.reshape(1, -1), (draws, batches, uniform))

    specs = sharding.specs(state)
    program = jax.shard_map(local, mesh=mesh, in_specs=(specs, P()), out_specs=(specs, P("env")))
    compiled = jax.jit(program).lower(state, KEY).compile()
    assert not COLLECTIVE.findall(compiled.as_text())
    for draws in compiled(state, KEY)[1][0]:
        assert len(np.unique(np.asarray(draws), axis=0)) == 8


def init_statistics():
    states = fresh_states(["monitor", "normalizer", "scaler"])
    return rollout.from_steps(make_steps()), *states.values()


def update_statistics(state, key, axis_name):
    buf, mon, norm, scaler = state
    mon = monitor.extend(mon, buf.steps)
    norm = normalizer.update(norm, buf.steps.obs, axis_name=axis_name)
    scaler, _ = reward_scaler.apply(scaler, buf.steps, gamma=0.9, axis_name=axis_name)
    return (buf, mon, norm, scaler), {
        "summary": monitor.summary(mon, last=20, axis_name=axis_name),
        "moments": stats.moments(buf.steps.reward, buf.steps.done, axis_name=axis_name),
        "normalizer": (norm.mean, norm.std, norm.count),
        "scale": scaler.scale,
    }


@pytest.fixture(scope="module")
def statistics_of_one_device():
    return jax.device_get(jax.jit(lambda: update_statistics(init_statistics(), KEY, None)[1])())


@pytest.fixture(scope="module", params=[{"env": 8}, {"host": 2, "chip": 4}], ids=str)
def mesh_and_statistics(request):
    mesh = jax.make_mesh(tuple(request.param.values()), tuple(request.param))
    return mesh, sharding.create(init_statistics, mesh=mesh, axis_name=mesh.axis_names)


@pytest.mark.usefixtures("both_sides")
def test_global_statistics_equal_those_of_one_device(mesh_and_statistics, statistics_of_one_device):
    mesh, state = mesh_and_statistics
    steps, axes = make_steps(), mesh.axis_names
    update = functools.partial(update_statistics, axis_name=axes)
    program = sharding.data_parallel(update, state, mesh=mesh, axis_name=axes).lower(state, KEY)
    compiled = program.compile()
    assert set(COLLECTIVE.findall(compiled.as_text())) == {"all-reduce"}
    got = jax.device_get(compiled(state, KEY)[1])
    chex.assert_trees_all_close(got, statistics_of_one_device, atol=1e-5)
    np.testing.assert_allclose(got["normalizer"][1], steps.obs.std((0, 1)), rtol=1e-5)
    assert int(got["summary"]["episodes"]) == (steps.terminated | steps.truncated).sum()


def test_importance_weights_follow_the_chances_over_all_devices():
    mesh, steps = make_mesh(), make_steps()
    priority = np.abs(steps.reward) + 0.1

    def init():
        buf = replay.extend(INITS["replay"](), steps)
        return replay.update_priorities(buf, steps.action, priority)

    def draw(buf):
        sample = replay.sample(buf, KEY, 16, beta=0.7, axis_name="env")
        return sample.data.action, sample.weight

    buf = sharding.create(init, mesh=mesh)
    program = jax.shard_map(draw, mesh=mesh, in_specs=(sharding.specs(buf),), out_specs=P("env"))
    ids, weight = jax.device_get(jax.jit(program)(buf))
    device_total = priority.reshape(T, 8, -1).sum((0, 2)).repeat(N // 8)
    expected = (priority / device_total).ravel()[ids] ** -0.7
    np.testing.assert_allclose(weight, expected / expected.max(), rtol=1e-5)


def use_stores(s, steps, key):
    first = jax.tree.map(lambda x: x[0], steps)
    buf = replay.extend(s["replay"], steps)
    sample = replay.sample(buf, key, 8)
    scaler, scaled = reward_scaler.apply(s["scaler"], steps, gamma=0.9)
    state = {
        **s,
        "monitor": monitor.extend(s["monitor"], steps),
        "replay": replay.update_priorities(buf, sample.index, sample.data.reward),
        "rollout": rollout.add(s["rollout"], first),
        "normalizer": normalizer.update(s["normalizer"], steps.obs),
        "scaler": scaler,
    }
    finished = rollout.finish(
        rollout.from_steps(scaled),
        steps.reward,
        lambda step: step.next_obs @ s["weights"],
        gamma=0.9,
        lam=0.9,
    )
    batches = rollout.minibatches(finished, key, num_minibatches=2)
    scanned = rollout.scan(
        finished, key, lambda w, b: (w + b.steps.obs.mean(0), b), s["weights"], num_minibatches=2
    )
    return state, (sample, batches, scanned, monitor.summary(state["monitor"], last=20))


def use_the_rest(s, steps, key):
    col, collected = collector.collect(s["collector"], ENV, policy, None, key, num_steps=T)
    first, reward = jax.tree.map(lambda x: x[0], steps), steps.reward
    flags = (steps.terminated, steps.truncated)
    compact = replay.extend(replay.add(s["compact"], first), steps)
    mon, drained = monitor.drain(monitor.abandon(monitor.add(s["monitor"], first), first.done))
    finished = rollout.finish(s["rollout"], reward, reward, gamma=0.9, lam=0.9)
    state = {
        **s,
        "collector": col,
        "compact": compact,
        "monitor": mon,
        "rollout": rollout.reset(finished),
        "episodes": episodes.add(s["episodes"], first),
        "normalizer": normalizer.merge(s["normalizer"], s["normalizer"]),
    }
    time_major = (
        collected.reward,
        finished.advantage,
        returns.gae(reward, reward, reward, *flags, gamma=0.9, lam=0.9),
        returns.lambda_returns(reward, reward, *flags, gamma=0.9, lam=0.9),
        returns.n_step(reward, reward, *flags, gamma=0.9, n=3),
        returns.vtrace(reward, reward, reward, *flags, reward, gamma=0.9),
        stats.standardize(reward),
        normalizer.invert(s["normalizer"], normalizer.apply(s["normalizer"], steps.obs))[..., 0],
        replay.contents(compact).valid,
        monitor.per_env(mon).length,
    )
    others = (
        drained,
        monitor.recent(mon),
        stats.moments(reward),
        rollout.sample(finished, key, 0, num_minibatches=2, sequence_length=4),
        replay.sample_n_step(compact, key, 8, n=3, gamma=0.9),
        replay.sample_sequences(compact, key, 8, length=4),
        replay.get(compact, steps.action),
        replay.add_fields(s["replay"], {"extras": 0.0}),
        collector.evaluate(ENV, policy, s["weights"], key, num_episodes=8, max_steps=4),
        collector.collect_episodes(ENV, policy, s["weights"], key, num_episodes=8, max_steps=4),
    )
    return state, (time_major, others)


def twice(function):
    def run(state, steps):
        return jax.lax.scan(lambda s, key: function(s, steps, key), state, jax.random.split(KEY))

    return jax.jit(run)


@pytest.fixture(scope="module")
def on_one_device():
    state = states_for_eight_devices()
    return jax.device_get(state), jax.device_get(twice(use_stores)(state, make_steps()))


@pytest.mark.slow
@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_jit_gives_the_one_device_values_and_keeps_shardings(kind, on_one_device):
    mesh, (start, expected) = make_mesh(kind), on_one_device
    state = jax.device_put(start, jax.tree.map(lambda x: x.sharding, abstract_states(mesh)))
    got = twice(use_stores)(state, split(make_steps(), mesh))
    chex.assert_trees_all_close(jax.device_get(got), expected, atol=1e-5)
    for name in ("replay", "monitor", "rollout") if kind == AxisType.Auto else state:
        for old, new in zip(*map(jax.tree.leaves, (state[name], got[0][name])), strict=True):
            small = kind == AxisType.Auto and old.size <= N  # the compiler is free to choose
            assert small or new.sharding.is_equivalent_to(old.sharding, old.ndim)


@pytest.mark.slow
@pytest.mark.parametrize("context", [contextlib.nullcontext, jax.set_mesh])
def test_every_function_traces_with_explicit_axes(context):
    mesh = make_mesh()
    state, steps = abstract_states(mesh), split(make_steps(), mesh)
    with context(mesh):
        twice(use_stores).lower(state, steps)
        traced = twice(use_the_rest).trace(state, steps)
        traced.lower()
    for x in jax.tree.leaves(traced.out_info[1][0]):
        assert x.sharding.spec == P(None, None, "env")


def test_unsharded_steps_go_into_a_sharded_buffer_outside_jit():
    mesh, steps = make_mesh(), make_steps()
    buf = sharding.create(lambda: replay.init(EXAMPLE, capacity=T * N, num_envs=N), mesh=mesh)
    full = replay.extend(buf, steps)
    assert [x.sharding for x in jax.tree.leaves(full)] == [x.sharding for x in jax.tree.leaves(buf)]
    np.testing.assert_array_equal(replay.contents(full).data.obs, steps.obs)


def test_a_policy_that_closes_over_explicit_arrays_is_told_what_to_do():
    def collect(s):
        def closed(params, obs, key):
            return obs @ s["weights"], None

        return collector.collect(s["collector"], ENV, closed, None, KEY, num_steps=2)

    with pytest.raises(ValueError, match="Pass it among the parameters"):
        jax.eval_shape(collect, abstract_states(make_mesh()))


def test_an_environment_with_arrays_of_its_own_can_be_made_on_a_mesh():
    mesh = make_mesh()
    with jax.set_mesh(mesh):
        env = envs.make("FourRooms-misc")
        col = sharding.create(lambda: collector.init(env, KEY, num_envs=N), mesh=mesh)
        random = collector.random_policy(env)
        _, steps = jax.eval_shape(
            lambda: collector.collect(col, env, random, None, KEY, num_steps=2)
        )
    assert steps.reward.sharding.spec == P(None, "env")


def test_public_functions_keep_their_signatures():
    assert list(inspect.signature(replay.add).parameters) == [
        "buf",
        "step",
        "mask",
        "after",
        "priority",
    ]
    assert replay.add.__doc__.startswith("Stores one time step")


def test_steps_follow_the_environments_when_parameters_are_split_another_way():
    mesh = jax.make_mesh((2, 2), ("env", "model"), (AxisType.Explicit,) * 2)
    env, key = envs.make("CartPole-v1"), jax.random.key(0)
    col = sharding.create(lambda: collector.init(env, key, num_envs=4), mesh=mesh)
    weights = jax.device_put(np.ones((4, 2), "float32"), jax.NamedSharding(mesh, P(None, "model")))

    def policy(weights, obs, key):
        return jnp.zeros(len(obs), jnp.int32), obs @ weights

    _, steps = collector.collect(col, env, policy, weights, key, num_steps=2)
    assert steps.obs.sharding.spec == steps.extras.sharding.spec == P(None, "env", None)
