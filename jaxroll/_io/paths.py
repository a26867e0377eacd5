"""Turns a path that a user gives into a `Path`."""

import os
import re
from pathlib import Path

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")  # one slash, since Path drops the second


def local(path: str | os.PathLike[str]) -> Path:
    """Expands `~`, and refuses a URL, which would otherwise become a folder named `gs:`."""
    if _URL.match(os.fspath(path)):
        raise ValueError(
            f"{path} is a URL. Mount the storage, and give a path on the mount. Only driver.run, "
            "checkpoint, plot.video and what reads or plots logs take URLs, and only gs://."
        )
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError(f"{path} starts with a home folder that is not known") from None


def locate(path: str | os.PathLike[str]) -> Path:
    """As `local`, but a `gs://` URL becomes an `epath.Path`. Use the result through `stores.at`."""
    name = os.fspath(path)
    if not name.startswith("gs:/"):
        return local(path)
    from jaxroll._io import bucket_paths  # A program without buckets is spared importing epath.

    return bucket_paths.locate(name)
