"""What an `axis_name` that the caller left out stands for."""

from typing import Any, NoReturn

import chex
import jax

from jaxroll._core import loops
from jaxroll._core.trees import AxisName, PyTree


class _Auto:
    def __repr__(self) -> str:
        return "AUTO"


AUTO: Any = _Auto()

# The mesh axes of the `sharding.data_parallel` that is being traced. Part of jit's cache key.
parallel_axes = jax.make_user_context(())


def resolve(axis_name: AxisName) -> AxisName:
    """Returns the axes that a function works across: those given, or those of `data_parallel`."""
    if axis_name is not AUTO:
        return axis_name
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if manual and not parallel_axes.value:
        name = manual[0] if len(manual) == 1 else tuple(manual)
        raise ValueError(
            f"Under shard_map or pmap, say what the devices share: give axis_name={name!r} if they "
            "split one run's environments, or axis_name=None if each works alone. "
            "sharding.data_parallel needs neither."
        )
    return parallel_axes.value or None


def pooled(axis_name: AxisName, data: PyTree) -> AxisName:
    """`resolve`, for statistics of `data`. What is equal on all devices must count only once."""
    if axis_name is not AUTO:
        return axis_name
    traced = [x for x in jax.tree.leaves(data) if isinstance(x, jax.core.Tracer)]
    varying = frozenset().union(*map(loops.varying, traced))
    return tuple(name for name in resolve(axis_name) or () if name in varying) or None


def pooled_whole(axis_name: AxisName, data: PyTree, is_whole: bool = True) -> AxisName:
    """`pooled`, for plain arrays, which do not say where their environment axis is.

    Statistics of only some axes may or may not include it, and so may those under `vmap`. Then
    the caller must say.
    """
    names = pooled(axis_name, data)
    if axis_name is AUTO and names:
        if not is_whole:
            _refuse_to_guess()
        for x in jax.tree.leaves(data):
            _refuse_vmap(jax.lax.stop_gradient(x))
    return names


@jax.custom_batching.custom_vmap
def _refuse_vmap(x: jax.Array) -> tuple[()]:
    return ()


@_refuse_vmap.def_vmap
def _under_vmap(*_: Any) -> tuple[tuple[()], tuple[()]]:
    if parallel_axes.value:  # A `vmap` around the whole update comes later, and is over seeds.
        _refuse_to_guess()
    return (), ()


def _refuse_to_guess() -> NoReturn:
    names = parallel_axes.value
    name = names[0] if len(names) == 1 else names
    raise ValueError(
        "Under data_parallel, statistics along some axes, or under vmap, need an axis_name: "
        f"{name!r} if they are taken over environments, or None if not, as within groups."
    )


def own_key(key: chex.PRNGKey, axis_name: AxisName) -> jax.Array:
    """Gives each shard along `axis_name` a key of its own."""
    names = resolve(axis_name)
    return key if names is None else jax.random.fold_in(key, jax.lax.axis_index(names))
