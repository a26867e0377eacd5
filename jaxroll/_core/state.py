"""What all states share: their display, their faults, their settings and their layout."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Iterator
from typing import Any, Self, dataclass_transform

import jax
import numpy as np
from flax import struct

from jaxroll._core.checks import describe
from jaxroll._core.trees import PyTree, nbytes


def static(**options: Any) -> Any:
    """Declares a field that is part of the structure, not an array."""
    return struct.field(pytree_node=False, **options)


def per_env(axis: int) -> Any:
    """Declares a field whose leaves have the environment axis at `axis`.

    Fields without this mark must be equal on all shards of a data-parallel program.
    """
    return struct.field(metadata={"env_axis": axis})


@dataclass_transform(field_specifiers=(static, per_env))
class State(struct.PyTreeNode, repr=False):
    """Base of all states.

    A state reads its number of environments from its arrays and never stores it, so any slice
    along the environment axis is a state too. That is what `shard_map` hands to a function.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(repr=False, **options)

    def _settings(self) -> dict[str, Any]:
        """The arguments of `init` that fix the structure, as JSON values."""
        return {}

    def _faults(self) -> dict[str, Any]:
        """Fault counters of any shape, each under a text that reads after its number."""
        return {}

    def _fill(self) -> tuple[Any, int] | None:
        """How many places are used, and how many there are."""
        return None

    def _contents(self) -> dict[str, PyTree]:
        """The arrays to display, or descriptions of them, by name."""
        fields = (f for f in dataclasses.fields(self) if f.metadata.get("pytree_node", True))
        return {f.name.lstrip("_"): getattr(self, f.name) for f in fields}

    def _run_axes(self) -> int:
        """How many axes `vmap` has put before the state's own."""
        return 0

    def _env_axes(self) -> Self:
        """This state with each leaf replaced by its environment axis, or by -1 if it has none."""

        def mark(value: PyTree, axis: int) -> PyTree:
            return jax.tree.map(lambda _: axis, value)

        batched = self._settings().get("num_envs") is not None
        axes = {
            f.name: mark(getattr(self, f.name), f.metadata.get("env_axis", -1) if batched else -1)
            for f in dataclasses.fields(self)
            if f.metadata.get("pytree_node", True)
        }
        return dataclasses.replace(self, **axes)

    def _title(self) -> str:
        return ", ".join(f"{k}={v}" for k, v in self._settings().items() if v is not None)

    def _holds_arrays(self) -> bool:
        return all(hasattr(x, "dtype") for x in jax.tree.leaves(self))

    def __repr__(self) -> str:
        if not self._holds_arrays():  # a tree of partition specs or of vmap axes
            return f"{type(self).__name__}({', '.join(map(repr, jax.tree.leaves(self)))})"
        leaves = [f"{name}: {describe(x)}" for name, x in _named_leaves(self._contents())]
        shown = leaves[:3] + ([f"+{len(leaves) - 3} more"] if len(leaves) > 3 else [])
        parts = (self._title(), ", ".join(shown), format_bytes(nbytes(self)))
        return f"{type(self).__name__}({'; '.join(filter(None, parts))})"

    def _repr_html_(self) -> str | None:
        if not self._holds_arrays():
            return None
        caption = [f"{type(self).__name__}({self._title()})", format_bytes(nbytes(self))]
        if fill := self._fill():
            try:
                used = int(np.max(fill[0]))
                caption.append(f"{used:,} of {fill[1]:,} used ({used / fill[1]:.0%})")
            except (TypeError, RuntimeError):  # traced, or held by another host
                pass
        rows = [("field", "shape", "dtype", "bytes")] + [
            (name, str(x.shape), str(x.dtype), format_bytes(nbytes(x)))
            for name, x in _named_leaves(self._contents())
        ]
        body = ""
        for i, row in enumerate(rows):
            tag = "td" if i else "th"
            cells = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in row)
            body += f"<tr>{''.join(cells)}</tr>"
        return f"<table><caption>{html.escape(' · '.join(caption))}</caption>{body}</table>"


def is_state(x: Any) -> bool:
    """Tells whether `x` is a state. Meant for `is_leaf=`."""
    return isinstance(x, State)


def format_bytes(count: float) -> str:
    """Formats a size as `35.2 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _named_leaves(contents: dict[str, PyTree]) -> Iterator[tuple[str, Any]]:
    for name, tree in contents.items():
        for path, x in jax.tree.leaves_with_path(tree):
            yield name + jax.tree_util.keystr(path).replace("._", "."), x
