"""Gymnasium vector environments and EnvPool, which run on the host."""

from __future__ import annotations

import dataclasses
import functools
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxroll._core import checks
from jaxroll._core.trees import PyTree
from jaxroll.envs import _env, _suites
from jaxroll.envs import _gymnasium_spaces as spaces
from jaxroll.envs._env import Dynamics, Env, Outcome


@dataclasses.dataclass
class Progress:
    """Where a vector environment is. It is replaced whenever the environment is reset."""

    ticket: int  # also held by the one Collector that may go on from here
    resetting: np.ndarray  # [N], whose next step is only a reset
    ahead: Any = None  # steps that were taken and not yet handed out

    def move_on(self) -> None:
        """Makes every existing Collector out of date."""
        self.ticket = (self.ticket + 1) % 2**32


# By unwrapped environment, because several adapters may share one.
_PROGRESS: weakref.WeakKeyDictionary[Any, Progress] = weakref.WeakKeyDictionary()


class Vector(Dynamics):
    """A batch of environments on the host. This class serves next-step autoreset.

    There an environment spends the step after an episode's end on its reset. Subclasses start
    the next episode at once, so that every step is real and the batch stays together.
    """

    def __init__(self, env: Any, info_keys: tuple[str, ...]) -> None:
        self.env, self.info_keys, self.size = env, info_keys, int(env.num_envs)
        self.observations, self.actions = env.single_observation_space, env.single_action_space
        spaces.over_parts(spaces.describe, self.observations)  # refuses what arrays cannot hold
        self.space = spaces.over_parts(spaces.action_part, self.actions)
        self.info_example: PyTree = None
        if info_keys:  # only a step shows their shapes
            self.start(None)
            first = spaces.over_parts(lambda p: np.stack([p.sample()] * self.size), self.actions)
            info = self._step(first)[-1]
            info = _env.pick_info(self.name, {**info, **info.get("final_info", {})}, info_keys)
            self.info_example = checks.spec(_without_masks(info), skip=1, name="info")

    @functools.cached_property
    def name(self) -> str:
        specs: list[Any] = [getattr(self.env, "spec", None), *self._inner_specs]
        ids = [spec.id for spec in specs if isinstance(getattr(spec, "id", None), str)]
        return ids[0] if ids else type(self.env.unwrapped).__name__

    @property
    def host_envs(self) -> int:
        return self.size

    @property
    def progress(self) -> Progress | None:
        """Where the environment is, or None if it was never started."""
        return _PROGRESS.get(self.env.unwrapped)

    def action_space(self, params: PyTree) -> PyTree:
        return self.space

    def max_steps(self, params: PyTree) -> int | None:
        holders = self._inner_specs or [self.env.unwrapped]
        limits: list[Any] = [getattr(holder, "max_episode_steps", None) for holder in holders]
        return None if None in limits else max(limits)

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        raise TypeError(f"{self.name} runs on the host, so it cannot be used in compiled code.")

    def example(self) -> tuple[PyTree, Any, PyTree]:
        """Describes one environment's observation, reward and info."""
        obs = spaces.over_parts(spaces.describe, self.observations)
        return (
            obs,
            jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(float)),
            self.info_example,
        )

    def start(self, seed: int | None) -> tuple[PyTree, Progress]:
        """Resets every environment."""
        progress = Progress(uuid.uuid4().int % 2**32, np.zeros(self.size, bool))
        _PROGRESS[self.env.unwrapped] = progress
        return self._read_obs(self.env.reset(seed=seed)[0]), progress

    def advance(self, progress: Progress, action: PyTree) -> Outcome:
        """Steps every environment. The rows of `progress.resetting` are not real steps."""
        progress.move_on()
        real = ~progress.resetting
        obs, reward, terminated, truncated, info = self._step(
            spaces.over_parts(spaces.write, self.actions, action)
        )
        obs, reward = self._read_obs(obs), np.array(reward, jax.dtypes.canonicalize_dtype(float))
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        out = Outcome(None, obs, reward, terminated, truncated, None, obs)
        if (done := (terminated | truncated) & real).any():
            return self._end_episodes(progress, out, info, done)
        progress.resetting = done
        return out._replace(info=self._read_info(info, real))

    def _step(self, action: PyTree) -> tuple[Any, ...]:
        return self.env.step(action)

    def _end_episodes(
        self, progress: Progress, out: Outcome, info: Mapping[str, Any], done: np.ndarray
    ) -> Outcome:
        real, progress.resetting = ~progress.resetting, done
        return out._replace(info=self._read_info(info, real))

    @functools.cached_property
    def _inner_specs(self) -> list[Any]:
        inner = self.env.unwrapped
        return list(inner.get_attr("spec")) if hasattr(inner, "get_attr") else []

    def _read_obs(self, obs: Any) -> PyTree:
        return spaces.over_parts(spaces.read, self.observations, obs)

    def _read_info(self, info: Mapping[str, Any], rows: np.ndarray) -> PyTree:
        """Copies the chosen entries, which each of `rows` must have."""
        if not self.info_keys or not rows.any():
            return jax.tree.map(
                lambda x: np.zeros((self.size, *x.shape), x.dtype), self.info_example
            )
        chosen = _without_masks(_env.pick_info(self.name, info, self.info_keys))
        for key in self.info_keys:
            if not info.get(f"_{key}", rows)[rows].all():
                raise ValueError(f"{self.name}: info[{key!r}] must be there at every step.")
        return jax.tree.map(lambda x, like: _cast_info(x, like.dtype), chosen, self.info_example)


class _SameStep(Vector):
    """The environment has reset itself, and reports the end of the episode in `info`."""

    def _end_episodes(
        self, progress: Progress, out: Outcome, info: Mapping[str, Any], done: np.ndarray
    ) -> Outcome:
        if "final_obs" not in info:
            raise ValueError(f"{self.name} reset itself and left no 'final_obs' in its info.")
        finals = spaces.over_parts(
            lambda _, *rows: np.stack(rows), self.observations, *info["final_obs"][done]
        )
        last_info = self._read_info(info.get("final_info", {}), done)
        last_info = jax.tree.map(lambda x: x[done], last_info)
        return out._replace(
            next_obs=_put(out.obs, done, self._read_obs(finals)),
            info=_put(self._read_info(info, ~done), done, last_info),
        )


class _Masked(Vector):
    """Environments that ended are reset on request, before they would do it themselves."""

    def _end_episodes(
        self, progress: Progress, out: Outcome, info: Mapping[str, Any], done: np.ndarray
    ) -> Outcome:
        info = self._read_info(info, np.ones_like(done))
        return out._replace(info=info, obs=_put(out.obs, done, self._restart(done)))

    def _restart(self, done: np.ndarray) -> PyTree:
        """Resets the environments of `done`, and returns their observations only."""
        obs = self._read_obs(self.env.reset(options={"reset_mask": done.copy()})[0])
        return jax.tree.map(lambda x: x[done], obs)


class _Sync(_Masked):
    """Its own same-step reset overwrites `final_obs` if an environment reuses its array."""

    def _step(self, action: PyTree) -> tuple[Any, ...]:
        mode = self.env.autoreset_mode
        self.env.autoreset_mode = type(mode).DISABLED
        try:
            return self.env.step(action)
        finally:
            self.env.autoreset_mode = mode


class _CartPole(_Masked):
    """What `make_vec("CartPole-v1")` returns. It ignores `reset_mask` and resets every row."""

    def _restart(self, done: np.ndarray) -> PyTree:
        env = self.env
        env.state[:, done] = env.np_random.uniform(env.low, env.high, (4, done.sum()))
        env.steps[done], env.prev_done[done] = 0, False
        return self._read_obs(env.state.T[done])


class _EnvPool(_Masked):
    @functools.cached_property
    def name(self) -> str:
        return type(self.env).__name__.removesuffix("GymnasiumEnvPool")

    def max_steps(self, params: PyTree) -> int | None:
        limit = self.env.config["max_episode_steps"]
        return limit if limit < np.iinfo(np.int32).max else None

    def start(self, seed: int | None) -> tuple[PyTree, Progress]:
        return super().start(None)  # a pool is seeded once, when it is made

    def _restart(self, done: np.ndarray) -> PyTree:
        obs, info = self.env.reset(np.flatnonzero(done).astype(np.int32))
        return jax.tree.map(lambda x: x[np.argsort(info["env_id"])], self._read_obs(obs))


def from_gymnasium(vector_env: Any, *, info_keys: Iterable[str] = ()) -> Env:
    """Adapts a Gymnasium vector environment, in any autoreset mode, or an EnvPool.

    It runs on the host, so call `collector` outside `jit`. The policy is still compiled, and the
    Transitions are those of any other environment, with no dummy reset steps.

    Args:
        vector_env: The environments. They stay yours to close.
        info_keys: The entries of `info` to keep in each Transition. They must be there at every
            step. To learn their shapes, the environments are reset and stepped once now.

    Example:
        >>> import gymnasium
        >>> from jaxroll import envs
        >>> envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", num_envs=4))
        Env(name=CartPole-v1, num_envs=4)
    """
    vector = _suites.load("gymnasium.vector", "gymnasium")
    if not isinstance(vector_env, vector.VectorEnv):
        raise TypeError(
            f"vector_env must be a vector environment, got {type(vector_env).__name__}. Make one "
            "with gymnasium.make_vec(id, num_envs), or with envpool.make_gymnasium(id, num_envs=) "
            "from the envpool extra."
        )
    dynamics = _strategy(vector_env, vector)(vector_env, _env.info_key_tuple(info_keys))
    if type(dynamics) is Vector:
        warnings.warn(
            f"{type(vector_env).__name__} resets on the next step and cannot safely be reset in "
            "part. Its dummy steps are dropped, so some environments run ahead, and their extra "
            "steps open the next collect although the earlier params chose them. To stay on "
            "policy, wrap the single environments, or use another autoreset_mode.",
            stacklevel=2,
        )
    layer = vector_env
    while type(dynamics) is _SameStep and isinstance(layer, vector.VectorWrapper):
        if not type(layer).__module__.startswith("gymnasium."):
            warnings.warn(
                f"With same-step autoreset, an episode's last next_obs is info['final_obs']. If "
                f"{type(layer).__name__} changes observations, it must change that entry too.",
                stacklevel=2,
            )
        layer = layer.env
    return Env(dynamics, None, {})


def _strategy(env: Any, vector: Any) -> Callable[..., Vector]:
    inner = env.unwrapped
    if hasattr(inner, "all_env_ids"):
        config = inner.config
        if config["batch_size"] not in (0, config["num_envs"]) or config["max_num_players"] != 1:
            raise ValueError("An EnvPool must have batch_size == num_envs and one player.")
        return _EnvPool if env is inner else Vector
    if type(env) is vector.SyncVectorEnv:
        return _Sync
    # Vectors of one environment class share their metadata, so the attribute comes first.
    modes = vector.AutoresetMode
    mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    mode = modes(mode or modes.NEXT_STEP)
    if mode != modes.NEXT_STEP:
        return _SameStep if mode == modes.SAME_STEP else _Masked
    if isinstance(inner, vector.AsyncVectorEnv) and not inner.shared_memory:
        raise ValueError(
            "With shared_memory=False and next-step autoreset, a worker whose episode ended resets "
            "again after a reset, and that dummy step cannot be recognised. Use shared_memory=True "
            "or another autoreset_mode."
        )
    # Vector wrappers reject a partial reset, or take it for a whole one.
    if type(env) is vector.AsyncVectorEnv:
        return _Masked
    is_cartpole = type(env).__module__ == "gymnasium.envs.classic_control.cartpole"
    return _CartPole if is_cartpole else Vector


def _put(batch: PyTree, rows: np.ndarray, values: PyTree) -> PyTree:
    def put(x: np.ndarray, new: np.ndarray) -> np.ndarray:
        x = x.copy()
        x[rows] = new
        return x

    return jax.tree.map(put, batch, values)


def _without_masks(info: Any) -> PyTree:
    if not isinstance(info, Mapping):
        return np.asarray(info)
    return {k: _without_masks(v) for k, v in info.items() if k[:1] != "_" or k[1:] not in info}


def _cast_info(value: np.ndarray, dtype: Any) -> np.ndarray:
    cast = value.astype(dtype)
    if cast.dtype.kind != "f" and not np.array_equal(cast, value):
        raise TypeError(f"An info value was {dtype} at first, which cannot hold {value}.")
    return cast
