"""What a monitor makes of steps whose ids do not follow each other."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxroll import _step_ids
from jaxroll._core import trees
from jaxroll._math import recurrence

# A new collector's ids are random, and may land near the old ones. So a near jump counts only if
# a neighbouring environment makes the same one. A lone environment needs a narrower window.
_NEAR, _NEAR_ALONE = 2**16, 2**10


class Jumps(NamedTuple):
    """Where `[T, N]` steps do not follow the ones before them."""

    first: jax.Array  # `[N]` the first step does not continue the running episode
    skipped: jax.Array  # `[N]` steps are missing before it
    after: jax.Array  # `[T, N]` the next step does not continue this one's episode
    misplaced: jax.Array  # `[T, N]` steps have come twice, or some among these are missing
    last_id: jax.Array  # `[N]` to remember


def find(last_id: jax.Array, ids: jax.Array, mask: jax.Array | None, shards: int) -> Jumps:
    """Compares ids with those before them. Any step may follow one that `mask` leaves out."""
    seen = ids if mask is None else trees.keep(mask | (ids == _step_ids.PADDING), ids)
    first = _step_ids.jumps(last_id, ids[0])
    distance = _step_ids.distance(last_id, seen[0]).reshape(shards, -1)
    window = max(_NEAR if distance.shape[1] > 1 else _NEAR_ALONE, len(ids))
    neighbour = (jnp.arange(distance.shape[1]) + 1) % distance.shape[1]  # `roll` takes a kernel
    is_near = (jnp.abs(distance) <= window) & (distance == distance[:, neighbour])
    distance = jnp.where(is_near, distance, 0).ravel()

    # Within a call, only a jump of at most its length counts as near, which chance hardly gives.
    within = _step_ids.distance(seen, recurrence.shift(seen))
    misplaced = (within != 0) & (jnp.abs(within) <= len(ids))
    return Jumps(
        first=first,
        skipped=distance > 0,
        after=_step_ids.jumps(seen, recurrence.shift(ids)),
        misplaced=misplaced | (distance < 0)[None],
        last_id=_step_ids.last(last_id, seen),
    )
