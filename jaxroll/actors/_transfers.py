"""Moving parameters to the actors' devices, and steps to the learner's."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxroll._core import meshes, trees
from jaxroll._core.trees import PyTree
from jaxroll._io import processes
from jaxroll.collector import _host_rows
from jaxroll.transition import Transition


def actor_devices(devices: Sequence[Any] | None) -> list[Any]:
    """Checks the devices for the policies. Without any, they get JAX's default one."""
    if devices is None:
        with jax.set_mesh(None):
            return [jax.device_put(0).device]
    devices = list(np.ravel(np.array(devices, object)))
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise TypeError(f"devices must be a list of JAX devices, got {devices}.")
    foreign = [d for d in devices if d.process_index != jax.process_index()]
    if foreign:
        raise ValueError(f"{foreign[0]} is another process's. Choose from jax.local_devices().")
    return devices


def copy_to(device: Any, tree: PyTree) -> PyTree:
    """Returns a copy on one device, which stays as it is if `tree` is donated or changed."""

    def whole(path: Any, x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x.copy() if isinstance(x, np.ndarray) else x
        if x.is_fully_addressable and len(x.sharding.device_set) == 1:
            return x
        if x.is_fully_replicated:
            return x.addressable_data(0)
        if not x.is_fully_addressable:
            raise ValueError(
                f"{jax.tree_util.keystr(path).lstrip('.')} is split between processes, and each "
                "actor needs all of it. Replicate it first."
            )
        return x

    with jax.set_mesh(None):
        return jax.device_put(jax.tree.map_with_path(whole, tree), device, may_alias=False)


def steps_sharding(
    params: PyTree, mesh: Mesh | None, axis_name: meshes.Axes, num_steps: int, num_envs: int
) -> NamedSharding | None:
    """Returns the layout of the steps on `mesh`, or else on the parameters' mesh, if any."""
    mesh = meshes.of(params) if mesh is None else mesh
    if mesh is None:
        return None
    shards = meshes.size(mesh, axis_name)
    sharding = NamedSharding(mesh, PartitionSpec(None, axis_name))
    with processes.together(alone=is_local(sharding)):
        own = len(set(map(str, sharding.addressable_devices_indices_map((1, shards)).values())))
        if not sharding.is_fully_addressable and own * jax.process_count() != shards:
            raise ValueError(
                f"Each process must have an equal share of the mesh's axis {axis_name!r}. This one "
                f"has {own} of {shards}."
            )
        if num_envs % own:
            raise ValueError(
                f"The pool's {num_envs} environments do not divide among {own} devices."
            )
    if not sharding.is_fully_addressable:
        sizes = [num_steps, num_envs]
        others = processes.where(processes.from_first(lambda: sizes) != sizes)
        if others:
            raise ValueError(
                f"All processes need the same num_steps and number of environments, but process "
                f"{others[0]} differs from process 0. This one has {num_steps} and {num_envs}."
            )
    return sharding


def is_local(sharding: NamedSharding | None) -> bool:
    """Tells whether no other process gets part of the steps, and so none waits for these."""
    return sharding is None or sharding.is_fully_addressable


def deliver(
    parts: list[Transition], sharding: NamedSharding | None, spare: _host_rows.Spare
) -> Transition:
    """Joins the actors' `[T, N]` steps, and sends them to the learner."""
    leaves = jax.tree.leaves(parts[0])
    columns = zip(*map(jax.tree.leaves, parts), strict=True)
    joined = [_join(list(map(_plain, column)), spare, i) for i, column in enumerate(columns)]
    if sharding is None:
        sent = _host_rows.to_device(joined)
    else:
        sent = jax.make_array_from_process_local_data(sharding, joined)
    return trees.structure(parts[0]).unflatten(
        jax.random.wrap_key_data(x, dtype=like.dtype) if trees.is_key(like) else x
        for x, like in zip(sent, leaves, strict=True)
    )


def _plain(x: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x)) if trees.is_key(x) else x


def _join(parts: list[np.ndarray], spare: _host_rows.Spare, name: int) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    num_steps, _, *rest = parts[0].shape
    shape = num_steps, sum(x.shape[1] for x in parts), *rest
    return np.concatenate(parts, axis=1, out=_host_rows.empty(shape, parts[0].dtype, spare, name))
