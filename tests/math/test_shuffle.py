import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxroll._core import platforms
from jaxroll._math import shuffle

permute = jax.jit(shuffle.permute)


def draws(size, places, number, traced=False, **options):
    def one(i):
        key = jax.random.fold_in(jax.random.key(size), i)
        given = jnp.int32(size) if traced else size
        return shuffle.permute(key, np.int32(places), given, **options)

    return np.asarray(jax.jit(jax.vmap(one))(np.arange(number)))


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("size", [1, 7, 256, 257, 1009, 4096, 20_000])
def test_is_a_permutation(size):
    for order in draws(size, np.arange(size), 3):
        np.testing.assert_array_equal(np.sort(order), np.arange(size))


@pytest.mark.usefixtures("both_sides")
@given(st.integers(0, 600), st.integers(0, 2**31 - 1))
def test_traced_sizes_permute_the_range_and_leave_the_rest(size, seed):
    order = np.asarray(permute(jax.random.key(seed), jnp.arange(600), size))
    assert sorted(order[:size]) + list(order[size:]) == list(range(600))


@pytest.mark.parametrize(("size", "traced"), [(257, False), (4099, False), (1, True), (9026, True)])
def test_the_table_gives_the_permutation_of_the_walk(size, traced):
    places = np.arange(-1, size + 2)
    walked = draws(size, places, 50, traced)
    with platforms.forced("cuda"):
        np.testing.assert_array_equal(draws(size, places, 50, traced, at_most=size), walked)
        if traced:  # With no bound, each key has a table of 46,341 cells.
            np.testing.assert_array_equal(draws(size, places, 2, traced), walked[:2])


def test_every_small_permutation_is_equally_likely():
    _, counts = np.unique(draws(4, np.arange(4), 24_000), axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize(("size", "traced"), [(5, False), (33, True), (257, False), (288, False)])
def test_positions_and_pairs_are_uniform(size, traced):
    order = draws(size, [0, 1, size // 2, size - 1], max(20_000, 6 * size**2), traced)
    for column in order.T:
        assert stats.chisquare(np.bincount(column, minlength=size)).pvalue > 1e-4
    for other in order.T[1:]:
        pairs = np.bincount(order[:, 0] * size + other, minlength=size**2).reshape(size, size)
        assert stats.chisquare(pairs[~np.eye(size, dtype=bool)]).pvalue > 1e-4


def test_neighbouring_seeds_give_unrelated_orders():
    first = jax.vmap(lambda seed: shuffle.permute(jax.random.key(seed), np.int32([0]), 288)[0])
    places = np.asarray(jax.jit(first)(np.arange(2**18)))
    for bit in (0, 5, 6, 17):
        pairs = places.reshape(-1, 2, 2**bit)
        distances = np.bincount(((pairs[:, 1] - pairs[:, 0]) % 288).ravel())
        assert stats.chisquare(distances).pvalue > 1e-4


@pytest.mark.parametrize("size", [8192, 10_007])
def test_neighbours_land_at_uniform_distances(size):
    order = draws(size, [0, 1, 64, 128], 100_000)
    for other in order.T[1:]:
        distances = np.bincount((other - order[:, 0]) % size, minlength=size)
        assert stats.chisquare(distances[1:]).pvalue > 1e-4
