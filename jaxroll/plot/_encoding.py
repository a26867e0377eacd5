"""Frames as the bytes of a GIF, an MP4, or a small picture for a notebook."""

import fractions
import io
import itertools
import math
import os
from collections.abc import Callable
from pathlib import PurePath

import numpy as np
from PIL import Image

from jaxroll._core import extras
from jaxroll.plot._frames import Frames

_SIDE = 400  # Smaller frames are enlarged towards this, since players would blur them.
_GIF_FPS = 50  # Browsers slow a faster GIF down to 10 frames a second.
_PREVIEW_BYTES = 1_000_000
_PREVIEW_FRAMES = 500
_PREVIEW_FPS = 25
_PREVIEW_SIDE = 640


def for_path(path: str | os.PathLike[str]) -> Callable[[Frames, float], bytes]:
    """Returns the encoder for a file's suffix. Raises if there is none, or it is not installed."""
    suffix = PurePath(path).suffix.lower()
    if suffix not in (".gif", ".mp4"):
        raise ValueError(f"path must end in .gif or .mp4, got {os.fspath(path)!r}.")
    if suffix == ".gif":
        return gif
    extras.require("av", "video", "Writing an MP4")
    return mp4


def gif(frames: Frames, fps: float) -> bytes:
    """Encodes a GIF, which is exact if no frame has over 256 colours."""
    return _animated("gif", frames, fps)


def _animated(kind: str, frames: Frames, fps: float, stride: int = 1, scale: float = 1) -> bytes:
    """Encodes every `stride`-th frame and the last. The others' time goes to those kept."""
    stride = max(stride, math.ceil(fps / _GIF_FPS))
    last = len(frames) - 1
    kept = [*range(0, max(last - stride + 1, min(last, 1)), stride), last]
    kept[1:] = [new for old, new in itertools.pairwise(kept) if not frames.equal(old, new)]
    # A GIF counts in hundredths of a second. Rounding the times, not their gaps, keeps the pace.
    ticks = np.diff(np.floor(np.array([*kept, last + 1]) * 100 / fps + 0.5))
    durations = (10 * ticks.clip(100 // _GIF_FPS, 2**16 - 1).astype(int)).tolist()
    images = (_image(frames[i], scale) for i in kept)
    file = io.BytesIO()
    options = {"duration": durations, "loop": 0, "optimize": False, "quality": 50}
    next(images).save(file, kind, save_all=True, append_images=images, **options)
    return file.getvalue()


def mp4(frames: Frames, fps: float) -> bytes:
    """Encodes H.264 in yuv420p, which browsers play."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        rate = fractions.Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, {"crf": "18", "preset": "veryfast"})
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"
        codec.width, codec.height = (n + n % 2 for n in _image(frames[0]).size)
        codec.colorspace = 6  # BT.601, which PyAV converts to. Players would guess.
        for frame in frames:
            pixels = np.asarray(_image(frame))
            odd = [(0, n % 2) for n in pixels.shape[:2]]  # yuv420p needs even sizes
            even = np.pad(pixels, [*odd, (0, 0)], "edge")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def preview(frames: Frames, fps: float) -> tuple[str, bytes]:
    """Returns a format and an animation to keep in a notebook: smaller and choppier if need be."""
    # GIF is exact for flat colours, but several times as large as WebP for a shaded scene.
    kind = "gif" if Image.fromarray(frames[0]).getcolors(256) else "webp"
    stride = math.ceil(max(len(frames) / _PREVIEW_FRAMES, fps / _PREVIEW_FPS))
    scale = min(1, _PREVIEW_SIDE / max(frames.shape))
    while True:
        data = _animated(kind, frames, fps, stride, scale)
        if len(data) <= _PREVIEW_BYTES:
            return kind, data
        # The width, the height and the rate each give up a like share.
        share = (0.8 * _PREVIEW_BYTES / len(data)) ** (1 / 3)
        scale *= share
        stride = round(stride / share)


def png(frame: np.ndarray) -> bytes:
    """Returns a small still."""
    image = _image(frame)
    image.thumbnail((_SIDE, _SIDE))
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _image(frame: np.ndarray, scale: float = 1) -> Image.Image:
    image = Image.fromarray(frame)
    scale *= max(1, _SIDE // max(image.size))
    if scale >= 1:
        size = image.width * int(scale), image.height * int(scale)
        return image.resize(size, Image.Resampling.NEAREST)
    size = math.ceil(image.width * scale), math.ceil(image.height * scale)
    return image.resize(size, Image.Resampling.BOX)
