"""How a pytree is packed into rows. Nothing else knows what is in a block.

Small leaves of one item size share a row, so that a draw costs one cache miss and not one per
leaf; a large leaf has a row to itself. A row is stored as one or more *blocks*, arrays of shape
`[..., width]`, with widths that the TPU compiler reads and writes without changing their layout.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import layout

from jaxroll._core import platforms, trees
from jaxroll._core.codecs import Codec, Coded
from jaxroll._core.trees import PyTree, is_key

Blocks = tuple[jax.Array, ...]
_LeafTypes = tuple[tuple[tuple[int, ...], Any], ...]  # the shape and dtype of each

# A TPU copies a whole block around a loop unless its width is a multiple of _LANES and its rows
# take at most _MAX_BLOCK_BYTES, or its width is a multiple of _SUBLANES and at most _NARROW.
# tests/tpu holds these to the real compiler.
_LANES = 128
_SUBLANES = 8
_NARROW = 48
_MAX_BLOCK_BYTES = 32768
_PADDING_RATIO = 11  # a wide row may be padded by its width divided by this
_SMALL = 32  # leaves narrower than this are kept apart from the rest, to be read alone cheaply
_IMAGE = 2048  # from this many numbers on, a CPU compares items as bytes


class _Row(NamedTuple):
    """Leaves laid end to end, and cut into blocks."""

    dtype: Any
    leaves: tuple[tuple[int, int, int], ...]  # number of the leaf, first column, end column
    blocks: tuple[tuple[int, int, int], ...]  # number of the block, first column, end column

    def blocks_within(self, low: int, high: int) -> list[tuple[int, int, int]]:
        """The blocks that hold any of the columns from `low` up to `high`."""
        return [(i, start, stop) for i, start, stop in self.blocks if start < high and low < stop]

    def split(self) -> Iterator["_Row"]:
        """Yields the row with each of its leaves alone. Short neighbours stay together."""
        for short, run in itertools.groupby(self.leaves, lambda x: x[2] - x[1] < _SUBLANES):
            for leaves in [tuple(run)] if short else zip(run):
                yield self._replace(leaves=leaves)


@dataclasses.dataclass(frozen=True)
class Layout(Codec):
    """The structure, shapes and dtypes of one item. Hashable; the packing follows from it."""

    structure: Any
    leaves: _LeafTypes

    @classmethod
    def of(cls, example: PyTree) -> Self:
        """Returns the layout of a tree of arrays, or of their descriptions."""
        leaves, structure = jax.tree.flatten(example)
        return cls(structure, tuple((tuple(x.shape), x.dtype) for x in leaves))

    def example(self, axes: chex.Shape = ()) -> PyTree:
        """Describes the item, with these leading axes."""
        leaves = (jax.ShapeDtypeStruct((*axes, *shape), dtype) for shape, dtype in self.leaves)
        return self.structure.unflatten(leaves)

    def numbered(self) -> PyTree:
        """Returns the item with each leaf replaced by its number."""
        return self.structure.unflatten(range(len(self.leaves)))

    def zeros(self, axes: chex.Shape) -> Blocks:
        """Returns blocks with these leading axes, which unpack to zeros."""
        return tuple(
            jnp.zeros((*axes, stop - start), row.dtype)
            for row in _plan(self.leaves)
            for _, start, stop in row.blocks
        )

    def pack(self, tree: PyTree) -> Blocks:
        """Packs a tree of items, with any leading axes."""
        blocks = []
        for row, parts in self._row_parts(tree):
            padding = row.blocks[-1][2] - row.leaves[-1][2]
            if padding:
                parts.append(jnp.zeros((*parts[0].shape[:-1], padding), row.dtype))
            whole = jnp.concatenate(parts, axis=-1)
            blocks += [_row_major(whole[..., start:stop]) for _, start, stop in row.blocks]
        return tuple(blocks)

    def find_flag(self, leaf: int) -> tuple[int, int, int]:
        """Returns the block, the column and the bit that hold a bool scalar leaf."""
        flags = _flags(self.leaves)
        bit = flags.index(leaf) if leaf in flags else 0
        block, column = next(self.places([leaf]))
        return block, column, bit

    def pieces(self, tree: PyTree) -> Iterator[tuple[int, int, jax.Array]]:
        """Yields what `pack` joins, without padding: the block, the first column and the values.

        A CPU concatenates and pads element by element, at a fraction of the speed of a copy.
        """
        for row, parts in self._row_parts(tree):
            low = 0
            for part in _join_short(parts):
                high = low + part.shape[-1]
                for i, start, stop in row.blocks_within(low, high):
                    yield i, max(low - start, 0), part[..., max(start - low, 0) : stop - low]
                low = high

    def same_bits(self, a: PyTree, b: PyTree) -> jax.Array:
        """Compares items along the first axis by bits: NaN equals itself, and the zeros differ."""
        same = jnp.ones(len(jax.tree.leaves(a)[0]), bool)
        for (_, _, x), (_, _, y) in zip(self.pieces(a), self.pieces(b), strict=True):
            same &= _all_equal(x, y)
        return same

    def places(self, numbers: Collection[int]) -> Iterator[tuple[int, int]]:
        """Yields each block that holds a part of these leaves, and that part's first column."""
        numbers = self._packed_as(numbers)
        for row in _plan(self.leaves):
            for i, low, high in row.leaves:
                if i in numbers:
                    for block, start, _ in row.blocks_within(low, high):
                        yield block, max(low - start, 0)

    def _packed_as(self, numbers: Collection[int]) -> set[int]:
        """Replaces the number of each flag by that of the first, which stands for their word."""
        flags = _flags(self.leaves)
        return {flags[0] if i in flags else i for i in numbers}

    def _row_parts(self, tree: PyTree) -> Iterator[tuple[_Row, list[jax.Array]]]:
        leaves = self.structure.flatten_up_to(tree)
        item_shape, _ = self.leaves[0]
        axes = leaves[0].shape[: leaves[0].ndim - len(item_shape)]
        flags = _flags(self.leaves)
        if flags:
            bits = (leaves[i].astype(jnp.uint32) << bit for bit, i in enumerate(flags))
            leaves[flags[0]] = functools.reduce(operator.or_, bits)
        for row in _plan(self.leaves):
            yield row, [_to_bits(leaves[i], row.dtype, (*axes, b - a)) for i, a, b in row.leaves]

    def unpack(
        self,
        blocks: Blocks,
        at: tuple[jax.Array, ...] = (),
        only: Collection[int] | None = None,
        by_leaf: bool = False,
    ) -> PyTree:
        """Unpacks `blocks[at]`. Leaves whose numbers are not in `only` may come back as zeros.

        The axes that `at` indexes are never merged, which would move sharded blocks. `by_leaf`
        gathers each leaf straight into its result, in place of whole rows that are then cut.
        """
        axes = at[0].shape if at else blocks[0].shape[:-1]
        leaves = [jnp.zeros((*axes, *shape), dtype) for shape, dtype in self.leaves]
        flags = _flags(self.leaves)
        numbers = self._packed_as(range(len(leaves)) if only is None else only)
        rows = _plan(self.leaves)
        for row in itertools.chain(*map(_Row.split, rows)) if by_leaf else rows:
            wanted = [leaf for leaf in row.leaves if leaf[0] in numbers]
            if not wanted:
                continue
            touched = row.blocks_within(wanted[0][1], wanted[-1][2])
            offset = max(touched[0][1], row.leaves[0][1])
            parts = []
            for i, start, _ in touched:
                within = slice(max(offset - start, 0), row.leaves[-1][2] - start)
                index = (*at, within) if by_leaf else at
                parts.append(trees.take(blocks[i], index) if at else blocks[i])
            whole = jnp.concatenate(parts, axis=-1)
            for i, start, stop in wanted:
                columns = whole[..., start - offset : stop - offset]
                if i in flags:
                    for bit, flag in enumerate(flags):
                        leaves[flag] = (columns[..., 0] >> bit) & 1 == 1
                else:
                    leaves[i] = _from_bits(columns, *self.leaves[i])
        return self.structure.unflatten(leaves)

    def stored(self, blocks: Blocks) -> Coded | None:
        """Marks blocks to be saved unpacked, so that a checkpoint outlives a change of packing."""
        return Coded(self, blocks) if blocks else None

    def shared_axes(self, ndim: int) -> int:
        return ndim - 1

    def encode(self, arrays: list[jax.Array]) -> PyTree:
        return self.unpack(tuple(arrays))

    def decode(self, stored: PyTree) -> list[jax.Array]:
        return list(self.pack(stored))


@functools.cache
def _plan(leaves: _LeafTypes) -> tuple[_Row, ...]:
    """Groups the leaves into rows, and cuts each row into blocks."""
    groups: dict[tuple[Any, ...], list[tuple[int, int, int]]] = {}
    flags = _flags(leaves)
    for i, (shape, dtype) in enumerate(leaves):
        width = math.prod(shape + _key_shape(dtype))
        if i in flags[1:] or not width:
            continue
        stored = np.dtype(np.uint32) if i in flags else _stored_dtype(dtype)
        is_large = width >= _LANES * _PADDING_RATIO  # it then has a row to itself
        group = groups.setdefault((stored, width < _SMALL, i if is_large else None), [])
        start = group[-1][2] if group else 0
        group.append((i, start, start + width))
    rows = []
    count = 0
    for (dtype, *_), group in groups.items():
        cuts = list(_cut(group[-1][2], dtype.itemsize))
        rows.append(_Row(dtype, tuple(group), tuple((i, *c) for i, c in enumerate(cuts, count))))
        count += len(cuts)
    return tuple(rows)


def _flags(leaves: _LeafTypes) -> list[int]:
    """The bool scalars that are stored as the bits of one word, in the place of the first."""
    return [i for i, (shape, dtype) in enumerate(leaves) if not shape and dtype == np.bool_][:32]


def _cut(width: int, itemsize: int) -> Iterator[tuple[int, int]]:
    """Covers `width` columns with wide blocks, and then with padding or narrow blocks."""
    padding = -width % _LANES
    wide = width + padding if padding * _PADDING_RATIO <= width else width - width % _LANES
    if width > 3 * _SUBLANES:  # in a shorter row, padding would cost more than the copy
        width += -width % _SUBLANES
    for first, last, step in ((0, wide, _MAX_BLOCK_BYTES // itemsize), (wide, width, _NARROW)):
        for start in range(first, last, step):
            yield start, min(start + step, last)


def _join_short(parts: list[jax.Array]) -> Iterator[jax.Array]:
    for short, group in itertools.groupby(parts, lambda part: part.shape[-1] < _SUBLANES):
        run = list(group)
        yield from [jnp.concatenate(run, axis=-1)] if short else run


def _row_major(block: jax.Array) -> jax.Array:
    """Stops a TPU from laying out the storage like the values that are written into it."""
    if block.shape[-1] % _LANES:
        return block
    order = layout.Layout(major_to_minor=tuple(range(block.ndim)))
    return platforms.choose(
        block, tpu=lambda x: layout.with_layout_constraint(x, order), default=lambda x: x
    )


def _all_equal(x: jax.Array, y: jax.Array) -> jax.Array:
    axes = tuple(range(1, x.ndim))
    if math.prod(x.shape[1:]) < _IMAGE:
        return jnp.all(x == y, axes)
    return platforms.choose(  # A CPU reduces many bytes faster than bools.
        cpu=lambda: (x != y).astype(jnp.uint8).max(axes) == 0, default=lambda: jnp.all(x == y, axes)
    )


def _stored_dtype(dtype: Any) -> np.dtype:
    """Leaves that share a row are stored as the bits of unsigned integers."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return np.dtype(np.uint32)
    if dtype == np.bool_:
        return np.dtype(np.uint8)
    if jnp.issubdtype(dtype, jnp.complexfloating) or jax.dtypes.itemsize_bits(dtype) < 8:
        return np.dtype(dtype)
    return np.dtype(f"uint{8 * dtype.itemsize}")


def _key_shape(dtype: Any) -> tuple[int, ...]:
    key = jax.ShapeDtypeStruct((), dtype)
    return jax.eval_shape(jax.random.key_data, key).shape if is_key(key) else ()


def _to_bits(x: jax.Array, stored: Any, shape: tuple[int, ...]) -> jax.Array:
    x = jax.random.key_data(x) if is_key(x) else x
    if x.dtype not in (stored, np.bool_):
        x = jax.lax.bitcast_convert_type(x, stored)
    return x.astype(stored).reshape(shape)


def _from_bits(columns: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    x = columns.reshape(columns.shape[:-1] + shape + _key_shape(dtype))
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x, dtype=dtype)
    if dtype in (x.dtype, np.bool_):
        return x.astype(dtype)
    return jax.lax.bitcast_convert_type(x, dtype)
