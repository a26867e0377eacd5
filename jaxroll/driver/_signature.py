"""A key that two traces share only if they compile to the same program.

This rests on JAX's names for its operations, as `_core.jaxprs` does.
"""

import hashlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal

from jaxroll._core import fragile, trees

# Their functions are rules for `grad` and `vmap`, or have been traced into another parameter.
_WITH_SPENT_FUNCTIONS = frozenset(
    {"checkpoint", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "reduce", "remat2"}
)
_CALLBACKS = frozenset({"debug_callback", "io_callback", "pure_callback"})
_VALUE_PACKAGES = frozenset({"builtins", "jax", "jaxlib", "numpy"})
_COMMON = frozenset({int, bool, str, type(None)})


class Opaque(Exception):
    """The trace holds something that can change unseen, such as a Ref or a user's object."""


class Signature:
    """Reads a closed jaxpr, or raises `Opaque`.

    Attributes:
        key: Holds a hash of each array, and neither arrays nor the user's functions.
        arrays: Those that the program would have compiled into it, by their `id`.
        callbacks: The Python functions that it calls. The key has only their places in this list.
    """

    def __init__(self, closed: Any) -> None:
        self.arrays: dict[int, Any] = {}
        self.callbacks: list[Callable[..., Any]] = []
        self._contents: dict[Hashable, int] = {}  # Equal inner programs share a number.
        self._seen: dict[int, Hashable] = {}
        self._program(closed)
        self.key = tuple(self._contents)

    def _program(self, program: Any) -> Hashable:
        if id(program) in self._seen:
            return self._seen[id(program)]
        jaxpr = getattr(program, "jaxpr", program)
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        places = {x: i for i, x in enumerate(inputs)}

        def read(x: Any) -> Hashable:
            return (x.aval, self._array(x.val)) if isinstance(x, Literal) else places[x]

        parts: list[Hashable] = [tuple(x.aval for x in inputs)]
        parts += map(self._array, getattr(program, "consts", ()))
        count = len(inputs)
        for equation in jaxpr.eqns:
            settings = self._settings(equation.primitive.name, equation.params)
            scope = str(equation.source_info.name_stack)  # which a profile shows
            operands = tuple(map(read, equation.invars))
            parts.append((equation.primitive, operands, settings, equation.ctx, scope))
            for x in equation.outvars:
                places[x] = count
                count += 1
        parts.append(tuple(map(read, jaxpr.outvars)))
        self._seen[id(program)] = self._contents.setdefault(tuple(parts), len(self._contents))
        return self._seen[id(program)]

    def _settings(self, name: str, params: dict[str, Any]) -> Hashable:
        if name in _WITH_SPENT_FUNCTIONS:
            params = {key: x for key, x in params.items() if not _is_rule(x)}
        elif name in _CALLBACKS:
            self.callbacks.append(params["callback"])
            params = params | {"callback": len(self.callbacks)}
        elif name.startswith("random_") and "impl" in params:
            return tuple(params.items())  # A kind of key is a tuple of functions, made once.
        return tuple((key, self._value(x)) for key, x in params.items())

    def _value(self, x: Any) -> Hashable:
        kind: Any = type(x)
        if kind in _COMMON:
            return kind, x  # since 1 == True
        if isinstance(x, tuple | list):
            return kind, *map(self._value, x)
        if _is_program(x):
            return Jaxpr, self._program(x)
        if isinstance(x, float | complex | np.generic | np.ndarray | jax.Array):
            return kind, self._array(x)  # by its bits, since 0.0 == -0.0
        is_value = kind.__module__.partition(".")[0] in _VALUE_PACKAGES and not callable(x)
        if not (is_value or isinstance(x, type | jax.sharding.Mesh)):
            raise Opaque
        try:
            hash(x)
        except TypeError:
            raise Opaque from None
        return kind, x

    def _array(self, x: Any) -> Hashable:
        if isinstance(x, float | int | complex):
            return repr(x)
        if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array | np.ndarray | np.generic):
            raise Opaque
        if not getattr(x, "is_fully_addressable", True):
            raise Opaque
        if id(x) not in self._seen:
            self.arrays[id(x)] = x
            array: Any = x
            values = np.asarray(fragile.alias(jax.random.key_data(array) if trees.is_key(x) else x))
            bits = hashlib.sha256(values.ravel().view(np.uint8).data).digest()
            self._seen[id(x)] = (x.shape, x.dtype, getattr(x, "sharding", None), bits)
        return self._seen[id(x)]


def with_callbacks(closed: Any, callback_at: Callable[[int], Callable[..., Any]]) -> Any:
    """Returns a program that calls `callback_at(i)` in place of its signature's `callbacks[i]`."""
    places = itertools.count()
    done: dict[int, Any] = {}  # As in a signature, a shared inner program is visited once.

    def of_value(x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(of_value, x))
        if not _is_program(x):
            return type(x)(*map(of_value, x)) if hasattr(x, "_fields") else x
        if id(x) not in done:
            jaxpr = getattr(x, "jaxpr", x)
            new = jaxpr.replace(eqns=list(map(of_equation, jaxpr.eqns)))
            done[id(x)] = new if jaxpr is x else x.replace(jaxpr=new)
        return done[id(x)]

    def of_equation(equation: Any) -> Any:
        if equation.primitive.name in _CALLBACKS:
            changed = {"callback": callback_at(next(places))}
        else:
            changed = {key: of_value(x) for key, x in equation.params.items() if key != "impl"}
        return equation.replace(params=equation.params | changed)

    return of_value(closed)


def _is_program(x: Any) -> bool:
    return isinstance(x, Jaxpr) or hasattr(x, "consts")


def _is_rule(x: Any) -> bool:
    return callable(x) or type(x).__name__ in ("WrappedFun", "PyTreeDef")
