"""An example's `--out` folder, which records the flags that a resumed run must repeat."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import filelock
import jax
from etils import epath
from jax.experimental import multihost_utils

from jaxroll import logs

# The flags in which a resumed run may differ from the one that it continues.
MAY_CHANGE = {"total_steps", "out", "resume", "checkpoint_seconds", "eval_every"}
MAY_CHANGE |= {"coordinator_address", "num_processes", "process_id"}
SEED_BITS = 64


@contextlib.contextmanager
def locked(out: str, flags: dict[str, Any]) -> Iterator[int]:
    """Keeps other examples out of the folder, and yields how many of its seed's bits the run uses.

    The first process does the work, and the others stop if it fails.
    """
    if not out:
        yield SEED_BITS
        return
    with contextlib.ExitStack() as stack:
        seed_bits = 0
        try:
            if jax.process_index() == 0:
                folder = _make_and_lock(out, stack)
                # Runs that recorded no number used 32 bits, and must go on with the same key.
                seed_bits = _record_flags(folder, flags).get("seed_bits", 32)
        finally:
            seed_bits = int(multihost_utils.broadcast_one_to_all(seed_bits))
        if not seed_bits:
            raise ValueError(f"Process 0 cannot use {out}. Its output says why.")
        yield seed_bits


def _make_and_lock(out: str, stack: contextlib.ExitStack) -> Path:
    if re.match(r"[A-Za-z][A-Za-z0-9+]+:/", out):  # A bucket has neither folders nor locks.
        logs.get_monitor_files(out)  # which says clearly why a URL cannot be used
        return cast(Path, epath.Path(out))
    try:
        folder = Path(out).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the latter for an unknown ~user
        raise ValueError(f"--out {out} cannot be made a folder: {error}") from None
    # The driver has a lock too, but takes it only after flags.json has been written.
    lock = filelock.FileLock(folder / ".flags.lock", blocking=False, fallback_to_soft=False)
    try:
        stack.enter_context(lock)
    except filelock.Timeout:
        raise ValueError(f"{folder} is in use by another run. Wait, or change --out.") from None
    except OSError:
        pass  # The file system has no locks, which the driver warns of.
    return folder


def _record_flags(out: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Records a new run's flags, or checks those of a resumed one. Returns the record."""
    file = out / "flags.json"
    fixed = {name: value for name, value in flags.items() if name not in MAY_CHANGE}
    if not (file.exists() and (out / "checkpoint").exists()):
        record = fixed | {"seed_bits": SEED_BITS}
        file.write_text(json.dumps(record, indent=2) + "\n")
        return record
    if not flags["resume"]:
        raise ValueError(f"{out} holds an earlier run. Pass --resume, or choose another --out.")
    record = json.loads(file.read_text())
    for name, value in record.items():
        if fixed.get(name, value) != value:
            option = "--" + name.replace("_", "-")
            raise ValueError(f"The run in {out} has {option} {value}, not {fixed[name]}.")
    return record
