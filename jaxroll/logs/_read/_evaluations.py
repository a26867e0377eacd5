"""Reads the `evaluations.npz` of Stable-Baselines3's `EvalCallback`, as a progress table."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path

import numpy as np

from jaxroll._io import stores
from jaxroll.logs._pandas import pd

NAME = "evaluations.npz"
STEPS = "time/total_timesteps"
RETURN = "eval/mean_reward"
# The columns are those under which Stable-Baselines3 logs the same numbers.
_MEANS = {"results": RETURN, "ep_lengths": "eval/mean_ep_length", "successes": "eval/success_rate"}
_MAX_BYTES = 2**30


def read(path: Path) -> pd.DataFrame:
    """Returns a row for each evaluation, with the means over its episodes."""
    _check_size(path, stores.at(path).size())
    data = stores.at(path).read()
    try:
        arrays = _arrays(data)
    except Exception as error:  # zipfile and NumPy raise a dozen kinds for a damaged file.
        raise ValueError(f"{path} cannot be read as evaluations: {error}") from None
    steps = arrays.pop("timesteps")
    means = {_MEANS[name]: x.reshape(len(x), -1).mean(1, np.float64) for name, x in arrays.items()}
    return pd.DataFrame({STEPS: steps} | means)


def _arrays(data: bytes) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {x.filename.removesuffix(".npy"): x for x in archive.infolist()}
        missing = {"timesteps", "results"} - members.keys()
        if missing:
            raise ValueError(f"it has no {min(missing)!r}, only {list(members)[:10]}")
        arrays: dict[str, np.ndarray] = {}
        for name in ("timesteps", *(name for name in _MEANS if name in members)):
            _check_size(repr(name), members[name].file_size)
            file = io.BytesIO(archive.read(members[name]))  # Only a whole read tests the checksum.
            try:
                arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
            except ValueError as error:
                raise ValueError(f"{name!r} is not a plain array ({error})") from None
    steps = arrays["timesteps"]
    for name, x in arrays.items():
        fits = x.ndim == 1 if x is steps else x.ndim >= 2 and len(x) == len(steps) and x.size
        if not fits or x.dtype.kind not in "biuf":
            shape = "[evaluations]" if x is steps else f"[{len(steps)}, episodes]"
            raise ValueError(f"{name!r} is {x.dtype}{list(x.shape)}, not numbers of shape {shape}")
    return arrays


def _check_size(subject: object, size: int) -> None:
    if size > _MAX_BYTES:
        raise ValueError(f"{subject} takes {size:,} bytes, and the limit is {_MAX_BYTES:,}")
