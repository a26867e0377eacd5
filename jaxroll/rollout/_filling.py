"""Making a rollout, and filling it with steps."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxroll import _step_ids, transition
from jaxroll._core import casts, checks, count, ring, trees
from jaxroll._core.jit import jit, scoped
from jaxroll.rollout._state import Rollout, any_agent, checked_shape, new_rollout, per_agent_flags
from jaxroll.transition import Transition


@scoped
def init(
    example: Transition,
    *,
    num_steps: int,
    num_envs: int | None = None,
    num_agents: int | None = None,
) -> Rollout:
    """Returns an empty rollout, to be filled by `add` or `extend`.

    Args:
        example: One step of one environment, which fixes shapes and dtypes.
        num_steps: How many time steps fit.
        num_envs: The number of environments, or None for no environment axis.
        num_agents: Keeps a mask for each agent. Rewards must have that trailing axis.
    """
    shape: tuple[int, ...] = (checks.size("num_steps", num_steps),)
    if num_envs is not None:
        shape += (checks.size("num_envs", num_envs),)
    spec = transition.example_spec(example)
    agents = () if num_agents is None else (checks.size("num_agents", num_agents),)
    checks.leading("with num_agents, example.reward", example.reward, agents)
    return trees.made(_empty, spec, shape, agents)


def _empty(spec: Transition, shape: tuple[int, ...], agents: tuple[int, ...]) -> Rollout:
    return new_rollout(trees.zeros(spec, shape), jnp.zeros(shape + agents, bool), 0)


@scoped
def from_steps(steps: Transition, *, mask: jax.Array | None = None) -> Rollout:
    """Returns a full rollout of `[T, N, ...]` or `[T, ...]` steps.

    Args:
        steps: Usually from `collector.collect`.
        mask: `[T, N]`, false for steps to leave out. The step before a gap is bootstrapped.
            For rewards `[T, N, A]`, it may be `[T, N, A]`, to leave out single agents.
    """
    steps = casts.storable("steps", steps, lambda: checks.spec(steps, name="steps"))
    buf = _from_steps(steps, mask)
    if mask is not None or _step_ids.is_padded(steps.step_id):
        return buf

    def original(given: Any, stored: jax.Array) -> jax.Array:
        """Keeps a traced extra itself, so that `finish` can tell if it is the `value`."""
        is_same = isinstance(given, jax.core.Tracer) and jax.typeof(given) == jax.typeof(stored)
        return given if is_same else stored

    extras = jax.tree.map(original, steps.extras, buf._steps.extras)
    return buf.replace(_steps=buf._steps.replace(extras=extras))


@jit()
def _from_steps(steps: Transition, mask: jax.Array | None) -> Rollout:
    shape = transition.batch_shape("steps", steps, (1, 2))
    ids = transition.ids_of("steps", steps, shape)
    has_gaps = mask is not None or _step_ids.is_padded(steps.step_id)
    if mask is None:
        mask = jnp.ones_like(steps.terminated)
    else:
        mask = per_agent_flags("mask", mask, shape, getattr(steps.reward, "shape", shape))
    steps, mask = _apply_ids(trees.strong(transition.without_ids(steps)), ids, mask)
    if has_gaps:
        steps = trees.keep(any_agent(mask, len(shape)), steps)
    return _count_bad_rewards(new_rollout(steps, mask, shape[0]), steps, mask)


@jit(stores=(Rollout, lambda buf: buf._steps))
def add(buf: Rollout, step: Transition, *, mask: jax.Array | None = None) -> Rollout:
    """Adds one time step `[N, ...]`. If the rollout is full, it is dropped and counted.

    Args:
        buf: A rollout that is not finished.
        step: Shaped like the example, with the environment axis in front.
        mask: `[N]`, false for environments whose step is left out. The row is used up anyway.
            A rollout with `num_agents` also takes `[N, A]`.
    """
    shape = _unfinished_shape(buf)
    step, ids = _checked(buf, "step", step, shape[1:])
    rows = jax.tree.map(lambda x: x[None], (step, ids, _new_mask(buf, mask, shape[1:])))
    buf, steps, real = _admit(buf, *rows)
    step, real = jax.tree.map(lambda x: x[0], (steps, real))
    step = trees.keep(any_agent(real, len(shape) - 1), step)
    steps, mask = ring.write((buf._steps, buf._mask), (step, real), buf._size, buf._size < shape[0])
    return _advance(buf, steps, mask, 1)


@jit(stores=(Rollout, lambda buf: buf._steps))
def extend(buf: Rollout, steps: Transition, *, mask: jax.Array | None = None) -> Rollout:
    """Adds `K` time steps `[K, N, ...]`, as `K` calls of `add` would.

    Args:
        buf: A rollout that is not finished.
        steps: Those that do not fit are dropped and counted.
        mask: `[K, N]`, or `[K, N, A]` for a rollout with `num_agents`. See `add`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxroll import Transition, rollout
        >>> buf = rollout.init(Transition(0.0, 0.0, 0.0, False, False, 0.0), num_steps=3)
        >>> x, no = jnp.array([1.0, 2.0]), jnp.zeros(2, bool)
        >>> rollout.extend(buf, Transition(x, x, x, no, no, x)).steps.reward.tolist()
        [1.0, 2.0, 0.0]
    """
    shape = _unfinished_shape(buf)
    length = transition.batch_shape("steps", steps, (len(shape),))[0]
    axes = (length, *shape[1:])
    steps, ids = _checked(buf, "steps", steps, axes)
    if length > shape[0]:
        raise ValueError(f"{length} time steps never fit in a rollout with num_steps={shape[0]}.")
    if not length:
        return buf
    buf, steps, real = _admit(buf, steps, ids, _new_mask(buf, mask, axes))
    rows = buf._size + jnp.arange(length, dtype=jnp.int32)
    steps = trees.keep(any_agent(real, len(shape)), steps)
    steps, mask = trees.put((buf._steps, buf._mask), rows, (steps, real))
    return _advance(buf, steps, mask, length)


@jit()
def reset(buf: Rollout) -> Rollout:
    """Returns the rollout empty and unfinished. Counted faults stay."""
    checked_shape(buf)
    names = ("_steps", "_mask", "_size", "_last_id")
    zeros = {name: jax.tree.map(jnp.zeros_like, getattr(buf, name)) for name in names}
    return buf.replace(**zeros, _estimates=None)


def _unfinished_shape(buf: Rollout) -> tuple[int, ...]:
    shape = checked_shape(buf)
    if buf._estimates is not None:
        raise ValueError("This rollout is finished: call rollout.reset before adding to it.")
    return shape


def _checked(buf: Rollout, name: str, steps: Transition, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """Checks new steps with these leading axes. Returns them as they are stored, and their ids."""
    ids = transition.ids_of(name, steps, axes)
    example = checks.spec(buf._steps, skip=buf._steps.terminated.ndim)
    return checks.conform(name, transition.without_ids(steps), example, axes), ids


def _new_mask(buf: Rollout, mask: jax.Array | None, axes: tuple[int, ...]) -> jax.Array:
    """Returns the mask to store for new steps with these leading axes."""
    agents = buf._mask.shape[buf._steps.terminated.ndim :]
    if mask is None:
        return jnp.ones(axes + agents, bool)
    if jnp.ndim(mask) > len(axes) and not agents:
        raise ValueError(
            f"mask: expected shape {axes}, got {jnp.shape(mask)}. For a mask per agent, give "
            "rollout.init num_agents."
        )
    mask = per_agent_flags("mask", mask, axes, axes + agents)
    return jnp.broadcast_to(trees.align(mask, len(axes + agents)), axes + agents)


def _apply_ids(
    steps: Transition, ids: jax.Array | None, mask: jax.Array
) -> tuple[Transition, jax.Array]:
    """Returns the steps truncated before each jump of their ids, and the mask without padding."""
    if ids is None:
        return steps, mask
    real = trees.align(ids != _step_ids.PADDING, mask.ndim)
    return transition.cut(steps, _step_ids.jumps_after(ids)), mask & real


def _admit(
    buf: Rollout, steps: Transition, ids: jax.Array | None, mask: jax.Array
) -> tuple[Rollout, Transition, jax.Array]:
    """`_apply_ids`, which also truncates the newest stored step unless the new ones follow it."""
    steps, mask = _apply_ids(steps, ids, mask)
    if ids is not None:
        jumped = _step_ids.jumps(buf._last_id, ids[0]) & (buf._size < buf.capacity)
        newest = jnp.maximum(buf._size - 1, 0)
        truncated = ring.write(buf._steps.truncated, jumped, newest, jumped)
        buf = buf.replace(_steps=buf._steps.replace(truncated=truncated))
    going_on = any_agent(mask, steps.truncated.ndim) & ~steps.done
    buf = buf.replace(_last_id=transition.open_ids(ids, going_on)[-1])
    return _count_bad_rewards(buf, steps, mask), steps, mask


def _count_bad_rewards(buf: Rollout, steps: Transition, mask: jax.Array) -> Rollout:
    reward = steps.reward
    if not buf._batched:
        reward, mask = jax.tree.map(lambda x: x[:, None], (reward, mask))
    found = transition.has_bad_reward(reward, mask)
    if found is None:
        return buf
    found = found.reshape(buf._bad_rewards.shape)
    return buf.replace(_bad_rewards=count.saturating_add(buf._bad_rewards, found))


def _advance(buf: Rollout, steps: Transition, mask: jax.Array, length: int) -> Rollout:
    """Takes the arrays to which `length` rows were written, and counts those that did not fit."""
    size = jnp.minimum(buf._size + length, buf.capacity)
    dropped = count.saturating_add(buf._dropped, buf._size + length - size)
    return buf.replace(_steps=steps, _mask=mask, _size=size, _dropped=dropped)
