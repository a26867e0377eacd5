import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroll import collector, envs
from jaxroll._math import threefry


def draws(key):
    """Splits, folds and draws at several depths, and mixes a derived key with a constant one."""
    first, second = jax.random.split(key)
    kept = jax.random.key_data(jax.random.fold_in(second, 7))
    many = jax.vmap(lambda k: jax.random.bits(k, (3,), jnp.uint8))(jax.random.split(first, 5))
    looped = jax.lax.scan(lambda k, _: tuple(jax.random.split(k)), first, length=2)[1]
    branched = jax.lax.cond(many[0, 0] > 99, jax.random.uniform, lambda _: 0.0, second)
    return kept, many, jax.random.key_data(looped), branched, jax.random.poisson(second, 3.0)


ours, jaxs = jax.jit(threefry.unrolled(draws)), jax.jit(draws)


@pytest.mark.parametrize("is_partitionable", [True, False])
@given(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1))
def test_the_bits_are_jaxs(is_partitionable, high, low):
    raw = np.uint32([high, low])
    key = raw if is_partitionable else jax.random.wrap_key_data(raw)
    with jax.threefry_partitionable(is_partitionable):
        jax.tree.map(np.testing.assert_array_equal, ours(key), jaxs(key))


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_wide_bits_under_vmap_and_other_kinds_of_key(kind):
    def wide(key):
        return jax.random.bits(key, (2, 3), jnp.uint64)

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(1, impl=kind), 3)
        got = jax.jit(jax.vmap(threefry.unrolled(wide)))(keys)
        np.testing.assert_array_equal(got, jax.vmap(wide)(keys))


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_bits_of_every_width_from_a_key_for_each_shard(is_partitionable):
    def widths(keys):
        return [jax.random.bits(keys[0], (3,), f"uint{n}") for n in (8, 16, 32, 64)]

    mesh = jax.make_mesh((2,), ("env",), axis_types=(jax.sharding.AxisType.Auto,))
    on_shards = jax.shard_map(mesh=mesh, in_specs=jax.P("env"), out_specs=jax.P("env"))
    with jax.enable_x64(True), jax.threefry_partitionable(is_partitionable):
        keys = jax.random.split(jax.random.key(1))
        got, expected = (jax.jit(on_shards(f))(keys) for f in (threefry.unrolled(widths), widths))
        jax.tree.map(np.testing.assert_array_equal, got, expected)


def test_collection_has_one_loop_and_one_cipher_for_each_draw():
    env, key = envs.make("CartPole-v1"), jax.random.key(0)

    def policy(params, obs, key):
        return jax.random.categorical(key, obs[:, :2]), None

    col = jax.eval_shape(lambda: collector.init(env, key, num_envs=8))
    program = jax.jit(lambda col, key: collector.collect(col, env, policy, None, key, num_steps=8))
    text = program.lower(col, key).compile().as_text()
    assert text.count(" while(") == 1
    assert text.count(" shift-left(") == 3 * 20  # the steps' keys, the actions and the starts


def test_a_program_with_many_draws_keeps_its_loops():
    def many(key):
        return [jax.random.fold_in(key, i) for i in range(40)]

    assert "stablehlo.while" in jax.jit(threefry.unrolled(many)).lower(jax.random.key(0)).as_text()
