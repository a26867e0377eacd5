"""A user's `config`, as JSON values."""

import argparse
import dataclasses
import enum
import functools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxroll._core import trees


def checked(config: Any) -> dict[str, Any] | None:
    """Returns a user's config as JSON values."""
    plain = _as_json(config)
    if not isinstance(plain, dict | None):
        raise TypeError(f"config must be a mapping or a dataclass, got {config!r:.80}")
    return plain


def _as_json(x: Any) -> Any:
    if isinstance(x, enum.Enum):
        return x.name
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        x = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    elif isinstance(x, argparse.Namespace):
        x = vars(x)
    elif isinstance(x, tuple) and hasattr(x, "_asdict"):
        x = x._asdict()
    elif isinstance(x, np.ndarray | np.generic | jax.Array) and not trees.is_key(x):
        x = np.asarray(x)
        # Going through the text makes a float32 0.1 into 0.1, as in the logs.
        x = (x.astype(str).astype(float) if x.dtype == np.float32 else x).tolist()
    if isinstance(x, Mapping):
        return {str(name): _as_json(value) for name, value in x.items()}
    if isinstance(x, set | frozenset):
        return sorted(map(_as_json, x), key=str)
    if isinstance(x, Sequence) and not isinstance(x, str | bytes):
        return list(map(_as_json, x))
    if isinstance(x, bool | int | str | None) or (isinstance(x, float) and math.isfinite(x)):
        return x
    # An address differs from one process to the next.
    return getattr(x, "__qualname__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", str(x))


def labels_from(labels: Any, config: Any) -> Any:
    """Looks up the values of labels that are given by name, as `"optimizer/lr"`."""
    if not isinstance(labels, list | tuple) or not all(isinstance(x, str) for x in labels):
        return labels
    try:
        return {x: functools.reduce(operator.getitem, x.split("/"), config) for x in labels}
    except (KeyError, TypeError):
        raise ValueError(f"labels names {labels}, but config is {config!r:.200}") from None


def differences(name: str, old: Any, new: Any) -> list[str]:
    """Says where two configs differ."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{name} was {old!r:.80}, and is {new!r:.80}"]
    pairs = ((key, old.get(key), new.get(key)) for key in old | new)
    return [x for key, a, b in pairs for x in differences(f"{name}[{key!r}]", a, b)]
