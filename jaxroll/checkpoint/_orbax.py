"""Writing and reading one part with Orbax.

This calls Orbax's handler without its `Checkpointer`. That renames a folder, which some mounts
cannot, and leaves the other processes waiting when one fails. The manifest does the committing.
"""

import contextlib
import errno
import logging
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxroll._io import buckets, files, processes
from jaxroll.checkpoint import _folder, _hosts

_ERRNO = re.compile(r"os_error_code='(\d+)'")  # TensorStore reports these in a ValueError
_HTTP_FAILURE = re.compile(r"^(?:UNAVAILABLE|PERMISSION_DENIED|UNAUTHENTICATED|ABORTED)|CURL error")


def save(path: Path, arrays: dict[str, Any]) -> None:
    """Writes arrays to a new folder. Each process writes its shards, and the first their index."""
    import orbax.checkpoint as ocp  # takes a second, which a run that never saves is spared

    # Or this would wait on the signals of the program's own asynchronous Orbax saves. The options
    # leave out a barrier on the devices, which a thread may not use.
    alone = ocp.options.MultiprocessingOptions(None, active_processes={jax.process_index()})
    checkpointer = ocp.Checkpointer(_handler(), multiprocessing_options=alone)
    checkpointer.synchronize_next_awaitable_signal_operation_id()
    with processes.together(), buckets.accessing(path):
        # Orbax has the first process make this, and the others wait even if it fails.
        if not buckets.holds(path):
            (path / "array_metadatas").mkdir(parents=True, exist_ok=True)
        elif jax.process_count() > 1:  # A folder exists only while it has an object.
            buckets.write(path / "array_metadatas" / f"made_by_{jax.process_index()}", b"\n")
        with _syncing(path), _calling(path) as plain:
            _handler().save(plain, args=ocp.args.PyTreeSave(arrays))
        has_written = (path / f"ocdbt.process_{jax.process_index()}").exists()
    writers = processes.where(has_written)
    with processes.together(), buckets.accessing(path):
        if processes.is_first():
            # Orbax indexes the shards that it finds, and only logs it if there are none.
            shards = {path / f"ocdbt.process_{i}" for i in writers}
            _hosts.wait_to_see(path, lambda: shards <= set(path.iterdir()))
            with _syncing(path), _calling(path) as plain:
                _handler().finalize(plain)
            if not (path / "manifest.ocdbt").is_file():
                raise OSError(
                    f"Orbax wrote no index of the arrays in {path}. Save to another folder."
                )


def load(path: Path, shardings: dict[str, Sharding | None]) -> dict[str, Any]:
    """Reads some of a part's arrays onto their shardings, or into host memory."""
    import orbax.checkpoint as ocp

    options = {
        item: ocp.RestoreArgs(np.ndarray) if at is None else ocp.ArrayRestoreArgs(sharding=at)
        for item, at in shardings.items()
    }
    args = ocp.args.PyTreeRestore(dict.fromkeys(options, 0), options, partial_restore=True)
    try:
        with _calling(path) as plain:
            return _handler().restore(plain, args=args)
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises many types, plain Exception among them
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
            raise
        if buckets.holds(path) and type(error) in (OSError, PermissionError):
            raise
        raise _folder.damaged(path.parent.parent, f"Orbax cannot read {path}") from error


def _handler() -> Any:
    import orbax.checkpoint as ocp

    return ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False)


@contextlib.contextmanager
def _calling(path: Path) -> Iterator[Any]:
    """Yields the path to give Orbax, and turns a failure of the storage into one `OSError`."""
    from etils import epath

    with _ctrl_c_deferred(), _plain_name(path) as plain, _quiet(plain), buckets.accessing(path):
        try:
            yield epath.Path(plain)
        except Exception as error:
            cause = error.__cause__ or error  # Orbax wraps the error of a read.
            if buckets.holds(path) and _HTTP_FAILURE.search(str(cause)):
                raise buckets.failure(path, cause) from None
            found = _ERRNO.search(str(error))
            if number := int(found[1]) if found else getattr(error, "errno", None):
                raise OSError(number, os.strerror(number), str(path)) from None
            raise
    buckets.forget_listings(path)


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Lets Orbax's threads finish one part, since they cannot be stopped. A second Ctrl-C acts."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    received = []

    def defer(number: int, frame: Any) -> None:
        received.append((number, frame))
        signal.signal(number, previous)

    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        if not received:
            signal.signal(signal.SIGINT, previous)
        if received:  # perhaps only just now
            previous(*received[0])


@contextlib.contextmanager
def _plain_name(path: Path) -> Iterator[Path]:
    """Yields `path`, or a way to it by a link if Orbax would take it for a pattern of names."""
    if not set(path.as_posix()) & set("[*?\\"):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "arrays")
        link.symlink_to(path.parent, target_is_directory=True)
        yield link / path.name


@contextlib.contextmanager
def _quiet(path: Path) -> Iterator[None]:
    """Keeps Orbax from printing a traceback for each thread and each array when one fails.

    After a failure the filters stay, since the other arrays go on failing in the background.
    """
    orbax, asyncio = logging.getLogger("absl"), logging.getLogger("asyncio")
    previous = sys.unraisablehook

    def worth_logging(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        is_raised_too = record.name == "absl" and isinstance(error, OSError)
        return not (is_raised_too or path.as_posix() in str(error))

    def report(ignored: Any) -> None:
        if ignored.object is not None or str(ignored.exc_value) != "Event loop is closed":
            previous(ignored)

    orbax.addFilter(worth_logging)
    asyncio.addFilter(worth_logging)
    sys.unraisablehook = report
    yield
    orbax.removeFilter(worth_logging)
    asyncio.removeFilter(worth_logging)
    sys.unraisablehook = previous


@contextlib.contextmanager
def _syncing(path: Path) -> Iterator[None]:
    """Turns TensorStore's syncs off on a mount that refuses to sync folders, where they fail."""
    if buckets.holds(path) or files.sync(path):
        yield
        return
    from orbax.checkpoint._src.serialization import tensorstore_utils  # there is no public way

    settings: dict[str, Any] = tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT  # noqa: SLF001
    try:
        settings["file_io_sync"] = False
        yield
    finally:
        settings.pop("file_io_sync", None)
