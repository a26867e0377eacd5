"""What a drawn start expands into: a step, an n-step transition or a sequence."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxroll._core import checks
from jaxroll._core.jit import jit
from jaxroll._core.trees import AxisName, PyTree, align, keep, wide_float
from jaxroll.replay import _index
from jaxroll.replay._draw import Starts, draw
from jaxroll.replay._fields import Fields, choose, named_children
from jaxroll.replay._read import Sample, read, readable
from jaxroll.replay._state import Replay, check_buffer
from jaxroll.transition import Transition

_FLAGS = ("terminated", "truncated")


@jit("batch_size", "fields", "replace", "axis_name")
def sample(
    buf: Replay,
    key: jax.Array,
    batch_size: int,
    *,
    beta: ArrayLike = 1.0,
    fields: Fields = None,
    replace: bool = True,
    axis_name: AxisName = None,
) -> Sample:
    """Draws `[B]` steps, uniformly or by priority. From an empty buffer none is `valid`.

    Args:
        buf: The buffer.
        key: A PRNG key.
        batch_size: `B`.
        beta: A step drawn with probability `p` has weight `p ** -beta`, divided by the largest
            weight in the batch.
        fields: A name or several names of the top-level fields to read. A dict comes back
            without the others, and a `Transition` with None in them.
        replace: If false, no step is drawn twice, and draws beyond `buf.size` are not `valid`.
            Needs a buffer without priorities.
        axis_name: Under `shard_map`, the mesh axis that the environments are split over. Shards
            then draw different numbers from one key, and weights are scaled over all shards.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from jaxroll import replay
        >>> buf = replay.extend(replay.init(0, capacity=8), jnp.arange(3))
        >>> sorted(replay.sample(buf, jax.random.key(0), 3, replace=False).data.tolist())
        [0, 1, 2]
    """
    starts = draw(buf, key, batch_size, beta=beta, axis_name=axis_name, replace=replace)
    valid = readable(buf, starts.age, starts.env, starts.found)
    data = read(buf, starts.age, starts.env, fields)
    if buf._frames is not None or not replace:  # or else only an empty buffer, of zeros, is invalid
        data = keep(valid, data)
    return _result(buf, starts, data, valid, valid)


@jit("batch_size", "n", "fields", "axis_name")
def sample_n_step(
    buf: Replay,
    key: jax.Array,
    batch_size: int,
    *,
    n: int,
    gamma: ArrayLike,
    beta: ArrayLike = 1.0,
    fields: Fields = None,
    axis_name: AxisName = None,
) -> Sample:
    """Draws `[B]` Transitions that each span `k <= n` steps.

    A window may start at any stored step, and stops early at the end of an episode or at the
    newest step. The target is `data.reward + discount * V(data.next_obs)`, where

        reward = r[0] + gamma * r[1] + ... + gamma ** (k - 1) * r[k - 1]    (float32 or wider)
        discount = 0 if the last step terminated, else gamma ** k

    `next_obs`, `terminated` and `truncated` are the last step's, and the other fields the first's.
    See `sample` for the other arguments.

    Example:
        >>> import jax
        >>> from jaxroll import Transition, replay
        >>> step = Transition(0.0, 0, 1.0, terminated=False, truncated=True, next_obs=1.0)
        >>> buf = replay.add(replay.init(step, capacity=8), step)
        >>> batch = replay.sample_n_step(buf, jax.random.key(0), 1, n=3, gamma=0.5)
        >>> batch.data.reward.tolist(), batch.discount.tolist()
        ([1.0], [0.5])
    """
    starts = draw(buf, key, batch_size, beta=beta, axis_name=axis_name)
    example = buf._example()
    checks.instance(
        "The buffer's example", example, Transition, "N-step sampling needs its fields."
    )
    ages, envs, stored = _window(starts, min(checks.size("n", n), buf._length))
    window = read(buf, ages, envs, ("reward", *_FLAGS))
    inside = stored & _before_any(window.done)
    span = jnp.sum(inside, axis=0, dtype=jnp.int32)
    last_age = starts.age - jnp.maximum(span - 1, 0)

    dtype = wide_float(gamma, *jax.tree.leaves(window.reward))
    exponents = jnp.arange(len(ages), dtype=dtype)[:, None]
    gamma = checks.scalar("gamma", gamma, dtype)

    def discounted(reward: jax.Array) -> jax.Array:
        terms = align(gamma**exponents, reward.ndim) * keep(inside, reward).astype(dtype)
        return jnp.sum(terms, axis=0)

    terminated = jnp.any(inside & window.terminated, axis=0)
    names = named_children(example) or {}
    first = tuple(name for name in names if name not in ("reward", "next_obs", *_FLAGS))
    data = dataclasses.replace(
        read(buf, starts.age, starts.env, first),
        reward=jax.tree.map(discounted, window.reward),
        terminated=terminated,
        truncated=jnp.any(inside & window.truncated, axis=0),
        next_obs=read(buf, last_age, starts.env, "next_obs").next_obs,
    )
    valid = readable(buf, last_age, starts.env, readable(buf, starts.age, starts.env, starts.found))
    data = choose(data if buf._frames is None else keep(valid, data), fields)
    discount = jnp.where(valid & ~terminated, gamma ** span.astype(dtype), 0)
    return dataclasses.replace(_result(buf, starts, data, valid, valid), discount=discount)


@jit("batch_size", "length", "fields", "axis_name")
def sample_sequences(
    buf: Replay,
    key: jax.Array,
    batch_size: int,
    *,
    length: int,
    beta: ArrayLike = 1.0,
    fields: Fields = None,
    axis_name: AxisName = None,
) -> Sample:
    """Draws `[length, B]` consecutive steps, each sequence from one environment.

    Uniform draws take only full windows, so none is `valid` until `length` time steps are stored.
    Prioritized draws start at any step, by its priority, and are not `valid` past the newest one.
    Sequences run on across episode ends; `same_episode` marks the first episode of each. See
    `sample` for the other arguments.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from jaxroll import replay
        >>> buf = replay.extend(replay.init(0, capacity=3), jnp.arange(5))
        >>> replay.sample_sequences(buf, jax.random.key(0), 1, length=3).data.tolist()
        [[2], [3], [4]]
    """
    check_buffer(buf)
    if checks.size("length", length) > buf._length:
        raise ValueError(
            f"length={length} is more than the {buf._length} steps that the buffer holds of each "
            "environment. Raise its capacity."
        )
    starts = draw(buf, key, batch_size, beta=beta, axis_name=axis_name, window=length)
    ages, envs, stored = _window(starts, length)
    valid = readable(buf, ages, envs, stored)
    result = _result(buf, starts, keep(valid, read(buf, ages, envs, fields)), valid, valid[0])
    if not isinstance(buf._example(), Transition):
        return result
    same_episode = valid & _before_any(read(buf, ages, envs, _FLAGS).done)
    return dataclasses.replace(result, same_episode=same_episode)


def _window(starts: Starts, length: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `[length, B]` ages and environments from each start on, and which steps exist."""
    ages = starts.age[None] - jnp.arange(length, dtype=jnp.int32)[:, None]
    envs = jnp.broadcast_to(starts.env, ages.shape)
    return jnp.maximum(ages, 1), envs, starts.found[None] & (ages >= 1)


def _before_any(done: jax.Array) -> jax.Array:
    """True along the first axis up to and including the first `done`."""
    position = jax.lax.broadcasted_iota(jnp.int32, done.shape, 0)
    return position <= jnp.min(jnp.where(done, position, len(done)), axis=0, keepdims=True)


def _result(
    buf: Replay, starts: Starts, data: PyTree, valid: jax.Array, weighted: jax.Array
) -> Sample:
    index = _index.encode(buf, starts.age, starts.env, starts.found)
    return Sample(data, valid, index, jnp.where(weighted, starts.weight, 0))
