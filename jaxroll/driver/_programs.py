"""Compiled programs that outlast a run, so that the next run of the same one compiles nothing.

`jax.jit` finds a program by its function, which misses a new closure and overlooks an edited
global. Here every run traces anew, and finds the executable by what was traced.
"""

import functools
import re
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import chex
import jax
import jax.extend.backend
import jax.extend.core
import numpy as np

from jaxroll._core import trees
from jaxroll.driver._signature import Opaque, Signature, with_callbacks

CompilerOptions = Mapping[str, bool | int | float | str]

# An executable has its own copy of the arrays that its function closed over. Beyond this size, it
# is kept only as long as they are, and only for the latest run's update and evaluation.
_LARGE_BYTES = 32 * 2**20
_small: Any = functools.lru_cache(maxsize=16)(lambda key: [])
_large: Any = functools.lru_cache(maxsize=2)(lambda key: [])
jax.extend.backend.register_backend_cache(_small, "jaxroll's programs")  # for `jax.clear_caches`
jax.extend.backend.register_backend_cache(_large, "jaxroll's large programs")

_NO_EFFECT_ON_CODE = re.compile(r"_log|_explain|_cache|_traceback|_transfer_guard")
# These act on each call of `jit`. With the last, an executable holds closed-over arrays themselves.
_NEEDING_JIT = (
    "jax_disable_jit",
    "jax_debug_nans",
    "jax_debug_infs",
    "jax_enable_pgle",
    "jax_use_simplified_jaxpr_constants",
)


class Program:
    """A jitted function that returns a tuple, for the length of one run.

    Args:
        function: Its arguments must keep their structure from call to call.
        options: For XLA.
        donate: Whether the first argument is used up.
        out_shardings: For each result, a sharding, None, or a tree of shardings like it.
    """

    def __init__(
        self,
        function: Callable[..., tuple[Any, ...]],
        options: CompilerOptions,
        *,
        donate: bool = False,
        out_shardings: tuple[Any, ...] | None = None,
    ) -> None:
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        inputs = self._inputs
        outputs = self._outputs

        # The executable sees only lists. A tree's static fields may be a user's objects.
        def flat(*leaves: list[Any]) -> tuple[list[Any], ...]:
            results = function(*map(jax.tree.unflatten, inputs, leaves))
            outputs[:] = map(trees.structure, results)
            return tuple(map(jax.tree.leaves, results))

        flat.__name__ = function.__name__
        shardings = out_shardings and tuple(map(_flat_shardings, out_shardings))
        self._jit = functools.partial(
            jax.jit,
            donate_argnums=(0,) if donate else (),
            compiler_options=dict(options),
            **({"out_shardings": shardings} if shardings else {}),
        )
        self._jitted = self._jit(flat)
        self._settings = repr((flat.__name__, donate, sorted(options.items())))
        self._shardings = (tuple(jax.tree.leaves(shardings)), trees.structure(shardings))
        self._types: Hashable = None
        self._run: Any = None

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        leaves = list(map(jax.tree.leaves, args))
        if self._run is None:
            self._inputs[:] = map(trees.structure, args)
            self._run = self._find(leaves)
        try:
            results = self._run(*leaves)
        except (TypeError, ValueError):
            # An executable refuses other shardings before it runs, where `jit` compiles again.
            if _types(leaves) == self._types:
                raise
            self._run = self._find(leaves)
            results = self._run(*leaves)
        return tuple(map(jax.tree.unflatten, self._outputs, results))

    def _find(self, leaves: list[list[Any]]) -> Callable[..., Any]:
        """Finds or compiles the executable for these arguments. Plain `jit` serves for the rest."""
        self._types = _types(leaves)
        config = jax.config.values
        if any(config.get(name) for name in _NEEDING_JIT):
            return self._jitted
        traced = self._jitted.trace(*leaves)
        try:
            signature = Signature(traced.jaxpr)
        except Opaque:
            return self._jitted
        flags = tuple(repr(x) for x in config.items() if not _NO_EFFECT_ON_CODE.search(x[0]))
        results = tuple(x.num_leaves for x in self._outputs)
        thread = threading.get_ident() if signature.callbacks else None
        context = (self._settings, self._shardings, flags, jax.sharding.get_mesh(), thread)
        slot = _slot((signature.key, self._types, results, context), signature)
        if not slot:
            relay = _Relay()
            if signature.callbacks:
                traced = self._jit(relay.around(traced)).trace(*leaves)
            slot.append((traced.lower().compile(), relay))
        executable, relay = slot[0]
        return relay.bound(executable, signature) if signature.callbacks else executable


class _Relay:
    """Passes an executable's callbacks on to those of the run that last called it."""

    def around(self, traced: Any) -> Callable[..., Any]:
        """Returns a traced function with its callbacks relayed."""
        closed = with_callbacks(traced.jaxpr, lambda i: functools.partial(self._call, i))

        def relayed(*leaves: list[Any]) -> Any:
            results = jax.extend.core.jaxpr_as_fun(closed)(*jax.tree.leaves(leaves))
            return traced.out_tree.unflatten(results)

        relayed.__name__ = traced.fun_name
        return relayed

    def bound(self, executable: Any, signature: Signature) -> Callable[..., Any]:
        """Returns the executable with the callbacks of this signature."""

        def run(*leaves: list[Any]) -> Any:
            self._signature = weakref.proxy(signature)  # The user's functions go with their run.
            return executable(*leaves)

        return run

    def _call(self, place: int, *args: Any) -> Any:
        return self._signature.callbacks[place](*args)


def _slot(key: Hashable, signature: Signature) -> list[Any]:
    """Returns the list that holds the executable, or is to."""
    arrays = list(signature.arrays.values())
    if trees.nbytes(arrays) <= _LARGE_BYTES:
        return _small(key)
    if jax.process_count() > 1:  # Each frees arrays in its own time, but GPUs compile together.
        return []
    largest = max(arrays, key=trees.nbytes)
    while isinstance(getattr(largest, "base", None), np.ndarray):  # A trace has only a view.
        largest = largest.base
    weakref.finalize(largest, _large.cache_clear)
    return _large(key)


def _flat_shardings(tree: Any) -> Any:
    return (
        tree if tree is None or isinstance(tree, jax.sharding.Sharding) else jax.tree.leaves(tree)
    )


def _types(leaves: list[list[Any]]) -> Hashable:
    def of_leaf(x: Any) -> Hashable:
        is_placed = isinstance(x, jax.Array) and x.committed
        return jax.typeof(x), x.sharding if is_placed else None

    return tuple(tuple(map(of_leaf, group)) for group in leaves)


def checked_options(options: Any, key: chex.PRNGKey, *, compile: bool) -> CompilerOptions:
    """Returns `compiler_options` as a dict, once XLA has accepted them for an empty program."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise TypeError(
            f"compiler_options must be a dict of XLA's flags, got {type(options).__name__}"
        )
    for name, value in options.items():
        if not isinstance(name, str) or not isinstance(value, bool | int | float | str):
            raise TypeError(
                "compiler_options must map names to bools, numbers or strings, "
                f"got {name!r}: {value!r}"
            )
    if options and not compile:
        raise ValueError(
            "With compile=False, the driver does not compile update. Pass compiler_options to your "
            "own outermost jax.jit."
        )
    try:
        if options:
            Program(lambda key: (key,), options)(key)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"XLA refuses compiler_options={dict(options)}: {error}") from None
    return dict(options)
