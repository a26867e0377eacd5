"""`gs://` paths."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, Self

from etils.epath import gpath

from jaxroll._core import extras
from jaxroll._io import buckets

_NAME = re.compile(r"gs://?([a-z0-9][\w.-]*)(/.*)?")  # Path drops the second slash
_UNSAFE = re.compile(r"[][*?#\\\r\n]|/\.\.(?:/|$)")


def locate(url: str) -> Any:
    """Returns the `BucketPath` of a `gs://` URL. Nothing is asked of the network."""
    unsafe = _UNSAFE.search(url)
    if unsafe:
        raise ValueError(f"{url} has {unsafe[0]!r} in it, which storage clients misread.")
    match = _NAME.fullmatch(url)
    if not match:
        raise ValueError(f"{url} names no bucket. Write gs://BUCKET/FOLDER.")
    extras.require("gcsfs", "gcs", url)
    # Or TensorStore waits for ever for an answer. It reads this once, before its first request.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(buckets.PATIENCE_SECONDS))
    return BucketPath(f"gs://{match[1]}{match[2] or ''}")


class BucketPath(gpath.PosixGPath):
    """An `epath.Path` on which the methods that jaxroll and Orbax call go through `buckets`.

    epath's own client keeps listings for ever, takes a failed request for an absent folder, and
    needs rights on the whole bucket.
    """

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        # Rights on the folder `team/` do not cover the name `team`. `is_dir` reports a denial.
        with contextlib.suppress(PermissionError):
            return bool(buckets.describe(self))
        return False

    def is_dir(self) -> bool:
        return any(buckets.listing(self, maxResults=1))

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name, _ in buckets.listing(self, delimiter="/") if name.strip("/"))

    def glob(self, pattern: str) -> Iterator[Self]:
        return (x for x in self.iterdir() if x.match(pattern))

    def read_text(self, encoding: str | None = None) -> str:
        return buckets.read(self).decode()

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        buckets.write(self, data.encode())
        return len(data)

    def unlink(self, missing_ok: bool = False) -> None:
        # Orbax deletes a file before writing it. A request that arrives late must not hit the new.
        found = buckets.describe(self)
        if found:
            buckets.delete(self, found["generation"])
