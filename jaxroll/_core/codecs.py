"""Arrays whose stored form in a checkpoint is not their layout in memory."""

import dataclasses
from typing import Any

import jax

from jaxroll._core.trees import PyTree

# In the metadata of a dataclass field that older checkpoints lack: the value to restore it as.
ABSENT = "value if absent"


@dataclasses.dataclass(frozen=True)
class Codec:
    """Converts between arrays in memory and a tree of stored arrays. This one changes nothing."""

    def shared_axes(self, ndim: int) -> int:
        """How many leading axes both sides have in common, and may be sharded along."""
        return ndim

    @property
    def can_cut(self) -> bool:
        """Whether slices along the shared axes convert on their own."""
        return True

    def encode(self, arrays: list[jax.Array]) -> PyTree:
        """Returns what is stored."""
        return arrays[0]

    def decode(self, stored: PyTree) -> list[jax.Array]:
        """The inverse of `encode`."""
        return [stored]


@dataclasses.dataclass(frozen=True)
class Coded:
    """Leaves that are stored together, through a codec."""

    codec: Codec
    leaves: tuple[Any, ...]
