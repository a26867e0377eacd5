"""`python -m benchmarks [WORD ...]` prints a Markdown table of the rows that match any word."""

import argparse
import importlib
import os
import pkgutil
import platform
import statistics
from importlib.metadata import PackageNotFoundError, version

import jax

import benchmarks
from benchmarks._harness import copy_bandwidth

COLUMNS = (
    "work",
    "peer",
    "jaxroll",
    "peer's time",
    "ratio (quartiles)",
    "target",
    "compile, s (peer's)",
    "copy bandwidth",
    "note",
)


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def cells(name, row):
    low, _, high = statistics.quantiles(row.ratios, n=4, method="inclusive")
    target = compiling = bandwidth = ""
    if row.target:
        target = f"{row.target:g}x" + ("" if round(row.ratio, 2) >= row.target else ", missed")
    if row.compile_seconds and row.peer_compile_seconds:
        compiling = f"{row.compile_seconds:.2f} ({row.peer_compile_seconds:.2f})"
    if row.bytes_moved:
        bandwidth = f"{row.bytes_moved / row.seconds / copy_bandwidth():.0%}"
    times = duration(row.seconds), duration(row.peer_seconds)
    ratio = f"**{row.ratio:.2f}x** ({low:.2f}-{high:.2f})"
    return name, row.peer, *times, ratio, target, compiling, bandwidth, row.note


def installed(package):
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return None


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="part of a row's name, or a module's name")
    words = [word.lower() for word in parser.parse_args().words]
    packages = filter(None, map(installed, ("jax", "gymnax", "flashbax", "rlax", "craftax")))
    print(
        f"{jax.devices()[0].device_kind} ({platform.machine()}, {os.cpu_count()} cores), "
        f"Python {platform.python_version()}, {', '.join(packages)}. "
        f"Copy bandwidth: {copy_bandwidth() / 1e9:.1f} GB/s.\n"
    )
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    modules = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if m.name[0] != "_"]
    if words and set(words) <= set(modules):
        modules, words = words, []
    skipped = []
    for module in modules:
        try:
            for name, measure in importlib.import_module(f"benchmarks.{module}").rows():
                if not words or any(word in name.lower() for word in words):
                    print("| " + " | ".join(cells(name, measure())) + " |", flush=True)
        except ModuleNotFoundError as error:
            skipped.append(f"{module} ({error})")
    if skipped:
        print(f"\nSkipped: {'; '.join(skipped)}.")


if __name__ == "__main__":
    main()
