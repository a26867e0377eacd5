"""Reading stored steps."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxroll._core import ring
from jaxroll._core.jit import jit
from jaxroll._core.trees import PyTree, keep
from jaxroll.replay import _frames, _index
from jaxroll.replay._fields import Fields, choose
from jaxroll.replay._state import Replay, check_buffer


class Sample(struct.PyTreeNode):
    """Steps read from a buffer.

    Attributes:
        data: Like the example, with leading axes `[B]`, or `[L, B]` for sequences.
        valid: Whether each entry of `data` is a stored step. The others are zero.
        index: `[B]` int32 names of the (first) steps, for `get` and `update_priorities`.
        weight: `[B]` importance weights: at most 1, always 1 without priorities, and 0 where the
            (first) step is not valid.
        discount: `[B]`, from `sample_n_step`: what to multiply the value of `next_obs` by.
        same_episode: `[L, B]`, from `sample_sequences` of Transitions: true for valid steps up
            to and including the first that ends an episode.
    """

    data: PyTree
    valid: jax.Array
    index: jax.Array
    weight: jax.Array
    discount: jax.Array | None = None
    same_episode: jax.Array | None = None


@jit("fields")
def get(buf: Replay, index: ArrayLike, *, fields: Fields = None) -> Sample:
    """Reads steps by index. Those overwritten since, or not yet added, are not `valid`.

    Args:
        buf: The buffer.
        index: Integers of any shape. Step `t` of environment `e` has index `t * num_envs + e`,
            counting from the first add; indices start again from 0 after at least 2**30 steps.
        fields: As for `sample`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxroll import replay
        >>> buf = replay.extend(replay.init(0, capacity=2), jnp.array([10, 11, 12]))
        >>> found = replay.get(buf, jnp.array([0, 2]))
        >>> found.data.tolist(), found.valid.tolist()
        ([0, 12], [False, True])
    """
    check_buffer(buf)
    age, env, stored, _ = _index.decode(buf, index)
    return _steps(buf, age, env, stored, fields)


@jit("fields")
def contents(buf: Replay, *, fields: Fields = None) -> Sample:
    """Reads the whole buffer, oldest first, as `[T, num_envs]`, or `[T]` if that is None.

    Until the buffer is full, the last rows are not `valid`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxroll import replay
        >>> held = replay.contents(replay.extend(replay.init(0, capacity=3), jnp.array([7, 8])))
        >>> held.data[held.valid].tolist()
        [7, 8]
    """
    check_buffer(buf)
    shape = (buf._length, *buf._step_axes)
    age = buf._used - jax.lax.broadcasted_iota(jnp.int32, shape, 0)
    env = jax.lax.broadcasted_iota(jnp.int32, shape, 1) if buf._batched else jnp.zeros_like(age)
    return _steps(buf, jnp.maximum(age, 1), env, age > 0, fields)


def read(buf: Replay, age: jax.Array, env: jax.Array, fields: Fields) -> PyTree:
    """Gathers these fields of the steps at `age` and `env`, which have the same shape."""
    layout, time = buf._layout, _index.row(buf, age)
    numbered = layout.structure.unflatten(range(len(layout.leaves)))
    steps = layout.unpack(
        buf._blocks,
        age.shape,
        only=jax.tree.leaves(choose(numbered, fields)),
        read=lambda block: ring.gather(block, time, env),
    )
    if buf._frames is not None:
        steps = dataclasses.replace(
            steps,
            obs=_frames.read(buf._frames, age, env, successor=False),
            next_obs=_frames.read(buf._frames, age, env, successor=True),
        )
    return choose(steps, fields)


def readable(buf: Replay, age: jax.Array, env: jax.Array, stored: jax.Array) -> jax.Array:
    """Narrows `stored` to the steps that a compact buffer has not lost."""
    return stored if buf._frames is None else stored & _frames.intact(buf._frames, age, env)


def _steps(
    buf: Replay, age: jax.Array, env: jax.Array, stored: jax.Array, fields: Fields
) -> Sample:
    valid = readable(buf, age, env, stored)
    data = keep(valid, read(buf, age, env, fields))
    return Sample(data, valid, _index.encode(buf, age, env, stored), valid.astype(jnp.float32))
