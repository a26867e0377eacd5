"""`Stop`: ending a run from its callback."""

import contextlib
from collections.abc import Callable, Iterator

from jaxroll.driver._result import Result


class Stop(Exception):
    """Raised by the `callback` of `run`, to end the run there without an error.

    The run saves, finishes its logs and its picture, and returns a `Result` with `stopped` set. It
    makes no further evaluation, and can be resumed. With several processes, one may raise it for
    all.

    Examples:
        >>> import jax
        >>> from jaxroll import driver
        >>> def enough(result):
        ...     if result.state >= 25:
        ...         raise driver.Stop
        >>> options = {"num_updates": 1000, "chunk_size": 10, "progress": False}
        >>> key = jax.random.key(0)
        >>> result = driver.run(lambda n, key: (n + 1, {}), 0, key, callback=enough, **options)
        >>> result.num_updates, result.stopped
        (30, True)
    """


def is_raised_by(callback: Callable[[Result], object] | None, result: Result) -> bool:
    """Calls the callback, if this process has one."""
    try:
        if callback is not None:
            callback(result)
    except Stop:
        return True
    return False


@contextlib.contextmanager
def refused_elsewhere() -> Iterator[None]:
    """Explains a `Stop` from a function that it leaves with an update or a row half done."""
    try:
        yield
    except Stop as error:
        raise RuntimeError(
            "driver.Stop ends a run only when callback= raises it, not update, evaluate or an "
            "output. The callback's argument has the latest metrics and evaluation."
        ) from error
