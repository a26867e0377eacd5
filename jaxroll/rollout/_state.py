"""The rollout's state, and filling it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxroll import _step_ids, transition
from jaxroll._core import casts, checks, count, ring, state, trees
from jaxroll._core.jit import jit
from jaxroll._core.trees import PyTree
from jaxroll.transition import Transition

_POOL_HINT = (
    " If it is a batch of environments, and not of seeds, draw minibatches with pool_envs=True."
)


class Rollout(state.State):
    """Up to `T` steps of `N` environments and, after `finish` or `with_targets`, their targets."""

    _steps: Transition = state.field(env_axis=1)
    _mask: jax.Array = state.field(env_axis=1)
    _estimates: dict[str, PyTree] | None = state.field(env_axis=1)
    _size: jax.Array
    _dropped: jax.Array
    _last_id: jax.Array = state.newer(_step_ids.UNKNOWN, env_axis=0)
    _bad_rewards: jax.Array = state.newer(0, env_axis=0)
    _batched: bool = state.field(static=True)

    @property
    def size(self) -> jax.Array:
        """How many time steps have been added."""
        return self._size

    @property
    def capacity(self) -> int:
        """How many time steps fit."""
        return self._mask.shape[self._size.ndim]

    @property
    def steps(self) -> Transition:
        """`[T, N, ...]` the steps, zero where `mask` is false for all agents."""
        return self._steps

    @property
    def mask(self) -> jax.Array:
        """`[T, N]`, or `[T, N, A]` per agent: whether a step was added there and not masked."""
        return self._mask

    @property
    def value(self) -> PyTree:
        """`[T, N, ...]` the values given to `finish` or `with_targets`."""
        return self._finished()["value"]

    @property
    def advantage(self) -> PyTree:
        """`[T, N, ...]` the generalized advantage estimates, or those given to `with_targets`."""
        return self._finished()["advantage"]

    @property
    def target(self) -> PyTree:
        """`[T, N, ...]` `value + advantage`, or the targets given to `with_targets`."""
        return self._finished()["target"]

    def _finished(self) -> dict[str, PyTree]:
        if self._estimates is None:
            raise ValueError(
                "This rollout has no advantages yet: call rollout.finish or rollout.with_targets "
                "first."
            )
        return self._estimates

    def _run_axes(self) -> int:
        return self._size.ndim

    def _end_episodes(self) -> "Rollout":
        real = any_agent(self._mask, self._steps.truncated.ndim)
        newest = trees.align(jnp.arange(1, len(real) + 1) == self._size, real.ndim) & real
        cut = self._steps.replace(truncated=self._steps.truncated | newest)
        return self.replace(_steps=cut) if self._estimates is None else self

    def _settings(self) -> dict[str, Any]:
        shape = self._steps.terminated.shape
        return {
            "num_steps": self.capacity,
            "num_envs": shape[-1] if self._batched else None,
            "finished": self._estimates is not None,
            **({"num_agents": self._mask.shape[-1]} if self._mask.ndim > len(shape) else {}),
        }

    def _stored(self) -> dict[str, PyTree]:
        names = ("size", "dropped", "last_id", "bad_rewards")
        counters = {name: getattr(self, f"_{name}") for name in names}
        return {"steps": self._steps, "mask": self._mask, **counters, **(self._estimates or {})}

    def faults(self) -> dict[str, Any]:
        """See `State.faults`."""
        dropped = "adds came when it was full, and were dropped. Call rollout.reset."
        return {dropped: self._dropped, transition.BAD_REWARDS: self._bad_rewards}

    def _fill(self) -> tuple[Any, int]:
        return self._size, self.capacity

    def _contents(self) -> dict[str, PyTree]:
        return {**vars(self._steps), "mask": self._mask, **(self._estimates or {})}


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
    steps = trees.zeros(transition.example_spec(example), shape)
    agents = () if num_agents is None else (checks.size("num_agents", num_agents),)
    checks.leading("with num_agents, example.reward", example.reward, agents)
    mask = jnp.zeros(shape + agents, bool)
    return _new(steps, mask, 0)


def _new(steps: Transition, mask: jax.Array, size: int, estimates: Any = None) -> Rollout:
    last_id, bad_rewards = (jnp.zeros_like(steps.terminated[0], jnp.uint32) for _ in range(2))
    counters = jnp.int32(size), jnp.uint32(0), last_id, bad_rewards
    return Rollout(steps, mask, estimates, *counters, steps.terminated.ndim > 1)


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
        reward_shape = getattr(steps.reward, "shape", shape)
        mask = per_agent_flags("mask", mask, shape, reward_shape[len(shape) :][:1])
    steps, mask = _marked(trees.strong(transition.without_ids(steps)), ids, mask)
    if has_gaps:
        steps = trees.keep(any_agent(mask, len(shape)), steps)
    return _count_bad_rewards(_new(steps, mask, shape[0]), steps, mask)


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
    example = checks.spec(buf._steps, skip=len(shape))
    ids = transition.ids_of("step", step, shape[1:])
    step = checks.conform("step", transition.without_ids(step), example, shape[1:])
    rows = jax.tree.map(lambda x: x[None], (step, ids, _new_mask(buf, mask, shape[1:])))
    buf, steps, real = _admit(buf, *rows)
    step, real = jax.tree.map(lambda x: x[0], (steps, real))
    row = trees.keep(any_agent(real, len(shape) - 1), step), real
    steps, written = ring.write((buf._steps, buf._mask), row, buf._size, buf._size < shape[0])
    return _advance(buf.replace(_steps=steps, _mask=written), 1)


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
    capacity, length = shape[0], transition.batch_shape("steps", steps, (len(shape),))[0]
    axes = (length, *shape[1:])
    ids = transition.ids_of("steps", steps, axes)
    example = checks.spec(buf._steps, skip=len(shape))
    steps = checks.conform("steps", transition.without_ids(steps), example, axes)
    if length > capacity:
        raise ValueError(f"{length} time steps never fit in a rollout with num_steps={capacity}.")
    if not length:
        return buf
    buf, steps, real = _admit(buf, steps, ids, _new_mask(buf, mask, axes))
    rows = buf._size + jnp.arange(length, dtype=jnp.int32)
    new = trees.keep(any_agent(real, len(shape)), steps), real
    steps, written = trees.put((buf._steps, buf._mask), rows, new)
    return _advance(buf.replace(_steps=steps, _mask=written), length)


@jit()
def reset(buf: Rollout) -> Rollout:
    """Returns the rollout empty and unfinished. Counted faults stay."""
    checked_shape(buf)
    names = ("_steps", "_mask", "_size", "_last_id")
    zeros = {name: jax.tree.map(jnp.zeros_like, getattr(buf, name)) for name in names}
    return buf.replace(**zeros, _estimates=None)


def checked_shape(buf: Rollout) -> tuple[int, ...]:
    """Checks that `buf` is one rollout, and returns its leading axes."""
    checks.instance("buf", buf, Rollout, "rollout.from_steps makes one of collected steps.")
    state.check_single("buf", buf, "" if buf._batched else _POOL_HINT)
    return buf._steps.terminated.shape


@jit()
def pooled(bufs: Rollout) -> Rollout:
    """Joins rollouts that were filled under `vmap`, one per environment, into one `[T, N]`."""
    checks.instance("buf", bufs, Rollout)
    if bufs._batched:
        raise ValueError(
            "pool_envs=True is for rollouts with num_envs=None, but this one has an environment "
            "axis. Leave it out, and use a batch of seeds under jax.vmap."
        )
    if bufs._size.ndim != 1:
        raise ValueError(
            "pool_envs=True needs a batch of rollouts with one axis, of environments, got shape "
            f"{bufs._size.shape}. Call it outside their jax.vmap, and inside any over seeds."
        )
    per_step = bufs._steps, bufs._mask, bufs._estimates
    steps, mask, estimates = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), per_step)
    return _new(steps, mask, len(mask), estimates)


def any_agent(flags: jax.Array, rank: int) -> jax.Array:
    """Reduces flags that may be per agent to their first `rank` axes."""
    return flags.any(tuple(range(rank, flags.ndim))) if flags.ndim > rank else flags


def per_agent_flags(
    name: str, flags: jax.Array, axes: tuple[int, ...], agents: tuple[int, ...]
) -> jax.Array:
    """Checks that `flags` has the shape `axes`, with or without the agents' axis after it."""
    return checks.flags(name, flags, axes + agents if jnp.ndim(flags) > len(axes) else axes)


def _unfinished_shape(buf: Rollout) -> tuple[int, ...]:
    shape = checked_shape(buf)
    if buf._estimates is not None:
        raise ValueError("This rollout is finished: call rollout.reset before adding to it.")
    return shape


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
    mask = per_agent_flags("mask", mask, axes, agents)
    return jnp.broadcast_to(trees.align(mask, len(axes + agents)), axes + agents)


def _marked(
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
    """`_marked`, which also truncates the newest stored step unless the new ones follow it."""
    steps, mask = _marked(steps, ids, mask)
    if ids is not None:
        jumped = _step_ids.jumps(buf._last_id, ids[0]) & (buf._size < buf.capacity)
        newest = jnp.maximum(buf._size - 1, 0)
        truncated = ring.write(buf._steps.truncated, jumped, newest, jumped)
        buf = buf.replace(_steps=buf._steps.replace(truncated=truncated))
    going_on = any_agent(mask, steps.truncated.ndim) & ~steps.done
    buf = buf.replace(_last_id=transition.open_ids(ids, going_on)[-1])
    return _count_bad_rewards(buf, steps, mask), steps, mask


def _count_bad_rewards(buf: Rollout, steps: Transition, mask: jax.Array) -> Rollout:
    reward, mask = jax.tree.map(lambda x: x if buf._batched else x[:, None], (steps.reward, mask))
    found = transition.has_bad_reward(reward, mask)
    found = found if found is None else found.reshape(buf._bad_rewards.shape)
    return buf.replace(_bad_rewards=count.saturating_add(buf._bad_rewards, found))


def _advance(buf: Rollout, length: int) -> Rollout:
    """Moves past new rows, and counts those that did not fit."""
    size = jnp.minimum(buf._size + length, buf.capacity)
    dropped = count.saturating_add(buf._dropped, buf._size + length - size)
    return buf.replace(_size=size, _dropped=dropped)
