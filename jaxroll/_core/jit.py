"""The decorators on public pure functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax

from jaxroll._core import checks, meshes
from jaxroll._core.trees import PyTree

P = ParamSpec("P")
R = TypeVar("R")

# Not attributes of the wrappers: a user's `jax.jit` would copy those over its own.
_WRAPPED: dict[Callable[..., Any], Callable[..., Any]] = {}


def unwrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the jitted function behind one of the library's, and any other as it is."""
    return _WRAPPED.get(function, function) if inspect.isfunction(function) else function


def jit(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compiles a function and keeps its signature. `static` names the arguments not traced.

    A static keyword given as a list is passed on as a tuple. Arguments on a mesh with Explicit axes
    are handled while tracing, so calls cost nothing extra.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> R:
            mesh = meshes.explicit_mesh((args, kwargs))
            if mesh is None:
                return function(*args, **kwargs)
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            fixed = {name: given.pop(name) for name in static if name in given}
            return meshes.call_in_auto(functools.partial(function, **fixed), dict(given), mesh)

        compiled = jax.jit(traced, static_argnames=static)
        if not static:
            return cast(Callable[P, R], compiled)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> R:
            for name in static:
                if isinstance(kwargs.get(name), list):
                    kwargs[name] = tuple(kwargs[name])
            return compiled(*args, **kwargs)

        _WRAPPED[call] = compiled
        return call

    return decorate


def storing(
    kind: type, example: Callable[[Any], PyTree]
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`jit()` for `function(state, steps)`, refusing host numbers that the state cannot hold.

    `example(state)` has the stored dtypes, at the paths that they have in `steps`.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        compiled, names = jit()(function), list(inspect.signature(function).parameters)[:2]

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            state, steps = (*args, *map(kwargs.get, names[len(args) :]))[:2]
            if isinstance(state, kind):
                checks.host_numbers(names[1], steps, lambda: example(state))
            return compiled(*args, **kwargs)

        _WRAPPED[call] = compiled
        return call

    return decorate
