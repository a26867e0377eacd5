"""Linear recurrences over time that stop at episode ends: returns, and running sums.

A CPU takes one step at a time. An accelerator composes steps by doubling, so that each element
covers 1, 2, 4, ... of them. The two add in different orders, and agree up to rounding. Both select
at a cut and never multiply by it, so NaN stays within its episode.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxroll._core import loops, platforms, trees


@jax.custom_jvp
def times(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b`, but a NaN in a result that goes unused stays out of shared gradients, as gamma's."""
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

    def stepwise(backup: Backup) -> jax.Array:
        own, decay, cut = backup

        def step(later: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            now = Backup(row[0], row[2] if decay.ndim else decay, row[1]).of(later)
            return now, now

        rows = (own, cut, decay) if decay.ndim else (own, cut)
        return loops.scan(step, jnp.zeros_like(own[0]), rows, reverse=True)[1]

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
    first: tuple[jax.Array, ...], xs: tuple[jax.Array, ...], done: jax.Array, decay: Any = None
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    """Sums each of `xs` over its episodes: `total = decay * total + x[t]`, and 0 after a `done`.

    Returns:
        The totals to go on from, which is what `first` is, and those at each step.
    """

    def add(totals: tuple, row: tuple) -> tuple:
        pairs = zip(totals, row, strict=True)
        return tuple((total if decay is None else decay * total) + x for total, x in pairs)

    def stepwise() -> tuple[tuple, tuple]:
        def step(totals: tuple, row: tuple[tuple, jax.Array]) -> tuple[tuple, tuple]:
            totals = add(totals, row[0])
            return trees.keep(~row[1], totals), totals

        return loops.scan(step, first, (xs, done))

    def doubling() -> tuple[tuple, tuple]:
        def solve(x: jax.Array, head: jax.Array) -> jax.Array:
            own = jnp.concatenate([head[None], x[1:]])
            cut = trees.align(shift(done, -1), x.ndim)
            return _solve(Backup(own, decay, cut), -1)

        totals = tuple(map(solve, xs, add(first, tuple(x[0] for x in xs))))
        return trees.keep(~done[-1], tuple(total[-1] for total in totals)), totals

    return platforms.choose(cpu=stepwise, default=doubling) if len(done) > 1 else stepwise()


def _solve(backup: Backup, direction: int) -> jax.Array:
    for level in range((len(backup.own) - 1).bit_length()):
        backup = _doubled(backup, level, direction)
    return backup.own


def _doubled(backup: Backup, level: int, direction: int) -> Backup:
    """Joins each map, which covers `2**level` steps, with the next in that direction of time."""
    own, decay, cut = backup
    varies = decay is not None and decay.ndim > 0
    if level and level % 2 == 0:
        # Levels that are fused into one kernel recompute each other, twice as often with each.
        own, cut, fixed = jax.lax.optimization_barrier((own, cut, decay if varies else None))
        decay = fixed if varies else decay
    steps = direction * 2**level
    own = Backup(own, decay, cut).of(shift(own, steps))
    if decay is not None:
        decay = times(decay, jnp.where(cut, 0, shift(decay, steps)) if varies else decay)
    return Backup(own, decay, cut | shift(cut, steps))
