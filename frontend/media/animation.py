"""Reads an animated GIF, PNG or WebP as a video, played once."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageSequence

from ..errors import InvalidImage
from ..families import VideoHeader
from .image import open_image
from .rgb import upright_rgb
from .timeline import Timeline
from .video_limits import check_frame_count, check_frame_size

SIGNATURE = rb"(?s)GIF8|\x89PNG.{,65536}?acTL|RIFF....WEBPVP8X.{,65536}?ANIM"
# Browsers show a frame of 10 ms or less for 100 ms, and files rely on it.
TOO_SHORT_MS, DEFAULT_MS = 10, 100
MAX_PIXELS = 2_000_000_000  # of all frames, since each is drawn over the one before


def read_video_header(data: bytes) -> VideoHeader:
    timeline = _read_timeline(data)
    return VideoHeader(upright_rgb(next(_play(data))).size, len(timeline), timeline.fps)


def read_frames(data: bytes, numbers: Sequence[int]) -> Iterator[Image.Image]:
    repeats = np.bincount(_read_timeline(data).on_screen(numbers))
    for count, frame in zip(repeats, _play(data), strict=False):
        if count:
            yield from [upright_rgb(frame).copy()] * count  # the next frame is drawn over this one


def _play(data: bytes) -> Iterator[Image.Image]:
    image = open_image(data)
    frames = getattr(image, "n_frames", 1)
    check_frame_count(frames)
    for count, frame in enumerate(ImageSequence.Iterator(image), 1):
        check_frame_size(*frame.size)  # a GIF's frame may enlarge the canvas
        if frames * frame.width * frame.height > MAX_PIXELS:
            raise InvalidImage(
                f"The animation has {frames} frames of {frame.width}x{frame.height} pixels, and "
                f"the limit is {MAX_PIXELS // 10**6} megapixels in all. Send it as an MP4."
            )
        if count > 1 or not image.info.get("default_image"):  # a PNG's still, for old viewers
            frame.load()
            yield frame


def _read_timeline(data: bytes) -> Timeline:
    durations_ms = np.array([frame.info.get("duration", 0) for frame in _play(data)])
    durations_ms[durations_ms <= TOO_SHORT_MS] = DEFAULT_MS
    return Timeline((durations_ms.cumsum() - durations_ms) / 1000, 1000 / durations_ms[0].item())
