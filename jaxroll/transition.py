"""One step of experience."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxroll import _step_ids
from jaxroll._core import checks, display, trees
from jaxroll._core.codecs import ABSENT
from jaxroll._core.trees import PyTree

__all__ = ["Transition"]

# In the `info` of a dataset's steps: true where `next_obs` is only a placeholder.
PLACEHOLDER = "next_obs_unknown"
# The descriptions of faults that several states count. `check` prints each after its total.
MISMATCH = (
    "steps had an info['final_observation'] unlike their observation, so next_obs is wrong. A "
    "wrapper that changes observations must change that entry too."
)
BAD_ACTIONS = "actions were outside their Discrete space."
BAD_REWARDS = "or more rewards were NaN or inf."
STRAYS = (
    "steps followed neither of their neighbours, as when a batch of environments is given as "
    "time. Give init the number of environments, as num_envs."
)


class Transition(display.Fields):
    """One step, or a batch of them: every leaf has the same leading axes, usually `[T, N]`.

    `steps[t]` and `steps[:, n]` index those axes of every leaf. An index past the end is an
    `IndexError`, unless it is traced. A Transition is not iterable.

    Attributes:
        obs: What the policy saw.
        action: What it did.
        reward: What it got. May have trailing axes, for agents or objectives.
        terminated: Bool. The task ended, so nothing is bootstrapped. Wins over `truncated`.
        truncated: Bool. The episode was cut short, so `next_obs` is still bootstrapped.
        next_obs: The true successor of `obs`, never the first observation of the next episode.
        extras: Anything else that the policy returned.
        info: Anything else that the environment returned.
        step_id: Stamped by the collector, so that states can tell which steps are neighbours. It
            rises by one at each step of an environment, jumps at a reset by hand, and is 1 in
            padding. Its top bit is off in the first episodes of a staggered start. Leave it None,
            or 0, in steps of your own.

    Examples:
        >>> from jaxroll import Transition
        >>> bool(Transition(0.0, 1, 1.0, terminated=False, truncated=True, next_obs=1.0).done)
        True
        >>> import numpy as np
        >>> time = np.arange(100)
        >>> Transition(time, time % 2, time / 10, time == 99, time < 0, time + 1)[-1]
        Transition(obs=99, action=1, reward=9.9, terminated=True, truncated=False, next_obs=100;
            34 B)
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    terminated: jax.Array
    truncated: jax.Array
    next_obs: PyTree
    extras: PyTree = None
    info: PyTree = None
    step_id: Any = struct.field(default=None, kw_only=True, metadata={ABSENT: _step_ids.UNKNOWN})

    @property
    def done(self) -> jax.Array:
        """Whether the episode ended at this step, for either reason."""
        return jnp.logical_or(self.terminated, self.truncated)

    def __getitem__(self, index: Any) -> Self:
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(np.asarray(x) if isinstance(x, list | range) else x for x in parts)
        rank = _check_index(self, parts)

        def of_leaf(x: Any) -> Any:
            # So that `...` stands for the leading axes alone.
            own = (slice(None),) * (np.ndim(x) - rank)
            is_traced = any(isinstance(part, jax.core.Tracer) for part in parts)
            return (jnp.asarray(x) if is_traced else x)[*parts, *own]

        return jax.tree.map(of_leaf, self)

    # Otherwise Python would iterate through `__getitem__`, and unpack steps as a tuple.
    __iter__ = None


def _check_index(steps: Transition, parts: tuple[Any, ...]) -> int:
    """Raises where NumPy would, since JAX clips an index. Returns the number of leading axes."""
    if any(isinstance(x, str) for x in parts):
        raise TypeError(f"A Transition is indexed by step. Read a field as steps.{parts[0]}.")
    # A sample of only some `fields` may lack the flags. No leaf has fewer axes than they have.
    shape = min(map(np.shape, jax.tree.leaves(steps)), key=len, default=())
    if not shape:
        raise IndexError("This Transition is one step, or has a leaf with no axis to index.")
    checks.leading("steps", steps, shape)

    def on_host(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        values = display.read(x)
        return np.zeros(x.shape, x.dtype) if values is None else values

    try:
        np.broadcast_to(False, shape)[tuple(map(on_host, parts))]
    except IndexError as error:
        raise IndexError(f"The steps have leading axes {shape}: {error}") from None
    return len(shape)


def batch_shape(name: str, steps: Transition, ranks: tuple[int, ...]) -> tuple[int, ...]:
    """Checks that `steps` is a consistent batch of one of these ranks, and returns its axes."""
    checks.instance(name, steps, Transition)
    shape = jnp.shape(steps.terminated)
    if len(shape) not in ranks:
        raise ValueError(
            f"{name}.terminated: expected {' or '.join(map(str, ranks))} axes (time first, then "
            f"environment), got shape {shape}."
        )
    checks.flags(f"{name}.terminated", steps.terminated, shape)
    checks.flags(f"{name}.truncated", steps.truncated, shape)
    checks.leading(name, without_ids(steps), shape)
    return shape


def example_spec(example: Transition) -> Transition:
    """Checks that `example` is one step of one environment, and describes the leaves to store."""
    checks.instance("example", example, Transition, "collector.example makes one.")
    spec = checks.spec(without_ids(example))
    for name in ("terminated", "truncated"):
        flag = getattr(spec, name)
        if not isinstance(flag, jax.ShapeDtypeStruct) or flag.shape:
            raise ValueError(
                f"example.{name}: expected a bool scalar, got {flag}. The example is one step of "
                "one environment, with no time or environment axis."
            )
        if flag.dtype != jnp.bool_:
            raise ValueError(
                f"example.{name}: expected dtype bool, got {flag.dtype}. Convert the flags with "
                "astype(bool)."
            )
    return spec


def without_ids(tree: PyTree) -> PyTree:
    """Takes the `step_id` out of every Transition in a tree. Buffers do not store it."""

    def is_steps(node: Any) -> bool:
        return isinstance(node, Transition)

    def strip(node: Any) -> Any:
        return dataclasses.replace(node, step_id=None) if is_steps(node) else node

    return jax.tree.map(strip, tree, is_leaf=is_steps)


def ids_of(name: str, steps: PyTree, shape: tuple[int, ...]) -> jax.Array | None:
    """Checks the `step_id` of steps with these leading axes, and returns it as uint32, or None."""
    ids = steps.step_id if isinstance(steps, Transition) else None
    if ids is None:
        return None
    if getattr(ids, "dtype", None) not in (jnp.uint16, jnp.uint32) or ids.shape != shape:
        raise ValueError(
            f"{name}.step_id must be as the collector stamped it, with shape {shape} like the "
            f"flags, got {checks.describe(jnp.asarray(ids))}. Rearrange it as you do those, or set "
            "it to None."
        )
    return jnp.asarray(ids).astype(jnp.uint32)


def cut(steps: Transition, where: Any) -> Transition:
    """Truncates the steps `where` the episode does not go on, unless it terminated."""
    return dataclasses.replace(steps, truncated=steps.truncated | (where & ~steps.terminated))


def open_ids(ids: jax.Array | None, going_on: jax.Array) -> jax.Array:
    """Keeps the ids where the episode is `going_on`, and so may need a cut later, and else 0."""
    none = jnp.zeros_like(going_on, jnp.uint32)
    return none if ids is None else jnp.where(going_on, ids, none)


def nan_if_bad(reward: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Returns `[T, N]` zeros, with NaN where a reward `[T, N, ...]` is NaN or inf.

    A CPU sums such floats far sooner than it counts bools. `mask`, which has leading axes of the
    rewards, leaves some out.
    """
    marks = jax.lax.stop_gradient(reward) * 0
    marks = marks if mask is None else jnp.where(trees.align(mask, marks.ndim), marks, 0)
    return marks.sum(tuple(range(2, marks.ndim)))


def has_bad_reward(reward: PyTree, mask: jax.Array | None) -> jax.Array | None:
    """Tells which environments have a NaN or inf reward. Returns None if no leaf is a float."""
    floats = (x for x in jax.tree.leaves(reward) if jax.dtypes.issubdtype(x.dtype, jnp.floating))
    found = [jnp.isnan(nan_if_bad(x, mask).sum(0)) for x in floats]
    return functools.reduce(operator.or_, found) if found else None
