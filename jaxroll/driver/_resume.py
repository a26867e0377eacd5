"""Saving a run as it goes, and taking it up again."""

import datetime
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxroll import checkpoint
from jaxroll._core.trees import is_key
from jaxroll.checkpoint import _api, _folder


class Checkpoints:
    """A run's one checkpoint: its state, with its key and how far it and its logs had got."""

    def __init__(self, out: Path, key: jax.Array, every: int | datetime.timedelta | None) -> None:
        self._path = _folder.locate(out / "checkpoint")
        data = jax.random.key_data(key) if is_key(key) else key
        if not getattr(data, "is_fully_addressable", True):
            data = multihost_utils.process_allgather(data, tiled=True)
        self._key = np.asarray(data).tolist()
        self._every = every
        self._saved_at = time.monotonic()

    def exists(self) -> bool:
        """Tells whether there is a run to resume."""
        return _folder.exists(self._path)

    def refuse_replacing(self, start: int) -> None:
        """Lets a run that is not resuming save only over its own past, or an untrained state."""
        saved = _folder.read(self._path)["notes"].get("num_updates")
        if saved != 0 and (start == 0 or self.progress()[0] > start):
            raise FileExistsError(
                f"{self._path.parent} holds the checkpoint of an earlier run. Pass resume=True to "
                "continue it, or use another folder."
            )

    def progress(self) -> tuple[int, dict[str, Any]]:
        """Returns the saved run's number of updates, and the position of its logs."""
        notes = _folder.read(self._path)["notes"]
        if not {"key", "num_updates", "logs"} <= notes.keys():
            raise ValueError(f"{self._path} was not saved by driver.run, so it cannot be resumed.")
        if notes["key"] != self._key:
            raise ValueError(
                f"The run at {self._path} was started with another key. Resume it with the same "
                "seed, or use another folder."
            )
        return notes["num_updates"], notes["logs"]

    def restore(self, state: Any) -> Any:
        """Returns the saved state. It frees the arrays of `state` first, to make room."""
        like = jax.tree.map(_describe, state)
        for leaf in jax.tree.leaves(state):
            leaf.delete()
        return checkpoint.restore(self._path, like)

    def save(self, state: Any, num_updates: int, logs: dict[str, Any]) -> None:
        """Replaces the checkpoint."""
        notes = {"key": self._key, "num_updates": num_updates, "logs": logs}
        _api.save_with_notes(self._path, state, notes)
        self._saved_at = time.monotonic()

    def next_stop(self, done: int) -> int:
        """Returns the next number of updates at which a chunk must end, to be saved."""
        return (done // self._every + 1) * self._every if isinstance(self._every, int) else 2**31

    def due(self, done: int) -> bool:
        """Tells whether the interval is up."""
        if isinstance(self._every, datetime.timedelta):
            return time.monotonic() - self._saved_at >= self._every.total_seconds()
        return self._every is not None and done % self._every == 0


def _describe(leaf: jax.Array) -> jax.ShapeDtypeStruct:
    sharding = leaf.sharding if leaf.committed else None
    weak = jax.typeof(leaf).weak_type
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak)
