"""A forest of sum trees over `[T, N]` priorities, one tree per environment.

A forest is one `[groups, N, 4]` array. Each group holds the children of one node, side by side in
memory. The groups of leaves come first, then those of each level above, and the last group holds
the children of the root. Parents are always recomputed from their children, so rounding errors
never build up.

On a CPU the levels are walked in a loop: if they are unrolled, XLA recomputes the path so far for
each use of it. On a GPU they are unrolled, since each pass of a loop costs two more kernels.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import loops, platforms, ring, trees
from jaxroll._core.kernels import MAX_SIZE, one_kernel

SHIFT = 2
_ARITY = 1 << SHIFT
_LOW_BITS = _ARITY - 1  # of a node's number: which child of its parent it is
# Summing a whole level beats a gather and a scatter up to this many groups for each update.
_DENSE_GROUPS = 16


def init(length: int, num_envs: int) -> jax.Array:
    return jnp.zeros((level_offsets(length)[-1] + 1, num_envs, _ARITY), jnp.float32)


def build(priority: jax.Array) -> jax.Array:
    """Returns the forest whose leaves are the `[T, N]` array."""
    levels = [_group(priority)]
    while len(levels[-1]) > 1:
        levels.append(_group(group_sum(levels[-1])))
    return jnp.concatenate(levels)


def leaves(forest: jax.Array, length: int) -> jax.Array:
    """Returns the `[length, N]` priorities: the inverse of `build`."""
    return forest[: -(-length // _ARITY)].swapaxes(1, 2).reshape(-1, forest.shape[1])[:length]


def read(forest: jax.Array, slot: jax.Array, env: jax.Array) -> jax.Array:
    return trees.take(forest, (slot >> SHIFT, env, slot & _LOW_BITS))


def write(
    forest: jax.Array, length: int, slot: jax.Array, priority: jax.Array, mask: jax.Array | None
) -> jax.Array:
    """Sets the `[N]` leaves of one slot, unless the scalar `mask` is false."""
    offsets = level_offsets(length)

    def replaced(group: jax.Array, node: jax.Array, value: jax.Array) -> jax.Array:
        chosen = jnp.arange(_ARITY, dtype=node.dtype) == node & _LOW_BITS
        return jnp.where((chosen if mask is None else chosen & mask)[None], value[:, None], group)

    def level(carry: tuple[jax.Array, ...], offset: jax.Array) -> tuple[Any, None]:
        forest, node, value = carry
        at = offset + (node >> SHIFT)
        old = jax.lax.dynamic_index_in_dim(forest, at, 0, keepdims=False)
        forest = ring.write(forest, replaced(old, node, value), at)
        # Summing what was written, not what was read, lets the write happen in place.
        new = jax.lax.dynamic_index_in_dim(forest, at, 0, keepdims=False)
        return (forest, node >> SHIFT, group_sum(new)), None

    @one_kernel
    def new_path(unroll: bool) -> tuple[jax.Array, jax.Array]:
        def climb(value: jax.Array, x: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            group = replaced(*x, value)
            return group_sum(group), group

        nodes = slot >> level_shifts(len(offsets))
        at = offsets + (nodes >> SHIFT)
        return at, loops.scan(climb, priority, (trees.take(forest, at), nodes), unroll=unroll)[1]

    def in_a_loop() -> jax.Array:
        return loops.scan(level, (forest, slot, priority), offsets)[0][0]

    # A path that is too large for one kernel is quicker to write level by level.
    is_small = len(offsets) * forest.shape[1] * _ARITY <= MAX_SIZE
    # To gather whole rows of a large forest, a TPU copies it all.
    return platforms.choose(
        cpu=(lambda: trees.put(forest, *new_path(unroll=False))) if is_small else in_a_loop,
        tpu=in_a_loop,
        default=lambda: trees.put(forest, *new_path(unroll=True)),
    )


def write_many(
    forest: jax.Array, length: int, slot: jax.Array, priority: jax.Array, mask: jax.Array
) -> jax.Array:
    """Sets the leaves of the `[K]` slots where `mask` is true to `[N]` or `[K, N]` values."""
    offsets = level_offsets(length)
    values = jnp.broadcast_to(priority, (len(slot), forest.shape[1]))

    def level(carry: tuple[jax.Array, ...], offset: jax.Array) -> tuple[Any, None]:
        forest, node, value = carry
        at = offset + (node >> SHIFT)
        place = forest.at[jnp.where(mask, at, len(forest)), :, node & _LOW_BITS]
        forest = place.set(value, mode="drop")
        return (forest, node >> SHIFT, group_sum(forest[at])), None

    return platforms.choose(
        cpu=lambda: loops.scan(level, (forest, slot, values), offsets)[0][0],
        default=lambda: _set_paths(forest, offsets, slot, slice(None), values, mask),
    )


def update(
    forest: jax.Array,
    length: int,
    slot: jax.Array,
    env: jax.Array,
    priority: jax.Array,
    mask: jax.Array,
) -> jax.Array:
    """Sets `[B]` leaves where `mask` is true. A leaf named twice takes the larger value.

    `slot` and `env` must be in bounds, also under the mask.
    """
    offsets = level_offsets(length)
    # The lowest `large` levels are summed along the paths only, and the rest whole.
    large = int(np.sum(np.diff(offsets) * forest.shape[1] > _DENSE_GROUPS * len(slot)))

    def level(forest: jax.Array, x: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        below, offset, shift = x
        node = slot >> shift
        total = group_sum(jnp.stack(children_of(forest, below + node, env), -1))
        parent = forest.at[offset + (node >> SHIFT), env, node & _LOW_BITS]
        return parent.set(total, mode="promise_in_bounds", wrap_negative_indices=False), None

    def in_a_loop() -> jax.Array:
        new = _set_paths(forest, offsets[:1], slot, env, priority, mask)
        levels = offsets[:large], offsets[1 : large + 1], level_shifts(large + 1)[1:]
        return loops.scan(level, new, levels)[0] if large else new

    new = platforms.choose(
        cpu=in_a_loop,
        default=lambda: _set_paths(forest, offsets[: large + 1], slot, env, priority, mask),
    )
    if large + 1 < len(offsets):
        start, stop = map(int, offsets[large : large + 2])
        new = jax.lax.dynamic_update_slice_in_dim(new, build(group_sum(new[start:stop])), stop, 0)
    return new


def _set_paths(
    forest: jax.Array,
    offsets: np.ndarray,
    slot: jax.Array,
    env: jax.Array | slice,
    value: jax.Array,
    mask: jax.Array,
) -> jax.Array:
    """Sets leaves where `mask` is true, and their ancestors in the levels at `offsets`.

    Paths may meet. So nodes are lowered to zero and then raised to their value, which needs no
    order among the writes: a GPU in deterministic mode would do plain ones one at a time.
    """
    nodes = slot[None] >> level_shifts(len(offsets))[:, None]
    groups = offsets[:, None] + (nodes >> SHIFT)
    child = nodes & _LOW_BITS
    written = jnp.where(mask[None], groups, len(forest))
    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    envs = env if isinstance(env, slice) else env[None]
    forest = forest.at[written, envs, child].min(0, **options)
    for i in range(len(offsets)):
        if i:
            value = group_sum(trees.take(forest, (groups[i - 1], env)))
        forest = forest.at[written[i], env, child[i]].max(value, **options)
    return forest


def children_of(forest: jax.Array, group: jax.Array, env: jax.Array) -> list[jax.Array]:
    """Reads a group child by child: XLA fuses gathers of scalars, but not one of whole groups."""
    return [trees.take(forest, (group, env, jnp.full_like(group, i))) for i in range(_ARITY)]


@functools.cache
def level_offsets(length: int) -> np.ndarray:
    """Returns the first group of each level, leaves first."""
    offsets = [0]
    while length > _ARITY:
        length = -(-length // _ARITY)
        offsets.append(offsets[-1] + length)
    return np.array(offsets, np.int32)


def level_shifts(levels: int) -> np.ndarray:
    """How far to shift a slot to get its node in each level."""
    return SHIFT * np.arange(levels, dtype=np.int32)


def group_sum(groups: jax.Array) -> jax.Array:
    return (groups[..., 0] + groups[..., 1]) + (groups[..., 2] + groups[..., 3])


def _group(nodes: jax.Array) -> jax.Array:
    padded = jnp.pad(nodes, ((0, -len(nodes) % _ARITY), (0, 0)))
    return padded.reshape(-1, _ARITY, nodes.shape[1]).swapaxes(1, 2)
