"""Holding back Ctrl-C and SIGTERM until a run can stop without losing its state."""

import contextlib
import ctypes
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, cast

import jax


class Signals:
    """The signals that a run has received. Acted on mid-chunk, they would lose the donated state.

    A second Ctrl-C is not deferred. A second SIGTERM is, since launchers often pass on their own.
    """

    def __init__(self) -> None:
        self._received = {0}
        self._pressed_twice = False

    @property
    def number(self) -> int:
        """SIGTERM if it has come, or else SIGINT, or else 0."""
        return max(self._received)

    def add(self, number: int, _frame: object = None) -> None:
        """Records a signal, which may be another process's."""
        self._received.add(number)

    @contextlib.contextmanager
    def workers_interrupt_as_error(self) -> Iterator[None]:
        """Doesn't count a worker's KeyboardInterrupt as a second Ctrl-C.

        Ctrl-C also reaches the workers of an AsyncVectorEnv, which raises their errors again.
        """
        try:
            yield
        except KeyboardInterrupt as error:
            if self._pressed_twice or signal.SIGINT not in self._received:
                raise
            raise RuntimeError("Ctrl-C also stopped a process that update needs.") from error

    @contextlib.contextmanager
    def deferred(self, saving: bool) -> Iterator[None]:
        """Records signals during the block. After a SIGTERM, it ends with `SystemExit`."""
        try:
            with contextlib.ExitStack() as stack:
                if threading.current_thread() is threading.main_thread():
                    for number, handler in self._handlers(saving).items():
                        stack.enter_context(_handling(number, handler))
                yield
        except Exception as error:
            if self.number != signal.SIGTERM:
                raise
            traceback.print_exc()  # Raised, it would let a sweep that catches errors go on.
            raise SystemExit(128 + signal.SIGTERM) from error
        if self.number == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)

    def _handlers(self, saving: bool) -> dict[int, Any]:
        interrupt, terminate = map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))

        def first_interrupt(number: int, _frame: object) -> None:
            self.add(number)
            signal.signal(number, second_interrupt)

        def second_interrupt(number: int, frame: Any) -> None:
            self._pressed_twice = True
            cast(Any, interrupt)(number, frame)

        handlers: dict[int, Any] = {signal.SIGINT: first_interrupt} if callable(interrupt) else {}
        if saving:
            handlers[signal.SIGTERM] = self.add
        elif jax.distributed.is_initialized():
            # JAX's native handler only records the signal. `getsignal` gives the one it replaced.
            set_by_user = callable(terminate) or terminate == signal.SIG_IGN
            handlers[signal.SIGTERM] = terminate if set_by_user else self.add
        return handlers


@contextlib.contextmanager
def _handling(number: int, handler: Any) -> Iterator[None]:
    """Sets a handler, then puts back the previous one, even one that Python did not set."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            sigaction = ctypes.CDLL(None).sigaction
            native = ctypes.create_string_buffer(1024)  # larger than any `struct sigaction`
            sigaction(number, None, native)
            stack.callback(sigaction, number, native, None)
        stack.callback(signal.signal, number, signal.getsignal(number) or signal.SIG_DFL)
        signal.signal(number, handler)
        yield
