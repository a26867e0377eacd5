"""Whole programs, from the command to the result: new processes, imports and compilation included.

The scripts are in `_programs/`, and each runs alone. The sides take turns. Each has a persistent
cache of its own, which is empty for its first run and full for its second. "Compile" is the time
in tracing, lowering and XLA, or in reading the cache. The note has the return that each reached.

All sides have the same networks, Flax's default initialization, loss, optimizer and numbers of
steps, and compile their initialization. What differs:

- jaxroll bootstraps at time limits, keeps a window of episodes, looks for NaN and faults, and shows
  progress. The peers take a time limit for a termination, and are one compiled call.
- By hand, each update sums its episodes. rejax keeps only each environment's last return, and does
  not evaluate. Its DQN is made to draw with replacement, which is faster than its own way.
"""

import dataclasses
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import matplotlib.font_manager

from benchmarks import _harness

SCRIPTS = Path(__file__).parent / "_programs"
README = Path(__file__).parents[1] / "README.md"
WORK = {
    "PPO, 4 envs, 500k steps": ("ppo", 4, 500_000),
    "PPO, 64 envs, 1M steps": ("ppo", 64, 1_000_000),
    "DQN, 16 envs, 65k steps": ("dqn", 16, 65_536),
}
PEERS = {"by_hand": "the same by hand", "rejax": "rejax"}
LEARNED = 100  # Random play scores 22.
NO_CACHE = {"JAX_ENABLE_COMPILATION_CACHE": "false"}


@dataclasses.dataclass
class Run:
    seconds: float
    compiling: float
    programs: int  # that went to XLA, or came from the cache
    score: float
    cpu_seconds: float | None = None


def run(home, *arguments, **variables):
    """Runs `measure.py` in a new process, and returns a `Run` for each line that it reports.

    The process has none of the user's cache settings, and whatever it caches goes under `home`.
    """
    inherited = {k: v for k, v in os.environ.items() if not re.match("JAX_.*CACHE", k)}
    inherited |= {
        "XDG_CACHE_HOME": str(home),
        "MPLCONFIGDIR": matplotlib.get_cachedir(),  # or the first to import gymnax lists all fonts
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # This process may hold most of a GPU's memory.
    }
    command = [sys.executable, SCRIPTS / "measure.py", *map(str, arguments)]
    before, start = os.times(), time.perf_counter()
    done = subprocess.run(command, env=inherited | variables, capture_output=True, text=True)
    seconds, after = time.perf_counter() - start, os.times()
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stderr}")
    runs = []
    for result, report in re.findall(r"(.*)\n(\{.*\})\n", done.stdout):
        figures, score = json.loads(report), float(re.search(r"nan|[\d.]+", result)[0])
        runs.append(Run(figures["seconds"], figures["compiling"], figures["programs"], score))
    if len(runs) == 1:
        runs[0].seconds = seconds
        runs[0].cpu_seconds = sum(after[2:4]) - sum(before[2:4])
    return runs


def in_rounds(one_round):
    """Calls `one_round(folder, *args) -> {name: Run}` in each round, once for all the rows."""

    @functools.cache
    def rounds(*args):
        results = []
        for _ in range(_harness.PROGRAM_ROUNDS):
            with tempfile.TemporaryDirectory() as folder:
                results.append(one_round(Path(folder), *args))
        return {name: [result[name] for result in results] for name in results[0]}

    return rounds


@in_rounds
def side_by_side(folder, sides, agent, *sizes):
    runs = {}
    for which in ("first", "second"):
        for side in sides:
            [runs[side, which]] = run(
                folder,
                SCRIPTS / f"{agent}_{side}.py",
                *sizes,
                JAX_COMPILATION_CACHE_DIR=str(folder / side),
                JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            )
    return runs


def readme_agent():
    blocks = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)
    return next(block for block in blocks if "driver.run(" in block)


@in_rounds
def readme_and_by_hand(folder):
    (folder / "readme.py").write_text(readme_agent(), encoding="utf-8")
    scripts = {"ours": folder / "readme.py", "theirs": SCRIPTS / "readme_by_hand.py"}
    return {name: run(folder, script, **NO_CACHE)[0] for name, script in scripts.items()}


@in_rounds
def example_twice(folder):
    return {name: run(folder, "-m", "jaxroll.examples.ppo")[0] for name in ("theirs", "ours")}


@in_rounds
def driver_twice(folder):
    runs = run(folder, "--again", SCRIPTS / "ppo_jaxroll.py", 16, 100_000, **NO_CACHE)
    return dict(zip(("theirs", "ours"), runs, strict=True))


def compare(ours, theirs, peer, clock="seconds"):
    def median(field):
        return [statistics.median(getattr(run, field) for run in runs) for runs in (ours, theirs)]

    ratios = [getattr(b, clock) / getattr(a, clock) for a, b in zip(ours, theirs, strict=True)]
    note = "return {:.0f} ({:.0f}); {:.0f} ({:.0f}) programs"
    note = note.format(*median("score"), *median("programs"))
    if not all(run.score >= LEARNED for run in ours + theirs):
        note += "; **a side did not learn**"
    if len(ratios) == 1:
        ratios *= 2  # Quartiles need two.
    return _harness.Row(peer, *median(clock), ratios, *median("compiling"), note=note)


def against(peer, which, work):
    sides = ("jaxroll", *(side for side in PEERS if side == "by_hand" or find_spec(side)))
    if peer not in sides:
        raise ModuleNotFoundError(f"No module named {peer!r}", name=peer)
    runs = side_by_side(sides, *work)
    return compare(runs["jaxroll", which], runs[peer, which], PEERS[peer])


def rows():
    yield (
        "whole program: the README's agent, in CPU seconds, with no cache",
        lambda: compare(**readme_and_by_hand(), peer=PEERS["by_hand"], clock="cpu_seconds"),
    )
    yield (
        "whole program: `examples.ppo` a second time",
        lambda: compare(**example_twice(), peer="the first time"),
    )
    yield (
        "whole program: a second `driver.run` in one process",
        lambda: compare(**driver_twice(), peer="the first, with its imports"),
    )
    for peer, label in PEERS.items():
        for name, work in WORK.items():
            for which in ("first", "second"):
                build = functools.partial(against, peer, which, work)
                yield f"whole program: {name}, {which} run, beside {label}", build
