"""The arrays of a Brax system or a MuJoCo Playground model, as parameters."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxroll.envs._params import BuiltIn
from jaxroll.envs._suites import _adapter

# A Brax system holds most quantities twice: MuJoCo's fields, and those for Brax's own backends.
# These are the starts of the names that each backend reads. Setting another would do nothing.
_COMMON = (
    *("gravity", "actuator.", "dof.motion", "dof.limit"),
    *("link.transform", "link.joint", "link.inertia"),
)
_MAXIMAL = (
    *("elasticity", "vel_damping", "ang_damping", "spring_"),
    *("link.constraint_vel_damping", "link.constraint_ang_damping"),
)
_BRAX_FIELDS = {
    "generalized": (*_COMMON, "dof.", "link.invweight", "viscosity", "density"),
    "positional": (*_COMMON, *_MAXIMAL, "joint_scale_", "collide_scale"),
    "spring": (*_COMMON, *_MAXIMAL, "link.constraint_", "baumgarte_erp"),
}
_READ_BY_ALL = ("init_q", "opt.timestep", "geom_", "pair_")

# Part of every `jit`'s key. A jitted method would otherwise keep the model of its first trace.
_model_in_use = jax.make_user_context(None)


def arrays(env: Any) -> dict[str, jax.Array]:
    """Returns the model's float arrays that can be set, by paths such as `link.inertia.mass`."""
    base, attribute = _holder(env)
    attributes = getattr(base, "__dict__", {})
    found = {
        _name(path): x
        for path, x in jax.tree.leaves_with_path(attributes.get(attribute))
        if isinstance(x, jax.Array) and x.size and jnp.issubdtype(x.dtype, jnp.floating)
    }
    backend = attributes.get("_backend")
    return {name: x for name, x in found.items() if _is_read(name, backend)}


@contextlib.contextmanager
def replaced(env: Any, params: BuiltIn | None) -> Iterator[None]:
    """Changes the model for the length of a trace, as the suites' own wrappers do.

    A copy of the environment would not do: some hold methods that are bound to the original.
    """
    changes = {} if params is None else params.changes
    if not changes:
        yield
        return

    def choose(path: Any, x: Any) -> Any:
        return jnp.asarray(changes[_name(path)]).astype(x.dtype) if _name(path) in changes else x

    base, attribute = _holder(env)
    model = getattr(base, attribute)
    setattr(base, attribute, jax.tree.map_with_path(choose, model))
    try:
        with _model_in_use(object()):
            yield
    finally:
        setattr(base, attribute, model)


def _holder(env: Any) -> tuple[Any, str]:
    base = _adapter.layers(env, "env")[-1]
    return base, "_mjx_model" if hasattr(base, "_mjx_model") else "sys"


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_read(name: str, backend: str | None) -> bool:
    if backend in _BRAX_FIELDS:
        return name.startswith(_BRAX_FIELDS[backend] + _READ_BY_ALL)
    return "._" not in f".{name}" and not name.startswith(sum(_BRAX_FIELDS.values(), ()))
