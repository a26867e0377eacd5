"""Reading arrays into host memory by their manifest alone, with no tree to say what they are."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from jaxroll._io import processes
from jaxroll.checkpoint import _orbax, _parts


def read(folder: Path, entries: dict[str, Any]) -> dict[str, Any]:
    """Returns NumPy arrays and Python numbers by name. A key comes as its raw data."""
    arrays = {}
    by_part = defaultdict(list)
    for name, entry in entries.items():
        for part, start, stop in _parts.spans([entry]):
            by_part[part].append((name, start, stop))

    for part, work in sorted(by_part.items()):
        path = folder / str(part)
        items = [entries[name]["item"] for name, _, _ in work if entries[name]["parts"]]
        with processes.together():
            loaded = _orbax.load(path, dict.fromkeys(items)) if items else {}
            for name, start, stop in work:
                entry = entries[name]
                axis = entry["axis"]
                if not entry["parts"]:
                    arrays[name] = _empty(entry)
                    continue
                piece = np.asarray(loaded.pop(entry["item"]))
                shape = [stop - start if i == axis else n for i, n in enumerate(entry["shape"])]
                # Only the data says how many words a key has.
                words = piece.shape[-1:] if _is_key(entry) else ()
                _parts.check_shape(path, piece, (*shape, *words))
                if axis is None:
                    arrays[name] = piece.item() if entry["python"] else piece
                    continue
                if name not in arrays:
                    arrays[name] = np.empty((*entry["shape"], *words), piece.dtype)
                arrays[name][_parts.index(axis, start, stop - start)] = piece
    return arrays


def _is_key(entry: dict[str, Any]) -> bool:
    return entry["dtype"].startswith("key<")


def _empty(entry: dict[str, Any]) -> np.ndarray:
    """An array with no elements, of which nothing is stored. Keys get the default two words."""
    if _is_key(entry):
        return np.zeros((*entry["shape"], 2), np.uint32)
    return np.zeros(entry["shape"], entry["dtype"])
