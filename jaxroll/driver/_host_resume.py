"""Resuming a run whose environments are on the host, and so were not in its checkpoint."""

from collections.abc import Callable
from typing import Any

import jax

from jaxroll._core import state as states
from jaxroll._core.jit import jit
from jaxroll.collector import Collector, _host
from jaxroll.driver import _inputs
from jaxroll.driver._chunks import _chunk
from jaxroll.envs import EnvState
from jaxroll.monitor import Monitor, _draining


def is_needed(state: Any, *, uses_pool: bool) -> bool:
    """Tells whether an uncompiled run may have environments that its state does not hold."""
    found = _environments(state)
    return not found or any(map(_host.runs, found)) or uses_pool


def restore(load: Callable[[Any], Any], fresh: Any, *, uses_pool: bool) -> Any:
    """Returns `load(fresh)`, with its episodes ended, and with the environments of `fresh`.

    A Collector may have stepped already, as in a warm-up, so monitors go on with the episodes that
    are running in `fresh`. A pool resets its environments, and then no episode is running.
    """
    found = _environments(fresh)
    episodes_go_on = any(map(_host.runs, found)) and not uses_pool
    monitors = list(_chunk.monitors(fresh).values()) if episodes_go_on else []
    # Copied, because `load` frees the arrays of `fresh`.
    fresh_envs, fresh_monitors = map(iter, jax.device_put((found, monitors), may_alias=False))

    def restart(node: Any) -> Any:
        if _is_environments(node):
            return next(fresh_envs)
        if episodes_go_on and isinstance(node, Monitor):
            return _draining.with_running(node, next(fresh_monitors))
        if not states.follows_episodes(node):
            return node
        shardings, _ = _inputs.out_shardings(node) or (None, None)
        return jax.jit(_end_episodes, donate_argnums=0, out_shardings=shardings)(node)

    def is_leaf(node: Any) -> bool:
        return _is_environments(node) or states.follows_episodes(node)

    return jax.tree.map(restart, load(fresh), is_leaf=is_leaf)


def _environments(state: Any) -> list[Any]:
    return list(filter(_is_environments, jax.tree.leaves(state, is_leaf=_is_environments)))


def _is_environments(node: Any) -> bool:
    return isinstance(node, Collector | EnvState)


_end_episodes = jit()(states.end_episodes)
