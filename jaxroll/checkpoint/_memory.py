"""How much memory is free, on the host and on a device."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def free_on(device: Any) -> int:
    """What a device has to spare even while an update runs."""
    stats = device.memory_stats() or {}
    peak = stats.get("peak_bytes_in_use", 0) + stats.get("peak_bytes_reserved", 0)
    return stats.get("bytes_limit", 0) - peak


def free_on_host() -> int:
    """The bytes that this process can still take."""
    import psutil

    return min([psutil.virtual_memory().available, *_free_in_cgroups()])


def _free_in_cgroups() -> Iterable[int]:
    """What is left under each limit of a container or a Slurm job, which psutil does not see."""
    versions = {
        "": ("memory.max", "anon"),
        "memory": ("memory.limit_in_bytes", "total_rss"),
    }
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in versions:
            continue
        limit, used = versions[controller]
        for group in (Path(name), *Path(name).parents):
            folder = _CGROUPS / controller / f".{group}"
            with contextlib.suppress(OSError, ValueError, KeyError):  # It has no limit.
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(stats[used])
