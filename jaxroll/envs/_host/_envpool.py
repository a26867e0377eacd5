"""EnvPool and ALE's vector environment, in which an episode can be one life of a longer game."""

import functools
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from jaxroll._core.trees import PyTree
from jaxroll.envs._dynamics import Outcome
from jaxroll.envs._host import _gymnasium_info as infos
from jaxroll.envs._host import _gymnasium_spaces as spaces
from jaxroll.envs._host._vectors import Info, Masked, Progress, SameStep, Seed, Vector, put
from jaxroll.envs._suites import _adapter


class EnvPool(Masked):
    """Environments take their dummy steps beside the others' real ones, and catch up at the end.

    A call of the pool for the dummy steps alone would cost almost as much as one for all.
    """

    has_dummy_steps = True
    catches_up = True
    reuses_arrays = False

    @functools.cached_property
    def name(self) -> str:
        return type(self.env).__name__.removesuffix("GymnasiumEnvPool")

    def max_steps(self, params: PyTree) -> int | None:
        limit = self.env.config["max_episode_steps"]
        return limit if limit < np.iinfo(np.int32).max else None

    def reset_all(self, seed: Seed) -> tuple[PyTree, Progress]:
        return super().reset_all(None)  # a pool is seeded once, when it is made

    def pause(self, progress: Progress, obs: PyTree) -> PyTree:
        done = progress.ended
        progress.ended = np.zeros(self.num_envs, bool)
        return put(obs, done, self._reset_some(done)) if done.any() else obs

    def _step_some(self, action: PyTree, moving: np.ndarray) -> tuple[Any, ...]:
        ids = np.flatnonzero(moving)
        *results, info = self.env.step(jax.tree.map(lambda x: x[ids], action), ids)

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

    def _reset_running(self, mask: np.ndarray) -> PyTree:
        return self._read_in_order(*self.env.reset(np.flatnonzero(mask).astype(np.int32)))

    def _read_in_order(self, obs: Any, info: Info) -> PyTree:
        return jax.tree.map(lambda x: x[np.argsort(info["env_id"])], self._read_obs(obs))

    def _find_info(self, keys: tuple[str, ...]) -> PyTree:
        # From its spec: a step would use up random numbers, and a pool cannot be seeded again.
        flat = {
            name.removeprefix("info:"): np.zeros([1, *(n for n in x.shape if n >= 0)], x.dtype)
            for name, x in self.env.spec.state_array_spec.items()
            if name.startswith("info:") or name == "elapsed_step"
        }
        info = _adapter.pick_info(self.name, unflatten_dict(flat, sep="."), keys)
        return infos.describe(info, np.ones(1, bool), keys)


class Ale(Vector):
    """With `life_loss_info`, an episode can end and its game go on, with no reset.

    The settings cannot be read, so a reset is recognised by its effect on the frame counters.
    """

    def has_frame_limit(self) -> bool:
        return True

    def reset_all(self, seed: Seed) -> tuple[PyTree, Progress]:
        obs, progress = super().reset_all(seed)
        progress.game_start = _first_frame(progress.reset_info)
        return obs, progress

    def _step(self, progress: Progress, action: PyTree) -> tuple[Any, ...]:
        *results, info = self.env.step(action)
        restarted = _first_frame(info) != progress.game_start
        progress.game_start = _first_frame(info)
        if self.runs_ahead:
            progress.ended &= restarted
            return *results, info
        return *results, {**info, "game_over": restarted}


class AleSameStep(Ale, SameStep):
    """`final_obs` is only filled in where the game was reset."""

    def _end_episodes(self, out: Outcome, info: Info, done: np.ndarray) -> Outcome:
        over = info["game_over"]
        return super()._end_episodes(out, info, over) if over.any() else out


def _first_frame(info: Info) -> np.ndarray:
    return info["frame_number"] - info["episode_frame_number"]
