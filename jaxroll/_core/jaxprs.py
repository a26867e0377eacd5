"""Reading traced programs. This rests on JAX's names for its operations, as `fragile` does."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

# Operations that give the same floats wherever the compiler puts them.
_EXACT = frozenset(
    {"broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "dynamic_update_slice", "gather"}
    | {"iota", "max", "min", "neg", "pad", "pvary", "reshape", "rev", "scatter", "select_n"}
    | {"slice", "squeeze", "stack", "stop_gradient", "transpose"}
)
_MARK = "jaxroll counts "
_WHILE_TURNS = 128  # a guess, since the length of a `while` is not in its trace


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yields a program's operations at any depth. Their number tells whether to unroll it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def work(jaxpr: Any) -> int:
    """Counts the array elements that a program computes: a rough measure of its cost."""
    total = 0
    for equation in jaxpr.eqns:
        inner = sum(map(work, jaxprs_in_params(equation.params)))
        own = sum(math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        total += (inner * equation.params.get("length", 1)) or own
    return total


def substitute(jaxpr: Jaxpr, is_chosen: Callable[[Any], bool], new: Callable[..., Any]) -> Jaxpr:
    """Replaces the chosen operations by `new(equation, *inputs)`, also in calls and loops."""

    def in_parameter(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(in_parameter, value))
        if hasattr(value, "consts") and any(map(is_chosen, equations(value.jaxpr))):
            return value.replace(jaxpr=substitute(value.jaxpr, is_chosen, new))
        return value

    def in_equation(equation: Any) -> Any:
        if is_chosen(equation):
            call = jax.jit(lambda *inputs: new(equation, *inputs))
            [other] = jax.make_jaxpr(call)(*(x.aval for x in equation.invars)).eqns
            return equation.replace(primitive=other.primitive, params=other.params)
        if equation.primitive.name not in ("jit", "scan", "while", "cond"):
            return equation
        return equation.replace(params={k: in_parameter(x) for k, x in equation.params.items()})

    return jaxpr.replace(eqns=list(map(in_equation, jaxpr.eqns)))


def mark(x: jax.Array, amount: int) -> jax.Array:
    """Returns `x`, and leaves an amount in the trace for `sum_marks`. It compiles to nothing."""
    return checkpoint_name(x, f"{_MARK}{amount}")


def sum_marks(jaxpr: Any) -> int:
    """Adds up the marks that one run of a program may pass, in any of its branches."""
    total = 0
    for equation in jaxpr.eqns:
        name = equation.params.get("name")
        if equation.primitive.name == "name" and str(name).startswith(_MARK):
            total += int(name.removeprefix(_MARK))
        is_while = equation.primitive.name == "while"
        turns = _WHILE_TURNS if is_while else equation.params.get("length", 1)
        total += sum(turns * sum_marks(inner) for inner in jaxprs_in_params(equation.params))
    return total


def needed_for(jaxpr: Jaxpr, results: Container[int]) -> Jaxpr:
    """Returns the part of a program that these of its results, and its effects, come from."""
    return dce_jaxpr(jaxpr, [i in results for i in range(len(jaxpr.outvars))])[0]


def reads_outside_foreign_calls(jaxpr: Jaxpr, inputs: Sequence[Any]) -> bool:
    """Tells whether a program does more with these inputs than hand them to foreign code."""
    chosen = set(map(id, inputs))
    for equation in jaxpr.eqns:
        if equation.primitive.name == "ffi_call" or chosen.isdisjoint(map(id, equation.invars)):
            continue
        inners = list(jaxprs_in_params(equation.params))
        if not inners:
            return True
        for inner in inners:  # Calls, loops and branches take their operands last.
            pairs = zip(reversed(inner.invars), reversed(equation.invars), strict=False)
            if reads_outside_foreign_calls(inner, [x for x, outer in pairs if id(outer) in chosen]):
                return True
    return False


def origins(jaxpr: Jaxpr) -> list[Any]:
    """Returns the variable that each result is, looking into calls and loops that pass it on."""
    same: dict[Any, Any] = {}

    def origin(x: Any) -> Any:
        return x if isinstance(x, Literal) else same.get(x, x)

    for equation in jaxpr.eqns:
        if equation.primitive.name in ("jit", "shard_map", "scan"):
            [inner] = jaxprs_in_params(equation.params)
            given = {id(x): outer for x, outer in zip(inner.invars, equation.invars, strict=True)}
            for result, x in zip(equation.outvars, origins(inner), strict=True):
                if id(x) in given and given[id(x)].aval == result.aval:
                    same[result] = origin(given[id(x)])
    return list(map(origin, jaxpr.outvars))


def count_roundings(jaxpr: Jaxpr, results: Sequence[bool]) -> int:
    """Counts the float arithmetic that the chosen results come from.

    XLA may compute such a value once for each use, and round each differently.
    """

    def rounds(equation: Any) -> bool:
        if equation.primitive.name in _EXACT or any(jaxprs_in_params(equation.params)):
            return False
        return any(map(is_float, equation.invars)) and any(map(is_float, equation.outvars))

    return sum(map(rounds, equations(dce_jaxpr(jaxpr, list(results))[0])))


def is_float(variable: Any) -> bool:
    """Tells whether a program's variable holds floats."""
    return jax.dtypes.issubdtype(getattr(variable.aval, "dtype", bool), jnp.inexact)


def same_program(a: Jaxpr, b: Jaxpr) -> bool:
    """Tells whether two traces compute the same, given the same constants and arguments."""
    if a is b:
        return True
    twins: dict[Any, Any] = {}  # each variable of `a`, and its counterpart in `b`

    def declare(xs: Sequence[Any], ys: Sequence[Any]) -> bool:
        twins.update(zip(xs, ys, strict=False))
        return [x.aval for x in xs] == [y.aval for y in ys]

    def same_inputs(xs: Sequence[Any], ys: Sequence[Any]) -> bool:
        return len(xs) == len(ys) and all(map(same_input, xs, ys))

    def same_input(x: Any, y: Any) -> bool:
        if isinstance(x, Literal) and isinstance(y, Literal):
            return x.aval == y.aval and same_value(x.val, y.val)
        return not isinstance(x, Literal) and twins.get(x) is y

    def same_equation(x: Any, y: Any) -> bool:
        if x.primitive is not y.primitive or x.params.keys() != y.params.keys():
            return False
        # Custom derivative rules and debugging callbacks are new objects in every trace.
        # Comparing them would compile again at every call.
        names = {"call_jaxpr"} if "call_jaxpr" in x.params else set(x.params)
        if x.primitive.name == "debug_callback":
            names.discard("callback")
        return (
            same_inputs(x.invars, y.invars)
            and all(_same_parameter(x.params[name], y.params[name]) for name in names)
            and declare(x.outvars, y.outvars)
        )

    return (
        len(a.eqns) == len(b.eqns)
        and declare([*a.constvars, *a.invars], [*b.constvars, *b.invars])
        and all(map(same_equation, a.eqns, b.eqns))
        and same_inputs(a.outvars, b.outvars)
    )


def same_value(a: Any, b: Any) -> bool:
    """Compares host values by their bits, and JAX's arrays, which never change, by identity."""
    if a is b or isinstance(a, jax.Array | jax.Ref) or isinstance(b, jax.Array | jax.Ref):
        return a is b
    a = np.asarray(a)
    b = np.asarray(b)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()


def _same_parameter(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_same_parameter, a, b))
    if hasattr(a, "consts"):  # a closed jaxpr
        return same_program(a.jaxpr, b.jaxpr) and all(map(same_value, a.consts, b.consts))
    if isinstance(a, float | np.generic | np.ndarray):
        return same_value(a, b)
    return same_program(a, b) if isinstance(a, Jaxpr) else bool(a == b)
