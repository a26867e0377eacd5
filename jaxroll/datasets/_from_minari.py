"""Reads Minari datasets."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxroll import transition
from jaxroll._core import checks, extras
from jaxroll._core.trees import PyTree
from jaxroll.datasets import _boundaries, _sources
from jaxroll.transition import Transition


def from_minari(dataset: Any, *, info_keys: Iterable[str] = ()) -> Transition:
    """Returns a Minari dataset as flat `[M]` NumPy steps. No step is dropped.

    Needs the `minari` extra. Dict and Tuple spaces give dicts and tuples of arrays. A Text space
    gives an array of Python strings, which no buffer can store.

    Args:
        dataset: A `minari.MinariDataset`, filtered or not, or the id of a local one. Nothing is
            downloaded.
        info_keys: The entries of `infos` to put in `info`. A step gets what `env.step` returned.
    """
    minari = extras.require("minari", "minari", "This format")
    if isinstance(dataset, str):
        try:
            with _sources.reading(dataset, "a Minari dataset"):
                dataset = minari.load_dataset(dataset, download=False)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"There is no local Minari dataset {dataset!r}. Fetch it with "
                "minari.download_dataset, or set MINARI_DATASETS_PATH."
            ) from error
    checks.instance("dataset", dataset, minari.MinariDataset, "Give one, or its id.")
    with _sources.reading(dataset.id, "a Minari dataset"):
        parts = list(episodes(dataset, checks.info_keys(info_keys)))
    if not parts:
        obs = no_rows(dataset.observation_space)
        flags: Any = np.zeros(0, bool)
        return Transition(obs, no_rows(dataset.action_space), np.zeros(0), flags, flags, obs)
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


def episodes(dataset: Any, info_keys: tuple[str, ...]) -> Iterator[Transition]:
    """Yields each episode's steps, and checks that they are alike and that none is missing."""
    total = 0
    first: dict[str, PyTree] = {}
    for episode in dataset if len(dataset) else ():
        title = f"Episode {episode.id} of {dataset.id}"
        steps = _steps(title, episode, info_keys)
        shapes = {k: jax.tree.map(lambda x: x.shape[1:], v) for k, v in vars(steps).items()}
        for name, shape in shapes.items():
            had = first.setdefault(name, shape)
            if shape != had:
                raise ValueError(f"{title}: {name} has shape {shape}, but had {had} before.")
        total += len(steps.terminated)
        yield steps
    if total < dataset.total_steps:
        raise ValueError(
            f"Minari returned {total} of the {dataset.total_steps} steps of {dataset.id}. Before "
            "0.6 it misreads very long episodes in the arrow and parquet formats."
        )


def no_rows(space: Any) -> PyTree:
    """Returns arrays of length 0 for the values of a Gymnasium space."""
    return jax.tree.map(lambda x: _array([x])[:0], space.sample())


def _array(x: Any) -> np.ndarray:
    return np.asarray(x, object if len(x) and isinstance(x[0], str) else None)


def _steps(title: str, episode: Any, info_keys: tuple[str, ...]) -> Transition:
    data = _sources.Columns(title, vars(episode))
    reward = data.scalars("rewards")
    size = len(reward)

    def checked(name: str, tree: PyTree, *lengths: int) -> PyTree:
        tree = jax.tree.map(_array, tree, is_leaf=lambda x: isinstance(x, list))
        for path, x in jax.tree.leaves_with_path(tree):
            if len(x) not in lengths:
                where = name + jax.tree_util.keystr(path)
                raise ValueError(f"{title} has {size} steps, but {len(x)} rows of {where}.")
        return tree

    seen = checked("observations", episode.observations, size + 1)
    # The first row of an info is that of the reset. Datasets made by hand often have none.
    where = f"{title}: infos"
    infos = {key: _sources.Columns(where, episode.infos or {}).read(key) for key in info_keys}
    infos = checked("infos", infos, size, size + 1)
    steps = Transition(
        obs=jax.tree.map(lambda x: x[:-1], seen),
        action=checked("actions", episode.actions, size),
        reward=reward,
        terminated=data.flag("terminations"),
        truncated=data.flag("truncations"),
        next_obs=jax.tree.map(lambda x: x[1:], seen),
        info=jax.tree.map(lambda x: x[len(x) - size :], infos) or None,
    )
    return transition.cut(steps, _boundaries.last_rows(size))
