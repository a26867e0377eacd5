"""The loop on the host that steps a vector environment with a policy."""

import math
import time
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll import _step_ids
from jaxroll._core import trees
from jaxroll._core.trees import PyTree
from jaxroll.collector import _host_blocks
from jaxroll.collector._host_policy import HostPolicy
from jaxroll.collector._host_rows import HostStep, Stack, is_large
from jaxroll.envs import _spaces
from jaxroll.envs._host._envpool import EnvPool
from jaxroll.envs._host._vectors import Progress, Vector, put
from jaxroll.transition import Transition


class HostLoop:
    """Steps a vector environment with a policy, from the observations `obs` on."""

    def __init__(
        self, vector: Vector, progress: Progress, obs: PyTree, policy: HostPolicy, ids: jax.Array
    ) -> None:
        self.vector = vector
        self.progress = progress
        self.obs = obs
        self.policy = policy
        self.step_id = np.asarray(ids)  # of the next step that `collect` returns
        self.starting = np.zeros(vector.num_envs, bool)  # whose carry is yet to be reset

    def step(self, moving: np.ndarray | None = None) -> HostStep:
        """Steps every environment, or only those of `moving` if the vector `catches_up`."""
        obs = self.obs
        carry = self.policy.carry
        output, layout = self.policy(obs, self.starting)
        out, real = self.vector.advance(self.progress, layout.action(output), moving)
        self.obs = out.obs
        if moving is not None:
            self.obs = put(obs, moving, jax.tree.map(lambda x: x[moving], out.obs))
        if carry is not None:
            starting = self.progress.ended | ~real
            if moving is not None:  # those that stood still are left as they were
                starting = np.where(moving, starting, self.starting)
                self.policy.carry = _select(moving, self.policy.carry, carry)
            self.starting = starting
        flags = out.terminated, out.truncated
        return HostStep(obs, out.next_obs, output, out.reward, *flags, out.info, layout, real)

    def collect(
        self, num_steps: int, check: Callable[[], None] = lambda: None, blocks: bool = False
    ) -> Transition:
        """Returns `[T, N]` real steps in NumPy.

        `check` is called before each single step, to raise. `blocks` allows compiled blocks.
        """
        progress = self.progress
        stack = Stack(self.obs, num_steps, self.vector.num_envs, progress.spare)
        for row in progress.pending:
            stack.add(row)
        count = num_steps - len(stack.rows)
        if blocks and not is_large(self.obs) and _host_blocks.suit(self.vector, count):
            count = self._add_blocks(stack, count)
        for _ in range(count):
            check()
            stack.add(self.step())
        counts = stack.real().sum(0)
        while counts.min() < num_steps:  # dummy steps have left some environments behind
            check()
            moving = (counts < num_steps) | progress.ended if self.vector.catches_up else None
            stack.add(self.step(moving))
            counts += stack.rows[-1].real
        self.obs = self.vector.pause(progress, self.obs)
        steps, progress.pending = stack.finish()
        progress.invalidate()
        self.check_actions(steps.action, 2)
        ids, self.step_id = _step_ids.stamp(self.step_id, num_steps)
        return steps.replace(step_id=ids)

    def collect_with_cuts(
        self, num_steps: int, cut_in: np.ndarray
    ) -> tuple[Transition, np.ndarray]:
        """`collect`, from one cut of a staggered start to the next. Also returns the new `cut_in`.

        Between two calls of `collect`, every environment has taken the same number of real steps.
        """
        parts = []
        while num_steps:
            size = int(cut_in[cut_in > 0].min(initial=num_steps))
            steps = self.collect(size, blocks=True)
            done = steps.terminated | steps.truncated
            is_warm_up = (cut_in > 0) & (done.cumsum(0) == done)  # up to its first end
            cut_in = np.where(done.any(0), 0, cut_in)
            cut = cut_in == size
            truncated = np.concatenate([steps.truncated[:-1], steps.truncated[-1:] | cut])
            ids = _step_ids.with_warm_up(steps.step_id, is_warm_up)
            parts.append(steps.replace(truncated=truncated, step_id=ids))
            self.obs = self.vector.restart(self.progress, self.obs, cut)
            self.starting = self.starting | cut
            cut_in = np.maximum(cut_in - size, 0)
            num_steps -= size
        return jax.tree.map(_concatenate, *parts), cut_in

    def check_actions(self, actions: PyTree, rank: int) -> None:
        """Raises if an action was outside its space. The environments have already taken it."""
        space = self.vector.action_space(None)
        if np.any(_spaces.outside(space, actions, rank)):
            raise ValueError(f"The policy chose an action outside {self.vector.name}'s {space}.")

    def _add_blocks(self, stack: Stack, count: int) -> int:
        """Takes `count` steps in blocks, or else one alone. Returns how many are left."""
        began = time.perf_counter()
        stack.add(self.step())  # shows where the policy runs, and how long a step takes
        pool = cast(EnvPool, self.vector)
        if not (self.policy.ran_on_one_cpu() and _host_blocks.are_due(pool, self.progress, count)):
            return count - 1
        size = 1
        count -= 1
        while count:
            now = time.perf_counter()
            in_time = math.ceil(size * _host_blocks.SECONDS / (now - began))
            size = min(in_time, count, _host_blocks.MAX_STEPS)
            began = now
            stack.add(self._block(pool, size))
            count -= size
        return 0

    def _block(self, pool: EnvPool, count: int) -> HostStep:
        """Steps every environment `count` times in one compiled call."""
        num_envs = pool.num_envs
        self.progress.invalidate()
        self.starting, rows = self.policy.take_block(self.obs, self.starting, self.progress, count)
        (output, layout), real, results = jax.tree.map(
            lambda x: np.asarray(x)[:count].reshape(count * num_envs, *x.shape[2:]), rows
        )
        out = pool.read(results, real)
        obs = jax.tree.map(lambda x, y: np.concatenate([x, y[:-num_envs]]), self.obs, out.obs)
        self.obs = jax.tree.map(lambda x: x[-num_envs:], out.obs)
        flags = out.terminated, out.truncated
        return HostStep(obs, out.next_obs, output, out.reward, *flags, out.info, layout, real)


def _concatenate(*parts: Any) -> Any:
    return (jnp if trees.is_key(parts[0]) else np).concatenate(parts)


_select = jax.jit(trees.select)
