"""Replaying a recurrent cell over stored steps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxroll._core import checks, loops, trees
from jaxroll._core.jit import scoped
from jaxroll._core.trees import PyTree
from jaxroll.collector._policy import reset_carry


@scoped
def unroll(
    cell: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]],
    params: PyTree,
    inputs: PyTree,
    done: jax.Array,
    start: PyTree,
    *,
    carry: PyTree,
    burn_in: int = 0,
    next_inputs: PyTree = None,
) -> tuple[PyTree, PyTree]:
    """Runs a recurrent cell over sequences, resetting its carry exactly as the collector did.

    Args:
        cell: `cell(params, input, carry) -> (output, carry)`, over a batch.
        params: Passed to `cell`.
        inputs: `[L, B, ...]`, usually `steps.obs`.
        done: `[L, B]`, `steps.done`. The step after a true flag sees the initial carry.
            `[L, B, A]` resets agents one by one, and every leaf of `carry` then starts with `A`.
            The collector resets only at an episode's end, so the policy must do the rest.
        start: `[B, ...]`, the carry that the policy was given at each sequence's first step.
            Have the policy return the carry it was given among its extras.
        carry: One environment's initial carry, as given to `collector.init`.
        burn_in: How many of the first steps only bring `start` up to date. No gradient flows
            through them or their outputs.
        next_inputs: Like `inputs`, usually `steps.next_obs`. The cell takes one more step into
            each, from the carry before any reset, so a time limit can be bootstrapped.

    Returns:
        The outputs `[L, B, ...]`, and the carry `[B, ...]` for the step after the last. With
        `next_inputs`, the outputs are a pair: those for `inputs`, and those for `next_inputs`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxroll import collector
        >>> count = lambda params, x, carry: (carry, carry + x)
        >>> done = jnp.array([[False], [True], [False]])
        >>> collector.unroll(count, None, jnp.ones((3, 1)), done, jnp.array([5.0]), carry=0.0)[0].T
        Array([[5., 6., 0.]], dtype=float32)
    """
    if jnp.ndim(done) not in (2, 3):
        raise ValueError(f"done: expected shape [L, B] or [L, B, A], got {jnp.shape(done)}.")
    done = checks.flags("done", done, done.shape)
    checks.leading("inputs", inputs, done.shape[:2])
    initial = trees.strong(carry)
    checks.leading("with done per agent, carry", initial, done.shape[2:])
    start = checks.conform("start", start, initial, done.shape[1:2])

    if checks.size("burn_in", burn_in, 0) >= len(done):
        raise ValueError(f"burn_in={burn_in} leaves none of the {len(done)} steps to learn from.")
    if next_inputs is not None:
        next_inputs = checks.conform("next_inputs", next_inputs, inputs)

    def step(now: PyTree, row: tuple[PyTree, PyTree, jax.Array]) -> tuple[PyTree, PyTree]:
        x, next_x, ended = row
        output, after = cell(params, x, now)
        after = checks.conform("the cell's carry", after, now)
        if next_inputs is not None:  # Here, so that no carry is kept: a transformer's are huge.
            output = (output, cell(params, next_x, after)[0])
        return reset_carry(ended, initial, after), output

    def run(now: PyTree, times: slice) -> tuple[PyTree, PyTree]:
        rows = jax.tree.map(lambda x: x[times], (inputs, next_inputs, done))
        last, outputs = loops.scan(step, now, rows)
        return outputs, last

    if not burn_in:
        return run(start, slice(None))
    early, start = jax.lax.stop_gradient(run(start, slice(burn_in)))
    late, last = run(start, slice(burn_in, None))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), early, late), last
