"""Asking a CPU's compiler for one kernel in place of many tiny ones.

XLA compiles and dispatches each fusion apart, and for a few numbers that costs far more than the
arithmetic. It makes one kernel of a small loop by moving it into a call with two attributes, which
are not documented. This module sets them on other calls.

Such a kernel runs on one core, and lacks many operations. `vmap` and sharding change both sizes
and operations, so the choice is made last of all, from the lowered function.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

P = ParamSpec("P")
R = TypeVar("R")

_HINTS = "mhlo.frontend_attributes"
_ONE_KERNEL = {"xla_cpu_small_call": "true", "inlineable": "false"}
_MAX_SIZE = 4095  # numbers in one array. XLA may give larger ones to a library, or to several cores
_PASSING = {"call", "case", "return", "while"}  # these hand on arrays of any size
_READING = {"dynamic_slice", "gather", "slice"}  # and these touch only a part of one
# A write counts its whole array: one that is not made in place would be a copy that no test sees.
_PLAIN = (
    {"abs", "add", "clamp", "divide", "maximum", "minimum", "multiply", "negate", "power"}
    | {"reduce", "remainder", "sign", "sqrt", "subtract", "compare", "is_finite", "select"}
    | {"and", "not", "or", "popcnt", "xor", "bitcast_convert", "convert", "constant", "iota"}
    | {"shift_left", "shift_right_arithmetic", "shift_right_logical", "broadcast_in_dim"}
    | {"concatenate", "pad", "reshape", "reverse", "transpose", "dynamic_update_slice"}
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Given:
    place: int  # among the leaves of the arguments


def one_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a function one kernel, if its work is small and it runs on one CPU device.

    It is traced at every call, so use it inside `jit`. It must return a tree of arrays.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        given = jax.tree.leaves((args, kwargs))
        places = {id(x): i for i, x in enumerate(given)}

        def one_kernel() -> Any:
            # An argument that is handed back stays outside, where XLA sees that it is unchanged.
            result = function(*args, **kwargs)
            return jax.tree.map(lambda x: _Given(places[id(x)]) if id(x) in places else x, result)

        return jax.tree.map(
            lambda x: given[x.place] if isinstance(x, _Given) else _mark_p.bind(x),
            jax.jit(one_kernel)(),
            is_leaf=lambda x: isinstance(x, _Given),
        )

    return call


def _mark_call(ctx: Any, result: Any) -> list[Any]:
    module = ctx.module_context
    # Sharding adds collectives later, and may do so to an exported program too.
    is_alone = getattr(module.axis_context, "num_devices", None) == 1
    is_final = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    if not (is_alone and is_final) or isinstance(result.owner, ir.Block):
        return [result]
    op = result.owner.operation
    is_new_call = op.name == "func.call" and _HINTS not in op.attributes
    if is_new_call and op.attributes["callee"].value.startswith("one_kernel"):
        hints = _ONE_KERNEL if _is_small(op, module.symbol_table) else {}
        op.attributes[_HINTS] = ir.DictAttr.get({k: ir.StringAttr.get(v) for k, v in hints.items()})
    return [result]


def _is_small(op: Any, functions: Any) -> bool:
    """Whether an operation, with all that it holds or calls, is plain work on small arrays."""
    kind = op.name.partition(".")[2]
    if kind not in _PASSING:
        if kind not in _READING and kind not in _PLAIN:
            return False
        arrays = op.results if kind in _READING else (*op.operands, *op.results)
        if any(math.prod(x.type.shape) > _MAX_SIZE for x in arrays):
            return False
    holder = functions[op.attributes["callee"].value] if kind == "call" else op
    blocks = (block for region in holder.regions for block in region)
    return all(_is_small(x.operation, functions) for block in blocks for x in block)


_mark_p = Primitive("one_kernel")  # returns its operand, and marks the call that made it
_mark_p.def_impl(lambda x: x)
_mark_p.def_abstract_eval(lambda x: x)
ad.defjvp(_mark_p, lambda tangent, _: tangent)
batching.defvectorized(_mark_p)
mlir.register_lowering(_mark_p, _mark_call, cacheable=False)  # a cached rule cannot see the call
