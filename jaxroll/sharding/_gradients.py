"""Finding, in a `shard_map`'s program, a gradient that is summed across devices a second time.

Like `jaxprs`, this rests on JAX's names for its operations.
"""

import enum
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from jaxroll._core.jaxprs import is_float


class _Mark(enum.IntEnum):
    """What a variable is. Where branches disagree, the largest counts."""

    CONSTANT = 0
    OTHER = 1
    SUMMED = 2  # a gradient that `jax.grad` has summed over the devices
    SPREAD = 3  # that, marked as varying, as `psum` and `pmean` first do


# What these make of a gradient is a metric, such as its norm, and may be averaged.
_NOT_LINEAR = frozenset({"abs", "exp", "integer_pow", "log", "pow", "sqrt", "square"})


class _FoundError(Exception):
    pass


def is_summed_twice(jaxpr: Jaxpr) -> bool:
    """Tells whether `psum` or `pmean` gets a gradient that JAX has summed already."""
    try:
        _follow(jaxpr, [_Mark.OTHER] * len(jaxpr.invars), backward=False)
    except _FoundError:
        return True
    return False


def _follow(jaxpr: Jaxpr, inputs: Sequence[_Mark], backward: bool) -> list[_Mark]:
    """Returns the marks of a program's results, given those of its last inputs."""
    marks = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def read(variables: Sequence[Any]) -> list[_Mark]:
        return [
            _Mark.CONSTANT if isinstance(x, Literal) else marks.get(x, _Mark.OTHER)
            for x in variables
        ]

    for equation in jaxpr.eqns:
        is_backward = backward or "transpose(" in str(equation.source_info.name_stack)
        given, count = read(equation.invars), len(equation.outvars)
        bodies = [_follow(body, given, is_backward) for body in jaxprs_in_params(equation.params)]
        if bodies:
            fitting = [found for found in bodies if len(found) == count] or [[_Mark.OTHER] * count]
            results = list(map(max, zip(*fitting, strict=True)))
        else:
            results = [_result(equation, given, is_backward)] * count
        marks.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _result(equation: Any, given: list[_Mark], backward: bool) -> _Mark:
    name = equation.primitive.name
    if name.startswith("psum"):
        if _Mark.SPREAD in given and not backward:
            raise _FoundError
        return _Mark.SUMMED if backward else _Mark.OTHER
    if _Mark.SUMMED not in given:
        return min(max(given, default=_Mark.CONSTANT), _Mark.OTHER)
    if name == "pvary":
        return _Mark.SPREAD
    if backward:
        return _Mark.SUMMED
    is_update = name in ("add", "sub") and _Mark.OTHER in given  # of parameters, or of moments
    is_square = name in ("mul", "dot_general") and set(given) == {_Mark.SUMMED}
    is_metric = is_square or name in _NOT_LINEAR or not all(map(is_float, equation.outvars))
    return _Mark.OTHER if is_update or is_metric else _Mark.SUMMED
