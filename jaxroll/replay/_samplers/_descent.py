"""Drawing leaves of a forest of sum trees, by walking down from the roots."""

from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import loops, platforms, ring, trees
from jaxroll._math import bits
from jaxroll.replay._samplers import _sum_tree
from jaxroll.replay._samplers._sum_tree import SHIFT, children_of, group_sum, level_shifts

_Children = list[jax.Array]  # the priorities of a node's four children
_Interval = tuple[jax.Array, jax.Array]  # from and to which share of a node's priority


def draw(
    forest: jax.Array,
    length: int,
    key: chex.PRNGKey,
    batch_size: int,
    size: jax.Array,
    stratum: jax.Array | None = None,
    slots: tuple[jax.Array, jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Draws leaves in proportion to their priority, and never one of priority zero.

    With `stratum`, a permutation of the batch, each draw is from that part of `batch_size` parts of
    equal priority. With `slots`, each tree's `[N]` first slot and number of slots, which may wrap
    around, all other leaves count as zero.

    Returns:
        The `[B]` slots, environments and priorities, and the sum of all priorities. If that is
        zero, the slots are uniform below `size`, which is one number or one for each tree.
    """
    num_envs = forest.shape[1]
    seeds = jax.random.bits(key, (2, 3), jnp.uint32)
    allowed = None if slots is None else _SlotRange.of(forest, length, *slots)
    roots = group_sum(forest[-1]) if allowed is None else allowed.sums[-1, 0]
    total = jnp.sum(roots)
    env = jnp.zeros(batch_size, jnp.int32)
    within = None
    if stratum is not None:
        low, high = (x.astype(jnp.float32) / batch_size for x in (stratum, stratum + 1))
        within = (low, high)
    if num_envs > 1:  # One more tree, over the roots, chooses the environment.
        shares = jnp.where(total > 0, roots, size.astype(jnp.float32) if size.ndim else 1)
        env, within = _descend(_sum_tree.build(shares[:, None]), num_envs, env, seeds[0], within)
    words = jnp.stack([bits.words(seeds[1], stream, batch_size) for stream in (0, 1)])
    slot, _ = _descend(forest, length, env, seeds[1], within, allowed)
    weighted = total > 0
    slot = jnp.where(
        weighted, slot, bits.below(words, trees.take(size, env) if size.ndim else size)
    )
    priority = _sum_tree.read(forest, slot, env)
    # An update of these leaves then waits for all the reads above, and needs no copy of the forest.
    return slot + ring.zero_after((priority, total)), env, priority, total


class _SlotRange(NamedTuple):
    """A range of slots in each tree. Only the nodes above its two ends are partly inside it."""

    length: int  # of the trees
    first: jax.Array  # [N]
    size: jax.Array  # [N]
    ends: jax.Array  # [2, N]: its first slot, and the first after it
    sums: jax.Array  # [levels + 1, 2, N]: what is inside of the nodes above those, leaves first

    @classmethod
    def of(cls, forest: jax.Array, length: int, first: jax.Array, size: jax.Array) -> Self:
        first = first % length
        ends = jnp.stack([first, (first + size) % length])
        env = jnp.broadcast_to(jnp.arange(len(first), dtype=jnp.int32), ends.shape)
        is_inside = (ends - first[None]) % length < size[None]
        leaves = jnp.where(is_inside, _sum_tree.read(forest, ends, env), 0)
        slots = cls(length, first, size, ends, leaves)

        def level(below: jax.Array, x: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            offset, shift = x
            node = ends >> (shift + SHIFT)
            children = children_of(forest, offset + node, env)
            total = group_sum(jnp.stack(slots.inside(children, node, env, shift, below), -1))
            return total, total

        offsets = _sum_tree.level_offsets(length)
        above = loops.scan(level, leaves, (offsets, level_shifts(len(offsets))))[1]
        return slots._replace(sums=jnp.concatenate([leaves[None], above]))

    def inside(
        self, children: _Children, node: jax.Array, env: jax.Array, shift: Any, sums: jax.Array
    ) -> _Children:
        """Returns what is inside of a node's children, given the `[2, N]` `sums` of their level."""
        first, size = trees.take((self.first, self.size), env)
        values = []
        for i, value in enumerate(children):
            child = (node << SHIFT) + i
            value = jnp.where(((child << shift) - first) % self.length < size, value, 0)
            for end, part in zip(self.ends, sums, strict=True):
                is_above_end = child == trees.take(end, env) >> shift
                value = jnp.where(is_above_end, trees.take(part, env), value)
            values.append(value)
        return values


def _descend(
    forest: jax.Array,
    length: int,
    env: jax.Array,
    seed: jax.Array,
    within: _Interval | None,
    allowed: _SlotRange | None = None,
) -> tuple[jax.Array, _Interval | None]:
    """Walks from the root to a leaf, inside an interval of each node's priority if one is given."""

    @jax.jit  # traced once for both platforms
    def level(carry: tuple[jax.Array, Any], x: tuple[jax.Array, ...]) -> tuple[Any, None]:
        node, within = carry
        offset, uniform, *shift_and_sums = x
        children = children_of(forest, offset + node, env)
        if allowed is not None:
            children = allowed.inside(children, node, env, *shift_and_sums)
        if within is None:
            return ((node << SHIFT) + _choose(children, uniform), None), None
        child = _choose(children, within[0] + uniform * (within[1] - within[0]))
        return ((node << SHIFT) + child, _part_in_child(within, children, child)), None

    def unrolled(carry: Any) -> Any:
        for x in zip(*levels, strict=True):
            carry = jax.lax.optimization_barrier(level(carry, x)[0])
        return carry

    offsets = _sum_tree.level_offsets(length)[::-1]
    shifts = level_shifts(len(offsets))
    # Every level needs new numbers, since one float32 cannot choose among millions of leaves.
    words = jax.vmap(lambda shift: bits.words(seed, shift, len(env)))(shifts[::-1])
    levels: tuple[Any, ...] = (offsets, bits.uniform(words))
    if allowed is not None:
        levels += (shifts[::-1], allowed.sums[-2::-1])
    root = loops.vary_like((jnp.zeros_like(env), within), forest)
    return platforms.choose(root, cpu=lambda x: loops.scan(level, x, levels)[0], default=unrolled)


def _part_in_child(within: _Interval, children: _Children, child: jax.Array) -> _Interval:
    """The part of an interval of a node that lies in one child, as shares of that child."""
    a, b, c, d = children
    start = jax.lax.select_n(child, jnp.zeros_like(a), a, a + b, a + b + c)
    width = jax.lax.select_n(child, a, b, c, d)
    total = (a + b) + (c + d)
    low, high = (
        jnp.clip((x * total - start) / jnp.where(width > 0, width, 1), 0, 1) for x in within
    )
    # An interval that ends at 1 keeps that end, or rounding would cut off part of a small child.
    return low, jnp.where(within[1] < 1, high, 1)


def _choose(children: _Children, uniform: jax.Array) -> jax.Array:
    """Picks one of four children in proportion to their weights."""
    a, b, c, d = children
    target = uniform * ((a + b) + (c + d))
    # Rounding can leave the target past the last child with any weight, so look before going right.
    right_pair = (target >= a + b) & (c + d > 0)
    right = jnp.where(right_pair, (target >= a + b + c) & (d > 0), (target >= a) & (b > 0))
    return 2 * right_pair.astype(jnp.int32) + right.astype(jnp.int32)
