"""The Markdown table of a benchmark: what it ran on, and the cells of each row."""

import os
import platform
import statistics
from importlib.metadata import PackageNotFoundError, version

import jax

from benchmarks._harness import Comparison, copy_bandwidth

TIME_COLUMNS = (
    "jaxroll",
    "peer's time",
    "ratio (quartiles)",
    "compile, s (peer's)",
    "copy bandwidth",
    "note",
)
_LAUNCHES = ("launches (peer's)", "ratio")
_OTHER_COUNTS = ("waits (peer's)", "temporaries (peer's)", "compile, s (peer's)")
COUNT_COLUMNS = {
    "h100": (*_LAUNCHES, "submissions (peer's)", *_OTHER_COUNTS),
    "v5e": (*_LAUNCHES, *_OTHER_COUNTS, "estimated cycles (peer's)", "ratio"),
}


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def time_cells(built):
    row = built.timed() if isinstance(built, Comparison) else built
    low, _, high = statistics.quantiles(row.ratios, n=4, method="inclusive")
    compiling = bandwidth = ""
    if row.compile_seconds and row.peer_compile_seconds:
        compiling = f"{row.compile_seconds:.2f} ({row.peer_compile_seconds:.2f})"
    if row.bytes_moved:
        bandwidth = f"{row.bytes_moved / row.seconds / copy_bandwidth():.0%}"
    times = duration(row.seconds), duration(row.peer_seconds)
    ratio = f"**{row.ratio:.2f}x** ({low:.2f}-{high:.2f})"
    return row.peer, *times, ratio, compiling, bandwidth, row.note


def count_cells(comparison, chip):
    if not comparison.ours.compiled:
        return None
    (ours, seconds), (theirs, peer_seconds) = comparison.counted(chip)

    def pair(field, show=lambda n: f"{n / comparison.per_call:,.0f}"):
        return f"{show(getattr(ours, field))} ({show(getattr(theirs, field))})"

    def ratio(field):
        return f"**{getattr(theirs, field) / getattr(ours, field):.2f}x**"

    memory = pair("temporary_bytes", lambda n: f"{n / 1e6:,.1f} MB")
    launches = comparison.peer, pair("launches"), ratio("launches")
    others = pair("waits"), memory, f"{seconds:.1f} ({peer_seconds:.1f})"
    if chip == "h100":
        return *launches, pair("submissions"), *others
    return *launches, *others, pair("cycles"), ratio("cycles")


def installed(package):
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return None


def software():
    names = "jax", "gymnax", "flashbax", "rlax", "craftax", "gymnasium", "envpool"
    return ", ".join([f"Python {platform.python_version()}", *filter(None, map(installed, names))])


def machine():
    device = jax.devices()[0]
    name = device.device_kind if device.platform != "cpu" else "CPU, with no accelerator"
    host = f"{platform.machine()}, {os.cpu_count()} cores"
    return f"{name} ({host}), {software()}. Copy bandwidth: {copy_bandwidth() / 1e9:.1f} GB/s."


def line(*cells):
    return "| " + " | ".join(cells) + " |"


def heading(columns):
    return line("work", "peer", *columns) + "\n" + "|---" * (len(columns) + 2) + "|"
