"""Vector environments whose next episode starts at once, so that every step is real."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from jaxroll._core.trees import PyTree
from jaxroll.envs._dynamics import Outcome
from jaxroll.envs._host import _gymnasium_info as infos
from jaxroll.envs._host._vectors import Info, Progress, Vector, put

_TRIES = 10  # A step may leave the observation as a reset makes it.


class SameStep(Vector):
    """The environment has reset itself, and reports the end of the episode in `info`."""

    has_dummy_steps = False
    has_final_state = False

    def __init__(self, env: Any, info_keys: tuple[str, ...]) -> None:
        infos.gather_exactly(env.unwrapped)  # for `final_obs`
        super().__init__(env, info_keys)

    def _info_parts(self, progress: Progress, info: Info, real: np.ndarray) -> list[infos.Part]:
        if "final_info" not in info:
            return [(info, real)]
        # Beside final_info is what vector wrappers add, and what the single environments gave at
        # their reset, which comes with a mask.
        added = {key: info[key] for key in info if f"_{key}" not in progress.reset_info}
        done = progress.ended
        return [(info, ~done), ({**added, **info["final_info"]}, done)]

    def _end_episodes(self, out: Outcome, info: Info, done: np.ndarray) -> Outcome:
        if "final_obs" not in info:
            raise ValueError(f"{self.name} reset itself and left no 'final_obs' in its info.")
        finals = self._stack_obs(*info["final_obs"][done])
        return out._replace(next_obs=put(out.obs, done, self._read_obs(finals)))


class AsyncSameStep(SameStep):
    """A worker resets before it sends `final_obs`, and a reset may write into that array."""

    _is_checked = False

    def _end_episodes(self, out: Outcome, info: Info, done: np.ndarray) -> Outcome:
        out = super()._end_episodes(out, info, done)
        if not self._is_checked:
            i = int(done.argmax())
            pairs = zip(jax.tree.leaves(out.obs), jax.tree.leaves(out.next_obs), strict=True)
            if any(np.array_equal(first[i], last[i]) for first, last in pairs):
                self._check_reset(i)  # They may also be equal by chance.
            self._is_checked = True
        return out

    def _check_reset(self, index: int) -> None:
        with contextlib.closing(self.env.unwrapped.env_fns[index]()) as env:
            env.reset(seed=0)
            for _ in range(_TRIES):
                last = jax.tree.leaves(env.step(env.action_space.sample())[0])
                before = [np.array(x).tobytes() for x in last]
                env.reset()
                if before != [np.array(x).tobytes() for x in last]:
                    raise ValueError(
                        f"{self.name}'s reset writes into the observation that step returned, so "
                        "with same-step autoreset AsyncVectorEnv loses each episode's last one. "
                        "Leave out autoreset_mode, or return copies."
                    )


class Masked(Vector):
    """Environments that ended are reset on request, before they would do it themselves."""

    has_dummy_steps = False

    def restart(self, progress: Progress, obs: PyTree, mask: np.ndarray) -> PyTree:
        progress.invalidate()
        return put(obs, mask, self._reset_running(mask)) if mask.any() else obs

    def _end_episodes(self, out: Outcome, info: Info, done: np.ndarray) -> Outcome:
        return out._replace(obs=put(out.obs, done, self._reset_some(done)))

    def _reset_running(self, mask: np.ndarray) -> PyTree:
        """`_reset_some`, for environments whose episodes have not ended."""
        return self._reset_some(mask)

    def _reset_some(self, done: np.ndarray) -> PyTree:
        """Resets the environments of `done`, and returns their observations only."""
        obs = self._read_obs(self.env.reset(options={"reset_mask": done.copy()})[0])
        return jax.tree.map(lambda x: x[done], obs)


class Sync(Masked):
    """A bare `SyncVectorEnv`, whose environments are called directly.

    That spares gathering an `info` which nobody reads, and all observations again after each
    reset. Its own same-step reset would overwrite `final_obs` if an environment reuses its array.
    """

    reuses_arrays = False  # `_stack_obs` has copied them

    def __init__(self, env: Any, info_keys: tuple[str, ...]) -> None:
        from gymnasium.vector.utils import iterate

        self._each_action = functools.partial(iterate, env.action_space)
        self._reads_info = bool(info_keys)
        super().__init__(env, info_keys)

    def _step(self, progress: Progress, action: PyTree) -> tuple[Any, ...]:
        pairs = zip(self.env.envs, self._each_action(action), strict=True)
        obs, reward, *flags, each_info = zip(*[one.step(x) for one, x in pairs], strict=True)
        info: Info = {}
        for i, own in enumerate(each_info if self._reads_info else ()):
            info = self.env._add_info(info, own, i)
        ends = (np.fromiter(flag, bool) for flag in flags)
        return self._stack_obs(*obs), np.fromiter(reward, float), *ends, info

    def _reset_some(self, done: np.ndarray) -> PyTree:
        starts = (self.env.envs[i].reset()[0] for i in done.nonzero()[0])
        return self._read_obs(self._stack_obs(*starts))


class CartPole(Masked):
    """What `make_vec("CartPole-v1")` returns. It ignores `reset_mask` and resets every row."""

    def _reset_some(self, done: np.ndarray) -> PyTree:
        env = self.env
        starts = env.np_random.uniform(env.low, env.high, (4, np.count_nonzero(done)))
        env.state[:, done] = starts
        env.steps[done] = 0
        env.prev_done[done] = False
        return self._read_obs(starts.T.astype(np.float32))  # as its `step` returns them
