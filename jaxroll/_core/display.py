"""How states and results look in a terminal and in a notebook."""

import dataclasses
import html
import math
import reprlib
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from flax import struct

from jaxroll._core.checks import describe
from jaxroll._core.count import Count
from jaxroll._core.trees import PyTree, nbytes

_ARRAYS_IN_A_LINE = 3
_ROWS_OF_A_FIELD = 20
_VALUES_OF_AN_ARRAY = 8
_WIDTH = 100

Named = tuple[str, Any]


def line(kind: str, title: str, arrays: list[Named], size: int) -> str:
    """Returns one line with a state's settings, its first arrays and its size in bytes."""
    shown = first([f"{name}: {describe(x)}" for name, x in arrays], _ARRAYS_IN_A_LINE)
    parts = title, ", ".join(shown), format_bytes(size)
    return f"{kind}({'; '.join(filter(None, parts))})"


def table(heading: str, arrays: list[Named], size: int, fill: tuple[Any, int] | None) -> str:
    """Returns an HTML table with a row for each of a state's arrays."""
    caption = [heading, format_bytes(size)]
    sizes = None if fill is None else read(fill[0])
    if fill and sizes is not None:
        used = int(sizes.max())
        caption.append(f"{used:,} of {fill[1]:,} used ({used / fill[1]:.0%})")
    return grid(caption, ["field", "shape", "dtype", "bytes"], [_cells(*x) for x in arrays])


def grid(caption: Iterable[str], header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns an HTML table of plain text."""

    def row(tag: str, texts: Sequence[str]) -> str:
        cells = (f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in texts)
        return f"<tr>{''.join(cells)}</tr>"

    body = row("th", header) + "".join(row("td", texts) for texts in rows)
    title = html.escape(" · ".join(filter(None, caption)))
    # Without the classes, a notebook would typeset what stands between two dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{title}</caption>{body}</table>'


def paragraph(kind: str, *groups: Sequence[str]) -> str:
    """Returns `kind(a, b; c)` in lines that break only between the items."""
    joined = (",\n".join(group) for group in groups if group)
    text = kind + "(" + ";\n".join(joined) + ")"
    # `fill` breaks at spaces, and so only those between the items may be real ones.
    text = text.replace(" ", "\0").replace("\n", " ")
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, _WIDTH, subsequent_indent="    ", **options).replace("\0", " ")


class Fields(struct.PyTreeNode, repr=False):
    """The base of results such as a Transition, which show their fields in a few lines.

    Small arrays show their values, and the others their type.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**{"repr": False, **options})

    def _headline(self) -> list[str]:
        """What to say before the fields."""
        return []

    def __repr__(self) -> str:
        shown = [x for leaves in _by_field(self) for x in items(leaves)]
        return paragraph(type(self).__name__, self._headline(), shown, [size_of(self)])

    def _repr_html_(self) -> str:
        return leaf_table([type(self).__name__, *self._headline(), size_of(self)], _by_field(self))


def named(name: str, tree: PyTree, is_leaf: Any = None) -> list[Named]:
    """Returns the leaves of a tree, each with the path to it."""
    found = jax.tree.leaves_with_path(
        tree, is_leaf=lambda x: isinstance(x, Count) or (is_leaf is not None and is_leaf(x))
    )
    return [(name + jax.tree_util.keystr(path).replace("._", "."), x) for path, x in found]


def items(leaves: list[Named], limit: int = _ARRAYS_IN_A_LINE) -> list[str]:
    """Returns the first leaves as the items of a `paragraph`."""

    def item(name: str, x: Any) -> str:
        values = few(x)
        return f"{name}={values}" if values else f"{name}: {describe(_typed(x))}"

    return first([item(*x) for x in leaves], limit)


def first(texts: list[str], limit: int) -> list[str]:
    """Returns the first texts, and one that says how many more there are."""
    return texts if len(texts) <= limit else [*texts[:limit], f"+{len(texts) - limit} more"]


def leaf_table(caption: Iterable[str], fields: Iterable[list[Named]]) -> str:
    """Returns an HTML table with a row for each leaf, up to a limit for each field."""
    rows = []
    for leaves in fields:
        rows += [[*_cells(name, x), few(x)] for name, x in leaves[:_ROWS_OF_A_FIELD]]
        rest = [x for _, x in leaves[_ROWS_OF_A_FIELD:]]
        if rest:
            rows.append([f"+{len(rest)} more", "", "", size_of(rest), ""])
    return grid(caption, ["field", "shape", "dtype", "bytes", "values"], rows)


def read(x: Any) -> np.ndarray | None:
    """Returns an array's values, or None if it has none that this process can read."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return None
    try:
        values = np.asarray(x)
    except (TypeError, ValueError, RuntimeError):  # traced, a key, deleted or another host's
        return None
    return None if values.dtype == object else values


def few(x: Any) -> str:
    """Returns a leaf's values, or nothing if it is an array that is large or cannot be read."""
    if not _is_array(_typed(x)):
        return " ".join(reprlib.repr(x).split())
    values = read(x) if 0 < math.prod(x.shape) <= _VALUES_OF_AN_ARRAY else None
    return "" if values is None else numbers(values)


def numbers(values: Any) -> str:
    """Formats an array on one line, with floats to four digits or to whole numbers."""
    values = np.asarray(values)
    if values.ndim:
        return f"[{', '.join(map(numbers, values))}]"
    if jax.dtypes.issubdtype(values.dtype, np.floating):
        x = float(values)
        return repr(round(x, 0) if 1e4 <= abs(x) < 1e9 else float(f"{x:.4g}"))
    return repr(values.item())


def size_of(tree: PyTree) -> str:
    """Formats the size of a tree's arrays, and passes over its other leaves."""
    return format_bytes(nbytes([x for x in jax.tree.leaves(tree) if _is_array(x)]))


def format_bytes(count: float) -> str:
    """Formats a size as `35.2 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _by_field(node: Fields, prefix: str = "") -> list[list[Named]]:
    """The leaves of each field. Those of a Transition within a Sample count as fields too."""
    found: list[list[Named]] = []
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        name = prefix + field.name
        found += _by_field(value, name + ".") if isinstance(value, Fields) else [named(name, value)]
    return found


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _typed(x: Any) -> Any:
    """Describes a Count as the one array that it stands for."""
    is_count = isinstance(x, Count) and hasattr(x, "shape")  # A tree of vmap axes has no shape.
    return jax.ShapeDtypeStruct(x.shape, np.dtype("int64")) if is_count else x


def _cells(name: str, x: Any) -> list[str]:
    x = _typed(x)
    if not _is_array(x):
        return [name, "", type(x).__name__, size_of(x)]
    return [name, str(x.shape), str(x.dtype), size_of(x)]
