"""The loop over a rollout's steps, in the form that suits each platform. All give the same steps.

A CPU resets only the environments that ended. A GPU pays for each kernel, so it draws cheap starts
before the loop and packs small arrays. A TPU gains more from unrolling than from either.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxroll._core import loops, packing, platforms, trees
from jaxroll._core.trees import PyTree
from jaxroll.collector import _resets
from jaxroll.envs import Env

# `restart(done, current)` puts starts into `current`, a batch of `(state, obs)`, where `done`.
Restart = Callable[[jax.Array, PyTree], PyTree]
Step = Callable[[PyTree, PyTree, Restart], tuple[PyTree, PyTree]]

# Array elements computed by one reset. Above this a loop pays at any batch size and on any device.
_COSTLY = 50_000
# Below this many environments, finding those that ended costs more than a cheap reset.
_FEW_ENVS = 32
# Starts that are drawn ahead take at most this much, and at most twice what the steps take.
_AHEAD_BYTES = 32 * 2**20
# A step of more operations gains little from unrolling, and takes long to compile.
_SHORT_STEP = 1000


def run(
    step: Step,
    init: PyTree,
    xs: PyTree,
    *,
    env: Env,
    index: jax.Array,
    reset_keys: jax.Array,
    mode: str,
    traced: Any,
) -> tuple[PyTree, PyTree]:
    """Scans `step(carry, x, restart)` over `xs`.

    Args:
        step: Its carry and outputs are `[N, ...]` arrays.
        init: The first carry.
        xs: One entry for each step.
        env: What to reset.
        index: The environments' numbers.
        reset_keys: One key for each step.
        mode: One of `_resets.MODES`.
        traced: The program of one step without a reset, whose first result is a Transition.
    """
    length = len(reset_keys)
    one_env = index[:1]
    reset = jax.make_jaxpr(lambda: _resets.draw(env._subset(one_env * 0), reset_keys[0], one_env))()
    costly = _work(reset.jaxpr) > _COSTLY
    draw = jax.jit(lambda key: _resets.draw(env, key, index))

    def lazily(carry: PyTree, row: tuple[PyTree, jax.Array]) -> Any:
        chunk = max(1, len(index) // (128 if costly else 16))
        return step(carry, row[0], lambda *args: _resets.lazy(chunk, env, row[1], index, *args))

    def always(carry: PyTree, row: tuple[PyTree, jax.Array]) -> Any:
        return drawn(carry, (row[0], draw(row[1])))

    def drawn(carry: PyTree, row: tuple[PyTree, PyTree]) -> Any:
        return step(carry, row[0], lambda done, current: trees.select(done, row[1], current))

    lazy = mode == "lazy" or (mode == "auto" and costly)
    body, rows = lazily if lazy else always, (xs, reset_keys)

    def on_cpu() -> Any:
        return loops.scan(
            lazily if mode == "auto" and len(index) >= _FEW_ENVS else body, init, rows
        )

    operations = sum(1 for program in (traced.jaxpr, reset) for _ in _equations(program.jaxpr))
    # A remainder would be compiled apart, and joined to the other steps in a copy.
    unroll = next(n for n in (4, 5, 3, 2, 1) if length % n == 0)
    unroll = 1 if lazy or operations > _SHORT_STEP else unroll

    def on_gpu() -> Any:
        transition = traced.out_info[0]
        # Unrolling pays where steps can share kernels: in what only the extras need, as a critic.
        scan = functools.partial(
            packing.scan, unroll=unroll if trees.nbytes(transition.extras) else 1
        )
        computed = (v.aval for x in _equations(reset.jaxpr) for v in x.outvars)
        largest = max((trees.nbytes(x) for x in computed if hasattr(x, "dtype")), default=0)
        ahead = length * len(index) * (trees.nbytes(reset.out_avals) + largest)
        if lazy or ahead > min(_AHEAD_BYTES, 2 * length * trees.nbytes(transition)):
            return scan(body, init, rows)
        return scan(drawn, init, (xs, jax.vmap(draw)(reset_keys)))

    def on_tpu() -> Any:
        return loops.scan(body, init, rows, unroll=unroll)

    return platforms.choose(cpu=on_cpu, tpu=on_tpu, default=on_gpu)


def _work(jaxpr: Any) -> int:
    """Counts the array elements that a program computes: a rough measure of its cost."""
    total = 0
    for equation in jaxpr.eqns:
        inner = sum(map(_work, jaxprs_in_params(equation.params)))
        own = sum(math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        total += inner * equation.params.get("length", 1) or own
    return total


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)
