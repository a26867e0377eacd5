"""Stacking the steps that a loop on the host takes, without the dummy steps among them."""

import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import trees
from jaxroll._core.trees import PyTree
from jaxroll.collector._host_policy import OutputLayout
from jaxroll.transition import Transition

_ALIGNMENT = 64  # JAX takes over a CPU array that is aligned to this, and copies any other
_LARGE = 2**14  # From this many bytes of observations a step, copies cost more than NumPy calls.

Spare = dict[Hashable, np.ndarray]


class HostStep(NamedTuple):
    """One step of all environments, `[N, ...]`, or a block of steps, `[T * N, ...]`."""

    obs: PyTree
    next_obs: PyTree
    output: np.ndarray  # the policy's, as bytes
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: PyTree
    layout: OutputLayout
    real: np.ndarray  # false where an environment was only reset, or stood still

    def transition(self) -> Transition:
        """Returns the step, or the stack of steps, in NumPy."""
        action, extras = self.layout.unpack(self.output)
        flags: tuple[Any, Any] = self.terminated, self.truncated
        return Transition(self.obs, action, self.reward, *flags, self.next_obs, extras, self.info)


class Stack:
    """Each environment's first `num_steps` real steps.

    Large observations are written into the result as they come. All else is gathered at the end.
    """

    def __init__(self, obs: PyTree, num_steps: int, num_envs: int, spare: Spare) -> None:
        self.rows: list[HostStep] = []
        self._num_steps = num_steps
        self._envs = np.arange(num_envs)
        self._time = np.zeros(num_envs, np.intp)  # each environment's real steps so far
        self._placed = None  # `(obs, next_obs)` of all steps, if they are large
        if is_large(obs):  # One extra time step absorbs dummy and surplus steps.
            self._placed = jax.tree.map_with_path(
                lambda path, x: empty((num_steps + 1, *x.shape), x.dtype, spare, path), (obs, obs)
            )

    def add(self, row: HostStep) -> None:
        """Appends a row. It may be a block if it is small, and has no surplus steps."""
        if self._placed is not None:
            time = np.where(row.real, np.minimum(self._time, self._num_steps), self._num_steps)
            for target, x in zip(*map(jax.tree.leaves, (self._placed, row[:2])), strict=True):
                target[time, self._envs] = x
            self._time += row.real
            if not (row.real & (time == self._num_steps)).any():  # no later collect needs the row
                row = row._replace(obs=None, next_obs=None)
        self.rows.append(row)

    def real(self) -> np.ndarray:
        """Tells which of the `[time, N]` steps so far are real."""
        return np.concatenate([row.real for row in self.rows]).reshape(-1, len(self._envs))

    def finish(self) -> tuple[Transition, list[HostStep]]:
        """Returns the `[T, N]` steps, and the rows that hold later ones."""
        rows = self.rows
        if rows[0].layout != rows[-1].layout:
            raise ValueError(
                "Steps left from the last collect have other extras than this policy returns. Keep "
                "the extras alike, or call collector.init again."
            )
        real = self.real()
        left = real & (real.cumsum(0) > self._num_steps)
        later = [rows[i]._replace(real=left[i]) for i in left.any(1).nonzero()[0]]
        times = np.argsort(~real, axis=0, kind="stable")[: self._num_steps]
        order = times * len(self._envs) + self._envs

        def gather(*column: np.ndarray) -> np.ndarray:
            return np.concatenate(column).take(order, axis=0)

        if self._placed is None:
            return jax.tree.map(gather, *rows).transition(), later
        obs = jax.tree.map(lambda x: x[:-1], self._placed)
        return HostStep(*obs, *jax.tree.map(gather, *(row[2:] for row in rows))).transition(), later


def is_large(obs: PyTree) -> bool:
    """Whether copying one step's observations costs more than the calls around it."""
    return trees.nbytes(obs) >= _LARGE


def empty(shape: tuple[int, ...], dtype: Any, spare: Spare, name: Hashable) -> np.ndarray:
    """`np.empty`, for an array that goes to JAX.

    When nothing uses the array any more, `spare` keeps its memory for the next one of that name.
    The first write to new memory costs several times as much as the copy itself.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT
    memory = spare.pop(name, None)
    if memory is None or len(memory) != size:
        memory = np.empty(size, np.uint8)
    lent = np.frombuffer(memory.data, np.uint8)  # Every view keeps this alive, not just `memory`.
    weakref.finalize(lent, spare.__setitem__, name, memory).atexit = False
    return np.ndarray(shape, dtype, lent, offset=-memory.ctypes.data % _ALIGNMENT)


def to_device(tree: PyTree) -> PyTree:
    """`jax.device_put`. Passing small arrays through a compiled function is quicker."""
    return _identity(tree) if trees.nbytes(tree) < 32 * _LARGE else jax.device_put(tree)


_identity = jax.jit(lambda tree: jax.tree.map(jnp.asarray, tree))  # also under `disable_jit`
