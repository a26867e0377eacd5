"""The loop over a rollout's steps, in the form that suits each platform. All give the same steps.

With many environments, a CPU resets only those that ended. A GPU pays for each kernel, so it draws
cheap resets before the loop and packs small arrays. A TPU gains most from unrolling.
"""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax

from jaxroll._core import fragile, jaxprs, loops, platforms, trees
from jaxroll._core.trees import PyTree
from jaxroll.collector import _packing, _resets
from jaxroll.envs import Env, _env

# `reset(source, done, now)` resets `now`, a batch of `(state, obs)`, where `done`. `source` is a
# key, or resets that were drawn before the loop.
Reset = Callable[[PyTree, jax.Array, PyTree], PyTree]

# Array elements computed by one reset. Above this a loop pays at any batch size and on any device.
_COSTLY = 50_000
# Below this many environments, or elements for them all, finding those that ended costs a CPU more
# than it saves.
_FEW_ENVS = 32
_LITTLE_WORK = 7000
# Resets that are drawn ahead take at most this much, and at most twice what the steps take.
_AHEAD_BYTES = 32 * 2**20
# A step of more operations gains little from unrolling, and takes long to compile.
_SHORT_STEP = 1000


def run(
    step: Callable,
    init: PyTree,
    xs: PyTree,
    env: Env,
    index: jax.Array,
    mode: str,
    traced: Any,
    cuts: bool,
) -> tuple[PyTree, PyTree]:
    """Scans `step(reset, carry, x)` over `xs`: the keys to act with, and the keys to reset with.

    The carry and the outputs are `[N, ...]` arrays. `traced` is one step with no reset, which
    returns a Transition, an Outcome, the policy's carry and the critic's value. `cuts` tells that
    `step` ends episodes too, and so needs resets even of an environment that resets itself.
    """
    act_keys, reset_keys = xs
    length = len(reset_keys)
    transition, outcome, _, value = traced.out_info
    resets_itself = outcome.obs is not None and not cuts

    def one_reset() -> PyTree:
        return _resets.draw(_env.take(env, index[:1] * 0), reset_keys[0], index[:1])

    reset = jax.make_jaxpr((lambda: None) if resets_itself else one_reset)()
    work = jaxprs.work(reset.jaxpr)
    costly = work > _COSTLY
    lazy = mode == "lazy" or (mode == "auto" and costly)
    chunk = max(1, len(index) // (128 if costly else 16))
    # Jitted, so that the reset is not traced again for each platform.
    draw = jax.jit(lambda key: _resets.draw(env, key, index))
    reset_lazily = jax.jit(lambda key, *args: _resets.lazy(chunk, env, key, index, *args))

    def reset_always(key: chex.PRNGKey, done: jax.Array, now: PyTree) -> PyTree:
        return trees.select(done, draw(key), now)

    lazily = functools.partial(step, reset_lazily)
    body = lazily if lazy else functools.partial(step, reset_always)
    if fragile.has_effects(traced.jaxpr.jaxpr, reset.jaxpr):  # `vmap` would refuse the choice below
        return loops.scan(body, init, xs)
    operations = sum(len(list(jaxprs.equations(x.jaxpr))) for x in (traced.jaxpr, reset))
    # Unroll by a divisor: a remainder is compiled apart, and joined to the other steps in a copy.
    unroll = next(n for n in (4, 5, 3, 2, 1) if length % n == 0)
    unroll = 1 if lazy or operations > _SHORT_STEP else unroll

    def on_cpu() -> Any:
        many = mode == "auto" and len(index) >= _FEW_ENVS and len(index) * work >= _LITTLE_WORK
        return loops.scan(lazily if many else body, init, xs)

    def on_gpu() -> Any:
        # Steps can share only the kernels that just the extras need, such as a critic's.
        shared = unroll if trees.nbytes((transition.extras, value)) else 1
        computed = (v.aval for x in jaxprs.equations(reset.jaxpr) for v in x.outvars)
        largest = max((trees.nbytes(x) for x in computed if hasattr(x, "dtype")), default=0)
        needed = length * len(index) * (trees.nbytes(reset.out_avals) + largest)
        allowed = min(_AHEAD_BYTES, 2 * length * trees.nbytes(transition))
        if lazy or resets_itself or needed > allowed:
            return _packing.scan(body, init, xs, unroll=shared)
        drawn = functools.partial(step, lambda fresh, done, now: trees.select(done, fresh, now))
        fresh = jax.vmap(draw)(reset_keys)
        return _packing.scan(drawn, init, (act_keys, fresh), unroll=shared)

    def on_tpu() -> Any:
        return loops.scan(body, init, xs, unroll=unroll)

    return platforms.choose(cpu=on_cpu, tpu=on_tpu, default=on_gpu)
