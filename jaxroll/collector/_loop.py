"""The loop over a rollout's steps, in the form that suits each platform. All give the same steps.

With many environments, a CPU resets only those that ended. A GPU pays for each kernel, so it draws
cheap starts before the loop and packs small arrays. A TPU gains most from unrolling.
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
        traced: The program of one step without a reset, which returns a Transition and an
            Outcome first.
    """
    length, rows = len(reset_keys), (xs, reset_keys)
    transition, outcome, *_ = traced.out_info
    resets_itself = outcome.obs is not None

    def one_start() -> PyTree:
        return _resets.draw(env._subset(index[:1] * 0), reset_keys[0], index[:1])

    reset = jax.make_jaxpr((lambda: None) if resets_itself else one_start)()
    costly = _work(reset.jaxpr) > _COSTLY
    lazy = mode == "lazy" or (mode == "auto" and costly)
    chunk = max(1, len(index) // (128 if costly else 16))
    # Jitted, so that the reset is not traced again for each platform.
    draw = jax.jit(lambda key: _resets.draw(env, key, index))
    draw_lazily = jax.jit(lambda key, *args: _resets.lazy(chunk, env, key, index, *args))

    def lazily(carry: PyTree, row: tuple[PyTree, jax.Array]) -> Any:
        return step(carry, row[0], functools.partial(draw_lazily, row[1]))

    def always(carry: PyTree, row: tuple[PyTree, jax.Array]) -> Any:
        return step(carry, row[0], lambda done, now: trees.select(done, draw(row[1]), now))

    def drawn(carry: PyTree, row: tuple[PyTree, PyTree]) -> Any:
        return step(carry, row[0], lambda done, now: trees.select(done, row[1], now))

    body = lazily if lazy else always
    # vmap refuses a choice of platform around a callback or a Ref. Collectives are no obstacle.
    if {type(x).__name__ for x in traced.jaxpr.effects | reset.effects} - {"NamedAxisEffect"}:
        return loops.scan(body, init, rows)
    operations = sum(1 for program in (traced.jaxpr, reset) for _ in _equations(program.jaxpr))
    # A remainder would be compiled apart, and joined to the other steps in a copy.
    unroll = next(n for n in (4, 5, 3, 2, 1) if length % n == 0)
    unroll = 1 if lazy or operations > _SHORT_STEP else unroll

    def on_cpu() -> Any:
        many = mode == "auto" and len(index) >= _FEW_ENVS
        return loops.scan(lazily if many else body, init, rows)

    def on_gpu() -> Any:
        # Unrolling pays where steps can share kernels: in what only the extras need, as a critic.
        shared = unroll if trees.nbytes(transition.extras) else 1
        computed = (v.aval for x in _equations(reset.jaxpr) for v in x.outvars)
        largest = max((trees.nbytes(x) for x in computed if hasattr(x, "dtype")), default=0)
        needed = length * len(index) * (trees.nbytes(reset.out_avals) + largest)
        allowed = min(_AHEAD_BYTES, 2 * length * trees.nbytes(transition))
        if lazy or resets_itself or needed > allowed:
            return packing.scan(body, init, rows, unroll=shared)
        return packing.scan(drawn, init, (xs, jax.vmap(draw)(reset_keys)), unroll=shared)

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
