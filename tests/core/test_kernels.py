"""A failure here after upgrading JAX says that its lowering, or XLA's small calls, have changed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll._core.kernels import IS_TESTED, one_kernel

pytestmark = [
    pytest.mark.usefixtures("default_code_generator"),
    pytest.mark.skipif(not IS_TESTED, reason="this JAX gets plain code"),
]
TABLE = np.arange(2.0**16, dtype=np.float32).reshape(-1, 4)


@one_kernel
def look_up(table, index):
    rows = table[index * 3]
    return rows.sum(), rows * rows


def check(function, table, index, kernels):
    compiled = jax.jit(function).lower(table, index).compile()
    calls = re.findall(r' call\(.*to_apply=%one_kernel.*small_call="true"', compiled.as_text())
    assert len(calls) == kernels
    total, squares = compiled(table, index)
    rows = TABLE[index * 3]
    np.testing.assert_allclose(total, rows.sum((-2, -1)), rtol=1e-5)
    np.testing.assert_array_equal(squares, rows * rows)


@pytest.mark.parametrize(("size", "kernels"), [(1023, 1), (1024, 0)])
def test_only_small_work_is_one_kernel(size, kernels):
    check(look_up, TABLE, np.arange(size), kernels)


@pytest.mark.parametrize(("runs", "kernels"), [(2, 1), (200, 0)])
def test_the_size_is_that_after_vmap(runs, kernels):
    check(jax.vmap(look_up, (None, 0)), TABLE, np.arange(8 * runs).reshape(runs, 8), kernels)


def test_a_sharded_program_is_left_alone():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    table = jax.device_put(TABLE, jax.NamedSharding(mesh, jax.P("d")))
    check(look_up, table, np.arange(8) * 700, 0)


def test_a_write_an_export_and_an_accelerator_are_left_alone():
    def is_marked(function, platform):
        traced = jax.jit(function).trace(TABLE, np.arange(8))
        return "small_call" in traced.lower(lowering_platforms=(platform,)).as_text()

    assert is_marked(look_up, "cpu")
    assert not is_marked(look_up, "cuda")
    assert not is_marked(one_kernel(lambda x, i: x.at[i].set(0)), "cpu")
    assert not is_marked(
        one_kernel(lambda x, i: jax.lax.dynamic_update_slice(x, x[:1], i[:2])), "cpu"
    )
    exported = jax.export.export(jax.jit(look_up), platforms=["cpu"])(TABLE, np.arange(8))
    assert "small_call" not in exported.mlir_module()


def test_gradients_pass_through():
    gradient = jax.jit(jax.grad(lambda x: look_up(x, jnp.array([0, 1]))[1].sum()))(TABLE[:5])
    np.testing.assert_array_equal(gradient, 2 * TABLE[:5] * np.array([1, 0, 0, 1, 0])[:, None])


def test_an_argument_that_is_handed_back_stays_outside():
    def run(x):
        same, more = one_kernel(lambda x: (x["a"], x["a"] + 1))({"a": x})
        assert same is x
        return more

    assert jax.jit(run)(1) == 2


def test_an_operand_that_is_simplified_away():
    def run(x, y):
        return one_kernel(lambda x, y, mask: jnp.where(mask, x, y) + 1)(x, y, jnp.bool_(False))

    assert jax.jit(run)(np.arange(2), np.arange(2) + 5).tolist() == [6, 7]


def test_a_large_constant():
    table = jnp.asarray(TABLE)
    check(lambda _, index: look_up(table, index), None, np.arange(8), 1)
