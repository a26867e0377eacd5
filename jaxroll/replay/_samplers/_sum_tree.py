"""A forest of sum trees over `[T, N]` priorities, one tree per environment.

A forest is one `[groups, N, 4]` array. Each group holds the children of one node, side by side in
memory. The groups of leaves come first, then those of each level above, and the last group holds
the children of the root. Parents are always recomputed from their children, so rounding errors
never build up.

A CPU walks the levels in loops: unrolled, it computes the path so far again for each use of it.
A GPU unrolls them, since a pass of a loop costs it two more kernels. The results agree.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import loops, platforms, ring, trees
from jaxroll._math import bits

_SHIFT = 2
_ARITY = 1 << _SHIFT
_LOW_BITS = _ARITY - 1  # of a node's number: which child of its parent it is
# Summing a whole level beats a gather and a scatter up to this many groups for each update.
_DENSE_GROUPS = 16

_Interval = tuple[jax.Array, jax.Array]  # from and to which share of a node's priority


def init(length: int, num_envs: int) -> jax.Array:
    """Returns a forest of zeros."""
    return jnp.zeros((_offsets(length)[-1] + 1, num_envs, _ARITY), jnp.float32)


def build(priority: jax.Array) -> jax.Array:
    """Returns the forest whose leaves are the `[T, N]` array."""
    levels = [_group(priority)]
    while len(levels[-1]) > 1:
        levels.append(_group(_sum(levels[-1])))
    return jnp.concatenate(levels)


def leaves(forest: jax.Array, length: int) -> jax.Array:
    """Returns the `[length, N]` priorities: the inverse of `build`."""
    return forest[: -(-length // _ARITY)].swapaxes(1, 2).reshape(-1, forest.shape[1])[:length]


def read(forest: jax.Array, slot: jax.Array, env: jax.Array) -> jax.Array:
    """Gathers leaves."""
    return trees.take(forest, (slot >> _SHIFT, env, slot & _LOW_BITS))


def write(
    forest: jax.Array, length: int, slot: jax.Array, priority: jax.Array, mask: jax.Array | None
) -> jax.Array:
    """Sets the `[N]` leaves of one slot, unless the scalar `mask` is false."""
    offsets = _offsets(length)

    def replaced(group: jax.Array, node: jax.Array, value: jax.Array) -> jax.Array:
        chosen = jnp.arange(_ARITY, dtype=node.dtype) == node & _LOW_BITS
        return jnp.where((chosen if mask is None else chosen & mask)[None], value[:, None], group)

    def level(carry: tuple[jax.Array, ...], offset: jax.Array) -> tuple[Any, None]:
        forest, node, value = carry
        at = offset + (node >> _SHIFT)
        old = jax.lax.dynamic_index_in_dim(forest, at, 0, keepdims=False)
        forest = ring.write(forest, replaced(old, node, value), at)
        # Summing what was written, not what was read, lets the write happen in place.
        new = jax.lax.dynamic_index_in_dim(forest, at, 0, keepdims=False)
        return (forest, node >> _SHIFT, _sum(new)), None

    def all_levels() -> jax.Array:
        nodes = slot >> _shifts(len(offsets))
        at, value, path = offsets + (nodes >> _SHIFT), priority, []
        for old, node in zip(trees.take(forest, at), nodes, strict=True):
            path.append(replaced(old, node, value))
            value = _sum(path[-1])
        return trees.put(forest, at, jnp.stack(path))

    def in_a_loop() -> jax.Array:
        return loops.scan(level, (forest, slot, priority), offsets)[0][0]

    # To gather whole rows of a large forest, a TPU copies it all.
    return platforms.choose(cpu=in_a_loop, tpu=in_a_loop, default=all_levels)


def write_many(
    forest: jax.Array, length: int, slot: jax.Array, priority: jax.Array, mask: jax.Array
) -> jax.Array:
    """Sets the leaves of the `[K]` slots where `mask` is true to `[N]` or `[K, N]` values."""
    offsets, values = _offsets(length), jnp.broadcast_to(priority, (len(slot), forest.shape[1]))

    def level(carry: tuple[jax.Array, ...], offset: jax.Array) -> tuple[Any, None]:
        forest, node, value = carry
        at = offset + (node >> _SHIFT)
        place = forest.at[jnp.where(mask, at, len(forest)), :, node & _LOW_BITS]
        forest = place.set(value, mode="drop")
        return (forest, node >> _SHIFT, _sum(forest[at])), None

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
    offsets = _offsets(length)
    # The lowest `large` levels are summed along the paths only, and the rest whole.
    large = int(np.sum(np.diff(offsets) * forest.shape[1] > _DENSE_GROUPS * len(slot)))

    def level(forest: jax.Array, x: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        below, offset, shift = x
        node = slot >> shift
        total = _sum(jnp.stack(_children(forest, below + node, env), -1))
        parent = forest.at[offset + (node >> _SHIFT), env, node & _LOW_BITS]
        return parent.set(total, mode="promise_in_bounds", wrap_negative_indices=False), None

    def in_a_loop() -> jax.Array:
        new = _set_paths(forest, offsets[:1], slot, env, priority, mask)
        levels = offsets[:large], offsets[1 : large + 1], _shifts(large + 1)[1:]
        return loops.scan(level, new, levels)[0] if large else new

    new = platforms.choose(
        cpu=in_a_loop,
        default=lambda: _set_paths(forest, offsets[: large + 1], slot, env, priority, mask),
    )
    if large + 1 < len(offsets):
        start, stop = map(int, offsets[large : large + 2])
        new = jax.lax.dynamic_update_slice_in_dim(new, build(_sum(new[start:stop])), stop, 0)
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
    nodes = slot[None] >> _shifts(len(offsets))[:, None]
    groups, child = offsets[:, None] + (nodes >> _SHIFT), nodes & _LOW_BITS
    written = jnp.where(mask[None], groups, len(forest))
    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    envs = env if isinstance(env, slice) else env[None]
    forest = forest.at[written, envs, child].min(0, **options)
    for i in range(len(offsets)):
        if i:
            value = _sum(trees.take(forest, (groups[i - 1], env)))
        forest = forest.at[written[i], env, child[i]].max(value, **options)
    return forest


def draw(
    forest: jax.Array,
    length: int,
    key: chex.PRNGKey,
    batch_size: int,
    size: jax.Array,
    stratum: jax.Array | None = None,
    span: tuple[jax.Array, jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Draws leaves in proportion to their priority, and never one of priority zero.

    With `stratum`, a permutation of the batch, each draw is from that part of `batch_size` parts of
    equal priority. With `span`, each tree's `[N]` first slot and number of slots, which may wrap
    around, all other leaves count as zero.

    Returns:
        The `[B]` slots, environments and priorities, and the sum of all priorities. If that is
        zero, the slots are uniform below `size`, which is one number or one for each tree.
    """
    num_envs = forest.shape[1]
    seeds = jax.random.bits(key, (2, 3), jnp.uint32)
    edges = None if span is None else _Edges.of(forest, length, *span)
    roots = _sum(forest[-1]) if edges is None else edges.sums[-1, 0]
    total = jnp.sum(roots)
    env, within = jnp.zeros(batch_size, jnp.int32), None
    if stratum is not None:
        low, high = (x.astype(jnp.float32) / batch_size for x in (stratum, stratum + 1))
        within = low, high
    if num_envs > 1:
        over_envs = build(
            jnp.where(total > 0, roots, size.astype(jnp.float32) if size.ndim else 1)[:, None]
        )
        env, within = _descend(over_envs, num_envs, env, seeds[0], within)
    words = jnp.stack([bits.words(seeds[1], stream, batch_size) for stream in (0, 1)])
    slot, _ = _descend(forest, length, env, seeds[1], within, edges)
    slot = jnp.where(
        total > 0, slot, bits.below(words, trees.take(size, env) if size.ndim else size)
    )
    priority = read(forest, slot, env)
    # An update of these leaves then waits for all the reads above, and needs no copy of the forest.
    return slot + ring.zero_after((priority, total)), env, priority, total


class _Edges(NamedTuple):
    """A span of slots in each tree. Only the nodes above its two ends are partly inside it."""

    first: jax.Array  # [N]
    size: jax.Array  # [N]
    ends: jax.Array  # [2, N]: its first slot, and the first after it
    sums: jax.Array  # [levels + 1, 2, N]: what is inside of the nodes above those, leaves first

    @classmethod
    def of(cls, forest: jax.Array, length: int, first: jax.Array, size: jax.Array) -> Self:
        first = first % length
        ends = jnp.stack([first, (first + size) % length])
        env = jnp.broadcast_to(jnp.arange(len(first), dtype=jnp.int32), ends.shape)
        leaves = jnp.where((ends - first[None]) % length < size[None], read(forest, ends, env), 0)
        edges = cls(first, size, ends, leaves)

        def level(below: jax.Array, x: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            offset, shift = x
            node = ends >> (shift + _SHIFT)
            children = _children(forest, offset + node, env)
            total = _sum(jnp.stack(edges.narrow(children, node, env, shift, below, length), -1))
            return total, total

        offsets = _offsets(length)
        above = loops.scan(level, leaves, (offsets, _shifts(len(offsets))))[1]
        return edges._replace(sums=jnp.concatenate([leaves[None], above]))

    def narrow(
        self,
        children: list[jax.Array],
        node: jax.Array,
        env: jax.Array,
        shift: jax.Array,
        sums: jax.Array,
        length: int,
    ) -> list[jax.Array]:
        """Returns what is inside of a node's children, given the `[2, N]` `sums` of their level."""
        first, size = trees.take((self.first, self.size), env)
        narrowed = []
        for i, value in enumerate(children):
            child = (node << _SHIFT) + i
            value = jnp.where(((child << shift) - first) % length < size, value, 0)
            for end, part in zip(self.ends, sums, strict=True):
                value = jnp.where(
                    child == trees.take(end, env) >> shift, trees.take(part, env), value
                )
            narrowed.append(value)
        return narrowed


def _descend(
    forest: jax.Array,
    length: int,
    env: jax.Array,
    seed: jax.Array,
    within: _Interval | None,
    edges: _Edges | None = None,
) -> tuple[jax.Array, _Interval | None]:
    """Walks from the root to a leaf, inside an interval of each node's priority if one is given."""

    @jax.jit  # traced once for both platforms
    def level(carry: tuple[jax.Array, Any], x: tuple[jax.Array, ...]) -> tuple[Any, None]:
        (node, within), (offset, uniform, *partial) = carry, x
        children = _children(forest, offset + node, env)
        if edges is not None:
            children = edges.narrow(children, node, env, partial[0], partial[1], length)
        if within is None:
            return ((node << _SHIFT) + _choose(children, uniform), None), None
        child = _choose(children, within[0] + uniform * (within[1] - within[0]))
        return ((node << _SHIFT) + child, _narrow(within, children, child)), None

    def unrolled(carry: Any) -> Any:
        for x in zip(*levels, strict=True):
            carry = jax.lax.optimization_barrier(level(carry, x)[0])
        return carry

    offsets = _offsets(length)
    # Every level needs new numbers, since one float32 cannot choose among millions of leaves.
    words = jax.vmap(lambda shift: bits.words(seed, shift, len(env)))(_shifts(len(offsets))[::-1])
    levels: tuple[Any, ...] = offsets[::-1], bits.uniform(words)
    if edges is not None:
        levels += _shifts(len(offsets))[::-1], edges.sums[-2::-1]
    return platforms.choose(
        loops.vary_like((jnp.zeros_like(env), within), forest),
        cpu=lambda carry: loops.scan(level, carry, levels)[0],
        default=unrolled,
    )


def _narrow(within: _Interval, children: Sequence[jax.Array], child: jax.Array) -> _Interval:
    """The part of an interval of a node that lies in one child, as shares of that child."""
    a, b, c, d = children
    start = jax.lax.select_n(child, jnp.zeros_like(a), a, a + b, a + b + c)
    width, total = jax.lax.select_n(child, a, b, c, d), (a + b) + (c + d)
    low, high = (
        jnp.clip((x * total - start) / jnp.where(width > 0, width, 1), 0, 1) for x in within
    )
    # Rounding must not pull in an edge that is the node's own, or a small child would lose a part.
    return low, jnp.where(within[1] < 1, high, 1)


def _children(forest: jax.Array, group: jax.Array, env: jax.Array) -> list[jax.Array]:
    """Gathers of single numbers join the kernel that uses them. One of whole groups does not."""
    return [trees.take(forest, (group, env, jnp.full_like(group, i))) for i in range(_ARITY)]


def _choose(children: Sequence[jax.Array], uniform: jax.Array) -> jax.Array:
    """Picks one of four children in proportion to their weights."""
    a, b, c, d = children
    target = uniform * ((a + b) + (c + d))
    # Rounding can leave the target past the last child with any weight, so look before going right.
    right_pair = (target >= a + b) & (c + d > 0)
    right = jnp.where(right_pair, (target >= a + b + c) & (d > 0), (target >= a) & (b > 0))
    return 2 * right_pair.astype(jnp.int32) + right.astype(jnp.int32)


@functools.cache
def _offsets(length: int) -> np.ndarray:
    """Returns the first group of each level, leaves first."""
    offsets = [0]
    while (length := -(-length // _ARITY)) > 1:
        offsets.append(offsets[-1] + length)
    return np.array(offsets, np.int32)


def _shifts(levels: int) -> np.ndarray:
    """How far to shift a slot to get its node in each level."""
    return _SHIFT * np.arange(levels, dtype=np.int32)


def _sum(groups: jax.Array) -> jax.Array:
    return (groups[..., 0] + groups[..., 1]) + (groups[..., 2] + groups[..., 3])


def _group(nodes: jax.Array) -> jax.Array:
    padded = jnp.pad(nodes, ((0, -len(nodes) % _ARITY), (0, 0)))
    return padded.reshape(-1, _ARITY, nodes.shape[1]).swapaxes(1, 2)
