"""EnvPool, which is seeded only when it is made, and can be stepped in part."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from jaxroll._core.trees import PyTree
from jaxroll.envs._dynamics import Draw, Outcome
from jaxroll.envs._host import _envpool_limits as limits
from jaxroll.envs._host import _gymnasium_info as infos
from jaxroll.envs._host import _gymnasium_spaces as spaces
from jaxroll.envs._host._ale import FRAME_SECONDS
from jaxroll.envs._host._autoreset import Masked
from jaxroll.envs._host._vectors import Info, Progress, Vector, put
from jaxroll.envs._suites import _adapter


class WrappedPool(Vector):
    """What holds for any pool. This class serves one behind a vector wrapper."""

    def __init__(self, env: Any, info_keys: tuple[str, ...]) -> None:
        self._rule = limits.rule(env.unwrapped)
        super().__init__(env, info_keys)

    @functools.cached_property
    def name(self) -> str:
        return type(self.env.unwrapped).__name__.removesuffix("GymnasiumEnvPool")

    def max_steps(self, params: PyTree) -> int | None:
        return self._rule.limit

    def always_ends(self) -> bool:
        return self._rule.always_ends

    def renderer(self, cleanup: contextlib.ExitStack) -> Draw | None:
        pool = self.env.unwrapped
        return (lambda *_: pool.render([0])[0]) if pool.render_mode == "rgb_array" else None

    def step_seconds(self, params: PyTree) -> float | None:
        is_atari = self.name == "Atari"
        return FRAME_SECONDS * self.env.unwrapped.config["frame_skip"] if is_atari else None

    def _training_options(self) -> list[str]:
        config = self.env.unwrapped.config
        return [name for name in ("episodic_life", "reward_clip") if config.get(name)]

    def _reset(self, seed: Any) -> tuple[Any, Info]:
        """Builds the environments anew, with `seed` added to the seeds that the user gave.

        The user's pool is pointed at them, so that its wrappers and `render` stay true.
        """
        pool = self.env.unwrapped
        config = pool.spec.config
        own = config.env_seed or range(config.seed, config.seed + self.num_envs)
        seeds = [(x + seed) % 2**31 for x in own]
        fresh = type(pool)(type(pool.spec)(config._replace(seed=seeds[0], env_seed=seeds)))
        for method in ("_send", "_recv", "_reset", "_render", "_xla"):
            setattr(pool, method, getattr(fresh, method))
        return self.env.reset()

    def _step(self, progress: Progress, action: PyTree) -> tuple[Any, ...]:
        return self._rule.mend(self.env.step(action))


class ResetPool(WrappedPool, Masked):
    """A bare pool. This class serves a task that does not end at its limit, and must be reset."""

    reuses_arrays = False

    def _reset_some(self, done: np.ndarray) -> PyTree:
        return self._reset_running(done)

    def _reset_running(self, mask: np.ndarray) -> PyTree:
        return self._read_in_order(*self.env.reset(np.flatnonzero(mask).astype(np.int32)))

    def _read_in_order(self, obs: Any, info: Info) -> PyTree:
        return jax.tree.map(lambda x: x[np.argsort(info["env_id"])], self._read_obs(obs))

    def _find_info(self, keys: tuple[str, ...]) -> PyTree:
        # From its spec, which spares building the environments to take steps.
        flat = {
            name.removeprefix("info:"): np.zeros([1, *(n for n in x.shape if n >= 0)], x.dtype)
            for name, x in self.env.spec.state_array_spec.items()
            if name.startswith("info:") or name == "elapsed_step"
        }
        info = _adapter.pick_info(self.name, unflatten_dict(flat, sep="."), keys)
        return infos.describe(info, np.ones(1, bool), keys)


class EnvPool(ResetPool):
    """Environments take their dummy steps beside the others' real ones, and catch up at the end.

    A call of the pool for the dummy steps alone would cost almost as much as one for all.
    """

    has_dummy_steps = True
    catches_up = True
    compiled_builds = 0  # how many sets of its environments have been compiled into a program

    def pause(self, progress: Progress, obs: PyTree) -> PyTree:
        done = progress.ended
        progress.ended = np.zeros(self.num_envs, bool)
        return put(obs, done, self._reset_some(done)) if done.any() else obs

    def can_compile(self) -> bool:
        """Whether `traced` can be used."""
        # EnvPool narrows the declared types without x64, but still reads and writes 64 bits.
        types = self._compiled_types
        return bool(types) and all(jax.dtypes.canonicalize_dtype(x) == x for x in types)

    @functools.cached_property
    def _compiled_types(self) -> set[np.dtype]:
        """The types that cross EnvPool's XLA interface. It is empty if that cannot be used."""
        zero = spaces.over_parts(lambda p: np.zeros(p.shape, p.dtype), self.actions)
        if not isinstance(zero, np.ndarray) or self._write_action(zero).any():
            return set()  # Only one array of actions, numbered from 0, is sent as it is.
        try:
            self.env.xla()
        except RuntimeError:  # as on macOS and Windows, and for arrays of changing shape
            return set()
        specs = self.env.spec.state_array_spec | self.env.spec.action_array_spec
        return {np.dtype(x.dtype) for x in specs.values()}

    def traced(self) -> tuple[np.ndarray, Callable[..., Any]]:
        """Returns a handle, and `step(handle, action) -> (handle, obs, done, result)`.

        A program that calls it must not run once the environments have been built anew.
        """
        handle, _, _, step_pool = self.env.xla()
        *_, action_spec = self.env.spec.action_array_spec.values()

        def cast(part: Any, x: jax.Array) -> jax.Array:
            return x.astype(jax.dtypes.canonicalize_dtype(part.dtype))

        def step(handle: jax.Array, action: jax.Array) -> Any:
            handle, result = step_pool(handle, action.astype(action_spec.dtype))
            obs, _, terminated, truncated, _ = result
            obs = spaces.over_parts(cast, self.observations, obs)
            return handle, obs, terminated | truncated, result

        return handle, step

    def read(self, results: tuple[Any, ...], real: np.ndarray) -> Outcome:
        """Reads results of `traced` that have been joined along their first axis."""
        obs, reward, terminated, truncated, info = self._rule.mend(results)
        obs = self._read_obs(obs)
        reward = reward.astype(jax.dtypes.canonicalize_dtype(float))
        chosen = infos.read(self.info_example, [(info, real)]) if self.info_example else None
        return Outcome(None, obs, reward, terminated, truncated, chosen, obs)

    def _step_some(self, action: PyTree, moving: np.ndarray) -> tuple[Any, ...]:
        ids = np.flatnonzero(moving)
        *results, info = self._rule.mend(self.env.step(jax.tree.map(lambda x: x[ids], action), ids))

        def spread(x: np.ndarray) -> np.ndarray:
            rows = np.zeros((self.num_envs, *x.shape[1:]), x.dtype)
            rows[info["env_id"]] = x
            return rows

        return jax.tree.map(spread, (*results, info if self.info_example else {}))

    def _reset_some(self, done: np.ndarray) -> PyTree:
        # Not `reset(ids)`, which starts a new game where the pool would go on to the next life.
        ids = np.flatnonzero(done)
        unused = spaces.over_parts(lambda p: np.zeros((len(ids), *p.shape), p.dtype), self.actions)
        obs, *_, info = self.env.step(unused, ids)
        return self._read_in_order(obs, info)
