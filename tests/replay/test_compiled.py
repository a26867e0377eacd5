"""What the compiler makes of a buffer: no copies, and no collectives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import _compilers
from jaxroll import Transition, replay, sharding
from jaxroll._core import kernels, platforms

KEY = jax.random.key(0)
EXAMPLE = Transition(np.zeros(16, np.float32), 0, 0.0, False, False, np.zeros(16, np.float32))
STEP = jax.tree.map(lambda x: np.stack([x] * 8), EXAMPLE.replace(step_id=np.uint32(2**31)))
MODES = {
    "plain": {},
    "prioritized": {"priority_exponent": 1.0},
    "compact": {"compact": True},
    "stacked": {"frame_stack": 4, "priority_exponent": 1.0},
}
DRAWS = {
    "plain": lambda *args, **options: replay.sample_sequences(*args, length=3, **options),
    "prioritized": lambda *args, **options: replay.sample_n_step(*args, n=3, gamma=0.9, **options),
    "compact": replay.sample,
    "stacked": replay.sample,
}
COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)")


def described(mode):
    return jax.eval_shape(lambda: replay.init(EXAMPLE, capacity=2**20, num_envs=8, **MODES[mode]))


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_sample_then_add_copies_nothing(mode, many, assert_no_copy):
    def run(buf, step, keys):
        def body(buf, key):
            batch = DRAWS[mode](buf, key, 32)
            loss = sum(jnp.sum(x.astype(jnp.float32)) for x in jax.tree.leaves(batch))
            if many:
                steps = jax.tree.map(lambda x: jnp.stack([x, x]), step)
                return replay.extend(buf, steps, after=batch), loss
            buf = replay.add(buf, step, after=batch)
            if "priority_exponent" in MODES[mode]:
                buf = replay.update_priorities(buf, batch.index, batch.data.reward)
            return buf, loss

        return jax.lax.scan(body, buf, keys)

    assert_no_copy(run, described(mode), STEP, jax.random.split(KEY, 4))


@pytest.mark.parametrize("mode", MODES)
def test_a_mask_under_vmap_copies_nothing(mode, assert_no_copy):
    def run(buf, step, masks):
        return jax.lax.scan(lambda b, m: (replay.add(b, step, mask=m), None), buf, masks)[0]

    bufs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), described(mode))
    assert_no_copy(jax.vmap(run, (0, None, 0)), bufs, STEP, np.ones((2, 4), bool))


@pytest.mark.parametrize("mode", ["plain", "stacked"])
def test_truncating_copies_nothing(mode, assert_no_copy):
    def body(buf, key):
        batch = DRAWS[mode](buf, key, 32)
        buf = replay.truncate(buf, jax.random.bernoulli(key, shape=(8,)), after=batch)
        return buf, batch.data.truncated

    keys = jax.random.split(KEY, 4)
    assert_no_copy(lambda buf, keys: jax.lax.scan(body, buf, keys), described(mode), keys)


def test_an_update_that_ignores_the_weights_copies_nothing(assert_no_copy):
    def body(buf, key):
        batch = replay.sample(buf, key, 32)
        return replay.update_priorities(buf, batch.index, batch.data.reward), batch.weight

    keys = jax.random.split(KEY, 4)
    assert_no_copy(lambda buf, keys: jax.lax.scan(body, buf, keys), described("prioritized"), keys)


@pytest.mark.skipif(not kernels.IS_TESTED, reason="this JAX gets plain code")
@pytest.mark.parametrize("mode", ["plain", "prioritized"])
def test_a_draw_is_one_kernel_on_a_cpu(mode):
    lowered = jax.jit(lambda buf, key: DRAWS[mode](buf, key, 16)).lower(described(mode), KEY)
    entry = lowered.compile().as_text().partition("\nENTRY")[2]
    assert re.findall(r" (while|call)\(", entry) == ["call"]


def test_a_cpu_gathers_long_sequences_straight_into_the_batch(default_code_generator):
    buf = jax.eval_shape(lambda: replay.init(EXAMPLE, capacity=2**16, sequence_length=512))

    def draw(buf, key):
        return jax.tree.map(jnp.ravel, replay.sample_sequences(buf, key, 1, length=512).data)

    memory = jax.jit(draw).lower(buf, KEY).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 2


def exercise(mode):
    def run(obs):
        steps = jax.tree.map(lambda x: np.stack([x] * 25), STEP)
        steps = steps.replace(
            obs=obs, next_obs=obs, reward=obs[..., 0], terminated=obs[..., 0] > 150
        )
        options = {"episode_capacity": 160} if mode in ("compact", "stacked") else {}
        buf = replay.init(EXAMPLE, capacity=160, num_envs=8, **MODES[mode], **options)
        buf = replay.extend(buf, steps, mask=np.arange(25) % 7 != 3)
        for i, mask in enumerate([True, np.False_, np.True_]):
            buf = replay.add(buf, jax.tree.map(lambda x, i=i: x[i], steps), mask=mask)
        if "priority_exponent" in MODES[mode]:
            batch = replay.sample(buf, KEY, 32)
            buf = replay.update_priorities(buf, batch.index, batch.data.reward)
        return buf, DRAWS[mode](buf, KEY, 32)

    return run, np.arange(200, dtype=np.float32).reshape(25, 8, 1).repeat(16, 2)


@pytest.mark.parametrize("mode", MODES)
def test_lowers_for_accelerators(mode):
    run, obs = exercise(mode)
    flat = jax.jit(lambda obs: jax.tree.leaves(run(obs)))
    assert jax.export.export(flat, platforms=["cuda"])(obs).platforms == ("cuda",)
    assert "callback" not in flat.trace(obs).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["prioritized", "stacked"])
def test_every_platform_gives_the_same_values(mode):
    run, obs = exercise(mode)
    expected = jax.jit(run)(obs)
    for platform in ("cuda", "tpu"):
        with platforms.forced(platform):
            jax.tree.map(np.testing.assert_array_equal, jax.jit(run)(obs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_no_scatter_is_serial_on_a_deterministic_gpu(mode):
    run, obs = exercise(mode)
    cost = _compilers.cost(
        _compilers.compile_for("h100", lambda _, x: run(x), None, obs, deterministic=True)
    )
    assert (cost.serial_scatters, cost.waits) == (0, 0)


def mesh_and_specs(buf):
    specs = sharding.specs(buf, axis_name="d")
    mesh = Mesh(np.array(jax.devices()[:4]), ("d",))
    return mesh, specs, jax.device_put(buf, jax.tree.map(lambda s: NamedSharding(mesh, s), specs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "platform"),
    [("plain", None), ("prioritized", None), ("prioritized", "cuda"), ("stacked", None)],
)
def test_shards_keep_to_themselves(mode, platform):
    with platforms.forced(platform):
        check_shards(mode)


def check_shards(mode):
    empty = replay.init(
        EXAMPLE,
        capacity=160,
        num_envs=8,
        episode_capacity=160 if mode == "stacked" else None,
        **MODES[mode],
    )
    mesh, specs, sharded = mesh_and_specs(empty)
    steps = jax.tree.map(lambda x: np.stack([x] * 25), STEP)
    obs = np.arange(200, dtype=np.float32).reshape(25, 8, 1).repeat(16, 2)
    steps = steps.replace(obs=obs, next_obs=obs)

    def run(buf, steps):
        buf = replay.extend(buf, steps)
        batch = DRAWS[mode](buf, KEY, 4, axis_name=None)
        buf = replay.truncate(replay.add(buf, jax.tree.map(lambda x: x[0], steps), after=batch))
        if "priority_exponent" in MODES[mode]:
            buf = replay.update_priorities(buf, batch.index, batch.weight)
        return buf

    local = jax.shard_map(run, mesh=mesh, in_specs=(specs, P(None, "d")), out_specs=specs)
    compiled = jax.jit(local).lower(sharded, steps).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    expected = jax.jit(run)(empty, steps)
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(compiled(sharded, steps)), expected)

    steps = jax.device_put(steps, NamedSharding(mesh, P(None, "d")))
    compiled = jax.jit(replay.extend).lower(sharded, steps).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    batches = (
        DRAWS[mode](b, KEY, 4)
        for b in (compiled(sharded, steps), replay.extend(empty, jax.device_get(steps)))
    )
    jax.tree.map(np.testing.assert_array_equal, *batches)


def test_weights_are_global_and_shards_draw_differently():
    buf = replay.init(0, capacity=64, num_envs=4, priority_exponent=1.0)
    buf = replay.extend(buf, np.arange(64).reshape(16, 4))
    priority = np.random.default_rng(0).uniform(1, 9, (16, 4)).astype(np.float32)
    priority[:, 1] = 10 * priority[:, 0]
    buf = replay.update_priorities(buf, np.arange(64).reshape(16, 4), priority)
    mesh, specs, buf = mesh_and_specs(buf)
    draw = jax.shard_map(
        lambda buf: replay.sample(buf, KEY, 32, beta=0.5, axis_name="d"),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=P("d"),
    )
    batch = jax.device_get(jax.jit(draw)(buf))
    weight = (priority / priority.sum(0)).ravel()[batch.data] ** -0.5
    np.testing.assert_allclose(batch.weight, weight / weight.max(), rtol=1e-5)
    assert (batch.index[:32] != batch.index[32:64]).any()
