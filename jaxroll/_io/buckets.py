"""Google Cloud Storage: `gs://` paths, and what `etils.epath` cannot do with them.

A bucket has no lock, append or rename. It can replace one object on the condition that nobody has
written it since it was looked at, and every guarantee here is built on that. The client retries
transient errors.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from jaxroll._core import extras

T = TypeVar("T")

_NAME = re.compile(r"gs://?([a-z0-9][\w.-]*)(/.*)?")  # Path drops the second slash
_UNSAFE = re.compile(r"[][*?#\\\r\n]|/\.\.(?:/|$)")
_CLIENTS = ("gcsfs", "aiohttp", "google", "requests", "tensorflow")
_DENIED = re.compile(r"Forbidden|\b40[13]\b|credentials", re.IGNORECASE)
_THREADS = 16


def locate(url: str) -> Path:
    """Returns the `epath.Path` of a `gs://` URL. Nothing is asked of the network."""
    unsafe = _UNSAFE.search(url)
    if unsafe:
        raise ValueError(f"{url} has {unsafe[0]!r} in it, which storage clients misread.")
    match = _NAME.fullmatch(url)
    if not match:
        raise ValueError(f"{url} names no bucket. Write gs://BUCKET/FOLDER.")
    extras.require("gcsfs", "gcs", url)
    from etils import epath

    path: Any = epath.Path(f"gs://{match[1]}{match[2] or ''}")
    return path


@contextlib.contextmanager
def accessing(path: Path) -> Iterator[None]:
    """Gives `epath` a fresh view of a bucket, and turns the clients' errors into `OSError`."""
    _forget_listings(path)
    try:
        yield
    except Exception as error:
        is_raw = type(error) is TimeoutError or str(error).startswith("Forbidden")
        if is_raw or type(error).__module__.startswith(_CLIENTS):
            raise failure(path, error) from error
        raise
    _forget_listings(path)  # The block may have written through another client.


def _forget_listings(path: Path) -> None:
    """Empties the cache of `epath`'s client, which would keep a bucket's listings for ever."""
    from etils import epath

    epath.backend.fsspec_backend.fs(path).invalidate_cache()


def failure(path: Path, error: BaseException) -> OSError:
    """Returns the error for a request that has failed for good."""
    cause = " ".join(str(error).split())[:400] or type(error).__name__
    if _DENIED.search(cause.replace(str(path).removeprefix("gs://"), "")):
        return PermissionError(
            f"No access to {path} ({cause}). Give this machine credentials that may use the "
            "bucket, as with `gcloud auth application-default login`."
        )
    return OSError(f"Cloud Storage failed at {path}: {cause}")


def check_access(path: Path) -> None:
    """Raises if a path in a bucket may not be listed, where `epath` would call it absent."""
    with accessing(path), contextlib.suppress(FileNotFoundError):
        _client().ls(str(path))


def listing(folder: Path) -> dict[str, dict[str, Any]]:
    """Describes every object below a folder, by its relative name."""
    prefix = str(folder).removeprefix("gs://").rstrip("/") + "/"
    with accessing(folder):
        try:
            found = _client().find(prefix, detail=True)
        except FileNotFoundError:
            return {}
    below = {name.removeprefix(prefix): x for name, x in found.items() if name.startswith(prefix)}
    return {name: x for name, x in below.items() if name and not name.endswith("/")}


def read(path: Path) -> bytes:
    """Returns an object in one request, so that it is whole even if it is being replaced."""
    with accessing(path):
        return _client().cat_file(str(path))


def write(path: Path, data: bytes, **condition: int) -> None:
    """Writes a whole object. A condition that does not hold is a `FileExistsError`."""
    from gcsfs.retry import GenerationMismatchError

    with accessing(path):
        try:
            _client().pipe_file(str(path), data, **condition)
        except GenerationMismatchError:
            raise FileExistsError(f"{path} has changed.") from None
        except FileNotFoundError:
            raise FileNotFoundError(f"Cannot write {path}: there is no such bucket.") from None


def replace(path: Path, content: Callable[[], bytes | None]) -> None:
    """Writes `content()`, unless that is None. If another write comes in between, starts again.

    `content` may check a condition elsewhere, such as who owns a run. It still holds at the write,
    provided that whoever changes it also writes this object.
    """
    while True:
        generation = 0  # of an object that does not exist
        with accessing(path), contextlib.suppress(FileNotFoundError):
            generation = int(_client().info(str(path)).get("generation", 0))
        data = content()
        if data is None:
            return
        with contextlib.suppress(FileExistsError):
            return write(path, data, if_generation_match=generation)


def copy(source: Path, generation: str, target: Path) -> None:
    """Copies one generation of an object within the storage."""
    with accessing(target):
        _client(version_aware=True).cp_file(f"{source}#{generation}", str(target))


def delete(path: Path, generation: str | None = None) -> None:
    """Deletes an object, if it exists and is still of that generation."""
    bucket, name, _ = _client().split_path(str(path))
    with accessing(path), contextlib.suppress(FileNotFoundError, FileExistsError):
        _client().call("DELETE", "b/{}/o/{}", bucket, name, ifGenerationMatch=generation)


def for_each(function: Callable[[T], object], items: Iterable[T]) -> None:
    """Makes requests side by side. After an error, those not yet begun are dropped."""
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(function, items))


@functools.cache
def _client(**options: Any) -> Any:
    import gcsfs

    return gcsfs.GCSFileSystem(
        use_listings_cache=False, finalize_on_close=True, requests_timeout=600, **options
    )
