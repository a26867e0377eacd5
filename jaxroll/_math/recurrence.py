"""Recurrences over time that stop at episode ends: returns, running sums and maxima.

A CPU takes one step at a time. An accelerator composes steps by doubling, so that each element
covers 1, 2, 4, ... of them. The two add in different orders, and agree up to rounding. Both select
at a cut and never multiply by it, so NaN stays within its episode.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import loops, platforms, trees


@jax.custom_jvp
def times(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b`, whose gradient takes NaN and inf factors as 0, so they cannot spoil gamma's."""
    return a * b


@times.defjvp
def _times_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    a, b = (jnp.where(jnp.isfinite(x), x, 0) for x in primals)
    return times(*primals), tangents[0] * b + a * tangents[1]


class Backup(NamedTuple):
    """Maps a later value to `own + decay * later`, or to `own` where `cut`.

    `decay` is a scalar, or like `cut` broadcasts against `own`. None stands for 1.
    """

    own: jax.Array
    decay: Any
    cut: jax.Array

    def of(self, later: jax.Array) -> jax.Array:
        """Applies the map."""
        later = jnp.where(self.cut, 0, later)
        return self.own + (later if self.decay is None else times(self.decay, later))


def shift(x: jax.Array, steps: int = 1) -> jax.Array:
    """Returns `x[t + steps]` at each `t`, and zero outside the time axis."""
    edges = [(-steps, steps, 0)] + [(0, 0, 0)] * (x.ndim - 1)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), edges)


def backward(backup: Backup) -> jax.Array:
    """Returns `y[t] = backup[t].of(y[t + 1])`. The last step must be cut."""
    chex.assert_equal_rank([backup.own, backup.cut])
    chex.assert_equal_shape_prefix([backup.own, backup.cut], 1)

    def stepwise(backup: Backup) -> jax.Array:
        def step(later: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
            own, cut, decay = row
            now = Backup(own, backup.decay if decay is None else decay, cut).of(later)
            return now, now

        rows = backup.own, backup.cut, backup.decay if backup.decay.ndim else None
        return loops.scan(step, jnp.zeros_like(backup.own[0]), rows, reverse=True)[1]

    return platforms.choose(backup, cpu=stepwise, default=lambda backup: _solve(backup, 1))


def repeat(backup: Backup, count: int, last: jax.Array) -> jax.Array:
    """Applies `y[t] = backup[t].of(y[t + 1])` to all times at once, `count` times over."""

    def stepwise(backup: Backup, y: jax.Array) -> jax.Array:
        return loops.scan(lambda y, _: (backup.of(shift(y)), None), y, jnp.arange(count))[0]

    def doubling(backup: Backup, y: jax.Array) -> jax.Array:
        for level in range(count.bit_length()):
            if count >> level & 1:
                y = backup.of(shift(y, 2**level))
            backup = _doubled(backup, level, 1)
        return y

    return platforms.choose(backup, last, cpu=stepwise, default=doubling) if count else last


def running(
    first: tuple[jax.Array, ...],
    xs: tuple[jax.Array, ...],
    done: jax.Array,
    decay: Any = None,
    mask: jax.Array | None = None,
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    """Sums each of `xs` over its episodes: `total = decay * total + x[t]`, and 0 after a `done`.

    Where `mask` is false, `x[t]` counts as zero.

    Returns:
        The totals to pass as `first` in the next call, and the totals at each step.
    """
    chex.assert_tree_shape_prefix(xs, done.shape)
    chex.assert_tree_shape_prefix(first, done.shape[1:])

    def add(totals: tuple, row: tuple) -> tuple:
        pairs = zip(totals, row, strict=True)
        return tuple((total if decay is None else decay * total) + x for total, x in pairs)

    def masked(values: tuple, mask: jax.Array | None) -> tuple:
        return values if mask is None else trees.keep(mask, values)

    def stepwise() -> tuple[tuple, tuple]:
        def step(totals: tuple, row: tuple[tuple, jax.Array, Any]) -> tuple[tuple, tuple]:
            values, ends, counted = row
            totals = add(totals, masked(values, counted))
            return trees.keep(~ends, totals), totals

        return loops.scan(step, first, (xs, done, mask))

    def doubling() -> tuple[tuple, tuple]:
        def solve(x: jax.Array, head: jax.Array) -> jax.Array:
            own = jnp.concatenate([head[None], x[1:]])
            cut = trees.align(shift(done, -1), x.ndim)
            return _solve(Backup(own, decay, cut), -1)

        kept = masked(xs, mask)
        totals = tuple(map(solve, kept, add(first, tuple(x[0] for x in kept))))
        return trees.keep(~done[-1], tuple(total[-1] for total in totals)), totals

    return platforms.choose(cpu=stepwise, default=doubling) if len(done) > 1 else stepwise()


def running_max(first: jax.Array, x: jax.Array, done: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`running`, for the maximum of one array. It is `lowest` after a `done`."""

    def stepwise() -> tuple[jax.Array, jax.Array]:
        def step(best: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            best = jnp.maximum(best, row[0])
            return trees.select(row[1], lowest(best), best), best

        return loops.scan(step, first, (x, done))

    def doubling() -> tuple[jax.Array, jax.Array]:
        best = jnp.concatenate([jnp.maximum(first, x[0])[None], x[1:]])
        cut = ~shift(~done, -1)  # an episode, or the data, starts here
        for level in range((len(x) - 1).bit_length()):
            if level and level % 2 == 0:  # against fusion, as in `_doubled`
                best, cut = jax.lax.optimization_barrier((best, cut))
            best = trees.select(cut, best, jnp.maximum(best, shift(best, -(2**level))))
            cut |= shift(cut, -(2**level))
        return trees.select(done[-1], lowest(best[-1]), best[-1]), best

    return platforms.choose(cpu=stepwise, default=doubling) if len(done) > 1 else stepwise()


def lowest(x: jax.Array) -> jax.Array:
    """Returns an array like `x` that changes no maximum."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        return jnp.full_like(x, jnp.iinfo(x.dtype).min)
    return jnp.full_like(x, False if x.dtype == bool else -jnp.inf)


def _solve(backup: Backup, direction: int) -> jax.Array:
    for level in range((len(backup.own) - 1).bit_length()):
        backup = _doubled(backup, level, direction)
    return backup.own


def _doubled(backup: Backup, level: int, direction: int) -> Backup:
    """Joins each map, which covers `2**level` steps, with the next in that direction of time."""
    own, decay, cut = backup
    varies = decay is not None and decay.ndim > 0
    if level and level % 2 == 0:
        # Fused into one kernel, each level would compute the one before it twice.
        if varies:
            own, cut, decay = jax.lax.optimization_barrier((own, cut, decay))
        else:
            own, cut = jax.lax.optimization_barrier((own, cut))
    steps = direction * 2**level
    own = Backup(own, decay, cut).of(shift(own, steps))
    if decay is not None:
        decay = times(decay, jnp.where(cut, 0, shift(decay, steps)) if varies else decay)
    return Backup(own, decay, cut | shift(cut, steps))
