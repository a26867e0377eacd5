"""The decorators on public pure functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxroll._core import casts, checks, explicit_axes, ranges, state
from jaxroll._core.state import State
from jaxroll._core.trees import PyTree

P = ParamSpec("P")
R = TypeVar("R")


def scoped(function: Callable[P, R]) -> Callable[P, R]:
    """Names a public function's operations in profiles, as in `jaxroll.monitor.extend`."""
    name = ".".join([*function.__module__.split(".")[:2], function.__name__])
    if "._" in name:
        return function

    @functools.wraps(function)
    def call_in_scope(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.named_scope(name):
            return function(*args, **kwargs)

    return call_in_scope


def jit(
    *static: str,
    stores: tuple[type, Callable[[Any], PyTree]] | None = None,
    limits: dict[str, Any] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`jax.jit`, which also checks the ranges of host numbers, and accepts Explicit mesh axes.

    Args:
        *static: The arguments that are not traced. A list given for one becomes a tuple.
        stores: `(kind, example)` for a `function(state, steps)` that stores `steps`. For a state
            of that kind, `example(state)` has the dtypes that the numbers in `steps` must fit.
        limits: The `(low, high)` of hyperparameters, where they differ from those in `ranges`.
    """
    allowed = ranges.RANGES | (limits or {})

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        body = explicit_axes.with_auto_axes(scoped(function), static)
        compiled = jax.jit(body, static_argnames=static)
        names = list(inspect.signature(function).parameters)
        stored = names[1] if stores else None

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> R:
            for name in static:
                if isinstance(kwargs.get(name), list):
                    kwargs[name] = tuple(kwargs[name])
            first = args[0] if args else next((kwargs.get(name) for name in names), None)
            device = state.device(first) if isinstance(first, State) else None
            if device is not None:
                args, kwargs = _move_to(device, args, kwargs, static)
            for name, value in (*zip(names, args, strict=False), *kwargs.items()):
                if name in static and isinstance(value, jax.Array):  # which `jit` cannot hash
                    checks.untraced(name, value)
                    raise TypeError(f"{name} must be a Python value, got a JAX array.")
                if name in allowed:
                    ranges.check(name, value, *allowed[name])
                if name != stored and not isinstance(value, jax.Array | State):
                    casts.check_host_integers(name, value)
            if stores is None:
                return compiled(*args, **kwargs)
            kind, example = stores
            given = [*args, *(kwargs.pop(name) for name in names[len(args) : 2] if name in kwargs)]
            if len(given) >= 2 and isinstance(given[0], kind):
                given[1] = casts.storable(names[1], given[1], lambda: example(given[0]))
            return compiled(*given, **kwargs)

        call.__wrapped__ = compiled  # for `unwrap`
        return call

    return decorate


def _move_to(device: Any, args: Any, kwargs: dict[str, Any], static: tuple[str, ...]) -> Any:
    """Moves the arrays that are committed to other devices. JAX moves all the rest."""

    def move(x: Any) -> Any:
        concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        return jax.device_put(x, device) if concrete and x.committed and x.device != device else x

    moved = {name: x if name in static else jax.tree.map(move, x) for name, x in kwargs.items()}
    return (*args[:1], *jax.tree.map(move, args[1:])), moved


def unwrap(function: Any) -> Callable[..., Any]:
    """Returns the `jax.jit` behind one of the library's functions, and any other as it is."""
    is_ours = getattr(function, "__globals__", None) is globals()
    return function.__wrapped__ if is_ours and hasattr(function.__wrapped__, "lower") else function
