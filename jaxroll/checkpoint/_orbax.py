"""Writing and reading one part with Orbax.

This calls Orbax's handler without its `Checkpointer`. That renames a folder, which some mounts
cannot, and leaves the other processes waiting when one fails. The manifest does the committing.
"""

import contextlib
import logging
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

from jaxroll._core import fragile
from jaxroll._io import processes, stores
from jaxroll.checkpoint import _hosts, _manifest


def save(path: Path, arrays: dict[str, Any]) -> None:
    """Writes arrays to a new folder. Each process writes its shards, and the first their index."""
    import orbax.checkpoint as ocp  # takes a second, which a run that never saves is spared

    # Or this would wait on the signals of the program's own asynchronous Orbax saves. The options
    # leave out a barrier on the devices, which a thread may not use.
    alone = ocp.options.MultiprocessingOptions(None, active_processes={jax.process_index()})
    checkpointer = ocp.Checkpointer(_handler(path), multiprocessing_options=alone)
    checkpointer.synchronize_next_awaitable_signal_operation_id()
    with processes.together():
        stores.at(path).make_folder()
        with _syncing(path), _calling(path) as plain:
            _handler(path).save(plain, args=ocp.args.PyTreeSave(arrays))
        has_written = (path / f"ocdbt.process_{jax.process_index()}").exists()
    writers = processes.where(has_written)
    with processes.together():
        if processes.is_first():
            # Orbax indexes the shards that it finds, and only logs it if there are none.
            shards = {path / f"ocdbt.process_{i}" for i in writers}
            _hosts.wait_to_see(path, lambda: shards <= set(path.iterdir()))
            with _syncing(path), _calling(path) as plain:
                _handler(path).finalize(plain)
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
            return _handler(path).restore(plain, args=args)
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises many types, plain Exception among them
        if stores.at(path).is_failure(error):
            raise
        raise _manifest.damaged(path.parent.parent, f"Orbax cannot read {path}") from error


def _handler(path: Path) -> Any:
    import orbax.checkpoint as ocp

    # `load` has no use for Orbax's files of shard shapes, which take a third of a part's requests.
    on_devices = ocp.type_handlers.ArrayHandler(
        enable_write_sharding_file=stores.at(path).keeps_shardings, array_metadata_store=None
    )
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, on_devices), (np.ndarray, ocp.type_handlers.NumpyHandler())
    )
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=True, use_zarr3=False, type_handler_registry=registry
    )


@contextlib.contextmanager
def _calling(path: Path) -> Iterator[Any]:
    """Yields the path to give Orbax, and turns a failure of the storage into one `OSError`."""
    from etils import epath

    with _ctrl_c_deferred(), _plain_name(path) as plain, _quiet(plain):
        try:
            yield epath.Path(plain)
        except Exception as error:
            failure = stores.at(path).as_os_error(error)
            if failure is None:
                raise
            raise failure from None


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
        if received:  # Not `else`: a signal may arrive between the test above and the reset.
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
    orbax = logging.getLogger("absl")
    asyncio = logging.getLogger("asyncio")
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


def _syncing(path: Path) -> contextlib.AbstractContextManager[None]:
    """Turns TensorStore's syncs off on a mount that refuses to sync folders, where they fail."""
    return contextlib.nullcontext() if stores.at(path).can_sync() else fragile.orbax_without_syncs()
