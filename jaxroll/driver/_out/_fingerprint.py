"""Hashes of an update and of a state, which come out the same in every process."""

import enum
import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

from jaxroll._core import fragile, jaxprs, statics
from jaxroll._core.trees import is_key
from jaxroll.driver import _inputs
from jaxroll.driver._chunks._trace import Trace

_SAMPLE = 2**16  # elements that are read of a large array
_FEW = 256
# Their bodies take the operands, in the order in which the body happened to use them.
_CONTROL_FLOW = ("cond", "scan", "shard_map", "while")


def of_update(trace: Trace) -> str:
    """Hashes how the new state is computed. Metrics, names and `jit` do not count."""
    closed = trace.closed
    jaxpr = jaxprs.needed_for(closed.jaxpr, range(trace.num_leaves))
    known = {x: digest(i) for i, x in enumerate(closed.jaxpr.invars)}
    return digest(_results(jaxpr, known | _constants(closed)))


def of_state(state: Any) -> dict[str, str]:
    """Hashes each of the user's leaves. jaxroll's own states may hold the steps of a warm-up."""
    leaves = jax.tree.leaves(state)
    arrays = {name: _of_array(leaves[i]) for i, name in _inputs.own_leaves(state).items()}
    return arrays | {f"state{path}": _of_static(x) for path, x in statics.find(state).items()}


def _of_static(x: Any) -> str:
    return digest(getattr(x, "__name__", None) if callable(x) else _of_setting(x, None))


def _results(jaxpr: Jaxpr, known: dict[Any, str]) -> list[str]:
    """Hashes each result from its operands, so the order in which Python traced them is free."""

    def read(x: Any) -> str:
        return _of_array(x.val) if isinstance(x, Literal) else known[x]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if equation.primitive.name == "jit":
            results = _call(equation.params["jaxpr"], operands)
        else:
            whole = _of_equation(equation.primitive.name, equation.params, operands)
            results = [digest(whole, i) for i in range(len(equation.outvars))]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _of_equation(name: str, params: dict[str, Any], operands: list[str]) -> str:
    given = None
    if name in _CONTROL_FLOW:
        given = [digest(x, operands[:i].count(x)) for i, x in enumerate(operands)]
        operands = sorted(operands)
    settings = {key: _of_setting(x, given) for key, x in sorted(params.items()) if key != "name"}
    if given and name == "while":  # The condition's own constants come before those of the body.
        own = params["cond_nconsts"]
        given = given[:own] + given[own + params["body_nconsts"] :]
        settings["cond_jaxpr"] = _call(params["cond_jaxpr"], given)
    return digest(name, operands, settings)


def _call(program: Any, operands: list[str] | None = None) -> list[str]:
    jaxpr = getattr(program, "jaxpr", program)
    operands = operands or [digest(i) for i in range(len(jaxpr.invars))]
    known = dict(zip(reversed(jaxpr.invars), reversed(operands), strict=False))
    return _results(jaxpr, known | _constants(program))


def _constants(program: Any) -> dict[Any, str]:
    variables = getattr(program, "jaxpr", program).constvars
    return dict(zip(variables, map(_of_array, getattr(program, "consts", ())), strict=True))


def _of_setting(x: Any, operands: list[str] | None) -> Any:
    """Leaves out functions and other objects, whose text differs from one process to the next."""
    if isinstance(x, Jaxpr) or hasattr(x, "consts"):
        return _call(x, operands)
    if isinstance(x, tuple | list):
        return [_of_setting(part, operands) for part in x]
    return str(x) if isinstance(x, int | float | str | np.generic | np.dtype | enum.Enum) else None


def _of_array(x: Any) -> str:
    if isinstance(x, jax.Ref):  # It changes while the run goes on.
        return ""
    if is_key(x):
        x = jax.random.key_data(x)
    step = (np.size(x) // _SAMPLE) | 1  # odd, so as not to stay in one column
    if isinstance(x, jax.Array):
        shards = {str(shard.index): shard.data for shard in x.addressable_shards}.values()
        with jax.set_mesh(None):
            samples = (fragile.alias(y) if step == 1 else _every(y, step) for y in shards)
            values = np.concatenate([np.asarray(y).ravel() for y in samples])
    else:
        values = np.asarray(x).flat[::step]
    is_exact = values.size > _FEW and not isinstance(x, jax.Array)
    if is_exact or not jnp.issubdtype(values.dtype, jnp.floating):
        return digest(np.shape(x), values.tobytes())
    # Rounded, since an initializer's last bits may depend on threads, or on a GPU's tuning.
    values = values.astype(np.float64)
    if values.size <= _FEW:
        return digest(np.shape(x), [f"{value:.5g}" for value in values])
    weighted = np.where(np.isfinite(values), values, 0) * (2 + np.cos(np.arange(values.size)))
    return digest(np.shape(x), [f"{np.maximum(y, 0).mean():.4g}" for y in (weighted, -weighted)])


@functools.partial(jax.jit, static_argnums=1)
def _every(x: jax.Array, step: int) -> jax.Array:
    return x.ravel()[::step]


def digest(*parts: Any) -> str:
    """Hashes values whose text is the same in every process."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
