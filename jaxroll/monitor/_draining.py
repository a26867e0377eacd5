"""What a loop needs to drain a monitor, or a vmapped batch of them, before it overflows."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import count
from jaxroll.monitor._monitor import Monitor


def runs_shape(mon: Monitor) -> tuple[int, ...]:
    """Returns the axes that `vmap` has put before a monitor's own."""
    return mon._time_steps.shape


def num_finished(mon: Monitor) -> int | None:
    """Counts all finished episodes on the host. None if other processes hold some of them."""
    _, low = count.words(mon._episodes)
    return int(np.asarray(mon._episodes).sum()) if low.is_fully_addressable else None


def backlog(mon: Monitor) -> jax.Array:
    """Returns the number of episodes that wait to be drained, in the fullest run and shard."""
    return mon._drainable.max()


def can_wait(mon: Monitor, before: jax.Array, after: jax.Array) -> jax.Array:
    """Tells whether draining can wait for another update, given the `backlog` around the last."""
    envs_per_shard = mon._length.shape[-1] // mon._episodes.shape[-1]
    reserve = jnp.maximum(2 * (after - before), max(mon.capacity // 2, envs_per_shard))
    return (after == 0) | (after + reserve <= mon.capacity)


def has_overflowed(mon: Monitor) -> jax.Array:
    """Tells whether newer episodes have overwritten any that were not drained."""
    return jnp.any(mon._overflow.to_float() > 0)


def forget_overflow(mon: Monitor) -> Monitor:
    """Keeps the next drain from counting the overflow so far as lost."""
    kept = mon._drainable.astype(jnp.uint32)
    return mon.replace(_undrained=count.Count(kept * 0, kept))  # zeros_like can drop a sharding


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
