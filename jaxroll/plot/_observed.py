"""Finding an image in an environment's observations, and making frames of it."""

import jax
import numpy as np

from jaxroll._core import trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import EnvState
from jaxroll.plot import _frames
from jaxroll.plot._frames import Frames

_SMALLEST_SIDE = 5  # Less is a table, such as a few stacked vectors.
_MOST_SYMBOLS = 16  # Whole numbers up to this are kinds of cell, and would all look black.
_STACKS = range(16, 1, -1)


class Observed:
    """Keeps those leaves of the observations that look like images, in shape and in values."""

    def __init__(self, example: PyTree) -> None:
        leaves = {name: x for name, x in _leaves(example).items() if _has_image_shape(name, x)}
        largest_first = sorted(leaves, key=lambda name: -leaves[name].size)
        self._images = {name: Frames() for name in largest_first}
        self._peaks = dict.fromkeys(leaves, 1.0)

    def __bool__(self) -> bool:
        return bool(self._images)

    def add(self, obs: PyTree) -> None:
        """Takes the next observation, and forgets the leaves whose values are not an image's."""
        leaves = _leaves(obs)
        for name, frames in list(self._images.items()):
            image = _channels_last(np.asarray(leaves[name]))
            peak = float(image.max())
            if image.min() >= 0 and (peak <= 1 or (peak <= 255 and not (image % 1).any())):
                frames.append(image)
                self._peaks[name] = max(self._peaks[name], peak)
            else:
                del self._images[name]

    def frames(self) -> Frames:
        """Returns the largest image in RGB. The whole episode decides how it is read."""
        name, images = next(iter(self._images.items()))
        peak = self._peaks[name]
        white = peak if peak <= _MOST_SYMBOLS else 255
        channels = _channels_of_a_frame(images)
        is_rgba = channels == 4 and all((x[..., -1] == white).all() for x in images)
        convert = _frames.as_rgb if channels == 3 or is_rgba else _frames.as_layers
        frames = Frames()
        for image in images:
            frames.append(convert(image[..., -channels:], white))
        return frames


def _leaves(obs: PyTree) -> dict[str, PyTree]:
    found = jax.tree.leaves_with_path(obs, is_leaf=lambda x: isinstance(x, EnvState))
    return {jax.tree_util.keystr(path): x for path, x in found if not isinstance(x, EnvState)}


def _has_image_shape(name: str, x: jax.Array) -> bool:
    if "mask" in name or trees.is_key(x) or x.ndim not in (2, 3, 4) or not x.size:
        return False
    return min(_channels_last(np.broadcast_to(0, x.shape)).shape[:2]) >= _SMALLEST_SIDE


def _channels_last(image: np.ndarray) -> np.ndarray:
    """Returns `[H, W, C]`. Of a stack `[n, H, W, C]` or `[n, C, H, W]`, it takes the newest."""
    image = np.atleast_3d(image[-1] if image.ndim == 4 else image)
    first, middle, last = image.shape
    last_is_width = last == middle or (first < last and (first < _SMALLEST_SIDE or last > 16))
    are_first = last_is_width and first != middle
    return np.moveaxis(image, 0, -1) if are_first else image


def _channels_of_a_frame(images: Frames) -> int:
    """Recognizes stacked frames, whatever stacked them: a step shifts their channels by a frame."""
    count = images.shape[-1]
    times = np.unique(np.linspace(1, len(images) - 1, 32).astype(int))
    pairs = [(images[t - 1], images[t]) for t in times]
    for size in (count // n for n in _STACKS if count % n == 0):
        shifts = [np.array_equal(old[..., size:], new[..., :-size]) for old, new in pairs]
        if np.mean(shifts) > 0.75:  # not all, since `envs.trials` starts its stack anew
            return size
    return count
