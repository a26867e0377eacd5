"""A run's `out` folder in a bucket.

The logs grow in a temporary folder, and are uploaded whole. No job can hold a lock, since a
pre-empted one would never release it. So the newest job writes its token to `.lock`, and every
other write is conditional on that token: see `buckets.replace`.
"""

import contextlib
import json
import shutil
import socket
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

from jaxroll import logs
from jaxroll._io import buckets
from jaxroll.checkpoint import _bucket, _manifest
from jaxroll.driver._out import _folder, _kept
from jaxroll.logs import _labels

_UPLOAD_SECONDS = 30.0
_UPLOAD_SHARE = 0.1  # of the time, at most, as the logs grow


class BucketFolder(_folder.Folder):
    """Keeps a local copy of a run's logs, and keeps a job that has been replaced from writing."""

    path: Path
    local: Path

    def __init__(self, path: Path, subfolders: list[str]) -> None:
        super().__init__(path, subfolders)
        self._token = json.dumps({"host": socket.gethostname(), "job": uuid.uuid4().hex}).encode()
        self._uploaded: dict[str, tuple[int, int]] = {}  # each file's size and time
        self._next_upload = time.monotonic() + _UPLOAD_SECONDS
        self._replaced = False

    def check_logs(self, start: int, labels: _labels.Labels, *, resuming: bool) -> None:
        with contextlib.suppress(FileNotFoundError):
            steps = None if resuming else logs.load_progress(self.path).get("step")
            if steps is not None and (steps > start).any():
                raise _folder.earlier_logs(self.path, start)
        saved = _labels.load(self.path) if start else {}
        if saved:
            _folder.refuse_other_labels(self.path, saved, labels)

    def take_over(self, stack: contextlib.ExitStack, *, overwrite: bool, saving: bool) -> None:
        """Replaces any job that is running here, and fetches the logs."""
        buckets.refuse_zonal(self.path)
        buckets.write(self.path / _labels.LOCK, self._token)
        if saving or _manifest.exists(self.path / _folder.CHECKPOINT):
            _bucket.claim(self.path / _folder.CHECKPOINT, self.guard)
        found = buckets.objects(self.path)
        kept = _kept.find(self.path, found)
        # This fails a save or a deletion that the older job has begun there.
        ours = [x for x in kept if kept[x] != {} and f"{x}/{_manifest.MANIFEST}" in found]
        buckets.for_each(lambda x: _bucket.claim(self.path / x, self.guard), ours)
        if overwrite:
            self._move_aside()
            found = buckets.objects(self.path)
        self.local = Path(tempfile.mkdtemp(prefix="jaxroll-"))
        with contextlib.ExitStack() as on_error:
            on_error.callback(shutil.rmtree, self.local)
            names = self._logs_among(found)
            buckets.for_each(self._download, (x for x in names if ".tfevents." not in x))
            on_error.pop_all()
        stack.push(self._close)

    def guard(self) -> None:
        token = b"nothing"
        with contextlib.suppress(FileNotFoundError):
            token = buckets.read(self.path / _labels.LOCK)
        if token != self._token:
            self._replaced = True
            raise FileExistsError(
                f"Another job has taken over {self.path}, so this one stops. Its {_labels.LOCK} "
                f"now holds {token[:200].decode(errors='replace')}."
            )

    def copy(self, source: Path, target: Path, notes: dict[str, Any]) -> None:
        _bucket.copy(source, target, notes, self.guard)

    def delete(self, path: Path) -> None:
        _bucket.delete(path, self.guard)

    def upload_is_due(self) -> bool:
        return time.monotonic() >= self._next_upload

    def upload(self) -> None:
        """Uploads the logs that have changed.

        The first call uploads all, which fails any conditional write that an older job has begun.
        """
        start = time.monotonic()
        self.guard()
        buckets.for_each(self._upload_file, self._logs_in(self.local))
        now = time.monotonic()
        self._next_upload = now + max(_UPLOAD_SECONDS, (now - start) / _UPLOAD_SHARE)

    def _download(self, name: str) -> None:
        (self.local / name).parent.mkdir(exist_ok=True)
        (self.local / name).write_bytes(buckets.read(self.path / name))

    def _upload_file(self, name: str) -> None:
        file = self.local / name
        status = file.stat()
        version = status.st_size, status.st_mtime_ns
        if self._uploaded.get(name) == version:
            return

        def content() -> bytes:
            self.guard()
            data = file.read_bytes()  # Training may be appending a row just now.
            return data[: data.rfind(b"\n") + 1] if file.suffix in (".csv", ".jsonl") else data

        buckets.replace(self.path / name, content)
        self._uploaded[name] = version

    def _close(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        """Uploads the rest of the logs, or else keeps their local copy."""
        kept = f"The latest logs are not in {self.path}. They are kept in {self.local}."
        if error is not None and (self._replaced or isinstance(error, KeyboardInterrupt)):
            error.add_note(kept)
            return
        try:
            self.upload()
        except OSError as failure:
            (error or failure).add_note(kept)
            if error is None:
                raise
        else:
            shutil.rmtree(self.local)

    def _move_aside(self) -> None:
        """Copies the earlier run before it deletes any of it, since a bucket cannot rename."""
        found = buckets.objects(self.path)
        saved = self.path / _folder.CHECKPOINT
        is_saved = _manifest.exists(saved)
        kept = [name for name, notes in _kept.find(self.path, found).items() if notes]
        folders = {*kept, _folder.CHECKPOINT} if is_saved else set(kept)
        names = [x for x in found if x.partition("/")[0] in folders] + self._logs_among(found)
        if not names:
            return
        aside = _folder.choose_aside(self.path, found)
        self.guard()
        buckets.for_each(
            lambda x: buckets.copy(self.path / x, found[x]["generation"], aside / x), names
        )
        if is_saved:
            _bucket.claim(saved, self.guard, clear=True)
        buckets.for_each(self.delete, (self.path / name for name in kept))
        self.guard()
        buckets.for_each(
            lambda x: buckets.delete(self.path / x, found[x]["generation"]), self._logs_among(found)
        )
