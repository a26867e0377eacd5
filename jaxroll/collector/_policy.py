"""Calling policies, and the rule for their carries."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroll._core import checks, loops, trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import Box, Env

Policy = Callable[..., tuple[Any, ...]]


def as_pytree(policy: Policy) -> Partial:
    """Makes a policy an argument that `jit` accepts, compiled once per function.

    A module that is a pytree of arrays, or a method of one, goes in as data. As a constant, it
    would keep the weights that it was first compiled with.
    """
    if not callable(policy):
        raise TypeError(f"policy must be a function, got {type(policy).__name__}.")
    if isinstance(policy, Partial):
        return policy
    if inspect.ismethod(policy) and _holds_arrays(policy.__self__):
        return Partial(policy.__func__, policy.__self__)
    return Partial(type(policy).__call__, policy) if _holds_arrays(policy) else Partial(policy)


def _holds_arrays(tree: Any) -> bool:
    leaves = [x for x in jax.tree.leaves(tree) if not isinstance(x, int | float)]
    return bool(leaves) and all(isinstance(x, jax.Array | np.ndarray | np.generic) for x in leaves)


def act(
    policy: Policy, params: PyTree, obs: PyTree, key: jax.Array, carry: PyTree, num_envs: int
) -> tuple[PyTree, PyTree, PyTree]:
    """Calls a policy and checks what it returns. `carry` is None unless it is recurrent."""
    names = ("action", "extras") if carry is None else ("action", "extras", "carry")
    call = "policy(params, obs, key)" if carry is None else "policy(params, obs, key, carry)"
    with checks.calling(f"The policy is called as {call}, with obs [{num_envs}, ...]."):
        out = policy(params, obs, key) if carry is None else policy(params, obs, key, carry)
    if not isinstance(out, tuple) or len(out) != len(names):
        got = f"{len(out)} values" if isinstance(out, tuple) else "one value"
        raise TypeError(
            f"The policy must return ({', '.join(names)}), got {got}. extras may be None. A "
            "policy takes and returns a carry exactly when the collector was given carry=."
        )
    checks.leading("the policy's action", out[0], (num_envs,))
    checks.leading("the policy's extras", out[1], (num_envs,))
    if carry is not None:
        carry = checks.conform("the policy's carry", out[2], carry)
    return trees.strong(out[0]), trees.strong(out[1]), carry


def restart_carry(done: jax.Array, initial: PyTree, carry: PyTree) -> PyTree:
    """Returns each environment whose episode ended to the initial carry."""
    return trees.select(done, trees.repeat(initial, len(done)), carry)


def random_policy(env: Env) -> Policy:
    """Returns a policy that draws uniformly from the environment's action space.

    It ignores `params`, has no extras, and passes a carry through if it is given one.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from jaxroll import collector, envs
        >>> policy = collector.random_policy(envs.make("Pendulum-v1"))
        >>> action, _ = policy(None, jnp.zeros((100, 3)), jax.random.key(0))
        >>> action.shape, bool(1.5 < abs(action).max() <= 2)
        ((100, 1), True)
    """
    checks.instance("env", env, Env)
    if env.action_space is None:
        raise ValueError(f"{env.name} has no action space. Give from_functions an action_space.")
    for part in jax.tree.leaves(env.action_space):
        for bound in (part.low, part.high) if isinstance(part, Box) else ():
            if not isinstance(bound, jax.core.Tracer) and not np.isfinite(bound).all():
                raise ValueError(f"{env.name} has unbounded actions, so none is uniform: {part}.")
    return Partial(_act_randomly, env)


def _act_randomly(
    env: Env, params: PyTree, obs: PyTree, key: jax.Array, *carry: PyTree
) -> tuple[Any, ...]:
    keys = jax.random.split(key, len(jax.tree.leaves(obs)[0]))
    return env._map(env._dynamics.random_action, keys, obs), None, *carry


def unroll(
    cell: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]],
    params: PyTree,
    inputs: PyTree,
    done: jax.Array,
    start: PyTree,
    *,
    carry: PyTree,
) -> tuple[PyTree, PyTree]:
    """Runs a recurrent cell over sequences, resetting its carry exactly as the collector did.

    Args:
        cell: `cell(params, input, carry) -> (output, carry)`, over a batch.
        params: Passed to `cell`.
        inputs: `[L, B, ...]`, usually `steps.obs`.
        done: `[L, B]`, `steps.done`. The step after a true flag sees the initial carry.
        start: `[B, ...]`, the carry that the policy was given at each sequence's first step.
            Have the policy return the carry it was given among its extras.
        carry: One environment's initial carry, as given to `collector.init`.

    Returns:
        The outputs `[L, B, ...]`, and the carry `[B, ...]` for the step after the last.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxroll import collector
        >>> count = lambda params, x, carry: (carry, carry + x)
        >>> done = jnp.array([[False], [True], [False]])
        >>> collector.unroll(count, None, jnp.ones((3, 1)), done, jnp.array([5.0]), carry=0.0)[0].T
        Array([[5., 6., 0.]], dtype=float32)
    """
    if jnp.ndim(done) != 2:
        raise ValueError(f"done: expected shape [L, B], got {jnp.shape(done)}.")
    done = checks.flags("done", done, done.shape)
    checks.leading("inputs", inputs, done.shape)
    initial = trees.strong(carry)
    start = checks.conform("start", start, initial, done.shape[1:])

    def step(now: PyTree, row: tuple[PyTree, jax.Array]) -> tuple[PyTree, PyTree]:
        output, after = cell(params, row[0], now)
        after = checks.conform("the cell's carry", after, now)
        return restart_carry(row[1], initial, after), output

    last, outputs = loops.scan(step, start, (inputs, done))
    return outputs, last
