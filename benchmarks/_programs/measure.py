"""Runs a program, and then prints a line of JSON with the time that JAX spent compiling it.

python benchmarks/_programs/measure.py [--again] SCRIPT [ARGUMENT ...]
python benchmarks/_programs/measure.py -m MODULE [ARGUMENT ...]

With `--again`, the script's `main()` is then called a second time, which gets a line of its own.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import jax

spans = []


def record(event, start, end, **_):
    if event.startswith("/jax/core/compile/"):  # tracing, lowering, and XLA or reading the cache
        spans.append((start, end, "backend" in event))


def covered(spans):
    """Seconds within any of the spans. They overlap where a traced function traces another."""
    total = reached = 0
    for start, end, *_ in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def report(function, *args, **kwargs):
    spans.clear()
    start = time.perf_counter()
    function(*args, **kwargs)
    seconds = time.perf_counter() - start
    xla = [span for span in spans if span[2]]
    figures = {"seconds": seconds, "compiling": covered(spans), "xla": covered(xla)}
    print(json.dumps(figures | {"programs": len(xla)}), flush=True)


if __name__ == "__main__":
    jax.monitoring.register_event_time_span_listener(record)
    option = sys.argv.pop(1) if sys.argv[1] in ("-m", "--again") else None
    del sys.argv[0]
    if option == "-m":
        report(runpy.run_module, sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        names = {"__name__": "__main__"}
        report(exec, compile(Path(sys.argv[0]).read_bytes(), sys.argv[0], "exec"), names)
        if option:
            report(names["main"])
