import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll._core import checks

EXAMPLE = {"x": np.zeros(3, np.float32), "pixel": np.uint8(0), "n": np.int32(0)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros(1)}, ValueError, r"step\['x'\]: expected shape \(3,\), got \(1,\)"),
        ({"x": np.zeros(3, np.int32)}, TypeError, r"\['x'\]: expected dtype float32, got int32"),
        ({"pixel": np.int32(300)}, TypeError, "expected dtype uint8, got int32"),
        ({"n": 0.5}, TypeError, r"\['n'\]: expected dtype int32"),
        ({"n": np.uint32(1)}, TypeError, "expected dtype int32, got uint32"),
        ({"n": None}, ValueError, r"step\['n'\] is missing"),
        ({"y": 0}, ValueError, r"step\['y'\] is not in the example"),
        ({"n": "one"}, TypeError, r"\['n'\]: expected an array, got str"),
        ({"pixel": 300}, ValueError, r"\['pixel'\]: 300 does not fit in uint8"),
    ],
)
def test_errors_name_the_leaf(change, error, message):
    with pytest.raises(error, match=message):
        checks.conform("step", EXAMPLE | change, EXAMPLE)


@pytest.mark.parametrize("x64", [False, True])
def test_accepts_python_scalars_and_numpy_defaults(x64):
    with jax.enable_x64(x64):
        out = checks.conform("step", {"x": np.ones(3), "pixel": 7, "n": np.int64(2)}, EXAMPLE)
    assert {k: (v.dtype, v.sum()) for k, v in out.items()} == {
        "x": (np.float32, 3),
        "pixel": (np.uint8, 7),
        "n": (np.int32, 2),
    }


def test_refuses_a_narrower_float():
    with pytest.raises(TypeError, match="expected dtype bfloat16, got float32"):
        checks.conform("x", jnp.ones(2), jnp.ones(2, jnp.bfloat16))


def test_sizes_are_host_integers():
    assert checks.size("n", np.int64(3)) == 3
    for bad, error in ((0, ValueError), (2.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match="n must be"):
            checks.size("n", bad)
    with pytest.raises(TypeError, match="not a traced value"):
        jax.jit(lambda n: checks.size("n", n))(3)
