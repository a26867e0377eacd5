"""Finding, in a `shard_map`'s program, a gradient that is summed across devices a second time.

Like `jaxprs`, this rests on JAX's names for its operations.
"""

import enum
from typing import Any

from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from jaxroll._core.jaxprs import is_float


class _Mark(enum.IntEnum):
    """What a variable is. Where branches disagree, the largest counts."""

    CONSTANT = 0
    OTHER = 1
    SUMMED = 2  # a gradient that `jax.grad` has summed over the devices
    SPREAD = 3  # a summed gradient cast to varying, which is the first step of `psum` and `pmean`
    SUMMED_TWICE = 4


# These turn a gradient into a metric, such as its norm, which may be averaged.
_NOT_LINEAR = frozenset({"abs", "exp", "integer_pow", "log", "pow", "sqrt", "square"})


def is_summed_twice(jaxpr: Jaxpr) -> bool:
    """Tells whether `psum` or `pmean` gets a gradient that JAX has summed already."""
    seen: set[_Mark] = set()
    _follow(jaxpr, [_Mark.OTHER] * len(jaxpr.invars), seen, backward=False)
    return _Mark.SUMMED_TWICE in seen


def _follow(jaxpr: Jaxpr, inputs: list[_Mark], seen: set[_Mark], backward: bool) -> list[_Mark]:
    """Returns the marks of a program's results, given those of its last inputs. Adds to `seen`."""
    marks = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def read(x: Any) -> _Mark:
        return _Mark.CONSTANT if isinstance(x, Literal) else marks.get(x, _Mark.OTHER)

    for equation in jaxpr.eqns:
        is_backward = backward or "transpose(" in str(equation.source_info.name_stack)
        given = [read(x) for x in equation.invars]
        count = len(equation.outvars)
        bodies = [_follow(x, given, seen, is_backward) for x in jaxprs_in_params(equation.params)]
        if bodies:
            fitting = [found for found in bodies if len(found) == count] or [[_Mark.OTHER] * count]
            results = list(map(max, zip(*fitting, strict=True)))
        else:
            results = [_result(equation, given, is_backward)] * count
        seen.update(results)
        marks.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _result(equation: Any, given: list[_Mark], backward: bool) -> _Mark:
    name = equation.primitive.name
    if name.startswith("psum"):
        if backward:
            return _Mark.SUMMED
        return _Mark.SUMMED_TWICE if _Mark.SPREAD in given else _Mark.OTHER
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
