"""The file in which a run describes itself: each of its starts, and the seeds that diverged."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxroll._io import files, paths, stores

FILE = "jaxroll-run.json"
_MAX_BYTES = 64 * 2**20


class Divergence(NamedTuple):
    """Where one run of a folder turned NaN. These names are stored."""

    run: int | None  # as in the logs' column `run`, or None for a folder's only run
    update: int
    steps: int | None  # environment steps, if the state has a monitor
    leaf: str


class Description(NamedTuple):
    """What the file holds. These names are stored."""

    config: dict[str, Any] | None  # of the latest start
    starts: list[dict[str, Any]]
    diverged: list[Divergence]


def load(folder: Path) -> Description | None:
    """Returns the description in a folder, if it has one."""
    file = folder / FILE
    if not file.is_file():
        return None
    if stores.at(file).size() > _MAX_BYTES:
        raise ValueError(f"{file} is larger than its limit of {_MAX_BYTES:,} bytes.")
    try:
        fields = json.loads(stores.at(file).read())
        config = None if fields["config"] is None else dict(fields["config"])
        diverged = [Divergence(**entry) for entry in fields["diverged"]]
        return Description(config, list(map(dict, fields["starts"])), diverged)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{file} is damaged ({error}). Repair or delete it.") from None


def load_config(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Reads the `config` that `driver.run` was last given for a folder.

    Args:
        path: A run's folder, on a disk or in a bucket.

    Returns:
        A nested dict of JSON values, or None if the folder does not exist or has no config.

    Raises:
        ValueError: If the folder's `jaxroll-run.json` is damaged.

    Examples:
        >>> import tempfile
        >>> from jaxroll import logs
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     logs.load_config(folder) or {"lr": 3e-4}  # The defaults, for a new run.
        {'lr': 0.0003}
    """
    folder = paths.locate(path)
    stores.at(folder).check_access()
    description = load(folder)
    return description.config if description else None


def store(folder: Path, description: Description) -> None:
    """Replaces the description in a folder on a disk."""
    fields = description._asdict() | {"diverged": [x._asdict() for x in description.diverged]}
    with files.replacing(folder / FILE) as temporary:
        temporary.write_text(json.dumps(fields, indent=2) + "\n", encoding="ascii")
