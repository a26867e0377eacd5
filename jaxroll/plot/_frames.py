"""Keeping a video's frames, and making one of what a renderer returns."""

import sys
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from jaxroll._core import checks

_WANTED = (
    "an array [H, W], [H, W, 3] or [H, W, 4], of integers from 0 to 255 or floats from 0 to 1; "
    "bools [H, W, channels]; a Pillow image; or a matplotlib figure"
)


class Frames:
    """Arrays of one shape, compressed: a thousand plain frames of CartPole would take 720 MB."""

    def __init__(self) -> None:
        self.shape: tuple[int, ...] = ()
        self._dtype = np.dtype(np.uint8)
        self._packed: list[bytes] = []

    def append(self, frame: np.ndarray) -> None:
        """Adds a copy of `frame`."""
        if self._packed and frame.shape != self.shape:
            raise ValueError(
                f"Frames must have one size, but frame {len(self)} is {frame.shape}, and those "
                f"before it are {self.shape}."
            )
        self.shape = frame.shape
        self._dtype = frame.dtype
        self._packed.append(zlib.compress(frame.tobytes(), 1))

    def equal(self, i: int, j: int) -> bool:
        """Tells whether two of the frames are the same."""
        return self._packed[i] == self._packed[j]

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self._packed[index]), self._dtype).reshape(self.shape)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[i] for i in range(len(self)))


def rendered(picture: Any, who: str) -> np.ndarray:
    """Returns what the renderer `who` drew as `uint8[H, W, 3]`."""
    if isinstance(picture, tuple) and picture and isinstance(picture[0], Artist):
        picture = picture[0]  # `(fig, ax)`, as gymnax returns
    if isinstance(picture, Artist):
        picture = _pixels(picture.get_figure(root=True))
    if isinstance(picture, Image.Image):
        picture = np.asarray(picture.convert("RGB"))
    if not isinstance(picture, np.ndarray | jax.Array):
        got = "None" if picture is None else f"a {type(picture).__name__}"
        raise TypeError(f"{who} returned {got}. It must return {_WANTED}.")
    image = np.asarray(picture)
    is_layers = image.dtype == bool and image.ndim == 3
    has_colours = is_layers or image.shape[2:] in ((), (1,), (3,), (4,))
    if image.ndim < 2 or not image.size or not has_colours:
        raise ValueError(f"{who} returned {checks.describe(image)}. It must return {_WANTED}.")
    white = 255 if image.dtype.kind in "iu" else 1
    # The margin is for rounding. NaN fails both tests.
    if not (image.min() >= -1e-3 and image.max() <= white + 1e-3):
        raise ValueError(
            f"{who} returned {checks.describe(image)} with values from {image.min()} to "
            f"{image.max()}. It must return {_WANTED}."
        )
    return as_layers(image, white) if is_layers else as_rgb(image, white)


def as_rgb(image: np.ndarray, white: float) -> np.ndarray:
    """Converts a grey, RGB or RGBA image, whose values go up to `white`. Alpha is dropped."""
    image = np.atleast_3d(image)[..., :3]
    if image.dtype != np.uint8 or white != 255:
        image = np.rint(image.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)
    return np.broadcast_to(image, (*image.shape[:2], 3))


def as_layers(image: np.ndarray, white: float) -> np.ndarray:
    """Gives each channel a colour, on black. The strongest shows, and of equals the last."""
    count = image.shape[-1]
    if count == 1:
        return as_rgb(image, white)
    palette = colormaps["tab10"] if count <= 10 else colormaps["turbo"].resampled(count + 1)
    colours = palette(np.arange(count) + (count > 10))[:, :3]  # The first of turbo is near black.
    top = count - 1 - image[..., ::-1].argmax(-1)
    return as_rgb(colours[top] * image.max(-1, keepdims=True), white)


def _pixels(figure: Any) -> np.ndarray:
    dpi = figure.dpi  # Closing undoes a `set_dpi`.
    if figure.canvas.manager is not None:  # pyplot would keep it, and a notebook would show it.
        sys.modules["matplotlib.pyplot"].close(figure)
    canvas = FigureCanvasAgg(figure)
    figure.set_dpi(dpi)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())
