"""Taking a traced step apart. Like `_core.jaxprs`, this rests on JAX's names for operations."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from jaxroll._core import jaxprs

_MOST_CONDITIONS = 5  # whose truth table is worked out


def flat(function: Callable[..., Any], *args: Any) -> Any:
    """Traces a function so that all uses of one condition read one variable.

    It opens the `jit` calls that return a bool, and computes once what is written twice.
    """
    nested = jax.make_jaxpr(function)(*args)
    return jax.make_jaxpr(lambda *xs: evaluate(nested, jax.tree.leaves(xs), {}))(*args)


def evaluate(
    closed: Any, args: Any, known: dict[Any, Any], change: Callable[..., Any] = lambda _, x: x
) -> list[Any]:
    """Runs a trace as `flat` describes, and replaces each value by `change(variable, value)`."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(x: Any) -> Any:
        return x.val if isinstance(x, Literal) else values[x]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        if equation.primitive.name == "jit" and any(map(_is_bool, equation.outvars)):
            results = evaluate(equation.params["jaxpr"], inputs, known)
        else:
            is_plain = not equation.effects and not list(jaxprs_in_params(equation.params))
            operation = (equation.primitive, str(equation.params)) if is_plain else object()
            signature = (operation, *map(_identity, inputs))
            if signature not in known:
                used = list(dict.fromkeys(x for x in equation.invars if not isinstance(x, Literal)))
                alone = _part(jaxpr, used, [equation], equation.outvars)
                # The inputs are kept, so that no other value takes their ids.
                known[signature] = jax.core.eval_jaxpr(alone, [], *map(read, used)), inputs
            results = known[signature][0]
        values.update((x, change(x, y)) for x, y in zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def causes(closed: Any, flag: Any, value: bool = True) -> list[tuple[Any, bool]]:
    """Follows a flag back to the conditions, with their values, of which any gives it `value`."""
    if isinstance(flag, Literal):
        return []
    needed = {id(flag)}
    nearest = []  # the conditions that lead to it through no other
    for equation in reversed(closed.jaxpr.eqns):
        for x in equation.outvars:
            if id(x) in needed and x is not flag and _is_bool(x) and x.aval.size == 1:
                nearest.append(x)
            elif id(x) in needed:
                needed.update(map(id, equation.invars))
    derive = between(closed, nearest, [flag]) if 0 < len(nearest) <= _MOST_CONDITIONS else None
    if derive is not None:
        others = [
            row
            for row in itertools.product((False, True), repeat=len(nearest))
            if derive([np.full(x.aval.shape, y) for x, y in zip(nearest, row, strict=True)])[0]
            != value
        ]
        if len(others) == 1:
            return [
                c for x, y in zip(nearest, *others, strict=True) for c in causes(closed, x, not y)
            ]
    return [(flag, value)]


def between(closed: Any, given: Sequence[Any], wanted: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns the function by which some variables come from others alone, if they do."""
    jaxpr = closed.jaxpr
    ids = set(map(id, given))
    # Each must be the only result of an operation, which is then left out.
    rest = [x for x in jaxpr.eqns if len(x.outvars) != 1 or id(x.outvars[0]) not in ids]
    if len(jaxpr.eqns) - len(rest) != len(given):
        return None
    known = [*jaxpr.constvars, *given]
    cut = _part(jaxpr, [*known, *jaxpr.invars], rest, wanted)
    cut = jaxprs.needed_for(cut, range(len(wanted)))
    if not set(cut.invars) <= set(known):
        return None

    def derive(xs: Sequence[Any]) -> list[Any]:
        values = dict(zip(known, [*closed.consts, *xs], strict=True))
        return jax.core.eval_jaxpr(cut, [], *(values[x] for x in cut.invars))

    return derive


def _part(jaxpr: Any, inputs: Sequence[Any], equations: list[Any], results: Sequence[Any]) -> Jaxpr:
    info = jaxpr.debug_info.with_unknown_names()
    return Jaxpr([], inputs, results, equations, debug_info=info)


def _is_bool(variable: Any) -> bool:
    return getattr(variable.aval, "dtype", None) == np.bool_


def _identity(x: Any) -> Any:
    return id(x) if isinstance(x, jax.Array | jax.Ref) or np.ndim(x) else repr(x)
