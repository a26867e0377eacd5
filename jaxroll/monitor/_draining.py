"""What a loop needs to drain a monitor, or a vmapped batch of them, before it overflows."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import count, jaxprs, trees
from jaxroll._core.count import Count
from jaxroll._core.jit import jit
from jaxroll.monitor import _rings
from jaxroll.monitor._monitor import Monitor

_MAX_BYTES = 128 * 2**20  # of the rows that `rows_for` asks for, over all runs and shards


def runs_shape(mon: Monitor) -> tuple[int, ...]:
    """Returns the axes that `vmap` has put before a monitor's own."""
    return mon._time_steps.shape


def num_finished(mon: Monitor) -> int | None:
    """Counts all finished episodes on the host. None if other processes hold some of them."""
    _, low = count.words(mon._episodes)
    return int(np.asarray(mon._episodes).sum()) if low.is_fully_addressable else None


def advance(time: Count, steps: int) -> Count:
    """Adds to a monitor's time, with a mark from which a trace tells how many steps it is given."""
    high, low = count.words(time + steps)
    return Count(high, jaxprs.mark(low, steps))


def time_steps(mon: Monitor) -> Count:
    """Returns how many steps each of its environments has taken."""
    return mon._time_steps


def rows_for(mon: Monitor, steps: int) -> int:
    """Returns rows enough for twice so many time steps, even if each step ends an episode."""
    affordable = _MAX_BYTES * mon.capacity // trees.nbytes(mon._recent.rows)
    return max(mon.capacity, min(2 * steps * _envs_per_shard(mon), affordable))


@jit("rows")
def with_rows(mon: Monitor, *, rows: int) -> Monitor:
    """Gives it room for so many undrained episodes. Only `whole` shows more than its capacity."""
    resize = trees.vmap(lambda rings: _rings.resized(rings, rows), len(runs_shape(mon)))
    return mon.replace(_recent=resize(mon._recent))


def whole(mon: Monitor) -> Monitor:
    """Returns it with all its rows as its capacity."""
    return mon.replace(_recent=mon._recent.whole)


def with_capacity(mon: Monitor, capacity: int) -> Monitor:
    """Undoes `whole` and `with_rows`."""
    rings = with_rows(mon, rows=capacity)._recent
    return mon.replace(_recent=rings._replace(cursor=rings.cursor.replace(num_slots=capacity)))


def numbered(mon: Monitor, is_on: bool) -> Monitor:
    """Gives each run's monitor its number, for `has_moved`, or takes that away."""
    zero = mon._run * 0  # zeros_like can drop a sharding
    return mon.replace(_run=zero + _numbers(mon) if is_on else zero)


def has_moved(mon: Monitor) -> jax.Array:
    """Tells whether any run has another's monitor now."""
    if not runs_shape(mon):
        return jnp.bool_(False)
    return jnp.any((mon._run != _numbers(mon)) & (mon._run != 0))  # A new monitor has 0.


def _numbers(mon: Monitor) -> np.ndarray:
    return np.arange(math.prod(runs_shape(mon)), dtype=np.int32).reshape(runs_shape(mon)) + 1


def _envs_per_shard(mon: Monitor) -> int:
    return mon._length.shape[-1] // mon._episodes.shape[-1]


def backlog(mon: Monitor) -> jax.Array:
    """Returns the number of episodes that wait to be drained, in the fullest run and shard."""
    return whole(mon)._drainable.max()


def can_wait(mon: Monitor, before: jax.Array, after: jax.Array) -> jax.Array:
    """Tells whether draining can wait for another update, given the `backlog` around the last."""
    rows = whole(mon).capacity
    reserve = jnp.maximum(2 * (after - before), max(rows // 2, _envs_per_shard(mon)))
    return (after == 0) | (after + reserve <= rows)


def has_overflowed(mon: Monitor) -> jax.Array:
    """Tells whether newer episodes have overwritten any that were not drained."""
    return jnp.any(mon._overflow.to_float() > 0)


def forget_overflow(mon: Monitor) -> Monitor:
    """Keeps the next drain from counting the overflow so far as lost."""
    kept = mon._drainable.astype(jnp.uint32)
    return mon.replace(_undrained=Count(kept * 0, kept))  # zeros_like can drop a sharding


def with_running(mon: Monitor, other: Monitor) -> Monitor:
    """Returns `mon` with the episodes that are in progress in `other`."""
    info = None
    if mon._info is not None and other._info is not None:
        info = mon._info.replace(values=other._info.values)
    return mon.replace(
        _return=other._return, _length=other._length, _last_id=other._last_id, _info=info
    )


def taken(mon: Monitor) -> jax.Array:
    """Counts the episodes that drains have taken, modulo 2**32."""
    return count.words(mon._episodes)[1] - count.words(mon._undrained)[1]
