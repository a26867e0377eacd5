"""A forest of sum trees over `[T, N]` priorities, one tree per environment.

A forest is a tuple of levels, leaves first. A level is `[groups, N, 4]`: each group holds the
children of one node of the next level, side by side in memory, and the last level has one group.
Parents are always recomputed from their children, so rounding errors never build up.
"""

import jax
import jax.numpy as jnp

from jaxroll._core import ring

Forest = tuple[jax.Array, ...]

_SHIFT = 2
_WAYS = 1 << _SHIFT
# A float32 uniform has 23 random bits. Spending 8 of them keeps probabilities right to 2**-15.
_LEVELS_PER_UNIFORM = 4
# Recomputing a whole level is cheaper than a gather and a scatter up to this many nodes an update.
_DENSE_NODES = 8


def init(length: int, num_envs: int) -> Forest:
    """Returns a forest of zeros."""
    return build(jnp.zeros((length, num_envs), jnp.float32))


def build(priority: jax.Array) -> Forest:
    """Returns the forest whose leaves are the `[T, N]` array."""
    levels = [_group(priority)]
    while len(levels[-1]) > 1:
        levels.append(_group(_sum(levels[-1])))
    return tuple(levels)


def leaves(forest: Forest, length: int) -> jax.Array:
    """Returns the `[length, N]` priorities: the inverse of `build`."""
    return forest[0].swapaxes(1, 2).reshape(-1, forest[0].shape[1])[:length]


def write(forest: Forest, time: jax.Array, priority: jax.Array, mask: jax.Array | None) -> Forest:
    """Sets the `[N]` leaves of one time step, unless the scalar `mask` is false."""
    levels = []
    for level in forest:
        chosen = jnp.arange(_WAYS, dtype=time.dtype) == time & (_WAYS - 1)
        chosen = chosen if mask is None else chosen & mask
        time = time >> _SHIFT
        old = jax.lax.dynamic_index_in_dim(level, time, 0, keepdims=False)
        levels.append(ring.write(level, jnp.where(chosen[None], priority[:, None], old), time))
        # Reading the new level, not the old one, lets the write happen in place.
        priority = _sum(jax.lax.dynamic_index_in_dim(levels[-1], time, 0, keepdims=False))
    return tuple(levels)


def write_many(forest: Forest, time: jax.Array, priority: jax.Array, mask: jax.Array) -> Forest:
    """Sets the leaves of the `[K]` time steps where `mask` is true to the same `[N]` values."""
    levels = []
    values = jnp.broadcast_to(priority, (len(time), len(priority)))
    for level in forest:
        group = jnp.where(mask, time >> _SHIFT, len(level))
        levels.append(level.at[group, :, time & (_WAYS - 1)].set(values, mode="drop"))
        time = time >> _SHIFT
        values = _sum(levels[-1][time])
    return tuple(levels)


def update(
    forest: Forest, time: jax.Array, env: jax.Array, priority: jax.Array, mask: jax.Array
) -> Forest:
    """Sets `[B]` leaves where `mask` is true. A leaf named twice takes the larger value.

    `time` and `env` must be in bounds, also under the mask.
    """
    at = (jnp.where(mask, time >> _SHIFT, len(forest[0])), env, time & (_WAYS - 1))
    cleared = forest[0].at[at].set(0.0, mode="drop", wrap_negative_indices=False)
    levels = [cleared.at[at].max(priority, mode="drop", wrap_negative_indices=False)]
    for level in forest[1:]:
        time = time >> _SHIFT
        if level.size <= _DENSE_NODES * len(time):
            levels.append(_group(_sum(levels[-1])))
        else:
            node = level.at[time >> _SHIFT, env, time & (_WAYS - 1)]
            total = _sum(ring.gather(levels[-1], time, env))
            levels.append(node.set(total, mode="promise_in_bounds", wrap_negative_indices=False))
    return tuple(levels)


def draw(
    forest: Forest, key: jax.Array, batch_size: int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Draws leaves in proportion to their priority, never one of priority zero.

    Returns:
        The `[B]` times, environments and priorities, and the sum of all priorities. If that is
        zero, the draws are all `(0, 0)`.
    """
    over_envs = build(_sum(forest[-1]).T)
    depth = len(over_envs) + len(forest)
    uniforms = jax.random.uniform(key, (-(-depth // _LEVELS_PER_UNIFORM), batch_size), jnp.float32)
    node = env = jnp.zeros(batch_size, jnp.int32)
    for i, level in enumerate(over_envs[::-1] + forest[::-1]):
        if i == len(over_envs):
            node, env = env, node
        children = ring.gather(level, node, env)
        if i % _LEVELS_PER_UNIFORM == 0:
            target = uniforms[i // _LEVELS_PER_UNIFORM] * _sum(children)
        child, target = _choose(children, target)
        node = (node << _SHIFT) + child
    priority = jnp.take_along_axis(children, child[:, None], 1, mode="promise_in_bounds")[:, 0]
    return node, env, priority, _sum(over_envs[-1])[0, 0]


def _choose(children: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Finds the child that `target` falls in, and how far into it."""
    a, b, c, d = (children[:, i] for i in range(_WAYS))
    # Rounding can leave the target past the last child with any weight, so look before going right.
    far = (target >= a + b) & (c + d > 0)
    target = jnp.where(far, target - (a + b), target)
    left, right = jnp.where(far, c, a), jnp.where(far, d, b)
    odd = (target >= left) & (right > 0)
    return 2 * far.astype(jnp.int32) + odd.astype(jnp.int32), jnp.where(odd, target - left, target)


def _sum(groups: jax.Array) -> jax.Array:
    return (groups[..., 0] + groups[..., 1]) + (groups[..., 2] + groups[..., 3])


def _group(nodes: jax.Array) -> jax.Array:
    padded = jnp.pad(nodes, ((0, -len(nodes) % _WAYS), (0, 0)))
    return padded.reshape(-1, _WAYS, nodes.shape[1]).swapaxes(1, 2)
