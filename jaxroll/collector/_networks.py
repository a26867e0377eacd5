"""Calling a policy or a critic on its own copy of the networks that it is given.

Flax NNX's modules change in place, and nothing carries such a change from one step to the next.
So their random streams go on from the step's key, and any other change is refused.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from jax.tree_util import Partial

from jaxroll._core import fragile, jaxprs, statics
from jaxroll._core.trees import PyTree

_Call = Callable[[PyTree], PyTree]
# What a transform may do to a variable that it only hands back.
_MOVES = {"copy", "device_put", "pvary", "reshard", "sharding_constraint", "transpose"}


def call_policy(policy: Partial, params: PyTree, obs: PyTree, key: jax.Array, *carry: Any) -> Any:
    """Returns `policy(params, obs, key, *carry)`, for a policy and parameters that are frozen."""

    def restart(node: Any) -> Any:
        if not statics.is_nnx("RngCount", node):
            return node
        # A stream folds its count into its own key.
        start = jax.random.key_data(key)[-1]
        return jax.tree.map(lambda x: jnp.broadcast_to(start, x.shape).astype(x.dtype), node)

    def call(given: PyTree) -> Any:
        return given["policy"](given["params"], obs, key, *carry)

    given = jax.tree.map(restart, {"policy": policy, "params": params}, is_leaf=_is_variable)
    return _unchanging(call, given, "policy")


def call_critic(critic: Partial, params: PyTree, *inputs: PyTree) -> PyTree:
    """Returns `critic(params, *inputs)`, for a critic and parameters that are frozen."""

    def call(given: PyTree) -> PyTree:
        return given["critic"](given["params"], *inputs)

    given = {"critic": critic, "params": params}
    streams = [path for path, x in _variables(given).items() if statics.is_nnx("RngKey", x)]
    if streams:
        jaxpr = jax.make_jaxpr(lambda given: call(statics.thaw(given)))(given).jaxpr
        paths = [jax.tree_util.keystr(path[:-1]) for path, _ in jax.tree.leaves_with_path(given)]
        for path, is_used in zip(paths, fragile.used_arguments(jaxpr, len(paths)), strict=True):
            if is_used and path in streams:
                raise TypeError(
                    f"The critic draws from {_name(path)}. It gets no key, so every step would "
                    "have the same draw, such as one dropout mask. Call model.eval() in the critic."
                )
    return _unchanging(call, given, "critic")


def _unchanging(call: _Call, given: PyTree, who: str) -> PyTree:
    """Calls on a copy, which NNX allows to be changed within this trace, and raises if it is."""
    result, changed = _watched(call, given)
    if not changed:
        return result
    # NNX's own transforms write every variable back, so a new array may hold the old values.
    trace = jax.make_jaxpr(lambda given: _watched(call, given)[1], return_shape=True)
    closed, written = trace(statics.freeze(given))
    paths = [path for path, pairs in written.items() for _ in pairs]
    jaxpr = jaxprs.needed_for(closed.jaxpr, range(2 * len(paths)))  # once, since it is large

    def source(result: int) -> tuple[list[bool], int]:
        """Returns the inputs that a result reads, and the count of operations on the way."""
        needed = jaxprs.equations(jaxprs.needed_for(jaxpr, {result}))
        names = [x.primitive.name for x in needed if not any(jaxprs_in_params(x.params))]
        inputs = fragile.used_arguments(jaxpr, len(jaxpr.invars), {result})
        return inputs, sum(name not in _MOVES for name in names)

    for i, path in enumerate(paths):
        old = source(2 * i)  # It counts effects too, such as a print.
        if old != source(2 * i + 1) or not any(old[0]):
            raise TypeError(
                f"The {who} changes {_name(path)}, and the change would be lost. For batch "
                f"statistics, call model.eval() in the {who}, and update them in the loss. A "
                "policy keeps what else it must remember in its carry."
            )
    return result


def _watched(call: _Call, given: PyTree) -> tuple[PyTree, dict[str, list[Any]]]:
    """Also returns the (old, new) leaves of the variables that were written, but for streams."""
    copy = statics.thaw(given)
    kept = {path: x for path, x in _variables(copy).items() if not statics.is_nnx("RngState", x)}
    before = {path: jax.tree.leaves(x) for path, x in kept.items()}
    result = call(copy)
    pairs = {
        k: list(itertools.zip_longest(before[k], jax.tree.leaves(x), fillvalue=0))
        for k, x in kept.items()
    }
    return result, {k: x for k, x in pairs.items() if any(old is not new for old, new in x)}


def _variables(tree: PyTree) -> dict[str, Any]:
    nodes = jax.tree.leaves_with_path(tree, is_leaf=_is_variable)
    return {jax.tree_util.keystr(path): x for path, x in nodes if _is_variable(x)}


def _name(path: str) -> str:
    """Turns `['params'].norm.mean` into `params.norm.mean`."""
    return path[2:].replace("']", "", 1)


def _is_variable(node: Any) -> bool:
    return statics.is_nnx("Variable", node)
