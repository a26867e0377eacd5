import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import normalizer
from jaxroll._math import reductions


def kernels(function, *args):
    return jax.jit(function).lower(*args).compile().as_text().count(" fusion(")


@pytest.mark.parametrize("shape", [(100, 3), (600, 3), (0, 3)])
def test_sums_and_their_gradients(shape):
    x, y = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    found, slopes = jax.jit(
        lambda x: jax.jvp(lambda x: reductions.sums((0,), [x * x, jnp.asarray(y)]), (x,), (y,))
    )(x)
    expected = np.sum([x * x, y, 2 * x * y, 0 * y], 1, keepdims=True)
    np.testing.assert_allclose([*found, *slopes], expected, atol=1e-3)


def test_small_reductions_share_a_kernel():
    def reduce(x):
        return reductions.together((0,), ("min", x + 1), ("max", x - 9), ("sum", x))

    x = np.float32([np.arange(100) / 16, np.where(np.arange(100) == 50, np.nan, 0)]).T
    expected = [[(x + 1).min(0)], [(x - 9).max(0)], [x.sum(0)]]
    np.testing.assert_array_equal(jax.jit(reduce)(x), expected)
    assert kernels(reduce, x) == 1


def test_fused_changes_no_bit():
    tree = [
        np.float32([-0.0, np.nan, np.inf, -np.inf]),
        np.int32([-(2**31), -1, 0, 2**31 - 1]),
        np.uint32([0, 1, 2**31, 2**32 - 1]),
        np.array([True, False, False, True]),
        np.float32(3),
        np.float16([1, 2, 3, 4]),
    ]
    for found, x in zip(jax.jit(reductions.fused)(tree), tree, strict=True):
        assert (found.dtype, found.shape) == (x.dtype, x.shape)
        assert np.asarray(found).tobytes() == x.tobytes()


def test_a_normalizer_takes_floats_of_two_widths():
    with jax.enable_x64(True):
        x = np.float32([[1, 2], [3, 6]]), np.float64([[1, 2], [3, 6]])
        state = normalizer.update(normalizer.init(jax.tree.map(lambda y: y[0], x)), x)
        assert [mean.tolist() for mean in state.mean] == [[2, 4], [2, 4]]


def test_fused_arrays_share_a_kernel():
    def several(x):
        return x + 1, x > 2, x.astype(jnp.int32)

    x = np.ones(64, np.float32)
    assert kernels(lambda x: reductions.fused(several(x)), x) == 1 < kernels(several, x)
