"""JAX's own random numbers, bit for bit, without the loop that computes them on a CPU.

There, each split or draw is a loop of five passes over memory, which is also slow to compile.
With its rounds written out, it is one fused kernel. This edits a function's trace, and so the
function itself sees ordinary keys: it may keep them in its state, and mix them with others.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import random as extend
from jax.extend.core import primitives

from jaxroll._core import fragile, jaxprs, platforms, trees

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_DRAWS = (primitives.random_bits_p, primitives.random_split_p, primitives.random_fold_in_p)
# XLA takes very long to compile a program with many unrolled ciphers.
_MOST_DRAWS = 32


def unrolled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function of arrays with the same results, whose threefry keys draw in no loop."""

    def run(*args: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:  # Whoever debugs wants to see values.
            return function(*args)
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr = closed.jaxpr
        if sum(map(_is_draw, jaxprs.equations(jaxpr))) <= _MOST_DRAWS:
            jaxpr = jaxprs.substitute(jaxpr, _is_draw, _draw)
        results = jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(args))
        return trees.structure(shapes).unflatten(results)

    return run


def split(key: jax.Array, shape: int | tuple[int, ...]) -> jax.Array:
    """`jax.random.split`, unrolled."""
    return unrolled(lambda key: jax.random.split(key, shape))(key)


def _is_draw(equation: Any) -> bool:
    if equation.primitive not in _DRAWS:
        return False
    key = equation.invars[0].aval
    # Under `shard_map`, `_cipher`'s result is typed as varying by shard, and JAX's cipher's is not.
    # For widths other than 32, JAX mixes it with constants, and the two types would clash.
    if key.manual_axis_type.varying and equation.params.get("bit_width", 32) != 32:
        return False
    return key.dtype == jax.random.key_dtype("threefry2x32")


def _draw(equation: Any, key: jax.Array, *others: jax.Array) -> jax.Array:
    def with_kind(kind: Any) -> jax.Array:
        out = equation.primitive.bind(_as_kind(key, kind), *others, **equation.params)
        return _as_kind(out, "threefry2x32") if trees.is_key(out) else out

    return platforms.choose(cpu=lambda: with_kind(_UNROLLED), default=lambda: with_kind(_PLAIN))


def _as_kind(key: jax.Array, kind: Any) -> jax.Array:
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=kind)


def _with_own_cipher(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Changes one of threefry's functions, which JAX calls as it lowers a program."""

    def run(key: jax.Array, *args: Any) -> jax.Array:
        closed = jax.make_jaxpr(lambda: function(key, *args))()
        jaxpr = jaxprs.substitute(closed.jaxpr, _is_cipher, lambda _, *words: _cipher(*words))
        return fragile.computed_once(jax.core.eval_jaxpr(jaxpr, closed.consts)[0])

    return run


def _is_cipher(equation: Any) -> bool:
    return equation.primitive is extend.threefry2x32_p


def _cipher(*words: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011): two words of key, then two of counter."""
    shape = jnp.broadcast_shapes(*(x.shape for x in words))
    # Flat, since a CPU vectorizes only the last axis, which is often short.
    first, second, x, y = (jnp.broadcast_to(x, shape).ravel() for x in words)
    keys = (first, second, lax.bitwise_xor(lax.bitwise_xor(first, second), _PARITY))
    x = lax.add(x, keys[0])
    y = lax.add(y, keys[1])
    for i in range(1, 6):
        for bits in _ROTATIONS[(i - 1) % 2]:
            x = lax.add(x, y)
            low = lax.shift_right_logical(y, np.uint32(32 - bits))
            y = lax.bitwise_xor(x, lax.bitwise_or(lax.shift_left(y, np.uint32(bits)), low))
        x = lax.add(x, keys[i % 3])
        y = lax.add(lax.add(y, keys[(i + 1) % 3]), np.uint32(i))
    return x.reshape(shape), y.reshape(shape)


def _kind_of_key(name: str, change: Callable[..., Any]) -> Any:
    usual = extend.threefry_prng_impl
    functions = {x: change(getattr(usual, x)) for x in ("split", "random_bits", "fold_in")}
    return extend.define_prng_impl(
        key_shape=(2,), seed=usual.seed, name=name, tag=name, **functions
    )


_UNROLLED = _kind_of_key("unrolled", _with_own_cipher)
_PLAIN = _kind_of_key("plain", lambda same: same)  # so that no draw is replaced twice
