"""Sums and maxima of info values, over an episode or over the repeats of an action."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from flax.core import FrozenDict

from jaxroll._core import checks, trees
from jaxroll._core.trees import PyTree
from jaxroll._math import recurrence

Reduce = str | Mapping[str, Any] | None

_RULES = ("last", "max", "sum")


class RunningInfo(struct.PyTreeNode):
    """What the episodes in progress have summed or maximized so far."""

    values: PyTree  # `[N, ...]` like the kept info, with None where the last value is kept
    wrapped: jax.Array  # `[N]` whether a sum of integers has ever overflowed
    rules: tuple[str, ...] = struct.field(pytree_node=False)  # for each leaf of the kept info

    def named_rules(self) -> dict[str, str]:
        """Returns the rule of each value, by its path."""
        paths = (path for path, _ in jax.tree.leaves_with_path(self.values))
        names = (jax.tree_util.keystr(path, simple=True, separator="/") for path in paths)
        return dict(zip(names, (rule for rule in self.rules if rule != "last"), strict=True))

    def restart(self, mask: jax.Array) -> Self:
        """Begins new episodes where `mask` `[N]` is true."""
        rules = trees.structure(self.values).unflatten(r for r in self.rules if r != "last")
        blank = jax.tree.map(_blank, rules, self.values)
        return self.replace(values=trees.select(mask, blank, self.values))

    def cast_bools(self, info: PyTree, kept: PyTree) -> PyTree:
        """Makes integers of the bools that are summed. Other mismatches are left to the caller."""
        if trees.structure(info) != trees.structure(kept):
            return info

        def of_leaf(rule: str, x: jax.Array, want: jax.ShapeDtypeStruct) -> jax.Array:
            return x.astype(want.dtype) if rule == "sum" and x.dtype == bool else x

        return jax.tree.map(of_leaf, trees.structure(kept).unflatten(self.rules), info, kept)

    def extend(self, info: PyTree, done: jax.Array, mask: jax.Array | None) -> tuple[Self, PyTree]:
        """Takes in `[T, N, ...]` values. Also returns what an episode ending at each step keeps."""
        before = iter(jax.tree.leaves(self.values))
        wrapped = self.wrapped
        after = []
        kept = []
        for rule, x in zip(self.rules, jax.tree.leaves(info), strict=True):
            if rule == "last":
                kept.append(x)
                continue
            x = x if mask is None else trees.select(mask, x, _blank(rule, x))
            if rule == "max":
                last, so_far = recurrence.running_max(next(before), x, done)
            else:
                (last,), (so_far,) = recurrence.running((next(before),), (x,), done)
                if jnp.issubdtype(x.dtype, jnp.integer):
                    wrapped |= _wraps(so_far - x, so_far, x).any((0, *range(2, x.ndim)))
            after.append(last)
            kept.append(so_far)
        values = trees.structure(self.values).unflatten(after)
        return self.replace(values=values, wrapped=wrapped), trees.structure(info).unflatten(kept)


def frozen(reduce: Any, path: str = "") -> Reduce:
    """Checks a user's `reduce` as far as that needs no info, and makes it hashable."""
    if isinstance(reduce, Mapping):
        return FrozenDict({key: frozen(x, f"{path}[{key!r}]") for key, x in reduce.items()})
    if (reduce is None and not path) or (isinstance(reduce, str) and reduce in _RULES):
        return reduce
    raise ValueError(f"reduce{path} must be 'sum', 'max', 'last' or a dict, got {reduce!r}.")


def checked(reduce: Reduce, info: PyTree, source: str = "an example") -> tuple[PyTree, PyTree]:
    """Returns each leaf's rule, or None if all are "last", and `info` in the dtypes to keep."""
    if reduce is None:
        return None, info
    if not jax.tree.leaves(info):
        raise ValueError(
            f"reduce needs {source} whose info has the values to keep. An environment on the host "
            "reports those of its info_keys."
        )
    rules = _rules("", frozen(reduce), info)
    if set(jax.tree.leaves(rules)) == {"last"}:
        return None, info
    return rules, jax.tree.map_with_path(_kept_type, rules, info)


def init(rules: PyTree, info: PyTree, num_envs: int) -> RunningInfo:
    """Returns the running values of episodes with no steps."""

    def start(rule: str, x: jax.ShapeDtypeStruct) -> jax.Array | None:
        return None if rule == "last" else _blank(rule, trees.zeros(x, (num_envs,)))

    values = jax.tree.map(start, rules, info)
    return RunningInfo(values, jnp.zeros(num_envs, bool), tuple(jax.tree.leaves(rules)))


def blank(rules: PyTree, kept: PyTree, leading: tuple[int, ...] = ()) -> PyTree:
    """Returns what `fold` starts from, given the results of `checked`."""
    zeros = trees.zeros(kept, leading)
    return zeros if rules is None else jax.tree.map(_blank, rules, zeros)


def fold(rules: PyTree, so_far: PyTree, info: PyTree) -> PyTree:
    """Takes in one step's values."""

    def of_leaf(rule: str, old: jax.Array, x: jax.Array) -> jax.Array:
        if rule == "last":
            return x
        return (jnp.maximum if rule == "max" else jnp.add)(old, x.astype(old.dtype))

    return info if rules is None else jax.tree.map(of_leaf, rules, so_far, info)


def overflows(rules: PyTree, so_far: PyTree, info: PyTree) -> list[jax.Array]:
    """For each sum of integers, tells in which of `N` environments `fold` overflows."""
    if rules is None:
        return []
    leaves = zip(*map(jax.tree.leaves, (rules, so_far, info)), strict=True)
    return [
        _wraps(old, old + x.astype(old.dtype), x).any(tuple(range(1, x.ndim)))
        for rule, old, x in leaves
        if rule == "sum" and jnp.issubdtype(x.dtype, jnp.integer)
    ]


def _wraps(before: jax.Array, after: jax.Array, added: jax.Array) -> jax.Array:
    return (after < before) != (added < 0)


def _rules(path: str, reduce: Any, info: PyTree) -> PyTree:
    """Returns a tree like `info` with the rule of each leaf."""
    if isinstance(reduce, str):
        return jax.tree.map(lambda _: reduce, info)
    if not isinstance(info, Mapping):
        raise ValueError(f"reduce{path} is a dict, but info{path} is not.")
    for key in reduce:
        if key not in info:
            hint = checks.near_matches(str(key), map(str, info))
            raise ValueError(f"reduce{path} names {key!r}, which info{path} lacks. {hint}")
    # Flattened by JAX, so that any kind of dict keeps its order of leaves.
    entries, structure = jax.tree.flatten_with_path(info, is_leaf=lambda node: node is not info)
    keys = [place[-1].key for place, _ in entries]
    inner = [_rules(f"{path}[{key!r}]", reduce.get(key, "last"), info[key]) for key in keys]
    return jax.tree.unflatten(structure, inner)


def _kept_type(path: Any, rule: str, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if rule == "last":
        return x
    floating = jax.dtypes.issubdtype(x.dtype, jnp.floating)
    if not (floating or jax.dtypes.issubdtype(x.dtype, jnp.integer) or x.dtype == bool):
        where = "info" + jax.tree_util.keystr(path)
        raise TypeError(f"{where} is {checks.describe(x)}, which has no {rule}.")
    if rule == "sum" and x.dtype.itemsize < 4:
        return jax.ShapeDtypeStruct(x.shape, jnp.float32 if floating else jnp.int32)
    return x


def _blank(rule: str, x: jax.Array) -> jax.Array:
    """What an episode with no steps has, shaped like `x`."""
    return recurrence.lowest(x) if rule == "max" else jnp.zeros_like(x)
