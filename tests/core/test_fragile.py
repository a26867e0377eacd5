"""A failure here after upgrading JAX says which of its internals has changed."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from jaxroll._core import fragile


def test_weaken_keeps_the_value_and_the_device():
    x = jax.device_put(jnp.int32(3), jax.devices()[1])
    weak = fragile.weaken(x)
    assert (weak.weak_type, weak.dtype, int(weak), weak.device) == (True, x.dtype, 3, x.device)


def test_in_calling_thread_keeps_the_values_and_calls_nothing_back():
    x = jnp.arange(6, dtype=jnp.uint8).reshape(2, 3)
    compiled = jax.jit(fragile.in_calling_thread).lower(x).compile()
    assert (compiled(x).dtype, compiled(x).tolist()) == (x.dtype, [[0, 1, 2], [3, 4, 5]])
    assert "custom-call" not in compiled.as_text()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_in_calling_thread_has_a_host_callback_only_for_a_cpu(platform):
    traced = jax.jit(fragile.in_calling_thread).trace(jnp.zeros(2))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("callback" in text) == ("custom_call" in text) == (platform == "cpu")


def test_a_mesh_mismatch_is_recognized():
    mesh = jax.make_mesh((2,), ("env",), (AxisType.Explicit,))
    x = jax.device_put(jnp.ones(2), jax.NamedSharding(mesh, jax.P("env")))
    auto = mesh.abstract_mesh.update_axis_types({"env": AxisType.Auto})

    def closing_over(y):
        with jax.sharding.use_abstract_mesh(auto):
            return y * x

    with pytest.raises(ValueError) as caught:
        jax.eval_shape(closing_over, x)
    assert fragile.is_mesh_mismatch(caught.value)
    assert not fragile.is_mesh_mismatch(ValueError("another"))


def test_unused_arguments_are_found():
    jaxpr = jax.make_jaxpr(lambda a, b: (b * 2, a + 1)[1])(1.0, 1.0).jaxpr
    assert [fragile.used_arguments(jaxpr, n) for n in range(3)] == [[], [False], [True, False]]


def test_leaves_that_are_passed_on_are_found_through_jit():
    function = jax.jit(lambda x: (x[1], x[0] + 1, x[0]))
    assert fragile.passed_on(function, (jnp.zeros(2), jnp.ones(2))) == [1, None, 0]


def test_a_callback_is_an_effect_and_a_collective_is_not():
    functions = (jnp.sin, lambda x: jax.lax.psum(x, "i"), lambda x: jax.debug.print("{}", x))
    jaxprs = [jax.make_jaxpr(f, axis_env=[("i", 2)])(1.0).jaxpr for f in functions]
    assert [fragile.has_effects(jaxpr) for jaxpr in jaxprs] == [False, False, True]


def test_following_axes():
    def function(x):
        return {"moved": x.T, "summed": x.sum(0), "outer": x @ x.T}

    x = jnp.ones((2, 4))
    found = fragile.following_axes(function, x, (True, False), function(x))
    assert found == {"moved": (1,), "summed": (), "outer": (0, 1)}
    assert fragile.following_axes(lambda y: y + x, x, (True, False), x) == ()


def test_the_coordinator_is_found_and_has_what_processes_agree_with():
    """`test_resume.py` uses it in two processes."""
    from jax._src.lib import _jax

    assert fragile.coordinator() is None
    methods = {"key_value_set", "key_value_dir_get", "wait_at_barrier"}
    assert methods <= set(dir(_jax.DistributedRuntimeClient))
