import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroll import Count
from jaxroll._core import count

values = st.integers(0, 2**61) | st.integers(2**32 - 3, 2**32 + 3)


def test_passes_two_to_the_31_without_x64():
    total = jax.jit(lambda c, n: c + n)(Count.of(2_000_683_008), jnp.int32(666_894_336))
    assert int(total) == 2_667_577_344
    assert f"{total:,}" == "2,667,577,344"


@given(values, values, st.integers(0, 2**32 - 1))
def test_sums_equal_python_integers(a, b, c):
    assert int(Count.of(a) + Count.of(b) + np.asarray(c, np.uint32)) == a + b + c
    assert int(count.total(Count.of(np.array([a, b, c])))) == a + b + c
    assert float(Count.of(a).to_float()) == pytest.approx(a, rel=1e-6)


@given(st.integers(0, 2**33), st.integers(1, 2**29))
def test_products_equal_python_integers(a, factor):
    assert int(count.times(Count.of(a), factor)) == a * factor


def test_arrays_of_counts():
    counts = Count.of(np.array([1, 2**40]))
    assert np.asarray(counts).tolist() == [1, 2**40]
    assert counts[1] == 2**40
    with pytest.raises(TypeError, match="asarray"):
        int(counts)


@pytest.mark.parametrize("bad", [-1, 0.5])
def test_refuses_what_is_not_a_count(bad):
    with pytest.raises((TypeError, ValueError), match="Count"):
        Count.of(1) + bad


def test_fault_counters_never_wrap_to_zero():
    assert count.saturating_add(jnp.uint32(2**32 - 2), jnp.int32(2)) == np.uint32(2**32 - 1)


RELATIONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]
CONSTANTS = [0, 5, 2**32 - 1, 2**32, 2**32 + 1, 2**61]


def relate(a, others):
    return [relation(a, other) for other in others for relation in RELATIONS]


relate_under_jit = jax.jit(lambda a, b: relate(a, [a, b, *CONSTANTS]))
add_and_compare = jax.jit(lambda x, n: (x + n, x < n, x == n))


@given(values | st.sampled_from(CONSTANTS), values)
def test_compares_as_python_does(a, b):
    assert relate(Count.of(a), [a, b]) == relate(a, [a, b])
    assert relate_under_jit(Count.of(a), Count.of(b)) == relate(a, [a, b, *CONSTANTS])


@given(values, st.integers(-(2**31), 2**31 - 1))
def test_signed_arrays_add_and_compare_exactly(a, b):
    total, below, equal = add_and_compare(Count.of(a), jnp.int32(b))
    assert (below, equal) == (a < b, a == b)
    assert a + b < 0 or int(total) == a + b


def test_no_array_wraps():
    assert int(Count.of(10) + jnp.int32(-1)) == int(Count.of(10) + np.int8([-1]).reshape(())) == 9
    assert np.asarray(Count.of(1) + np.array([2**32 + 1, -1])).tolist() == [2**32 + 2, 0]
    assert Count.of(2**32 + 1) != jnp.int32(1) and Count.of(2**32 + 1) > jnp.float32(2)
    above = jax.jit(lambda c: c > np.array([-1, 5, 2**32 + 1]))(Count.of(2**32))
    assert above.tolist() == [True, True, False]
    with jax.enable_x64():
        assert int(jax.jit(operator.add)(Count.of(1), jnp.int64(2**40))) == 2**40 + 1
    with pytest.raises(ValueError, match="below zero"):
        Count.of(0) + jnp.int32(-1)


def test_other_arithmetic_says_what_to_do():
    assert int(1 + Count.of(2)) == 3
    with pytest.raises(TypeError, match="to_float"):
        Count.of(2) / 2
