import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroll import stats


@pytest.mark.parametrize(
    ("mask_shape", "axis"), [((5, 4), None), ((5, 1), (0, 1)), ((5,), 0), ((5, 4, 3), -1)]
)
@given(seed=st.integers(0, 10**6), weighted=st.booleans())
def test_matches_numpy(mask_shape, axis, seed, weighted):
    rng = np.random.default_rng(seed)
    x = rng.normal(3, 2, (5, 4, 3)).astype(np.float32)
    mask = (rng.random(mask_shape) < 0.7) * (rng.random(mask_shape) if weighted else 1.0)
    weight = np.broadcast_to(mask.reshape(mask_shape + (1,) * (3 - mask.ndim)), x.shape)
    mass = np.maximum(weight.sum(axis, keepdims=True), 1e-30)
    mean = (weight * x).sum(axis, keepdims=True) / mass
    std = np.sqrt((weight * (x - mean) ** 2).sum(axis, keepdims=True) / mass)
    hidden = np.where(weight > 0, x, np.nan)
    actual = stats.moments(hidden, mask, axis=axis)
    np.testing.assert_allclose(actual, (mean.squeeze(axis), std.squeeze(axis)), atol=1e-5)
    expected = np.where((weight > 0) & (std > 1e-9), (x - mean) / (std + 1e-8), 0)
    np.testing.assert_allclose(stats.standardize(hidden, mask, axis=axis), expected, atol=1e-3)


def test_a_large_mean_does_not_spoil_the_std(default_code_generator):
    x = np.random.default_rng(0).normal(1e6, 1, 100_000).astype(np.float32)
    mean, std = jax.jit(stats.moments).lower(x).compile()(x)
    assert mean == pytest.approx(x.mean(dtype=np.float64), abs=0.04)
    assert std == pytest.approx(x.std(dtype=np.float64), rel=1e-4)


@jax.jit
@jax.grad
def slope_of_everything(x, mask=None):
    return sum(stats.moments(x, mask)) + (stats.standardize(x, mask) ** 3).sum()


@jax.jit
@jax.grad
def slope_of_the_first(x, mask):
    return stats.standardize(x, mask)[0]


@pytest.mark.parametrize(
    ("x", "mask", "expected"),
    [
        ([1.0, 3.0, np.nan], [1.0, 1.0, 0.0], (2, 1)),
        ([1.0, np.inf, np.nan], [0.0, 0.0, 0.0], (0, 0)),
        ([0.1, 0.1, 0.1], [1.0, 1.0, 1.0], (np.float32(0.1), 0)),
        ([10.0, 10.0, 10.0], [0.5, 0.5, 0.5], (10, 0)),
    ],
)
def test_degenerate_data_has_finite_values_and_gradients(x, mask, expected):
    x, mask = jnp.array(x), jnp.array(mask)
    assert stats.moments(x, mask) == expected
    assert np.isfinite(slope_of_everything(x, mask)).all()


def test_gradients_are_those_of_the_plain_formulas():
    x = jnp.array([1.0, 4.0, -2.0, 0.5])
    plain = jax.grad(lambda x: x.mean() + x.std() + (((x - x.mean()) / x.std()) ** 3).sum())
    np.testing.assert_allclose(slope_of_everything(x), jax.jit(plain)(x), atol=1e-5)


def test_nan_that_is_not_masked_shows():
    assert np.isnan(stats.moments(jnp.array([1.0, jnp.nan]))).all()


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.float16, jnp.bfloat16])
def test_narrow_dtypes_give_float32_statistics(dtype):
    x = jnp.tile(jnp.array([200, 250], dtype), 5000)
    mean, std = stats.moments({"x": x})
    assert (mean["x"], std["x"], mean["x"].dtype) == (225, 25, jnp.float32)


def test_a_named_axis_pools_unequal_parts():
    x, mask = np.arange(8.0).reshape(2, 4), np.array([[1, 0, 0, 0], [1, 1, 1, 0]], bool)
    mean, std = jax.vmap(lambda x, m: stats.moments(x, m, axis_name="i"), axis_name="i")(x, mask)
    np.testing.assert_allclose([mean[0], std[1]], [x[mask].mean(), x[mask].std()], rtol=1e-6)


def test_a_mask_on_trailing_axes_is_refused():
    with pytest.raises(ValueError, match="mask: expected leading axes"):
        stats.moments(np.zeros((5, 4)), np.ones(4, bool))


@pytest.mark.parametrize("size", [41, 47, 1000])
@pytest.mark.parametrize("weighted", [False, True])
def test_constant_data_has_no_spread_at_any_size(size, weighted):
    mask = np.linspace(0.1, 3, size, dtype=np.float32) if weighted else None
    for value in (0.1, 1.7, 1234567.0):
        x = np.full(size, value, np.float32)
        assert stats.moments(x, mask) == (np.float32(value), 0)
        assert not np.asarray(stats.standardize(x, mask)).any()
        assert np.abs(slope_of_the_first(x, mask)).max() <= 1
