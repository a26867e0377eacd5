"""One of two processes that save and restore together. It prints what each case gave, as JSON."""

import contextlib
import json
import resource
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxroll import checkpoint
from jaxroll.checkpoint import _disk, _hosts, _manifest

SIZE = 40_000


def values(n):
    return np.random.default_rng(n).random(SIZE, np.float32)


def tree(n):
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("env",)), jax.P("env"))
    return {"n": n, "x": jax.make_array_from_callback((SIZE,), split, lambda i: values(n)[i])}


def save(path, n):
    return outcome(lambda: checkpoint.save(path, tree(n)))


def restore(path, like=None):
    def saved_number():
        saved = checkpoint.restore(path, like or tree(0))
        for shard in saved["x"].addressable_shards:
            np.testing.assert_array_equal(shard.data, values(saved["n"])[shard.index])
        return saved["n"]

    return outcome(saved_number)


def restore_without_like(path):
    saved = checkpoint.restore(path)
    np.testing.assert_array_equal(saved["x"], values(saved["n"]))
    if jax.process_index() == 1:  # It needs no other process.
        assert checkpoint.describe(path)["shape"].tolist() == [(), (SIZE,)]
    return saved["n"]


def outcome(function):
    try:
        return function()
    except (OSError, ValueError, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"


def only_in(rank, context):
    return context if jax.process_index() == rank else contextlib.nullcontext()


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def ctrl_c():
    return mock.patch.object(
        ocp.PyTreeCheckpointHandler, "save", lambda *_, **__: signal.raise_signal(signal.SIGINT)
    )


def stale_listing(hidden, times):
    """Leaves an entry out of the first few listings that have it."""
    original, left = Path.iterdir, iter(range(times, 0, -1))
    return mock.patch.object(
        Path, "iterdir", lambda x: (y for y in original(x) if y.name != hidden or not next(left, 0))
    )


def cases(root, rank):
    path = root / "shared"
    yield "nothing saved", restore(path)
    save(path, 1)
    with only_in(1, mock.patch.object(_manifest, "load", return_value=_manifest.read(path))):
        yield "stale manifest", [save(path, 2), restore(path), save(path, 3), restore(path)]
    with only_in(0, stale_listing("ocdbt.process_1", 2)):
        yield "late shards", [save(path, 4), restore(path)]
    for failing in (0, 1):
        with only_in(failing, full_disk()):
            yield f"full disk in {failing}", [save(path, 5), restore(path)]
    with only_in(1, ctrl_c()):
        yield "ctrl-c", [save(path, 5), restore(path)]
    with _disk._locked(path) if rank == 0 else contextlib.nullcontext():  # locks when called
        yield "locked", [save(path, 5), restore(path)]
    yield "unlike", restore(path, tree(0) | {"extra": 0 if rank else None})

    _hosts._CACHE_SECONDS = 0
    with only_in(0, stale_listing("ocdbt.process_1", 100)):
        yield "unseen shards", [save(path, 5), restore(path)]
    yield "unshared restore", restore(root / "absent" if rank else path)
    shutil.copytree(path, own := root / f"copy-{rank}")
    yield "unshared save", [save(own, 5), restore(own)]
    yield "afterwards", [save(path, 6), restore(path)]
    yield "without like", restore_without_like(path)


if __name__ == "__main__":
    root, rank, address = Path(sys.argv[1]), int(sys.argv[2]), "127.0.0.1:7001"
    jax.distributed.initialize(
        address,
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=600,  # for busy machines
    )
    print(json.dumps(dict(cases(root, rank))))
