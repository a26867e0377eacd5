"""What the adapters of other packages' environments share."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxroll._core import checks, trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import _env
from jaxroll.envs._env import Outcome


def load(module: str, extra: str) -> ModuleType:
    """Imports an optional package, or says which extra installs it."""
    try:
        with constructing():
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This environment needs the {extra} extra ({error}): pip install 'jaxroll[{extra}]'",
            name=error.name,
        ) from error


@contextlib.contextmanager
def constructing() -> Iterator[None]:
    """For a suite's constructors. Their arrays outlive traces and meshes, so belong to none."""
    with jax.core.eval_context(), jax.set_mesh(None), _env.lenient():
        yield


def require_id(suite: str, name: str, known: Iterable[str], hint: str = "") -> None:
    """Raises, with the near matches, unless `name` is a registered id."""
    if name not in known:
        matches = checks.near_matches(name, known)
        raise ValueError(f"{suite} has no environment {name!r}. {matches} {hint}".strip())


def refuse_options(options: Mapping[str, Any]) -> None:
    """Raises if constructor arguments came with an environment that is already made."""
    if options:
        raise TypeError(
            f"{', '.join(options)} can only be given with an id, not with an environment object."
        )


def identity(name: str, options: Mapping[str, Any], env: Any) -> Any:
    """Returns what makes two environments equal, so that equal recipes share compiled code."""
    plain = all(isinstance(value, int | float | str | None) for value in options.values())
    return (name, tuple(sorted(options.items()))) if plain else env


def override(name: str, params: PyTree, changes: Mapping[str, Any], *others: str) -> PyTree:
    """Checks and applies changes of parameters. `others` are more names to offer for a typo."""
    known = _env.param_values(params)
    for key, value in changes.items():
        _env.require_param(name, key, [*known, *others])
        if jnp.isscalar(known[key]) and not jnp.isscalar(value):
            raise ValueError(
                f"{key} must be one number, got {value!r}. envs.per_env gives each environment "
                "its own value."
            )
    return _env.with_params(params, changes)


def layers(env: Any, link: str) -> list[Any]:
    """Returns a wrapped environment's layers, outermost first. Each holds the next as `link`."""
    inner = getattr(env, "__dict__", {}).get(link)
    return [env] if inner is None else [env, *layers(inner, link)]


def rebuild(parts: list[tuple[type, dict[str, Any]]], link: str) -> Any:
    """Makes layers of classes and attributes. Forwarding wrappers break `copy` and `pickle`."""
    env = None
    for kind, attributes in reversed(parts):
        layer: Any = object.__new__(kind)
        vars(layer).update(attributes if env is None else {**attributes, link: env})
        env = layer
    return env


def raw_key(key: jax.Array) -> jax.Array:
    """Derives a raw key, for suites that keep one in their state and treat it as an array."""
    return jax.random.bits(key, jax.eval_shape(jax.random.PRNGKey, 0).shape, jnp.uint32)


def flag(value: Any) -> jax.Array:
    """Turns a suite's flag, which may be a number or have axes of size one, into a bool."""
    return jnp.asarray(value).astype(bool).reshape(())


def outcome(
    state: PyTree,
    next_obs: PyTree,
    reward: Any,
    terminated: Any,
    truncated: Any,
    info: PyTree,
    obs: PyTree = None,
) -> Outcome:
    """Returns an `Outcome` with a float reward and bool flags, whatever types the suite used."""
    reward = jnp.asarray(reward).astype(trees.wide_float(reward))
    return Outcome(state, next_obs, reward, flag(terminated), flag(truncated), info, obs)
