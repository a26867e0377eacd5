"""Finding results in the wrong order."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import _dynamics, _env, _spaces
from jaxroll.envs._check import _traces
from jaxroll.envs._env import Env
from jaxroll.envs._suites._functions import Functions

_DISTINCT_STARTS = 4


class _Code:
    """The user's two functions, with the state first in their results, and what to call them."""

    def __init__(self, env: Env) -> None:
        dynamics: Any = env._dynamics
        self._is_gymnax = not isinstance(dynamics, Functions)
        self._params = (env._params,) if self._is_gymnax or env._params is not None else ()
        if self._is_gymnax:
            self._functions = (dynamics.env.reset_env, dynamics.env.step_env)
            self.names = ("reset_env", "step_env")
            self.order = "obs, state"
        else:
            self._functions = (dynamics.reset_function, dynamics.step_function)
            self.names = ("reset", "step")
            self.order = "state, obs"
        self.action = _spaces.example(env.action_space)

    def reset(self, key: chex.PRNGKey) -> Any:
        return self._call(self._functions[0], key)

    def step(self, key: chex.PRNGKey, state: PyTree, action: PyTree) -> Any:
        return self._call(self._functions[1], key, state, action)

    def swapped(self, in_reset: bool, in_step: bool) -> str:
        """Says which of the functions to change."""
        forms = (f"({self.order})", f"({self.order}, reward, terminated, info)")
        wrong = zip(self.names, forms, (in_reset, in_step), strict=True)
        cures = " and ".join(f"{name} must return {form}" for name, form, is_so in wrong if is_so)
        return f"The state and the observation are swapped: {cures}."

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        with _dynamics.numpy_promotion():
            first, second, *rest = function(*args, *self._params)
        pair = (second, first) if self._is_gymnax else (first, second)
        return trees.strong((*pair, *rest[:-1]))  # without info, which need not hold arrays


def behind_error(env: Env, key: chex.PRNGKey) -> list[str]:
    """For an adapter that raised, returns the wrong order that explains it, if one does."""
    if not _has_code(env):
        return []
    code = _Code(env)
    for in_reset in (False, True):
        with contextlib.suppress(Exception):  # The error itself is reported in any case.
            start = jax.eval_shape(code.reset, key)[:: -1 if in_reset else 1]
            out = jax.eval_shape(code.step, key, start[0], code.action)
            if len(out) == 4 and all(getattr(x, "dtype", None) == np.bool_ for x in out[2:4]):
                return [
                    f"{code.names[1]} must return ({code.order}, reward, terminated, info), and "
                    "not Gymnasium's (obs, reward, terminated, truncated, info)."
                ]
            for in_step in (False, True):
                if _types(out[:2][:: -1 if in_step else 1]) == _types(start):
                    return [code.swapped(in_reset, in_step)] if in_reset or in_step else []
    return []


def silent(env: Env, key: chex.PRNGKey) -> Iterator[str]:
    """Yields the wrong orders that raise no error."""
    if not _has_code(env):
        return
    code = _Code(env)
    state, obs = jax.eval_shape(lambda: _env.reset(env, key, batched=False))
    reward, flag = jax.eval_shape(code.step, key, state, code.action)[2:4]
    if reward.dtype == np.bool_ and jnp.issubdtype(flag.dtype, jnp.floating):
        yield (
            f"The reward is a bool and terminated is a float. {code.names[1]} must return "
            f"({code.order}, reward, terminated, info)."
        )
    if _types([state]) != _types([obs]):
        return
    # With equal types either order runs. But if step computes one result from the other alone,
    # then reset's results are related in the same way, and not in the opposite one.
    closed = _traces.flat(lambda *x: code.step(*x)[:2], key, state, code.action)
    results = closed.jaxpr.outvars
    halves = (results[: len(results) // 2], results[len(results) // 2 :])
    if all(x is y for x, y in zip(*halves, strict=True)):
        return
    for source in (0, 1):
        derive = _traces.between(closed, halves[source], halves[1 - source])
        if derive is not None and _is_reversed(code, derive, source, key):
            yield code.swapped(in_reset=source == 0, in_step=source == 1)


def _is_reversed(code: _Code, derive: Callable[..., Any], source: int, key: chex.PRNGKey) -> bool:
    """Tells whether reset's result at `source` is `derive` of its other one, and not vice versa."""

    def as_row(leaves: list[jax.Array]) -> jax.Array:
        arrays = [jnp.ravel(x).astype(float) for x in leaves if not trees.is_key(x)]
        return jnp.concatenate([jnp.zeros(1), *arrays])

    def start(key: chex.PRNGKey) -> jax.Array:
        pair = [jax.tree.leaves(x) for x in code.reset(key)]
        given = pair[source]
        other = pair[1 - source]
        return jnp.stack([as_row(x) for x in (given, derive(other), other, derive(given))])

    rows = np.asarray(jax.jit(jax.vmap(start))(jax.random.split(key, 64)))
    is_reversed = np.allclose(rows[:, 0], rows[:, 1]) and not np.allclose(rows[:, 2], rows[:, 3])
    # A few values could agree by chance, as with a special first observation.
    return is_reversed and len(np.unique(rows[:, 0], axis=0)) >= _DISTINCT_STARTS


def _has_code(env: Env) -> bool:
    return isinstance(env._dynamics, Functions) or getattr(env._dynamics, "bare", False)


def _types(tree: PyTree) -> Any:
    return trees.structure(tuple(tree)), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]
