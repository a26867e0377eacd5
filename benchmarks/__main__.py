"""`python -m benchmarks [WORD ...]` prints a Markdown table of the rows that match any word."""

import argparse
import functools
import importlib
import pkgutil

import jax

import benchmarks
from benchmarks import _compilers, _harness, _table

# These time work on the host, and have nothing to count.
HOST_MODULES = ("actors", "checkpoint", "driver", "host", "host_replay", "logs")
HOST_MODULES += ("compare", "devices", "programs")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="part of a row's name, or a module's name")
    parser.add_argument(
        "--compile-for",
        choices=_compilers.CHIPS,
        help="time nothing: count what that chip's compiler makes of each row. Needs no device",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=_harness.PROGRAM_ROUNDS,
        help="how often to run each whole program; one round of them all takes about four minutes",
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    _harness.PROGRAM_ROUNDS = options.rounds
    words, chip = [word.lower() for word in options.words], options.compile_for
    modules = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if m.name[0] != "_"]
    modules.remove("accelerator")  # a command, which times some of the others' rows
    if words and set(words) <= set(modules):
        modules, words = words, []
    if chip is None:
        print(f"{_table.machine()}\n")
        columns, cells = _table.TIME_COLUMNS, _table.time_cells
    else:
        jax.config.update("jax_platforms", "cpu")
        try:
            _compilers.device(chip)
        except RuntimeError as error:
            parser.exit(2, f"error: {error}\n")
        print(f"Compiled for the {chip}, and not run: counts, not times. {_table.software()}.\n")
        columns = _table.COUNT_COLUMNS[chip]
        cells = functools.partial(_table.count_cells, chip=chip)
        modules = [module for module in modules if module not in HOST_MODULES]
    print(_table.heading(columns), flush=True)
    skipped = []
    for module in modules:
        try:
            for name, build in importlib.import_module(f"benchmarks.{module}").rows():
                chosen = not words or any(word in name.lower() for word in words)
                if chosen and (row := cells(build())):
                    print(_table.line(name, *row), flush=True)
        except ModuleNotFoundError as error:
            skipped.append(f"{module} ({error})")
    if skipped:
        print(f"\nSkipped: {'; '.join(skipped)}.")


if __name__ == "__main__":
    main()
