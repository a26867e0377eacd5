"""Finding the whole-buffer copies that a compiler can slip into a training step."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxroll._core import fragile, state, statics
from jaxroll._core.checks import describe
from jaxroll._core.display import format_bytes
from jaxroll._core.jit import unwrap
from jaxroll._core.trees import PyTree

__all__ = ["assert_in_place"]

_SHARE = 0.01  # arrays smaller than this share of the largest are not worth reporting

_DONATE = (
    "Donate the argument that holds it, with jax.jit(fn, donate_argnums=...), and return the "
    "updated buffer with the same shapes and shardings."
)
_REORDER = (
    "If you sample and then add, pass the whole sample as replay.add(..., after=sample). "
    "If a lax.cond or jnp.where chooses between buffers, use replay.add(..., mask=...) instead. "
    "Do not use a buffer again once you have added to it."
)


def assert_in_place(fn: Callable[..., Any], *args: PyTree) -> None:
    """Compiles `fn(*args)`, without running it, and raises if that copies a buffer.

    The buffers are the replay buffers within `args` or, if there are none, their largest array
    and those at least half its size. The answer holds for the backend, shapes and shardings of
    `args`, so check with the real ones.

    Args:
        fn: A step that returns the updated buffer. A jitted function is checked as it is, with its
            own donation; any other is compiled with all arguments donated.
        *args: Its arguments. `jax.eval_shape` descriptions will do, and take no memory.

    Raises:
        AssertionError: Says what is copied, and what to do about it.

    Examples:
        >>> from jaxroll import debug, replay
        >>> buf = replay.init(0.0, capacity=10_000)
        >>> debug.assert_in_place(lambda buf: replay.add(buf, 1.0), buf)
    """
    keywords: dict[str, Any] = {}
    if isinstance(fn, functools.partial) and hasattr(unwrap(fn.func), "lower"):
        args = (*fn.args, *args)
        keywords = fn.keywords
        fn = fn.func
    buffers = _buffers(args)
    if not buffers:
        raise ValueError("assert_in_place found no array in args: pass the arguments of fn.")
    jitted: Any = unwrap(fn)
    if not hasattr(jitted, "lower"):
        args = statics.freeze(args)
        jitted = jax.jit(
            lambda *x: statics.freeze(fn(*statics.thaw(x))), donate_argnums=tuple(range(len(args)))
        )
    with fragile.ignoring_unused_donations():  # Those that matter are reported below.
        lowered = jitted.lower(*args, **keywords)
    lowered = getattr(lowered, "lowered", lowered)  # Equinox's and NNX's `jit` wrap JAX's.
    compiled = lowered.compile()
    memory = compiled.memory_analysis()
    program = compiled.as_text()
    if memory is None or program is None:
        raise RuntimeError("This backend does not describe its compiled programs.")

    largest = max(_bytes(x) for _, x in buffers)
    buffers = [(name, x) for name, x in buffers if _bytes(x) >= _SHARE * largest]
    returned = {(x.shape, x.dtype) for x in jax.tree.leaves(lowered.out_info)}
    updated = [(name, x) for name, x in buffers if (x.shape, x.dtype) in returned]
    donated = {(x.shape, x.dtype) for x in jax.tree.leaves(lowered.args_info) if x.donated}
    kept = [(name, x) for name, x in updated if (x.shape, x.dtype) not in donated]
    if kept or memory.alias_size_in_bytes < sum(_bytes(x) for _, x in updated):
        name, x = max(kept or updated, key=lambda item: _bytes(item[1]))
        raise AssertionError(f"{_label(name, x)} is copied on every call. {_DONATE}")

    made = set(fragile.copies(program))
    # An instruction within a fusion takes no memory, and large temporaries may be the network's.
    spare = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    for name, x in buffers:
        bits = 8 * x.dtype.itemsize
        whole = (x.size, bits, "all-gather") in made
        copied = any(item[:2] == (math.prod(_shard_shape(x)), bits) for item in made)
        if (whole or copied) and spare >= _bytes(x):
            advice = "It is gathered onto every device: use it under jax.shard_map."
            raise AssertionError(
                f"{_label(name, x)} is copied within the step, whose temporaries take "
                f"{format_bytes(memory.temp_size_in_bytes)}. {advice if whole else _REORDER}"
            )


def _buffers(args: PyTree) -> list[tuple[str, Any]]:
    found = [
        (f"The {type(node).__name__} at args{jax.tree_util.keystr(path)}", x)
        for path, node in state.find(args)
        for x in state.storage(node)
    ]
    if found:
        return found
    leaves = [(path, x) for path, x in jax.tree.leaves_with_path(args) if hasattr(x, "dtype")]
    largest = max((_bytes(x) for _, x in leaves), default=0)
    return [(f"args{jax.tree_util.keystr(p)}", x) for p, x in leaves if 2 * _bytes(x) >= largest]


def _shard_shape(x: Any) -> tuple[int, ...]:
    sharding = getattr(x, "sharding", None)
    return x.shape if sharding is None else sharding.shard_shape(x.shape)


def _bytes(x: Any) -> int:
    return math.prod(_shard_shape(x)) * x.dtype.itemsize


def _label(name: str, x: Any) -> str:
    return f"{name} ({describe(x)}, {format_bytes(_bytes(x))})"
