"""Times jaxroll beside a peer: one process, interleaved, warmed up, with donated state.

A benchmark module has a function `rows()` that yields `(name, build)` pairs. `build()` returns a
`Comparison`, or a `Row` if it does its own timing. Nothing is built until a row is chosen.
"""

import dataclasses
import functools
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import _compilers

ROUNDS = 15
ROUND_SECONDS = 0.05
PROGRAM_ROUNDS = 1  # of whole programs, which take minutes
COMPILE_ROUNDS = 3
COMPILE_SECONDS = 10  # a program that takes longer is compiled once


@dataclasses.dataclass
class Side:
    """`step(state) -> state`. The state must hold all that is computed, or XLA drops the work."""

    step: Callable[[Any], Any]
    state: Any
    compiled: bool = True  # False for host code, which is called as it is


@dataclasses.dataclass
class Row:
    peer: str
    seconds: float
    peer_seconds: float
    ratios: list[float]  # the peer's time over ours, in each round
    compile_seconds: float | None = None
    peer_compile_seconds: float | None = None
    bytes_moved: int | None = None
    note: str = ""

    @property
    def ratio(self):
        return statistics.median(self.ratios)


class _Runner:
    def __init__(self, side):
        self.source, self.step, self.state, self.compilations = side.step, side.step, side.state, []
        if side.compiled:
            self.state = jax.block_until_ready(jax.tree.map(jnp.array, side.state))
            self.step = self.compile()
        self.calls = 1
        self.run()
        self.calls = max(1, round(ROUND_SECONDS / self.run()))

    def compile(self):
        jax.clear_caches()  # making the state may have traced the same functions
        start = time.perf_counter()
        # Without keep_unused, old outputs are not donated, and allocation is what gets timed.
        jitted = jax.jit(self.source, donate_argnums=0, keep_unused=True)
        compiled = jitted.lower(self.state).compile()
        self.compilations.append(time.perf_counter() - start)
        return compiled

    @property
    def compile_seconds(self):
        return statistics.median(self.compilations) if self.compilations else None

    def run(self):
        start = time.perf_counter()
        for _ in range(self.calls):
            self.state = self.step(self.state)
        jax.block_until_ready(self.state)
        return (time.perf_counter() - start) / self.calls


@dataclasses.dataclass
class Comparison:
    """Two sides that do the same work. `theirs` may list the peer's settings: the best counts."""

    ours: Side
    theirs: Side | list[Side]
    peer: str
    per_call: int = 1  # how many operations one `step` holds
    bytes_moved: int | None = None  # the least that one operation must copy
    note: str = ""
    rounds: int = ROUNDS

    @property
    def peers(self):
        return self.theirs if isinstance(self.theirs, list) else [self.theirs]

    def timed(self):
        """Times the two sides in turn."""
        a, candidates = _Runner(self.ours), [_Runner(side) for side in self.peers]
        b = candidates[0]
        if len(candidates) > 1:
            b = min(candidates, key=lambda runner: min(runner.run() for _ in range(3)))
        times = [(a.run() / self.per_call, b.run() / self.per_call) for _ in range(self.rounds)]
        if a.compilations and b.compilations and a.compile_seconds < COMPILE_SECONDS:
            for runner in (a, b) * (COMPILE_ROUNDS - 1):
                runner.compile()
        return Row(
            self.peer,
            statistics.median(x for x, _ in times),
            statistics.median(y for _, y in times),
            [y / x for x, y in times],
            a.compile_seconds,
            b.compile_seconds,
            self.bytes_moved,
            self.note,
        )

    def counted(self, chip):
        """Returns each side's `(cost, seconds to compile)`, for one `step` on `chip`."""

        def count(side):
            jax.clear_caches()
            start = time.perf_counter()
            compiled = _compilers.compile_for(chip, side.step, side.state)
            seconds = time.perf_counter() - start
            return _compilers.cost(compiled), seconds

        ours, *peers = map(count, (self.ours, *self.peers))
        return ours, min(peers, key=lambda pair: (pair[0].cycles, pair[0].launches))


def with_outputs(step, state):
    """Returns a side whose state ends in None, with zeros there like what `step` puts there."""
    outputs = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state)[-1])
    return Side(step, (*state[:-1], outputs))


@functools.cache
def copy_bandwidth():
    """Bytes per second that the device copies between two arrays larger than its caches."""
    x = jnp.zeros(2**26, jnp.float32)
    runner = _Runner(Side(lambda s: (s[0], s[0] + s[2], s[2] + 1), (x, x, jnp.float32(0))))
    return x.nbytes / min(runner.run() for _ in range(7))


def resident(field):
    """Bytes of this process's memory on Linux: "VmRSS" now, and "VmHWM" at its peak."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
