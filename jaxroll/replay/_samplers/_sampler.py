"""The choice of the steps that a sample starts at. `_expand` expands them."""

import dataclasses
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import checks, shards
from jaxroll._core.ring import Cursor
from jaxroll._core.state import State, field
from jaxroll._core.trees import AxisName
from jaxroll._math import bits
from jaxroll._math.shuffle import permute

_MAX_PERIOD = 2**16  # so that the product of two remainders fits in 32 bits


class Request(NamedTuple):
    """What a caller asks of a sampler. The arguments of `replay.sample` explain most of it."""

    batch_size: int
    beta: chex.Numeric
    axis_name: AxisName
    window: int = 1  # how many steps each start is expanded into
    replace: bool = True
    stratified: bool = False
    # For priorities: the ages of each environment's youngest and oldest start, if not all are.
    ages: tuple[jax.Array, jax.Array] | None = None

    def checked(self, key: chex.PRNGKey) -> tuple[jax.Array, "Request"]:
        """Checks a caller's arguments, and returns them with this shard's key."""
        size = checks.size("batch_size", self.batch_size)
        beta = checks.scalar("beta", self.beta, jnp.float32)
        checks.key(key)
        checks.instance("stratified", self.stratified, bool)
        if self.stratified and not self.replace:
            raise ValueError("Give stratified=True or replace=False, and not both.")
        axis = shards.resolve(self.axis_name)
        return shards.own_key(key, axis), self._replace(batch_size=size, beta=beta, axis_name=axis)


class Starts(NamedTuple):
    """Steps that were drawn or given. `age` and `env` are in bounds even where not `found`."""

    age: jax.Array
    env: jax.Array
    found: jax.Array
    weight: jax.Array | None = None  # None where all are 1
    probability: jax.Array | None = None  # likewise


@dataclasses.dataclass(frozen=True)
class Windows:
    """Which steps are starts: every `period`-th since the first add, once `length` are stored."""

    length: int = 1
    period: int = 1

    @classmethod
    def of(cls, sequence_length: int | None, period: int, num_slots: int) -> Self | None:
        """Checks these arguments of `replay.init`."""
        period = checks.size("period", period)
        if sequence_length is None:
            if period > 1:
                raise ValueError("period only applies with sequence_length.")
            return None
        length = checks.size("sequence_length", sequence_length)
        if period > _MAX_PERIOD:
            raise ValueError(f"period must be at most 2**16, got {period}.")
        needed = length + period - 1
        if needed > num_slots:
            raise ValueError(
                f"sequence_length={length} and period={period} need {needed} steps of each "
                f"environment to always have a start, but the buffer holds {num_slots}. Raise its "
                "capacity."
            )
        return cls(length, period)

    def youngest(self, cursor: Cursor) -> jax.Array | int:
        """The age of the newest start."""
        if self.period == 1:
            return self.length
        period = np.uint32(self.period)
        laps = cursor.laps % period * np.uint32(cursor.num_slots % self.period) % period
        return self.length + (laps.astype(jnp.int32) + cursor.head - self.length) % self.period

    def count(self, cursor: Cursor) -> jax.Array:
        """How many starts each environment has."""
        steps = jnp.maximum(cursor.size - (self.youngest(cursor) - self.period), 0)
        return jax.lax.div(steps, np.int32(self.period))

    def age(self, cursor: Cursor, number: jax.Array) -> jax.Array:
        """The age of a start by its number, newest first."""
        return number * self.period + self.youngest(cursor)

    def is_start(self, cursor: Cursor, age: jax.Array) -> jax.Array:
        full = (age >= self.length) & (age <= cursor.size)
        return full & ((age - self.youngest(cursor)) % self.period == 0)


class Sampler(State):
    """Draws uniformly among the starts of full windows. Other distributions subclass it."""

    windows: Windows | None = field(static=True, default=None, kw_only=True)

    def add(self, cursor: Cursor, slot: jax.Array, mask: jax.Array | None, values: Any) -> Self:
        """Notes new steps in a slot, unless the scalar `mask` is false.

        `cursor` has moved past them. `values` are their `[N]` priorities, or None.
        """
        return self

    def extend(self, cursor: Cursor, slots: jax.Array, mask: jax.Array, values: Any) -> Self:
        """`add`, for `[K]` slots, masks and rows of values."""
        return self

    def draw(self, cursor: Cursor, num_envs: int, key: chex.PRNGKey, request: Request) -> Starts:
        """Draws a batch of starts."""
        if request.replace:
            return self._numbered(cursor, num_envs, request, lambda n: uniform(key, n, request))
        return self.shuffled(cursor, num_envs, key, request, jnp.int32(0))

    def shuffled(
        self, cursor: Cursor, num_envs: int, key: chex.PRNGKey, request: Request, batch: jax.Array
    ) -> Starts:
        """Returns the batch of this number, of all starts in the order that `key` chooses."""
        size = request.batch_size
        capacity = cursor.num_slots * num_envs
        position = jnp.clip(batch, 0, -(-capacity // size)) * size + jnp.arange(size, dtype="int32")

        def choose(choices: jax.Array) -> tuple[jax.Array, jax.Array]:
            found = (batch >= 0) & (position < choices)
            inside = jnp.where(found, position, 0)
            return permute(key, inside, jnp.maximum(choices, 1), at_most=capacity), found

        return self._numbered(cursor, num_envs, request, choose)

    def _numbered(self, cursor: Cursor, num_envs: int, request: Request, choose: Any) -> Starts:
        """The starts whose numbers are `choose(how many there are)`."""
        windows = self.windows or Windows(request.window)
        choices = windows.count(cursor) * num_envs
        number, found = choose(choices)
        row = jax.lax.div(number, np.int32(num_envs))
        age = windows.age(cursor, row)
        return Starts(age, number - row * num_envs, found, probability=one_in(choices, found))

    def fault_counts(self) -> dict[str, jax.Array]:
        """What the buffer reports in its `faults`."""
        return {}

    def large_arrays(self) -> list[jax.Array]:
        """The arrays that grow with the capacity, and must never be copied."""
        return []

    def _settings(self) -> dict[str, Any]:
        if self.windows is None:
            return {}
        return {"sequence_length": self.windows.length, "period": self.windows.period}


def uniform(key: chex.PRNGKey, choices: jax.Array, request: Request) -> tuple[jax.Array, jax.Array]:
    """Draws a batch of numbers below `choices`, and tells whether there were any to draw."""
    size = request.batch_size
    stratum, key = strata(key, request)
    number = bits.below(jax.random.bits(key, (2, size), jnp.uint32), choices)
    if stratum is not None:
        # This is (stratum * choices + number) // size. The product overflows, but its difference
        # from a close multiple of `size` does not.
        whole, rest = jnp.divmod(choices, size)
        close = (stratum.astype(jnp.float32) * (rest.astype(jnp.float32) / size)).astype(jnp.int32)
        number = stratum * whole + close + (stratum * rest - close * size + number) // size
    return number, jnp.broadcast_to(choices > 0, number.shape)


def strata(key: chex.PRNGKey, request: Request) -> tuple[jax.Array | None, jax.Array]:
    """Returns the stratum of each draw, in a random order, if there are strata, and a new key."""
    if not request.stratified:
        return None, jnp.asarray(key)
    order, rest = jax.random.split(key)
    return permute(order, jnp.arange(request.batch_size, dtype="int32"), request.batch_size), rest


def one_in(choices: jax.Array, found: jax.Array) -> jax.Array:
    """The probability of one of so many equal choices, or 0 where none was found."""
    return jnp.where(found, 1 / jnp.maximum(choices, 1).astype(jnp.float32), 0)
