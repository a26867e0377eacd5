"""Evaluating between chunks, with keys that no update gets."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import numpy as np

from jaxroll._core.records import Records
from jaxroll.driver import _inputs

Evaluate = Callable[[Any, chex.PRNGKey], Mapping[str, Any]]

_STREAM = np.uint32(2**32 - 1)  # An update's index is below 2**31.


def prepare(
    evaluate: Evaluate, state: Any, key: chex.PRNGKey, *, compile: bool
) -> Callable[[Any, int], dict[str, Any]]:
    """Returns `(state, updates done) -> metrics on the host`. What it can check, it checks now."""

    @functools.wraps(evaluate, updated=())  # so that JAX's errors name it
    def call(state: Any, key: chex.PRNGKey) -> dict[str, Any]:
        metrics = evaluate(jax.tree.map(lambda x: x, state), key)  # It may change a dict.
        _check(metrics)
        return dict(metrics)

    function: Any = jax.jit(call) if compile else call
    if compile:
        jax.eval_shape(function, state, _key(key, 0))
    return lambda state, done: _inputs.fetch(function(state, _key(key, done)))


def _key(key: chex.PRNGKey, done: int) -> chex.PRNGKey:
    return _inputs.fold_in(_inputs.fold_in(key, _STREAM), np.uint32(done))


def _check(metrics: Any) -> None:
    nodes = jax.tree.leaves(metrics, is_leaf=lambda node: isinstance(node, Records))
    if any(isinstance(node, Records) for node in nodes):
        raise TypeError(
            "evaluate returned Records. Reduce them to a dict of numbers, such as "
            '{"return": records.episode_return.mean()}.'
        )
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"evaluate must return a dict of metrics, and no state, got {type(metrics).__name__}"
        )
    _inputs.refuse_wide_integers("evaluate's metrics", metrics)
