"""Keeping several processes in step. All must make the same calls, in the same order."""

import builtins
import contextlib
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxroll._core import fragile

_WAIT_MS = 3_600_000  # for the slowest process to write one part of a checkpoint
_thread = threading.local()
_rounds = itertools.count()


@contextlib.contextmanager
def without_devices() -> Iterator[None]:
    """Makes this thread agree through JAX's coordinator. Only one thread at a time may.

    On the devices, its collectives would fall among training's in another order in each process.
    """
    _thread.without_devices = True
    try:
        yield
    finally:
        del _thread.without_devices


def is_first() -> bool:
    """Tells whether this is the process that decides."""
    return jax.process_index() == 0


def where(condition: bool) -> list[int]:
    """Returns the processes in which `condition` holds."""
    if jax.process_count() == 1:
        return [0] if condition else []
    if hasattr(_thread, "without_devices"):
        return sorted(_gather({} if condition else None))
    with jax.set_mesh(None):
        return np.flatnonzero(multihost_utils.process_allgather(np.int32(condition))).tolist()


def largest(values: Sequence[int]) -> list[int]:
    """Returns the largest of each value over all processes."""
    with jax.set_mesh(None):
        return np.max(multihost_utils.process_allgather(np.array(values, np.int32)), 0).tolist()


@contextlib.contextmanager
def together(
    *, alone: bool = False, message: str | None = None, shared: type[BaseException] = BaseException
) -> Iterator[None]:
    """Waits for all processes. If the block raises in one, it raises that kind of error in all.

    Args:
        alone: The block concerns only this process, so the others are not asked.
        message: If the block fails here, the others raise a RuntimeError with this instead.
        shared: The errors to tell the others of. Any other leaves at once, without waiting.
    """
    if alone:
        yield
        return
    try:
        yield
    except shared as error:
        told = error if message is None else RuntimeError(message)
        _broadcast(_describe(told), source=where(True)[0])
        raise
    failed = where(False)
    if failed:
        kind, args = _broadcast(None, source=failed[0])
        copy = getattr(builtins, kind)(*args)
        copy.add_note(f"This happened in process {failed[0]}.")
        raise copy


def from_first(function: Callable[[], Any]) -> Any:
    """Calls `function` in the first process, and returns its JSON value in all."""
    with together():
        value = function() if is_first() else None
    return _broadcast(value, source=0)


def _describe(error: BaseException) -> tuple[str, list[Any]]:
    """The built-in class and the arguments of an error like this one."""
    if isinstance(error, OSError) and error.errno:
        return "OSError", [error.errno, error.strerror, error.filename and str(error.filename)]
    kinds: tuple[type[BaseException], ...] = (FileNotFoundError, FileExistsError, PermissionError)
    kinds += (OSError, ValueError, TypeError, KeyboardInterrupt)
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    return kind.__name__, [str(error)]


def _broadcast(value: Any, *, source: int) -> Any:
    if jax.process_count() == 1:
        return value
    if hasattr(_thread, "without_devices"):
        return _gather(value if jax.process_index() == source else None).get(source)
    text = json.dumps(value).encode()
    is_source = jax.process_index() == source
    with jax.set_mesh(None):
        size = int(multihost_utils.broadcast_one_to_all(np.int32(len(text)), is_source))
        padded = max(4096, 1 << size.bit_length())  # few sizes, since each is compiled
        data = np.frombuffer(text[:size].ljust(padded), np.int32)
        return json.loads(multihost_utils.broadcast_one_to_all(data, is_source).tobytes())


def _gather(value: Any) -> dict[int, Any]:
    """Returns the JSON value of each process that has one."""
    client = fragile.coordinator()
    folder = f"jaxroll/{next(_rounds)}/"
    if value is not None:
        client.key_value_set(f"{folder}{jax.process_index()}", json.dumps(value))
    client.wait_at_barrier("jaxroll", _WAIT_MS)
    pairs = client.key_value_dir_get(folder)
    return {int(key.rpartition("/")[2]): json.loads(text) for key, text in pairs}
