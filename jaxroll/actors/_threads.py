"""Threads that do one job after another.

They are not an executor's, because Python waits for those at exit, and an environment can hang.
"""

import queue
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax

_STOP_SECONDS = 10.0


class Worker(threading.Thread):
    """A thread with the default device and the JAX settings for numbers of the one that made it."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._x64 = jax.enable_x64.value
        self._precision = jax.default_matmul_precision.value
        self._device = jax.default_device.value
        self.stopping = False
        self.start()

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Queues a call."""
        future: Future[Any] = Future()
        self._jobs.put((future, function, args))
        return future

    def check(self) -> None:
        """Ends the job that calls it, if the thread is to stop."""
        if self.stopping:
            raise StoppedError

    def stop(self) -> None:
        """Asks the thread to stop."""
        self.stopping = True
        self._jobs.put(None)

    def run(self) -> None:
        with (
            jax.enable_x64(self._x64),
            jax.default_matmul_precision(self._precision),
            jax.default_device(self._device),
        ):
            while self._do(self._jobs.get()):
                pass

    def _do(self, job: Any) -> bool:
        if job is None:
            return False
        future, function, args = job
        try:
            future.set_result(function(*args))
        except BaseException as error:
            error.add_note(f"Raised in the thread {self.name!r}.")
            future.set_exception(error)
        return True


class StoppedError(Exception):
    """What a job ends with when its thread is stopped."""


def stop_all(workers: list[Worker]) -> None:
    """Stops the threads, and waits a few seconds for them."""
    for worker in workers:
        worker.stop()
    deadline = time.monotonic() + _STOP_SECONDS
    others = [worker for worker in workers if worker is not threading.current_thread()]
    for worker in others:
        worker.join(max(deadline - time.monotonic(), 0))
    busy = [worker.name for worker in others if worker.is_alive()]
    if busy:
        warnings.warn(
            f"After {_STOP_SECONDS:g} s, these threads are still compiling or in a step: {busy}. "
            "Each ends when that does. Until then, its environment cannot be used.",
            stacklevel=4,
        )
