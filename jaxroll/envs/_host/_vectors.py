"""Stepping a vector environment on the host. `_autoreset` has the other ways that it resets."""

import contextlib
import copy
import dataclasses
import functools
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxroll._core import checks
from jaxroll._core.trees import PyTree
from jaxroll.envs._dynamics import Draw, Dynamics, Outcome
from jaxroll.envs._host import _gymnasium_info as infos
from jaxroll.envs._host import _gymnasium_spaces as spaces

Info = Mapping[str, Any]
ReadInfo = Callable[[list[infos.Part]], PyTree]
Seed = int | list[int]

# How long random actions are taken to find an info key. One Atari game can be six episodes.
_SEARCH_STEPS = 5000
_SEARCH_EPISODES = 10


@dataclasses.dataclass
class Progress:
    """Where a vector environment is. It is replaced whenever the environment is reset."""

    version: int  # only a Collector that holds the same may continue
    ended: np.ndarray  # [N], whose episode ended at the last step
    reset_info: Info
    pending: Sequence[Any] = ()  # steps that were taken and not yet returned
    games: Any = None  # for ALE: the lives and frame counters of the running games
    on_end: Callable[[np.ndarray], None] | None = None  # is given `ended`, before any reset
    spare: dict[Any, np.ndarray] = dataclasses.field(default_factory=dict)  # memory for steps
    compilable_steps: int = 0  # for EnvPool: how many could have been taken in compiled blocks
    build: Any = None  # for EnvPool: the `_host_blocks.Build`, once it takes such blocks

    def invalidate(self) -> None:
        """Makes every existing Collector out of date."""
        self.version = (self.version + 1) % 2**32


# Keyed by the unwrapped environment, because several adapters may share one.
_PROGRESS: weakref.WeakKeyDictionary[Any, Progress] = weakref.WeakKeyDictionary()
_OWNERS: weakref.WeakKeyDictionary[Any, threading.Thread] = weakref.WeakKeyDictionary()


class Vector(Dynamics):
    """A batch of environments on the host. This class serves next-step autoreset.

    There an environment spends the step after an episode's end on its reset. Subclasses start
    the next episode at once, so that every step is real and the batch stays together.
    """

    on_host = True
    has_dummy_steps = True
    catches_up = False  # It can be stepped in part, so those that had dummy steps can catch up.
    reuses_arrays = True  # It may write again to an observation that it has returned.

    def __init__(self, env: Any, info_keys: tuple[str, ...]) -> None:
        self.env = env
        self.num_envs = int(env.num_envs)
        self.observations = env.single_observation_space
        self.actions = env.single_action_space
        self.obs_example()  # refuses what arrays cannot hold
        self.space = spaces.over_parts(spaces.action_part, self.actions)
        reader = functools.partial(spaces.reader, copy=self.reuses_arrays)
        self._read_obs = spaces.for_parts(reader, self.observations)
        self._stack_obs = spaces.for_parts(lambda _: lambda *x: np.array(x), self.observations)
        self._write_action = spaces.for_parts(spaces.writer, self.actions)
        self._all = np.ones(self.num_envs, bool)
        if info_keys:
            infos.gather_exactly(env.unwrapped)
        self.info_example: PyTree = self._find_info(info_keys) if info_keys else None

    @functools.cached_property
    def name(self) -> str:
        ids = [spec.id for spec in self.specs if isinstance(getattr(spec, "id", None), str)]
        return ids[0] if ids else type(self.env.unwrapped).__name__

    def always_ends(self) -> bool:
        """Whether every episode ends although `max_steps` is None, as at ALE's limit of frames."""
        options = [getattr(spec, "kwargs", {}) for spec in self.specs]
        return any(option.get("max_num_frames_per_episode") for option in options)

    def check_scores(self) -> None:
        """Raises if an option for training would make an evaluation's returns no game's score."""
        options = ", ".join(f"{name}=False" for name in self._training_options())
        if options:
            raise ValueError(
                f"evaluate would report single lives or clipped rewards as {self.name}'s scores. "
                f"Give it a vector environment made with {options}."
            )

    def _training_options(self) -> list[str]:
        return []

    @classmethod
    def runs_ahead(cls) -> bool:
        """Whether some environments must take more steps than were asked for."""
        return cls.has_dummy_steps and not cls.catches_up

    @property
    def progress(self) -> Progress | None:
        """Where the environment is, or None if it was never started."""
        return _PROGRESS.get(self.env.unwrapped)

    def action_space(self, params: PyTree) -> PyTree:
        return self.space

    def max_steps(self, params: PyTree) -> int | None:
        holders = self.specs[1:] or [self.env.unwrapped]
        limits: list[Any] = [getattr(holder, "max_episode_steps", None) for holder in holders]
        return None if None in limits or min(limits) < 1 else max(limits)

    def raw(self, state: PyTree) -> Any:
        return self.env

    def renderer(self, cleanup: contextlib.ExitStack) -> Draw | None:
        """Draws the first environment, as it is at the time of the call."""
        inner = self.env.unwrapped
        if inner.render_mode != "rgb_array":
            return None
        if hasattr(inner, "envs"):  # The vector's own `render` would draw all of them.
            return lambda *_: inner.envs[0].render()
        return lambda *_: inner.render()[0]

    def step_seconds(self, params: PyTree) -> Any:
        fps = self.env.unwrapped.metadata.get("render_fps")
        return 1 / fps if fps else None

    def obs_example(self) -> PyTree:
        """Describes one environment's observation."""
        zeros = spaces.over_parts(lambda p: np.zeros(p.shape, p.dtype), self.observations)
        return checks.spec(zeros)

    def check_free(self) -> None:
        """Raises if the environment is reserved for another thread."""
        owner = _OWNERS.get(self.env.unwrapped)
        if owner is not None and owner.is_alive() and owner is not threading.current_thread():
            raise ValueError(
                f"This {self.name} is being stepped by an actors.Pool. Close the pool first, or "
                "make another vector environment."
            )

    def reserve(self, thread: threading.Thread) -> None:
        """Keeps all other threads from the environment for as long as this one lives."""
        _PROGRESS.pop(self.env.unwrapped, None)
        _OWNERS[self.env.unwrapped] = thread

    def reset_all(self, seed: Seed) -> tuple[PyTree, Progress]:
        """Resets every environment."""
        self.check_free()
        _PROGRESS.pop(self.env.unwrapped, None)
        obs, info = self._reset(seed)
        progress = Progress(uuid.uuid4().int % 2**32, np.zeros(self.num_envs, bool), info)
        _PROGRESS[self.env.unwrapped] = progress
        return jax.tree.map(np.copy, self._read_obs(obs)), progress

    def seeds(self, seed: int, group_size: int) -> list[int]:
        """Returns a seed for each environment, the same within a group of neighbours."""
        if not hasattr(self.env.unwrapped, "env_fns"):
            raise ValueError(
                f"group_size needs a seed for each environment, which only SyncVectorEnv and "
                f"AsyncVectorEnv take, and {self.name} is a {type(self.env.unwrapped).__name__}. "
                "Use gymnasium.make_vec(id, num_envs, vectorization_mode='sync')."
            )
        return [seed + i // group_size for i in range(self.num_envs)]

    def restart(self, progress: Progress, obs: PyTree, mask: np.ndarray) -> PyTree:
        """Cuts off the episodes of `mask`. Returns `obs` with their new starts in it."""
        raise ValueError(
            f"{self.name} cannot be reset in part through {type(self.env).__name__}. Leave out "
            "mask, or use a SyncVectorEnv with no vector wrapper, or with autoreset disabled."
        )

    def pause(self, progress: Progress, obs: PyTree) -> PyTree:
        """Takes the dummy steps that are due, if it can take them alone. Returns the new `obs`."""
        return obs

    def advance(
        self, progress: Progress, action: PyTree, moving: np.ndarray | None = None
    ) -> tuple[Outcome, np.ndarray]:
        """Steps the environments. Also returns which rows are real steps, and not resets.

        Only a vector that `catches_up` takes `moving`, the mask of those to step.
        """
        read = functools.partial(infos.read, self.info_example) if self.info_example else None
        return self._advance(progress, self._write_action(action), read, moving)

    def _advance(
        self, progress: Progress, action: PyTree, read: ReadInfo | None, moving: np.ndarray | None
    ) -> tuple[Outcome, np.ndarray]:
        progress.invalidate()
        step = self._step(progress, action) if moving is None else self._step_some(action, moving)
        obs, reward, terminated, truncated, info = step
        obs = self._read_obs(obs)
        reward = np.array(reward, jax.dtypes.canonicalize_dtype(float))
        terminated = np.array(terminated, bool)
        truncated = np.array(truncated, bool)
        done = terminated | truncated
        real = self._all
        if self.has_dummy_steps:
            real = ~progress.ended if moving is None else moving & ~progress.ended
            done &= real
        progress.ended = done
        if progress.on_end is not None:
            progress.on_end(done)
        chosen = read(self._info_parts(progress, info, real)) if read else None
        out = Outcome(None, obs, reward, terminated, truncated, chosen, obs)
        if self.has_dummy_steps or not np.count_nonzero(done):
            return out, real
        return self._end_episodes(out, info, done), real

    def _reset(self, seed: Any) -> tuple[Any, Info]:
        return self.env.reset(seed=seed)

    def _step(self, progress: Progress, action: PyTree) -> tuple[Any, ...]:
        return self.env.step(action)

    def _step_some(self, action: PyTree, moving: np.ndarray) -> tuple[Any, ...]:
        raise NotImplementedError

    def _info_parts(self, progress: Progress, info: Info, real: np.ndarray) -> list[infos.Part]:
        return [(info, real)]

    def _end_episodes(self, out: Outcome, info: Info, done: np.ndarray) -> Outcome:
        raise NotImplementedError

    def _find_info(self, keys: tuple[str, ...]) -> PyTree:
        """Takes random steps until each key has shown its type. Many come only at an end."""
        found: dict[str, PyTree] = {}
        seen: set[str] = set()
        # Seeded, so that an environment which counts its resets has had as many in every run.
        actions = copy.deepcopy(self.actions)
        spaces.over_parts(lambda part: part.seed(0), actions)

        def sample(part: Any) -> np.ndarray:
            return np.stack([part.sample()] * self.num_envs)

        def note(parts: list[infos.Part]) -> None:
            for info, rows in parts:
                seen.update(infos.names(info))
                found.update(infos.widest(found, infos.describe(info, rows, keys)))

        _, progress = self.reset_all(0)
        episodes = np.zeros(self.num_envs, int)
        limit = max(_SEARCH_STEPS, self.max_steps(None) or 0)
        steps = 0
        while steps < limit and episodes.max() < _SEARCH_EPISODES:
            self._advance(progress, spaces.over_parts(sample, actions), note, None)
            if found.keys() == set(keys):
                return found
            episodes += progress.ended
            steps += 1
        missing = next(key for key in keys if key not in found)
        raise ValueError(
            f"{self.name} has no info {missing!r}: none came in {steps} steps of random "
            f"actions. {checks.near_matches(missing, seen - {missing})}"
        )

    @functools.cached_property
    def specs(self) -> list[Any]:
        """The vector's own spec, and then those of its environments."""
        inner = self.env.unwrapped
        singles = inner.get_attr("spec") if hasattr(inner, "get_attr") else ()
        return [getattr(self.env, "spec", None), *singles]


def put(batch: PyTree, rows: np.ndarray, values: PyTree) -> PyTree:
    """Returns a copy of `batch` with `values` in some rows."""
    if not isinstance(batch, np.ndarray):
        return jax.tree.map(lambda x, new: put(x, rows, new), batch, values)
    batch = batch.copy()
    batch[rows] = values
    return batch
