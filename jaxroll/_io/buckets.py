"""Requests to Google Cloud Storage.

A bucket has no lock, append or rename. It can replace one object on the condition that nobody has
written it since it was looked at, and every guarantee here is built on that. The client retries
transient errors. No request needs a right outside the folder that it is about.
"""

import asyncio
import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any, TypeVar

from jaxroll._core import fragile

T = TypeVar("T")

PATIENCE_SECONDS = 60  # with a request that makes no progress, before it is sent again
_SLOWEST_UPLOAD = 2**16  # bytes a second
_DENIED = re.compile(r"(?i)Forbidden|\b40[13]\b|credentials|_DENIED|UNAUTHENTICATED|invalid_grant")
_THREADS = 16
_TRIES = 10  # of a conditional write


def failure(path: PurePath, cause: str) -> OSError:
    """Returns the error for a request that has failed for good."""
    if fragile.ORBAX_REFUSED_UPLOAD in cause:
        return _refused(path)
    cause = " ".join(cause.split())[:1000]
    if not _DENIED.search(cause.replace(str(path).removeprefix("gs://"), "")):
        return OSError(f"Cloud Storage failed at {path}: {cause}")
    file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    return PermissionError(
        f"No access to {path}{f' with {file}' if file else ''} ({cause}). The account needs "
        "storage.objects.list, get, create and delete there. A credentials file must hold a "
        "service account's key, or a user's login from `gcloud auth application-default login`: "
        "TensorStore, which moves a checkpoint's arrays, reads no other kind."
    )


def refuse_zonal(folder: PurePath) -> None:
    """Raises if the bucket is zonal, where a kill can leave an object half written."""
    bucket, prefix = _split(folder, "/")
    layout = {}
    # If one of these errors matters, the next request runs into it too.
    with contextlib.suppress(PermissionError, FileNotFoundError), _asking(folder) as client:
        layout = client.call("GET", "b/{}/storageLayout", bucket, prefix=prefix, json_out=True)
    if layout.get("locationType") == "zone":
        raise ValueError(
            f"{folder} is in a zonal bucket, which does not replace an object atomically, so a "
            "kill could lose the checkpoint. Use a regional or multi-region bucket."
        )


def listing(folder: PurePath, **query: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each object below a folder, with its relative name.

    With `delimiter="/"`, a subfolder stands for what is in it, and its name ends with a slash.
    """
    _, prefix = _split(folder, "/")
    return ((x["name"].removeprefix(prefix), x) for x in _list(folder, "/", **query))


def objects(folder: PurePath) -> dict[str, dict[str, Any]]:
    """Describes every object below a folder, by its relative name."""
    return {name: x for name, x in listing(folder) if name and not name.endswith("/")}


def describe(path: PurePath) -> dict[str, Any]:
    """Describes an object. The result is empty if there is none."""
    first = next(_list(path, "", maxResults=1), {})  # A name sorts before all that start with it.
    return first if first.get("name") == _split(path)[1] else {}


def read(path: PurePath) -> bytes:
    """Returns an object in one request, so that it is whole even if it is being replaced."""
    with _asking(path) as client:
        return client.cat_file(str(path))


def write(path: PurePath, data: bytes) -> None:
    """Writes a whole object."""
    if not _write(path, data):
        raise _refused(path)


def replace(path: PurePath, content: Callable[[], bytes | None]) -> None:
    """Writes `content()`, unless that is None. If another write comes in between, starts again.

    `content` may check a condition elsewhere, such as who owns a run. It still holds at the write,
    provided that whoever changes it also writes this object.
    """
    tried = None
    for _ in range(_TRIES):
        generation = int(describe(path).get("generation", 0))  # 0 stands for no object.
        data = content()
        if data is None:
            return
        if generation == tried:
            raise _refused(path)
        if _write(path, data, if_generation_match=generation):
            return
        tried = generation
    raise OSError(
        f"{path} changed during each of {_TRIES} tries to write it. Either another program keeps "
        "writing it, or the storage's answers are being lost. Stop that program, or try later."
    )


def copy(source: PurePath, generation: str, target: PurePath) -> None:
    """Copies one generation of an object within the storage."""
    with _asking(target, version_aware=True) as client:
        try:
            client.cp_file(f"{source}#{generation}", str(target))
        except FileExistsError:
            raise _refused(target) from None


def delete(path: PurePath, generation: str | None = None) -> None:
    """Deletes an object, if it exists and is still of that generation."""
    with _asking(path) as client, contextlib.suppress(FileNotFoundError, FileExistsError):
        client.call("DELETE", "b/{}/o/{}", *_split(path), ifGenerationMatch=generation)


def for_each(function: Callable[[T], object], items: Iterable[T]) -> None:
    """Makes requests side by side. After an error, those not yet begun are dropped."""
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(function, items))


def _split(path: PurePath, suffix: str = "") -> tuple[str, str]:
    """Returns the bucket, and the name in it."""
    bucket, _, name = f"{path}{suffix}".removeprefix("gs://").partition("/")
    return bucket, name


def _list(path: PurePath, suffix: str, **query: Any) -> Iterator[dict[str, Any]]:
    """Lists by prefix. When gcsfs's own `ls` and `info` find nothing, they ask the folder above."""
    bucket, prefix = _split(path, suffix)
    while True:
        page = {}
        with _asking(path) as client, contextlib.suppress(FileNotFoundError):
            page = client.call("GET", "b/{}/o", bucket, prefix=prefix, json_out=True, **query)
        yield from page.get("items", ())
        yield from ({"name": name} for name in page.get("prefixes", ()))
        query["pageToken"] = page.get("nextPageToken")
        if not query["pageToken"]:
            return


def _write(path: PurePath, data: bytes, **condition: int) -> bool:
    """Returns False if the storage answers 412, which means that some condition does not hold."""
    from gcsfs.retry import GenerationMismatchError

    with _asking(path) as client:
        try:
            client.pipe_file(str(path), data, **condition)
        except (GenerationMismatchError, FileExistsError):
            return False
        except FileNotFoundError:
            raise FileNotFoundError(f"Cannot write {path}: there is no such bucket.") from None
    return True


def _refused(path: PurePath) -> PermissionError:
    return PermissionError(
        f"Cloud Storage refuses to write {path} (412), though no other write came in between. A "
        "policy of the bucket or the organization, such as one that demands an encryption key, "
        "does that. Have the bucket set up to meet it, or use another."
    )


@contextlib.contextmanager
def _asking(path: PurePath, **options: Any) -> Iterator[Any]:
    """Yields the client, and turns its many kinds of error into `OSError`."""
    try:
        yield _client(PATIENCE_SECONDS, **options)
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:
        # fsspec hides the client's timeout behind one with no text.
        raise failure(path, str(error) or repr(error.__cause__ or error)) from error


@functools.cache
def _client(patience: float, **options: Any) -> Any:
    import aiohttp
    from gcsfs import core  # The default class adds gRPC calls about the whole bucket.

    async def with_deadline(request: Any, send: Any) -> Any:
        # aiohttp's timeout for reading starts only once the body is sent, and gcsfs does not retry
        # after its total timeout. So an upload that stalls needs this one.
        seconds = patience + int(request.headers.get("Content-Length", 0)) / _SLOWEST_UPLOAD
        try:
            return await asyncio.wait_for(send(request), seconds)
        except TimeoutError:
            raise aiohttp.ServerTimeoutError(f"no answer in {seconds:.0f} seconds") from None

    return core.GCSFileSystem(
        use_listings_cache=False,
        requests_timeout=aiohttp.ClientTimeout(sock_read=patience),
        session_kwargs={"middlewares": (with_deadline,)},
        **options,
    )
