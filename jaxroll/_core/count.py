"""Counts that stay exact past 2**32 without x64."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

_WORD = 2**32


class Count(struct.PyTreeNode):
    """An unsigned 64-bit integer, or an array of them, held as two 32-bit words.

    On the host, `int(count)` gives a scalar and `np.asarray(count)` an int64 array. Inside
    compiled code, `count.to_float()` gives a rounded value for schedules. Sums and comparisons
    with Counts and integers are exact in both places.

    Examples:
        >>> from jaxroll import Count
        >>> int(Count.of(2_000_683_008) + 3_666_894_336)
        5667577344
    """

    _high: jax.Array
    _low: jax.Array

    @classmethod
    def of(cls, value: int | np.ndarray) -> Count:
        """Returns the count of a non-negative host integer or integer array."""
        array = np.asarray(value)
        if array.dtype.kind not in "iu" or (array < 0).any():
            raise ValueError(f"A Count holds integers from 0 to 2**64 - 1, got {value!r}.")
        high, low = np.divmod(array.astype(np.uint64), np.uint64(_WORD))
        return cls(jnp.asarray(high.astype(np.uint32)), jnp.asarray(low.astype(np.uint32)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array of counts."""
        return self._low.shape

    def to_float(self) -> jax.Array:
        """Returns the count rounded to float32. Works under `jit`."""
        return self._high.astype(jnp.float32) * float(_WORD) + self._low.astype(jnp.float32)

    def __add__(self, other: Count | int | jax.Array) -> Count:
        """Adds a count, a host integer or an integer array. The sum must not be negative."""
        if isinstance(other, int | np.integer):
            other = Count.of(other)
        if isinstance(other, Count):
            low = self._low + other._low
            return Count(self._high + other._high + (low < self._low).astype(jnp.uint32), low)
        amount = other if isinstance(other, jax.Array) else np.asarray(other)
        if amount.dtype.kind not in "biu":
            raise TypeError(f"Only integers add to a Count, got {amount.dtype}.")
        total = self + _from_array(amount)
        readable = amount.dtype.kind == "i" and not isinstance(total._low, jax.core.Tracer)
        if readable and ((total > self) & (amount < 0)).any():
            raise ValueError(f"A Count cannot go below zero: {self} + {amount}.")
        return total

    def __getitem__(self, index: Any) -> Count:
        return Count(self._high[index], self._low[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        high = np.asarray(self._high, np.int64)
        return np.asarray(high * _WORD + np.asarray(self._low, np.int64), dtype)

    def __int__(self) -> int:
        if self.shape:
            raise TypeError(f"This Count has shape {self.shape}; use np.asarray(count).")
        return int(self._high) * _WORD + int(self._low)

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return bool(int(self))

    def _compare(self, other: Any, relation: Callable[[Any, Any], Any]) -> Any:
        if isinstance(other, int | np.integer) and other >= 0:
            other = Count.of(int(other))
        if isinstance(other, Count):
            tie = self._high == other._high
            by_low = relation(self._low, other._low)
            return jnp.where(tie, by_low, relation(self._high, other._high))
        integers = isinstance(other, np.ndarray) and other.dtype.kind in "iu"
        if not (integers or isinstance(other, jax.Array)):
            return relation(np.asarray(self), other)
        if other.dtype.kind not in "biu":
            return relation(self.to_float(), other)
        return jnp.where(other < 0, relation(1, 0), relation(self, _from_array(other)))

    def _refuse(self, other: Any) -> NoReturn:
        raise TypeError(
            "A Count can only be added to and compared. Use int(count) on the host, or "
            "count.to_float() under jit."
        )

    __eq__ = functools.partialmethod(_compare, relation=operator.eq)
    __ne__ = functools.partialmethod(_compare, relation=operator.ne)
    __lt__ = functools.partialmethod(_compare, relation=operator.lt)
    __le__ = functools.partialmethod(_compare, relation=operator.le)
    __gt__ = functools.partialmethod(_compare, relation=operator.gt)
    __ge__ = functools.partialmethod(_compare, relation=operator.ge)
    __radd__ = __add__
    __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = _refuse

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else repr(self)

    def __repr__(self) -> str:
        try:
            return f"Count({np.array2string(np.asarray(self), separator=', ')})"
        except (TypeError, ValueError, RuntimeError):  # tracers, shapes, other hosts' arrays
            return f"Count({self._low!r})"


def _from_array(x: Any) -> Count:
    """Splits an integer array into two words, in two's complement."""
    if x.dtype.itemsize == 8:
        high = x >> 32
    else:
        high = x.astype(np.int32) >> 31 if x.dtype.kind == "i" else np.uint32(0)
    return Count(jnp.asarray(high.astype(np.uint32)), jnp.asarray(x.astype(np.uint32)))


def words(count: Count) -> tuple[jax.Array, jax.Array]:
    """Returns the high and the low word, which `Count(high, low)` joins again."""
    return count._high, count._low


def zeros(shape: tuple[int, ...] = ()) -> Count:
    """Returns counts of zero."""
    return Count(jnp.zeros(shape, jnp.uint32), jnp.zeros(shape, jnp.uint32))


def times(count: Count, factor: int) -> Count:
    """Multiplies by a host integer below 2**32, in 16-bit digits so that nothing overflows."""
    result = Count(count._high * np.uint32(factor), jnp.zeros_like(count._low))
    for i, digit in enumerate((count._low & 0xFFFF, count._low >> 16)):
        for j, factor_digit in enumerate((factor & 0xFFFF, factor >> 16)):
            if factor_digit:
                part = digit * np.uint32(factor_digit)
                zero = jnp.zeros_like(digit)
                shifted = Count(zero, part), Count(part >> 16, part << 16), Count(part, zero)
                result = result + shifted[i + j]  # by 0, 16 or 32 bits
    return result


def total(count: Count, axis: int | None = None) -> Count:
    """Sums along an axis of at most 2**16 counts."""
    add_up = functools.partial(jnp.sum, axis=axis, dtype=jnp.uint32)
    middle = add_up(count._low >> 16)
    return Count(add_up(count._high) + (middle >> 16), middle << 16) + add_up(count._low & 0xFFFF)


def saturating_add(counter: jax.Array, amount: jax.Array | None) -> jax.Array:
    """Adds to a uint32 fault counter, which sticks at its maximum and never wraps to zero."""
    if amount is None:
        return counter
    result = counter + jnp.asarray(amount).astype(jnp.uint32)
    return jnp.where(result < counter, np.uint32(_WORD - 1), result)
