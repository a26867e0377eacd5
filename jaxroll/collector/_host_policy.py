"""Calling a compiled policy from a loop on the host.

Every array that crosses between the host and a device has a fixed cost, and on an accelerator the
host waits for each. So the action and the extras come back together, as one row of bytes for each
environment, and the key stays on the device as plain words.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import closures, fragile, trees
from jaxroll._core.trees import PyTree
from jaxroll.collector import _host_blocks, _policy
from jaxroll.collector._policy import Agent
from jaxroll.envs import Env, _env, _spaces
from jaxroll.envs._host._envpool import EnvPool
from jaxroll.envs._host._vectors import Progress


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OutputLayout:
    """Where each leaf of `(action, extras)` lies in a row of bytes."""

    row: np.dtype  # structured, with a field for each leaf
    dtypes: tuple[Any, ...]
    actions: Any  # the two tree structures
    extras: Any

    def action(self, rows: np.ndarray) -> PyTree:
        """Views the actions in `[N, bytes]` rows."""
        fields = np.frombuffer(rows, self.row)  # quicker than `view`
        return self.actions.unflatten([fields[str(i)] for i in range(self.actions.num_leaves)])

    def unpack(self, rows: np.ndarray) -> tuple[PyTree, PyTree]:
        """Copies the actions and the extras out of `[..., bytes]` rows."""
        fields = rows.view(self.row)[..., 0]
        count = self.actions.num_leaves
        leaves = [_decode(fields[str(i)], dtype) for i, dtype in enumerate(self.dtypes)]
        return self.actions.unflatten(leaves[:count]), self.extras.unflatten(leaves[count:])


class HostPolicy:
    """Calls a compiled policy step by step, and holds its key and its carries in between."""

    def __init__(self, key: chex.PRNGKey, carry: PyTree) -> None:
        self._key = _encode(key)
        self.carry = carry

    def use(self, program: Callable[..., Any]) -> None:
        """Sets the policy and its parameters, from `prepare`."""
        self._program = program

    def __call__(self, obs: PyTree, starting: np.ndarray) -> tuple[np.ndarray, OutputLayout]:
        """Returns the policy's `[N, bytes]` output. It first resets the carries of `starting`."""
        carry = None if self.carry is None else (self.carry, starting)
        rows, layout, self._key, self.carry = self._program(obs, self._key, carry)
        # A TPU returns narrow arrays column by column, and only whole rows can be viewed as fields.
        return np.ascontiguousarray(rows), layout

    def take_block(
        self, obs: PyTree, starting: np.ndarray, progress: Progress, count: int
    ) -> tuple[np.ndarray, PyTree]:
        """Runs `_host_blocks.take`. Returns the new `starting`, and the rows."""
        carry = None if self.carry is None else (self.carry, starting)
        block = progress.build, progress.ended, count
        (_, self._key, carry, ended), rows = self._program(obs, self._key, carry, *block)
        progress.ended = np.asarray(ended)
        if carry is not None:
            self.carry, starting = carry
        return np.asarray(starting), rows

    def ran_on_one_cpu(self) -> bool:
        """Tells where the last call ran, which the parameters and the closure also decide."""
        return [device.platform for device in self._key.sharding.device_set] == ["cpu"]


def prepare(env: Env, agent: Agent, key: chex.PRNGKey) -> Callable[..., Any]:
    """Binds the policy as it is now. Parameters on the host are sent once, not at each step."""
    leaves, structure = jax.tree.flatten((env, agent))
    leaves = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in leaves]
    act = _flat_act(structure, key.dtype if trees.is_key(key) else None)
    return functools.partial(closures.compiled(act), leaves)


@functools.lru_cache(maxsize=64)
def _flat_act(structure: Any, key_type: Any) -> Any:
    """Returns the program of one step, or of a block if it is also given `(build, ended, count)`.

    The two are one function, so that a `collect` looks for changes in the policy only once. Its
    leaves are flat, so JAX need not flatten them again.
    """

    def act(
        leaves: list[jax.Array], obs: PyTree, key: jax.Array, carry: PyTree, *block: Any
    ) -> Any:
        env, agent = structure.unflatten(leaves)
        policy = functools.partial(choose, env, agent)
        if block:
            _, ended, count = block
            pool = cast(EnvPool, _env.vector(env))
            return _host_blocks.take(policy, pool, (obs, key, carry, ended), count)
        _, (rows, layout), key, carry = policy(obs, key, carry)
        return fragile.in_calling_thread(rows), layout, key, carry

    def choose(env: Env, agent: Agent, obs: PyTree, key: jax.Array, carry: PyTree) -> Any:
        key, policy_key = jax.random.split(key if key_type is None else _decode(key, key_type))
        if carry is not None:
            carry, starting = carry
            carry = _policy.reset_carry(starting, agent.initial_carry, carry)
        num_envs = len(jax.tree.leaves(obs)[0])
        with _policy.blaming_carry(agent, num_envs):
            action, extras, carry = _policy.act(agent, obs, policy_key, carry, num_envs)
            _spaces.check_action(env.action_space, jax.tree.map(lambda x: x[0], action))
        return action, _pack(action, extras, num_envs), _encode(key), carry

    return act


def _pack(action: PyTree, extras: PyTree, num_envs: int) -> tuple[jax.Array, OutputLayout]:
    leaves = jax.tree.leaves((action, extras))
    plain = list(map(_encode, leaves))
    row = np.dtype([(str(i), x.dtype, x.shape[1:]) for i, x in enumerate(plain)])
    dtypes = tuple(x.dtype for x in leaves)
    rows = jnp.concatenate([x.reshape(num_envs, -1).view(jnp.uint8) for x in plain], axis=1)
    return rows, OutputLayout(row, dtypes, trees.structure(action), trees.structure(extras))


@jax.jit
def _encode(x: jax.Array) -> jax.Array:
    """Returns the same values in a type of whole bytes."""
    if trees.is_key(x):
        return jax.random.key_data(x)
    return x.astype(jnp.float32) if x.dtype != bool and jax.dtypes.itemsize_bits(x.dtype) < 8 else x


def _decode(x: Any, dtype: Any) -> Any:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x, dtype=dtype)
    return x.astype(dtype)
