"""Reads D4RL's HDF5 files and dicts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxroll import transition
from jaxroll._core import checks, extras
from jaxroll.datasets import _boundaries, _sources
from jaxroll.transition import Transition


def from_d4rl(
    arrays_or_path: _sources.Source,
    *,
    max_steps: int | None = None,
    keep_terminated: bool | None = None,
    info_keys: Iterable[str] = (),
) -> Transition:
    """Returns a D4RL dataset as flat `[M]` NumPy steps.

    Without `next_observations`, the last step of each episode has no successor. It is dropped, and
    the step before it is truncated. With them, an episode also ends wherever `next_observations`
    is not the next row's observation, which is how `qlearning_dataset()` leaves a time limit.

    Args:
        arrays_or_path: An HDF5 file, which needs the `d4rl` extra, or the dict from
            `env.get_dataset()` or `d4rl.qlearning_dataset(env)`.
        max_steps: The environment's time limit. Needed, and used, only if the data has neither
            `timeouts` nor `next_observations`.
        keep_terminated: What to do with a terminated step whose successor the data lacks. None
            drops it with a warning, and False without. True keeps it, with its own `obs` as
            `next_obs`. Nothing is bootstrapped from that, and sparse tasks such as AntMaze need
            the reward.
        info_keys: The arrays under `infos/` to put in `info`, such as `("goal",)`.

    Examples:
        >>> from jaxroll import datasets
        >>> arrays = {
        ...     "observations": [10, 11, 12, 20, 21],
        ...     "actions": [0, 1, 0, 1, 0],
        ...     "rewards": [0.0, 0.0, 0.0, 0.0, 1.0],
        ...     "terminals": [0, 0, 0, 0, 1],
        ...     "timeouts": [0, 0, 1, 0, 0],
        ... }
        >>> steps = datasets.from_d4rl(arrays, keep_terminated=True)
        >>> steps.obs.tolist(), steps.next_obs.tolist(), steps.truncated.tolist()
        ([10, 11, 20, 21], [11, 12, 21, 21], [False, True, False, False])
    """
    with _sources.opened(arrays_or_path, "an HDF5 file", _open) as data:
        if "masks" in data or "valids" in data:
            raise ValueError(
                f"{data.title} has 'masks' or 'valids', as OGBench's do, whose 'terminals' are not "
                "terminations. Use from_ogbench."
            )
        obs = data.read("observations")
        terminated = data.flag("terminals")
        has_timeouts = "timeouts" in data
        steps = Transition(
            obs=obs,
            action=data.read("actions"),
            reward=data.scalars("rewards"),
            terminated=terminated,
            truncated=data.flag("timeouts") if has_timeouts else np.zeros_like(terminated),
            next_obs=data.read("next_observations") if "next_observations" in data else None,
            info=data.info(info_keys, "infos/"),
        )
    last = _boundaries.last_rows(len(terminated))

    if steps.next_obs is None:
        if not has_timeouts:
            last |= _time_limits(data.title, terminated, max_steps)
        return _boundaries.with_successors(transition.cut(steps, last), keep_terminated)

    chained = _boundaries.continues(steps)
    if has_timeouts:
        _boundaries.warn_of_resets(steps, chained, last, "leave out 'next_observations'")
    steps = transition.cut(steps, ~chained)
    # qlearning_dataset() shifts the observations, so a terminal row gets the next episode's first.
    if not has_timeouts and (chained & terminated).any():
        return _boundaries.with_successors(steps, keep_terminated, lacking=terminated)
    return steps


def _open(path: Path) -> Any:
    return extras.require("h5py", "d4rl", "This format").File(path, "r")


def _time_limits(title: str, terminated: np.ndarray, max_steps: int | None) -> np.ndarray:
    """Marks every `max_steps`-th step since the last termination."""
    if max_steps is None:
        raise ValueError(
            f"{title} has neither 'timeouts' nor 'next_observations', so nothing shows where a "
            "time limit ended an episode. Give the environment's limit as max_steps, or any number "
            "above the longest episode's length if it has none."
        )
    count = np.arange(1, len(terminated) + 1)
    since = count - np.maximum.accumulate(np.where(terminated, count, 0))
    return since % checks.size("max_steps", max_steps) == 0
