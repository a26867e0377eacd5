"""The decorator on every public pure function."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import jax

P = ParamSpec("P")
R = TypeVar("R")


def jit(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compiles a function and keeps its signature. `static` names the arguments not traced."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        return cast(Callable[P, R], jax.jit(function, static_argnames=static))

    return decorate
