"""`Store`: a file or a folder, which may be on a disk or in a bucket.

Nothing else asks where a path lies. Only replacing a checkpoint and owning a run's folder have a
module for each, since a disk does those with locks and renames, and a bucket has neither.
"""

import errno
import io
import os
from pathlib import Path
from typing import BinaryIO

from jaxroll._core import fragile
from jaxroll._io import buckets, files


def at(path: Path) -> "Store":
    """Returns the store at a path from `paths.locate`, which gives a bucket an `epath.Path`."""
    return Store(path) if isinstance(path, Path) else Bucket(path)


class Store:
    """A path on a disk, with the operations that `Bucket` does in another way.

    For the rest, such as `is_file` and `iterdir`, use the path's own methods.
    """

    quick_bytes = 16 * 2**20  # Writing less takes about as long as handing it to a thread.
    part_scale = 1  # of the size of a checkpoint's parts
    keeps_shardings = True  # in each part, so that Orbax alone opens it with no arguments

    def __init__(self, path: Path) -> None:
        self.path = path

    def check_access(self) -> None:
        """Raises if the path would look absent only because this machine may not list it."""

    def absolute(self) -> Path:
        """Returns the path, with no links and no relative parts."""
        return self.path.resolve()

    def parent(self) -> Path:
        """Returns the folder above. That of a root or of a whole bucket is itself."""
        return self.path.resolve().parent

    def entries(self) -> tuple[list[str], list[str]]:
        """Returns the names of a folder's subfolders, without links, and of its files."""
        _, folders, names = next(os.walk(self.path), ("", [], []))
        return [name for name in folders if not (self.path / name).is_symlink()], names

    def size(self) -> int:
        """Returns a file's number of bytes."""
        return self.path.stat().st_size

    def open(self) -> BinaryIO:
        """Opens a file for reading."""
        return self.path.open("rb")

    def read(self) -> bytes:
        """Returns a whole file."""
        with self.open() as file:
            return file.read()

    def write(self, data: bytes) -> None:
        """Writes a whole file, and the folders above it. A failure leaves any old file."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(self.absolute(), durable=False) as temporary:
            temporary.write_bytes(data)

    def make_folder(self) -> None:
        """Makes this folder and those above it."""
        self.path.mkdir(parents=True, exist_ok=True)

    def can_sync(self) -> bool:
        """Tells whether syncing this folder succeeds. Some mounts refuse it."""
        return files.sync(self.path)

    def is_failure(self, error: Exception) -> bool:
        """Tells whether an error is the storage's, and not that of missing or damaged data."""
        return isinstance(error, OSError) and error.errno not in (None, errno.ENOENT)

    def as_os_error(self, error: Exception) -> OSError | None:
        """Returns the failure of the storage behind an error from Orbax, if there is one."""
        number = fragile.orbax_errno(error)
        return OSError(number, os.strerror(number), str(self.path)) if number else None


class Bucket(Store):
    """A path in Google Cloud Storage."""

    quick_bytes = 0
    part_scale = 4  # A part takes some twenty requests in a row, whatever its size.
    keeps_shardings = False  # If that write is refused, TensorStore repeats it for ever.

    def check_access(self) -> None:
        self.path.is_dir()

    def absolute(self) -> Path:
        return self.path

    def parent(self) -> Path:
        is_whole_bucket = "/" not in str(self.path).removeprefix("gs://").rstrip("/")
        return self.path if is_whole_bucket else self.path.parent

    def entries(self) -> tuple[list[str], list[str]]:
        names = [name for name, _ in buckets.listing(self.path, delimiter="/") if name.strip("/")]
        return [x[:-1] for x in names if x.endswith("/")], [x for x in names if not x.endswith("/")]

    def size(self) -> int:
        return int(buckets.describe(self.path).get("size", 0))

    def open(self) -> BinaryIO:
        return io.BytesIO(buckets.read(self.path))

    def write(self, data: bytes) -> None:
        buckets.write(self.path, data)

    def make_folder(self) -> None:
        """A bucket's folders exist only as the start of its objects' names."""

    def can_sync(self) -> bool:
        return True

    def is_failure(self, error: Exception) -> bool:
        # The errors from `buckets.failure` have no errno.
        return type(error) in (OSError, PermissionError) or super().is_failure(error)

    def as_os_error(self, error: Exception) -> OSError | None:
        if self.is_failure(error):  # It came from the path's own methods.
            return None
        cause = fragile.orbax_request_failure(error)
        return super().as_os_error(error) if cause is None else buckets.failure(self.path, cause)
