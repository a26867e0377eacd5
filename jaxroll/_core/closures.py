"""Compiling users' functions without freezing what they close over.

`jax.jit` looks a function up by identity, so it would go on using the arrays and attributes of
its first call. Here nothing is kept from one outer `jit` to the next. Outside `jit`, each call
traces the user's functions again, which takes milliseconds, and reuses the compiled program only
if they are unchanged. Closed-over arrays that have changed once become its arguments.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import casts, explicit_axes, jaxprs, trees
from jaxroll._core.jit import P, R
from jaxroll._core.state import State

_SETTINGS: Any = (jax.enable_x64, jax.numpy_dtype_promotion, jax.numpy_rank_promotion)
_traced_under_jit = jax.jit(lambda: jnp.zeros(()))  # gives a tracer there, though it has no inputs
# Intercepts `call` while a program is traced outside any `jit`.
_caller: contextvars.ContextVar[Any] = contextvars.ContextVar("caller", default=None)


def is_staging() -> bool:
    """Tells whether the caller is being traced into a compiled program."""
    return isinstance(_traced_under_jit(), jax.core.Tracer)


def call(function: Callable[..., R], *args: Any) -> R:
    """Calls a user's function, in a way that lets `jit` and `compiled` see it change."""
    caller = _caller.get()
    return function(*args) if caller is None else caller(function, args)


def jit(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`_core.jit.jit`, for a function that reaches users' functions through `call`."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> R:
            given = signature.bind(*args, **kwargs).arguments
            fixed = tuple((name, given.pop(name)) for name in static)
            for name, value in given.items():
                if not isinstance(value, jax.Array | State):
                    casts.check_host_integers(name, value)
            body = _positional(function, tuple(given), fixed)
            values = tuple(given.values())
            if is_staging() or jax.sharding.get_abstract_mesh().manual_axes:
                return _compile(body, lambda _: contextlib.nullcontext())((), values)
            leaves, structure = jax.tree.flatten(values)
            shapes = tuple(getattr(x, "shape", None) for x in leaves)
            return compiled(body, (structure, shapes))(*values)

        return run

    return decorate


def compiled(function: Callable[..., R], kind: Hashable = None) -> Callable[..., R]:
    """Returns `function` compiled with the users' functions as they are now.

    Each `kind` of call has its own program, and so traces only its own users' functions again.
    """
    return _cache(function, kind).current()


class _Trace(NamedTuple):
    """What a call of a user's function computed."""

    call: "_Call"
    jaxpr: Any
    structure: Any  # of its result
    constants: list[Any]

    def same_program(self, other: "_Trace") -> bool:
        return self.structure == other.structure and jaxprs.same_program(self.jaxpr, other.jaxpr)


class _Call:
    """A call of a user's function, without the values of its traced arguments."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        leaves = jax.tree.leaves(args)
        self._function = function
        self._structure = trees.structure(args)
        self._types = {i: _type(x) for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
        self._fixed = {i: x for i, x in enumerate(leaves) if i not in self._types}
        self._settings = tuple(setting.value for setting in _SETTINGS)
        self._mesh = jax.sharding.get_abstract_mesh()
        arguments = tuple(self._types.items()), tuple(map(id, self._fixed.values()))
        # The structure is text, since a static field may hold a tracer, which cannot be compared.
        self.key = function, str(self._structure), arguments, self._settings, self._mesh

    def trace(self) -> _Trace:
        """Traces the function as it is now."""

        def flat(traced: dict[int, jax.Array]) -> Any:
            leaves = traced | self._fixed
            return self._function(*self._structure.unflatten(leaves[i] for i in sorted(leaves)))

        with contextlib.ExitStack() as stack:
            for setting, value in zip(_SETTINGS, self._settings, strict=True):
                stack.enter_context(setting(value))
            stack.enter_context(jax.sharding.use_abstract_mesh(self._mesh))
            stack.enter_context(_calling_through(None))
            closed, shapes = jax.make_jaxpr(flat, return_shape=True)(self._types)
        # Copied, since a NumPy array can be changed in place.
        constants = [
            x if isinstance(x, jax.Array | jax.Ref) else np.array(x) for x in closed.consts
        ]
        return _Trace(self, closed.jaxpr, trees.structure(shapes), constants)


class _Program:
    """A jitted function, and the users' functions that went into it."""

    def __init__(self, function: Callable[..., Any], lifted: dict[Hashable, _Trace]) -> None:
        self.lifted = lifted  # the calls whose constants are arguments of the program
        self.frozen: dict[Hashable, _Trace] = {}  # those whose constants are compiled in
        self.run = _compile(function, self._tracing)

    def _tracing(self, constants: list[list[jax.Array]]) -> Any:
        given = dict(zip(self.lifted, constants, strict=True))

        def caller(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
            this = _Call(function, args)
            if this.key in given:
                trace = self.lifted[this.key]
                traced = [x for x in jax.tree.leaves(args) if isinstance(x, jax.core.Tracer)]
                results = jax.core.eval_jaxpr(trace.jaxpr, given[this.key], *traced)
                return trace.structure.unflatten(results)
            with _calling_through(None):
                result = function(*args)
            # A result that is not arrays cannot be traced, and the caller will refuse it.
            if this.key not in self.frozen and all(map(_is_array, jax.tree.leaves(result))):
                self.frozen[this.key] = this.trace()
            return result

        return _calling_through(caller)


class _Cache:
    """Holds a function's program, and replaces it when a user's function has changed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._program = _Program(function, {})

    def current(self) -> Callable[..., Any]:
        """Returns the program, with the constants that it takes as they are now."""
        program = self._program
        before = program.lifted | program.frozen
        try:
            now = {key: old.call.trace() for key, old in before.items()}
        except Exception:  # Tracing the program raises it again, with a note on the caller.
            now = {}
        if not all(key in now and now[key].same_program(old) for key, old in before.items()):
            program = _Program(self._function, {})
        else:
            changed = {
                key: now[key]
                for key, old in before.items()
                if key not in program.lifted
                and not all(map(jaxprs.same_value, old.constants, now[key].constants))
            }
            if changed:
                program = _Program(self._function, program.lifted | changed)
            # A closed-over tracer is of no use after the transformation that made it.
            found = (x for key in program.lifted for x in now[key].constants)
            if any(isinstance(x, jax.core.Tracer) for x in found):
                program = _Program(self._function, {})
        self._program = program
        constants = [jax.tree.map(jnp.asarray, now[key].constants) for key in program.lifted]
        return lambda *args: program.run(constants, args)


_cache = functools.lru_cache(maxsize=256)(lambda function, kind: _Cache(function))


@functools.lru_cache(maxsize=256)
def _positional(function: Callable[..., R], names: tuple[str, ...], fixed: Any) -> Callable[..., R]:
    def body(*values: Any) -> R:
        return function(**dict(zip(names, values, strict=True)), **dict(fixed))

    body.__name__ = function.__name__
    return body


def _compile(function: Callable[..., R], context: Callable[[Any], Any]) -> Callable[..., R]:
    """Returns a new jitted `run(constants, args)`: `function(*args)` in `context(constants)`."""

    def run(constants: Any, args: tuple[Any, ...]) -> R:
        with context(constants):
            return function(*args)

    run.__name__ = function.__name__
    return jax.jit(explicit_axes.with_auto_axes(run, ()))


@contextlib.contextmanager
def _calling_through(caller: Any) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


def _type(x: jax.Array) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(x)
    sharding = None if kind.sharding.mesh.empty else kind.sharding
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type, sharding=sharding)


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex)
