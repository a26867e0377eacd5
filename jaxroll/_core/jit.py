"""The decorator on every public pure function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax

from jaxroll._core import meshes

P = ParamSpec("P")
R = TypeVar("R")


def jit(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compiles a function and keeps its signature. `static` names the arguments not traced.

    Arguments on a mesh with Explicit axes are handled while tracing, so calls cost nothing extra.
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

        return cast(Callable[P, R], jax.jit(traced, static_argnames=static))

    return decorate
