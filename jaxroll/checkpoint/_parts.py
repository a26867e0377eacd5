"""Moving arrays to and from Orbax, one part of bounded size at a time.

Unpacking a buffer's rows copies them, and so does writing. Done part by part, neither needs memory
for a second buffer.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxroll._core import casts, fragile, meshes
from jaxroll._core.codecs import Codec
from jaxroll._core.trees import is_key
from jaxroll._io import processes, stores
from jaxroll.checkpoint import _background, _manifest, _orbax
from jaxroll.checkpoint._plan import NEEDS_X64, Group, Plan, is_python, needs_x64

_PART_BYTES = 64 * 2**20  # for each process, on a disk


def write(folder: Path, parts: Iterable[dict[str, Any]]) -> None:
    """Writes the parts from `cut`."""
    for number, part in enumerate(parts):
        _orbax.save(folder / str(number), part)


def cut(path: Path, plan: Plan, entries: dict[str, Any], *, copy: bool) -> Iterator[dict[str, Any]]:
    """Yields each part's arrays, and puts the manifest's entry for each array into `entries`.

    With `copy`, they share no memory with the tree.
    """
    limit = _PART_BYTES * stores.at(path).part_scale * jax.process_count()
    part = 0
    used = 0
    pending: dict[str, Any] = {}
    for group in plan.groups:
        leaves = [_to_auto(plan.leaves[i]) for i in group.leaf_indices]
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in group.arrays.values())
        axis = _axis_to_cut(group, leaves[0]) if size > limit else None
        length = 1 if axis is None else leaves[0].shape[axis]
        step = max(1, length * limit // max(size, 1))
        for name, x in group.arrays.items():
            entries[name] = {
                "dtype": str(x.dtype),
                "shape": list(x.shape),
                "python": is_python(leaves[0]),
                "item": str(len(entries)),
                "axis": axis,
                "parts": [],
            }
        for start in range(0, length, step):
            count = min(step, length - start)
            if pending and (start or used + size * count // length > limit):
                yield pending
                part += 1
                used = 0
                pending = {}
            used += size * count // length
            pieces = _pieces(group.codec, leaves, axis, start, count)
            for name, piece in zip(group.arrays, pieces, strict=True):
                if piece.size:  # Orbax refuses empty arrays
                    kept = _background.copy(piece, is_new=axis is not None) if copy else piece
                    pending[entries[name]["item"]] = kept
                    entries[name]["parts"].append([part, start])
        if axis is not None:
            used = limit  # What follows a buffer can then be read without it.
    if pending:
        yield pending


def read(folder: Path, plan: Plan, entries: dict[str, Any]) -> list[Any]:
    """Returns the leaves that `plan` describes, placed as its own are."""
    results: dict[int, list[Any]] = {}
    by_part = defaultdict(list)
    for number, group in enumerate(plan.groups):
        stored = [entries[name] for name in group.arrays]
        for part, start, stop in spans(stored):
            by_part[part].append((number, stored[0]["axis"], start, stop))

    for part, work in sorted(by_part.items()):
        wanted = {}
        for number, axis, start, stop in work:
            group = plan.groups[number]
            sharding = _piece_sharding(group, plan.leaves[group.leaf_indices[0]], axis)
            for name, x in group.arrays.items():
                at = None if entries[name]["python"] else sharding
                shape = tuple(stop - start if i == axis else n for i, n in enumerate(x.shape))
                wanted[entries[name]["item"]] = jax.ShapeDtypeStruct(shape, x.dtype), at
        with processes.together():
            loaded = _load(folder / str(part), wanted)
        for number, axis, start, _ in work:
            group = plan.groups[number]
            likes = [plan.leaves[i] for i in group.leaf_indices]
            pieces = [loaded.pop(entries[name]["item"]) for name in group.arrays]
            results[number] = _join(group, likes, results.get(number), pieces, axis, start)

    leaves = list(plan.leaves)
    for i, value in plan.fills.items():
        leaves[i] = as_like(np.full(leaves[i].shape, value, leaves[i].dtype), leaves[i])
    for number, group in enumerate(plan.groups):
        for i, x in zip(group.leaf_indices, results.pop(number), strict=True):
            leaves[i] = as_like(x, leaves[i])
    return leaves


def spans(entries: list[dict[str, Any]]) -> list[tuple[int, int, int]]:
    """Returns the part, start and stop of each piece of arrays that were cut together."""
    parts = max((entry["parts"] for entry in entries), key=len) or [[-1, 0]]
    axis = entries[0]["axis"]
    stops = [start for _, start in parts[1:]] + [1 if axis is None else entries[0]["shape"][axis]]
    return [(part, start, stop) for (part, start), stop in zip(parts, stops, strict=True)]


def check_shape(path: Path, piece: Any, shape: tuple[int, ...]) -> None:
    """Refuses a piece from the part at `path` that is not what the manifest describes."""
    if piece.shape != shape:
        raise _manifest.damaged(path.parent.parent, f"{path} does not match the manifest")


def _load(path: Path, wanted: dict[str, tuple[Any, Sharding | None]]) -> dict[str, Any]:
    """Reads arrays onto their shardings, or into host memory. Keys come as their raw data."""
    raw = {
        item: jax.eval_shape(jax.random.key_data, x) if is_key(x) else x
        for item, (x, _) in wanted.items()
    }
    shardings = {item: at for item, (x, at) in wanted.items() if x.size}
    loaded = _orbax.load(path, shardings) if shardings else {}
    for item, x in raw.items():
        if not x.size:
            loaded[item] = np.zeros(x.shape, x.dtype)
        check_shape(path, loaded[item], x.shape)
    return loaded


def _axis_to_cut(group: Group, leaf: Any) -> int | None:
    """The longest axis that is not split between devices now, and will not be on restoring."""
    sharding = getattr(leaf, "sharding", None)
    local = leaf.shape if sharding is None else sharding.shard_shape(leaf.shape)
    axes = range(group.codec.shared_axes(leaf.ndim) if group.codec.can_cut else 0)
    free = [i for i in axes if i != group.env_axis and local[i] == leaf.shape[i]]
    return max(free, key=lambda i: leaf.shape[i], default=None)


def _pieces(codec: Codec, leaves: list[Any], axis: int | None, start: int, count: int) -> list[Any]:
    """Returns a group's stored arrays, or `count` entries of each along `axis`."""
    if _is_on_host(leaves):  # Cut here, so that no more than a part goes to a device.
        leaves = [np.asarray(x)[index(axis, start, count)] for x in leaves]
        axis = None
        if type(codec) is Codec:
            return leaves
    if type(codec) is not Codec or axis is not None:
        leaves = _encode(codec, leaves, np.int32(start), axis, count)
    raw = (fragile.alias(jax.random.key_data(x) if is_key(x) else x) for x in leaves)
    # Orbax takes what only one process can see from the first, and only as a NumPy array.
    return [np.asarray(x) if x.is_fully_addressable and jax.process_count() > 1 else x for x in raw]


def _is_on_host(leaves: list[Any]) -> bool:
    return not any(isinstance(x, jax.Array | jax.ShapeDtypeStruct) for x in leaves)


def index(axis: int | None, start: int, count: int) -> Any:
    """The index of `count` entries along `axis`, or of everything."""
    return ... if axis is None else (slice(None),) * axis + (slice(start, start + count),)


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def _encode(
    codec: Codec, leaves: list[jax.Array], start: jax.Array, axis: int | None, count: int
) -> list[jax.Array]:
    if axis is not None:
        leaves = [jax.lax.dynamic_slice_in_dim(x, start, count, axis) for x in leaves]
    return jax.tree.leaves(codec.encode(leaves))


def _join(
    group: Group,
    likes: list[Any],
    partial: list[Any] | None,
    pieces: list[Any],
    axis: int | None,
    start: int,
) -> list[Any]:
    """Returns the group's leaves, with these pieces of its stored arrays in them."""
    if _is_on_host(likes):
        if type(group.codec) is not Codec:
            pieces = _on_devices(group, likes, None, pieces, None, 0)
        elif axis is None and not is_python(likes[0]):
            [name] = group.arrays
            pieces = [_cast(pieces[0], name, likes[0].dtype)]
        if axis is None:
            return pieces
        partial = partial or [np.empty_like(x) for x in likes]
        for whole, piece in zip(partial, pieces, strict=True):
            whole[index(axis, start, piece.shape[axis])] = piece
        return partial
    with _beside(likes[0]):
        return _on_devices(group, likes, partial, pieces, axis, start)


def _on_devices(
    group: Group,
    likes: list[Any],
    partial: list[Any] | None,
    pieces: list[Any],
    axis: int | None,
    start: int,
) -> list[Any]:
    """Decodes the pieces on devices, and with an `axis`, writes them into the `partial` leaves."""
    pieces = [_typed(x, *want) for x, want in zip(pieces, group.arrays.items(), strict=True)]
    if type(group.codec) is Codec and axis is None:
        return pieces
    if axis is not None and partial is None:
        partial = [jnp.zeros(x.shape, x.dtype, device=_auto(_sharding(x))) for x in likes]
    stored = group.structure.unflatten(pieces)
    shardings = tuple(_auto(_sharding(x)) for x in likes)
    return _decode(group.codec, stored, partial, np.int32(start), axis, shardings)


def _beside(like: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes one of a leaf's own devices the default, where JAX makes arrays before moving them."""
    sharding = getattr(like, "sharding", None)
    devices = () if sharding is None else sharding.addressable_devices
    if not devices:
        return contextlib.nullcontext()
    return jax.default_device(min(devices, key=lambda device: device.id))


def _typed(x: Any, name: str, want: jax.ShapeDtypeStruct) -> Any:
    if is_key(want):
        return jax.random.wrap_key_data(x, dtype=want.dtype)
    # Orbax may load in a thread of its own, which `with jax.enable_x64()` does not reach.
    narrowed = isinstance(x, jax.Array) and x.dtype != want.dtype
    if narrowed or needs_x64(want):
        raise ValueError(f"{name or 'The root'} is {want.dtype}. Restoring it {NEEDS_X64}")
    return _cast(x, name, want.dtype)


def _cast(x: Any, name: str, dtype: Any) -> Any:
    """Gives a dtype to what was saved from a Python number."""
    if x.dtype == dtype:
        return x
    if not casts.fits(x, dtype):
        raise ValueError(f"{name or 'The root'} was saved as {x}, which does not fit {dtype}.")
    return x.astype(dtype)


@functools.partial(jax.jit, static_argnums=(0, 4, 5), donate_argnums=2)
def _decode(
    codec: Codec, stored: Any, partial: Any, start: jax.Array, axis: int | None, shardings: tuple
) -> list[jax.Array]:
    leaves = codec.decode(stored)
    if axis is not None:
        pairs = zip(partial, leaves, strict=True)
        leaves = [jax.lax.dynamic_update_slice_in_dim(x, new, start, axis) for x, new in pairs]
    return [
        jax.lax.with_sharding_constraint(x, to) if isinstance(to, NamedSharding) else x
        for x, to in zip(leaves, shardings, strict=True)
    ]


def as_like(x: Any, like: Any) -> Any:
    """Gives an array the kind, the place and the weak type of another."""
    if is_python(like):
        return x.item()
    if isinstance(like, np.ndarray | np.generic):
        return np.asarray(x, like.dtype)[() if isinstance(like, np.generic) else ...]
    with _beside(like):
        x = meshes.put(x, _sharding(like))
        return fragile.weaken(x) if not is_key(like) and like.weak_type else x


def _sharding(like: Any) -> Sharding | None:
    """The sharding that a leaf is committed to, or None if JAX is free to move it."""
    return getattr(like, "sharding", None) if getattr(like, "committed", True) else None


def _piece_sharding(group: Group, like: Any, axis: int | None) -> Sharding | None:
    sharding = _auto(_sharding(like))
    if not isinstance(sharding, NamedSharding):
        return None
    shared = tuple(sharding.spec)[: group.codec.shared_axes(like.ndim)]
    spec = PartitionSpec(*(None if i == axis else names for i, names in enumerate(shared)))
    return NamedSharding(sharding.mesh, spec)


def _auto(sharding: Any) -> Any:
    """The same placement with Auto axes, under which slicing needs no annotations."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    return NamedSharding(meshes.as_auto(sharding.mesh), sharding.spec)


def _to_auto(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    explicit = isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes
    return meshes.put(leaf, _auto(sharding), may_alias=True) if explicit else leaf
