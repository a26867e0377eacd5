"""`Env`, and the interface that adapters implement."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import checks, state, trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import _spaces

# Raising a time limit by this much moves it past the step that reached it, whether the
# environment compares before or after it counts the step.
LIMIT_MARGIN = 2


class Outcome(NamedTuple):
    """The result of one step of one environment."""

    state: PyTree
    next_obs: PyTree  # the true successor, also when the episode ended
    reward: Any
    terminated: Any
    truncated: Any
    info: PyTree = None
    obs: PyTree = None  # only if the environment resets itself: what the policy sees next


class Dynamics:
    """One environment as pure functions. Subclasses are frozen dataclasses, so they hash."""

    @property
    def name(self) -> str:
        """What to call it in logs and errors."""
        raise NotImplementedError

    @property
    def casts_dtypes(self) -> bool:
        """Whether `step` may drift from the float or integer width of `reset`, to be cast back."""
        return True

    @property
    def checks_actions(self) -> bool:
        """Whether `action_space` is reliable enough to refuse an action by."""
        return True

    @property
    def is_32_bit(self) -> bool:
        """Whether its code assumes that x64 is off, and so is traced that way."""
        return False

    @property
    def host_envs(self) -> int | None:
        """The size of the batch if the environment runs on the host, and otherwise None."""
        return None

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """Returns a fresh `(state, obs)`."""
        raise NotImplementedError

    def step(self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        """Takes one step. Unless the outcome has an `obs`, the collector does the resetting."""
        raise NotImplementedError

    def action_space(self, params: PyTree) -> PyTree:
        """Returns a pytree of `Discrete` and `Box`, or None if it is not known."""
        return None

    def max_steps(self, params: PyTree) -> Any:
        """Returns the time limit, or None."""
        return None

    def random_action(self, key: jax.Array, obs: PyTree, params: PyTree) -> PyTree:
        """Draws uniformly from the actions allowed at `obs`."""
        return _spaces.sample(self.action_space(params), key)


class Env(state.State):
    """An environment and its parameters. It is a pytree, so parameters can be traced and vmapped.

    Make one with `envs.make` or an `envs.from_*` function, and hand it to `collector`.
    """

    _dynamics: Dynamics = state.static()
    _params: PyTree
    _per_env: dict[str, PyTree] = state.per_env(0)

    @property
    def name(self) -> str:
        """The environment's id."""
        return self._dynamics.name

    @property
    def params(self) -> PyTree:
        """The parameters that all environments share; `per_env` values are not among them."""
        return self._params

    @property
    def action_space(self) -> PyTree:
        """A `Discrete`, a `Box` or a pytree of them, or None if it is not known."""
        with lenient():
            return self._dynamics.action_space(self._params)

    @property
    def max_steps(self) -> Any:
        """The time limit (the longest, if environments differ), or None if there is none."""
        if self._dynamics.max_steps(self._params) is None or not self._per_env:
            return self._dynamics.max_steps(self._params)
        return self._map(lambda params: self._dynamics.max_steps(params)).max()

    @property
    def _on_host(self) -> bool:
        return self._dynamics.host_envs is not None

    def _settings(self) -> dict[str, Any]:
        sizes = [x.shape[0] for x in jax.tree.leaves(self._per_env) if hasattr(x, "shape")]
        return {"name": self.name, "num_envs": sizes[0] if sizes else self._dynamics.host_envs}

    def __repr__(self) -> str:
        return f"Env({self._title()})"

    def _require(self, num_envs: int) -> None:
        if (own := self._settings()["num_envs"]) not in (None, num_envs):
            has = "is a vector of" if self._on_host else "has parameters for"
            raise ValueError(
                f"{self.name} {has} {own} environments, but {num_envs} are asked to run."
            )

    def _subset(self, index: jax.Array) -> Env:
        return dataclasses.replace(self, _per_env=trees.take(self._per_env, index))

    def _map(self, function: Callable[..., Any], *batches: PyTree) -> Any:
        """Calls `function(*items, params)` for each environment."""
        narrow = self._dynamics.is_32_bit and jax.enable_x64.value
        shared, *mapped = (self._params, self._per_env, *batches)
        if narrow:
            shared, mapped = jax.tree.map(to_32_bits, (shared, mapped))

        def one(own: dict[str, PyTree], *items: PyTree) -> Any:
            return function(*items, with_params(shared, own))

        with lenient(), jax.enable_x64(False) if narrow else contextlib.nullcontext():
            return jax.vmap(one)(*mapped)

    def _reset(self, keys: jax.Array) -> tuple[PyTree, PyTree]:
        return self._map(lambda *args: trees.strong(self._dynamics.reset(*args)), keys)

    def _step(self, keys: jax.Array, states: PyTree, obs: PyTree, actions: PyTree) -> Outcome:
        """Steps a batch, and holds the results to the types of `states` and `obs`."""
        dynamics = self._dynamics

        def like(name: str, value: PyTree, example: PyTree) -> PyTree:
            if dynamics.casts_dtypes and trees.structure(value) == trees.structure(example):
                value = jax.tree.map(_cast_within_kind, value, example)
            return checks.conform(f"{self.name}: after a step, {name}", value, example)

        def one(key: jax.Array, old: PyTree, seen: PyTree, action: PyTree, params: PyTree) -> Any:
            if dynamics.checks_actions and (space := dynamics.action_space(params)) is not None:
                _spaces.check_action(space, action)
            out = dynamics.step(key, old, action, params)
            return Outcome(
                like("state", out.state, old),
                like("obs", out.next_obs, seen),
                trees.strong(out.reward),
                checks.flags(f"{self.name}: terminated", out.terminated, ()),
                checks.flags(f"{self.name}: truncated", out.truncated, ()),
                trees.strong(out.info),
                None if out.obs is None else like("obs", out.obs, seen),
            )

        return self._map(one, keys, states, obs, actions)


@dataclasses.dataclass(frozen=True)
class TimeLimit(Dynamics):
    """Truncates the episodes of `inner` after `limit` steps."""

    inner: Dynamics
    limit: int

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def casts_dtypes(self) -> bool:
        return self.inner.casts_dtypes

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        inner, obs = self.inner.reset(key, params)
        return {"inner": inner, "time": jnp.int32(0)}, obs

    def step(self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        out, time = self.inner.step(key, state["inner"], action, params), state["time"] + 1
        return out._replace(
            state={"inner": out.state, "time": time}, truncated=out.truncated | (time >= self.limit)
        )

    def action_space(self, params: PyTree) -> PyTree:
        return self.inner.action_space(params)

    def max_steps(self, params: PyTree) -> int:
        return self.limit

    def random_action(self, key: jax.Array, obs: PyTree, params: PyTree) -> PyTree:
        return self.inner.random_action(key, obs, params)


def per_env(env: Env, **params: Any) -> Env:
    """Gives each environment of a batch its own value of some parameters.

    Args:
        env: An environment whose parameters are a dataclass or a dict.
        **params: `[N, ...]` values, for a collector of `N` environments.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxroll import envs
        >>> envs.per_env(envs.make("CartPole-v1"), gravity=jnp.linspace(5.0, 15.0, 8))
        Env(name=CartPole-v1, num_envs=8)
    """
    checks.instance("env", env, Env)
    known, own = param_values(env._params), dict(env._per_env)
    for name, value in params.items():
        require_param(env.name, name, known)
        own[name] = jnp.asarray(value) if isinstance(value, list | np.ndarray) else value
        shapes = [jnp.shape(x) for x in jax.tree.leaves(own)]
        if () in shapes:
            raise ValueError(f"{name} needs one value per environment, got a scalar.")
        wanted = jax.tree.map(lambda x, n=shapes[0][:1]: n + jnp.shape(x), known[name])
        if (given := jax.tree.map(jnp.shape, own[name])) != wanted:
            raise ValueError(f"{name}: expected shape {wanted}, one row per env, got {given}.")
        checks.leading("per_env", own, shapes[0][:1])
    return dataclasses.replace(env, _per_env=own)


def param_values(params: PyTree) -> dict[str, Any]:
    """Returns the parameters by name."""
    if dataclasses.is_dataclass(params):
        return {f.name: getattr(params, f.name) for f in dataclasses.fields(params)}
    return dict(params) if isinstance(params, Mapping) else {}


def require_param(env_name: str, name: str, known: Iterable[str]) -> None:
    """Raises, with the near matches, unless `name` is a known parameter."""
    if name not in known:
        raise ValueError(
            f"{env_name} has no parameter {name!r}. {checks.near_matches(name, known)}"
        )


def with_params(params: PyTree, changes: Mapping[str, Any]) -> PyTree:
    """Returns the parameters with some replaced."""
    if not changes:
        return params
    if isinstance(params, Mapping):
        return {**params, **changes}
    return dataclasses.replace(params, **changes)


def info_key_tuple(info_keys: Iterable[str]) -> tuple[str, ...]:
    """Checks an `info_keys` argument."""
    if isinstance(info_keys, str):
        raise TypeError(f"info_keys must be a sequence of names; write ({info_keys!r},).")
    return tuple(info_keys)


def pick_info(env_name: str, info: Mapping[str, Any], keys: tuple[str, ...]) -> PyTree:
    """Returns the chosen entries of `info`, or None if none is chosen."""
    for key in keys:
        if key not in info:
            raise ValueError(f"{env_name} has no info {key!r}. {checks.near_matches(key, info)}")
    return {key: info[key] for key in keys} or None


def to_32_bits(x: Any) -> Any:
    """Narrows a 64-bit array, and returns anything else as it is."""
    if (
        isinstance(x, jax.Array | np.ndarray | np.generic)
        and not trees.is_key(x)
        and x.dtype.itemsize == 8
    ):
        return x.astype({"f": np.float32, "i": np.int32, "u": np.uint32}.get(x.dtype.kind, x.dtype))
    return x


def _cast_within_kind(value: Any, example: jax.Array) -> Any:
    for kind in (jnp.floating, jnp.integer):
        if all(jax.dtypes.issubdtype(jax.typeof(x).dtype, kind) for x in (value, example)):
            return jnp.asarray(value).astype(example.dtype)
    return value


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    """Environment suites rely on NumPy's promotion rules, whatever the user's own code does."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
