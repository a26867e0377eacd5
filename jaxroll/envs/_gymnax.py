"""gymnax environments, bare or wrapped."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable
from typing import Any

import jax

from jaxroll._core import checks
from jaxroll._core.trees import PyTree
from jaxroll.envs import _env, _five_values, _suites
from jaxroll.envs._env import Dynamics, Env, Outcome
from jaxroll.envs._spaces import Box, Discrete

_EXACT_INFO = ("terminated", "truncated", "final_observation")


@dataclasses.dataclass(frozen=True)
class _Gymnax(Dynamics):
    env: Any = dataclasses.field(compare=False)
    identity: Any  # the recipe of `make`, so that equal recipes share compiled code, or `env`
    info_keys: tuple[str, ...]

    @property
    def name(self) -> str:
        return str(getattr(self.env, "name", type(self.env).__name__))

    @property
    def checks_actions(self) -> bool:
        return self._is_bare

    @property
    def is_32_bit(self) -> bool:
        """Of gymnax's own environments, only bare classic control is sound with x64 on."""
        module = type(_suites.layers(self.env, "_env")[-1]).__module__
        return module.startswith("gymnax.") and not (self._is_bare and "classic_control" in module)

    @property
    def _is_bare(self) -> bool:
        """Whether `step_env` says it all. Wrappers forward it, which would skip their work."""
        declaring = [kind for kind in type(self.env).__mro__ if "step_env" in vars(kind)]
        return len(declaring) > 1 and all(
            _owner(self.env, name) is declaring[-1] for name in ("step", "reset")
        )

    @property
    def _folds_limit(self) -> bool:
        """Whether `step_env` was written for gymnax 0.0.9, so its flag includes the time limit."""
        from gymnax.environments.environment import Environment

        if not isinstance(self.env, Environment):
            return True
        owners = [_owner(self.env, name) for name in ("is_terminal", "is_terminated")]
        return owners[0] is not Environment and owners[1] is Environment

    def __reduce__(self) -> tuple[Any, ...]:
        layers = _suites.layers(self.env, "_env")
        parts = [(type(layer), {**vars(layer), "_env": None}) for layer in layers[:-1]]
        identity = self.identity if isinstance(self.identity, tuple) else None
        return _unpickle, (parts, layers[-1], identity, self.info_keys)

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = (self.env.reset_env if self._is_bare else self.env.reset)(key, params)
        return state, obs

    def step(self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        bare = self._is_bare
        step = functools.partial(self.env.step_env if bare else self.env.step, key, state, action)
        result = step(params)
        if len(result) not in (5, 6):
            raise TypeError(f"{self.name}: step must return 5 or 6 values, got {len(result)}.")
        next_obs, after, reward, *flags, info = result
        obs = None
        if bare and not self._folds_limit:
            flags.append(self.env.is_truncated(after, params))
        elif not bare and (len(flags) == 2 or all(name in info for name in _EXACT_INFO)):
            if "final_observation" not in info:
                raise ValueError(
                    f"{self.name}: info has no 'final_observation', so the last observation of an "
                    "episode is lost. A wrapper must pass that entry on."
                )
            obs, next_obs = next_obs, info["final_observation"]
            flags = flags if len(flags) == 2 else [info["terminated"], info["truncated"]]
        else:
            next_obs, *flags = _five_values.split_done(
                self.name, step, params, result, may_reset=not bare
            )
            if bare and hasattr(self.env, "is_truncated"):
                flags[1] |= self.env.is_truncated(after, params) & ~flags[0]
        info = _env.pick_info(self.name, info, self.info_keys)
        return _suites.outcome(after, next_obs, reward, flags[0], flags[1], info, obs)

    def action_space(self, params: PyTree) -> PyTree:
        if not hasattr(self.env, "action_space"):
            return None
        try:
            return _convert_space(self.env.action_space(params))
        except NotImplementedError:
            return None

    def max_steps(self, params: PyTree) -> Any:
        name = _five_values.limit_name(params)
        return None if name is None else _env.param_values(params)[name]


def make(name: str, *, info_keys: Iterable[str] = (), **params: Any) -> Env:
    """Makes a registered gymnax environment.

    Args:
        name: A gymnax id, such as `"CartPole-v1"`.
        info_keys: The entries of the environment's `info` to keep in each Transition.
        **params: Override the default parameters, and may be traced. Arguments of the
            environment's constructor, such as DeepSea's `size`, are accepted too.

    Example:
        >>> from jaxroll import envs
        >>> envs.make("CartPole-v1", max_steps_in_episode=200).max_steps
        200
    """
    import gymnax

    checks.instance("name", name, str, "For an environment object, use envs.from_gymnax.")
    _suites.require_id("gymnax", name, gymnax.registered_envs)
    accepted = [
        p.name
        for p in inspect.signature(gymnax.registration._registry[name]).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    options = {key: params.pop(key) for key in accepted if key in params}
    with _suites.constructing():
        env, defaults = gymnax.make(name, **options)
    dynamics = _adapt(env, _suites.identity(name, options, env), info_keys)
    return Env(dynamics, _suites.override(name, defaults, params, *accepted), {})


def from_gymnax(env: Any, params: PyTree = None, *, info_keys: Iterable[str] = ()) -> Env:
    """Adapts a gymnax environment object.

    A wrapped environment is stepped through its wrappers and resets itself, as they expect.

    Environments in the style of gymnax 0.0.9, whose `step` returns five values, are accepted.
    Their time limit is told apart if it is a parameter, and collecting warns of what is lost.

    Args:
        env: The environment, bare or wrapped.
        params: Its parameters. Defaults to `env.default_params`.
        info_keys: The entries of the environment's `info` to keep in each Transition.

    Example:
        >>> import gymnax
        >>> from gymnax.wrappers.purerl import FlattenObservationWrapper
        >>> from jaxroll import envs
        >>> catch, params = gymnax.make("Catch-bsuite")
        >>> envs.from_gymnax(FlattenObservationWrapper(catch), params).action_space
        Discrete(n=3)
    """
    if not all(callable(getattr(env, name, None)) for name in ("reset", "step")):
        raise TypeError(
            f"env must be a gymnax environment, got {type(env).__name__}. gymnax.make returns "
            "(env, params); for an id, use envs.make."
        )
    params = getattr(env, "default_params", None) if params is None else params
    return Env(_adapt(env, env, info_keys), params, {})


def _adapt(env: Any, identity: Any, info_keys: Iterable[str]) -> _Gymnax:
    dynamics = _Gymnax(env, identity, _env.info_key_tuple(info_keys))
    if not (dynamics.is_32_bit and jax.enable_x64.value):
        return dynamics
    with _suites.constructing():  # its constructor made 64-bit tables
        parts = [
            (type(layer), {name: _env.to_32_bits(x) for name, x in vars(layer).items()})
            for layer in _suites.layers(env, "_env")
        ]
    return dataclasses.replace(dynamics, env=_suites.rebuild(parts, "_env"))


def _owner(env: Any, attribute: str) -> type | None:
    return next((kind for kind in type(env).__mro__ if attribute in vars(kind)), None)


def _unpickle(
    wrappers: list[tuple[type, dict[str, Any]]], env: Any, identity: Any, info_keys: tuple[str, ...]
) -> _Gymnax:
    for kind, attributes in reversed(wrappers):
        env = _suites.rebuild([(kind, {**attributes, "_env": env})], "_env")
    return _Gymnax(env, env if identity is None else identity, info_keys)


def _convert_space(space: Any) -> PyTree:
    if hasattr(space, "n"):
        return Discrete(space.n)
    if hasattr(space, "low"):
        return Box(space.low, space.high, tuple(int(n) for n in space.shape))
    if isinstance(space.spaces, dict):
        return {key: _convert_space(part) for key, part in space.spaces.items()}
    return tuple(map(_convert_space, space.spaces))
