"""Locking a file or a folder, replacing or linking a file, and syncing to disk."""

import contextlib
import errno
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

TEMPORARY_SUFFIX = ".draft"
_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EPERM, errno.EACCES}


def lock(
    path: Path, *, busy: Exception, warning: str | None = None, descriptor: int | None = None
) -> contextlib.ExitStack:
    """Takes an exclusive lock without waiting. The system drops it however the process ends.

    Args:
        path: A lock file, named `*.lock`, which is made if need be. Or an existing file or folder,
            which is locked itself. Windows cannot lock a folder, or a file without shutting out
            its readers, so there `<path>.lock` stands in.
        busy: The error to raise if the lock is taken.
        warning: What to warn of on a file system without locks. The caller goes on unlocked.
        descriptor: An open descriptor of `path`, to save opening another. Closing it unlocks too.

    Returns:
        A context manager. Leaving or closing it unlocks.
    """
    is_lock_file = path.name.endswith(".lock") and not path.is_dir()
    if sys.platform == "win32" and not is_lock_file:
        path = path.with_name(path.name + ".lock")
        is_lock_file = True
    with contextlib.ExitStack() as stack:
        try:
            if is_lock_file:
                stack.enter_context(
                    filelock.FileLock(
                        path, blocking=False, fallback_to_soft=False, thread_local=False
                    )
                )
            else:
                if descriptor is None:
                    descriptor = stack.enter_context(_opened(path))
                _lock_in_place(path, descriptor)
        except filelock.Timeout:
            raise busy from None
        except OSError as error:
            if warning is not None:
                warnings.warn(f"{warning}: {error}", stacklevel=3)
        return stack.pop_all()


def _lock_in_place(path: Path, descriptor: int) -> None:
    locked = filelock.lock_descriptor(descriptor, blocking=False)
    # The holder may have replaced the file between our opening and locking it.
    if not (locked and os.path.samestat(os.fstat(descriptor), path.stat())):
        raise filelock.Timeout(str(path))


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` if the block ends well.

    A failure or a kill leaves the old file or the new one. With `durable`, so does a power cut.
    """
    temporary = path.with_name(path.name + TEMPORARY_SUFFIX)
    try:
        yield temporary
        if durable:
            sync(temporary)
        with contextlib.suppress(OSError):  # There may be no old file, or no modes on this mount.
            shutil.copymode(path, temporary)
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        sync(path.parent)


def link(source: Path, target: Path) -> None:
    """Gives a file that never changes a second name, or a copy on a mount that cannot link."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def sync(path: Path) -> bool:
    """Forces a file or a folder onto the disk. False if the mount cannot do that for a folder."""
    if sys.platform == "win32":  # It syncs neither folders nor files opened for reading.
        if not path.is_dir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        return True
    try:
        with _opened(path) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        if error.errno in _UNSUPPORTED and path.is_dir():
            return False
        raise
    return True


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
