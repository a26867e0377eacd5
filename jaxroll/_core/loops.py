"""Loops whose carries may start equal on all shards of a `shard_map` and then diverge.

JAX wants a carry to vary over the same mesh axes before and after the body. These loops find
those axes and cast the initial carry. Outside `shard_map` they are the plain `jax.lax` loops.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxroll._core.trees import PyTree


def vary_like(tree: PyTree, *others: PyTree) -> PyTree:
    """Marks each leaf as varying over every mesh axis that any leaf of `others` varies over."""
    if not _in_shard_map():
        return tree
    axes = frozenset().union(*map(varying, jax.tree.leaves(others)))
    return jax.tree.map(lambda x: _vary(x, axes), tree)


def scan(body: Callable[[Any, Any], Any], init: PyTree, xs: PyTree, **options: Any) -> Any:
    """`jax.lax.scan`, with a carry that may start equal on all shards."""

    def step(carry: PyTree, x: PyTree) -> Any:
        new, y = body(carry, x)
        return jax.tree.map(vary_like, new, carry), y

    return jax.lax.scan(step, varying_init(body, init, xs), xs, **options)


def varying_init(body: Callable[[Any, Any], Any], init: PyTree, xs: PyTree) -> PyTree:
    """Returns `init`, varying over the mesh axes that a scan's carry will."""
    return _vary_until_stable(lambda carry: body(carry, jax.tree.map(lambda x: x[0], xs))[0], init)


def while_loop(more: Callable[[Any], Any], body: Callable[[Any], Any], init: PyTree) -> Any:
    """`jax.lax.while_loop`. Shards may run different numbers of iterations."""
    init = _vary_until_stable(lambda carry: vary_like(body(carry), more(carry)), init)
    return jax.lax.while_loop(more, lambda c: jax.tree.map(vary_like, body(c), c), init)


@jax.custom_batching.custom_vmap
def largest(x: jax.Array) -> jax.Array:
    """Returns `x`, or under `vmap` its maximum over the mapped axis.

    A loop whose condition differs between mapped runs selects its whole carry on every iteration.
    Loops whose extra iterations change nothing avoid that by passing their condition through this.
    """
    return x


@largest.def_vmap
def _largest_mapped(_: int, batched: list[bool], x: jax.Array) -> tuple[jax.Array, bool]:
    return largest(x.max(0) if batched[0] else x), False


def _in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying(x: Any) -> frozenset[str]:
    """Returns the axes of a `shard_map` over which `x` may differ."""
    kind = (x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)).manual_axis_type
    return frozenset() if kind is None else kind.varying


def _vary(x: Any, axes: frozenset[str]) -> Any:
    missing = tuple(sorted(axes - varying(x)))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def _vary_until_stable(body: Callable[[Any], Any], carry: PyTree) -> PyTree:
    while _in_shard_map():
        after = jax.eval_shape(body, carry)
        pairs = zip(jax.tree.leaves(carry), jax.tree.leaves(after), strict=True)
        if all(varying(new) <= varying(old) for old, new in pairs):
            break
        carry = jax.tree.map(lambda old, new: _vary(old, varying(new)), carry, after)
    return carry
