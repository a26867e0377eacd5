"""Asking a CPU's compiler for one kernel in place of many tiny ones.

XLA compiles and dispatches each fusion apart, and for a few numbers that costs far more than the
arithmetic. It makes one kernel of a small loop by moving it into a call with two attributes, which
are not documented. This module sets them on other calls.

Such a kernel runs on one core, and lacks many operations. `vmap` and sharding change both sizes
and operations, so the choice is made last of all, from the lowered function.

XLA aborts the process if such a call has an operand that it does not read. Two steps below prevent
that. They rest on the order of XLA's passes, so a newer JAX than was tested gets plain code.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import dce_jaxpr

from jaxroll._core import ring

P = ParamSpec("P")
R = TypeVar("R")

IS_TESTED = jax.__version_info__ <= (0, 11, 2)
_HINTS = "mhlo.frontend_attributes"
_ONE_KERNEL = {"xla_cpu_small_call": "true", "inlineable": "false"}
MAX_SIZE = 4095  # numbers in one array. XLA may give larger ones to a library, or to several cores
_PASSING = {"call", "case", "optimization_barrier", "return", "while"}  # hand on arrays of any size
_READING = {"dynamic_slice", "gather", "slice"}  # touch only a part of one
# A write counts its whole array: one that is not made in place would be a copy that no test sees.
_PLAIN = (
    {"abs", "add", "clamp", "divide", "maximum", "minimum", "multiply", "negate", "power"}
    | {"reduce", "remainder", "sign", "sqrt", "subtract", "compare", "is_finite", "select"}
    | {"and", "not", "or", "popcnt", "xor"}
    | {"bitcast_convert", "convert", "real", "constant", "iota"}
    | {"shift_left", "shift_right_arithmetic", "shift_right_logical", "broadcast_in_dim"}
    | {"concatenate", "pad", "reshape", "reverse", "transpose", "dynamic_update_slice"}
)


def one_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a function one kernel, if its work is small and it runs on one CPU device.

    It is traced at every call, so use it inside `jit`. It must return a tree of arrays.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not IS_TESTED:
            return function(*args, **kwargs)
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        # An argument that is handed back stays outside, where XLA sees that it is unchanged.
        given = dict(zip(map(id, traced.jaxpr.constvars), traced.consts, strict=True))
        is_new = [id(x) not in given for x in traced.jaxpr.outvars]
        opened = traced.jaxpr.replace(constvars=[], invars=traced.jaxpr.constvars)
        jaxpr, used = dce_jaxpr(opened, is_new)

        def one_kernel(*operands: Any) -> tuple[list[Any], jax.Array]:
            # XLA may simplify away the other reads of an operand.
            return jax.core.eval_jaxpr(jaxpr, (), *operands), ring.zero_after(operands)

        results, zero = jax.jit(one_kernel)(*itertools.compress(traced.consts, used))
        new = (_mark_p.bind(x, zero, reads=sum(used)) for x in results)
        leaves = [given[id(x)] if id(x) in given else next(new) for x in traced.jaxpr.outvars]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return call


def _mark_call(ctx: Any, result: Any, zero: Any, *, reads: int) -> list[Any]:
    module = ctx.module_context
    # Sharding adds collectives later, and may do so to an exported program too.
    is_alone = getattr(module.axis_context, "num_devices", None) == 1
    is_final = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    if not (is_alone and is_final) or isinstance(zero.owner, ir.Block):
        return [result]
    op = zero.owner.operation
    is_new_call = op.name == "func.call" and _HINTS not in op.attributes
    if is_new_call and op.attributes["callee"].value.startswith("one_kernel"):
        op.attributes[_HINTS] = ir.DictAttr.get({})  # so that it is looked at once
        # `zero` reads no empty operand, and none that differentiation has added.
        sizes = [math.prod(x.type.shape) for x in op.operands]
        if 0 < reads == len(sizes) and all(sizes) and _is_small(op, module.symbol_table):
            hints: dict[str, Any] = {k: ir.StringAttr.get(v) for k, v in _ONE_KERNEL.items()}
            op.attributes[_HINTS] = ir.DictAttr.get(hints)
            # XLA would move a constant into the call, and leave its operand unread.
            with ir.InsertionPoint(op):
                for i, x in enumerate(op.operands):
                    op.operands[i] = stablehlo.OptimizationBarrierOp([x]).results[0]
    return [result]


def _is_small(op: Any, functions: Any) -> bool:
    """Whether an operation, with all that it holds or calls, is plain work on small arrays."""
    kind = op.name.partition(".")[2]
    if kind not in _PASSING:
        if kind not in _READING and kind not in _PLAIN:
            return False
        arrays = op.results if kind in _READING else (*op.operands, *op.results)
        if any(math.prod(x.type.shape) > MAX_SIZE for x in arrays):
            return False
    holder = functions[op.attributes["callee"].value] if kind == "call" else op
    blocks = (block for region in holder.regions for block in region)
    return all(_is_small(x.operation, functions) for block in blocks for x in block)


_mark_p = Primitive("one_kernel")  # returns its first operand, and marks the call behind both
_mark_p.def_impl(lambda x, zero, reads: x)
_mark_p.def_abstract_eval(lambda x, zero, reads: x)
ad.defjvp(_mark_p, lambda tangent, x, zero, reads: tangent, None)
batching.primitive_batchers[_mark_p] = lambda xs, axes, reads: (
    _mark_p.bind(*xs, reads=reads),
    axes[0],
)
mlir.register_lowering(_mark_p, _mark_call, cacheable=False)  # a cached rule cannot see the call
