"""Reads vLLM's form of a video that the client has sampled: data:video/jpeg;base64,FRAME,FRAME."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from PIL import Image

from ..errors import InvalidImage
from ..families import VideoHeader
from .image import read_pixels, read_size
from .sources import FRAME_LIST, read_data_url
from .video_limits import check_frame_size

Result = TypeVar("Result")

FPS = 1.0  # as vLLM assumes
MAX_FRAMES = 4096


def read_video_header(data: bytes) -> VideoHeader:
    """The video has its first frame's size."""
    frames = _split(data)
    sizes = [_read(read_size, frames, number) for number in range(len(frames))]
    for size in sizes:
        check_frame_size(*size)
    return VideoHeader(sizes[0], len(frames), FPS, sampled=True)


def read_frames(data: bytes, numbers: Sequence[int]) -> Iterator[Image.Image]:
    frames = _split(data)
    return (_read(read_pixels, frames, number) for number in numbers)


def _split(data: bytes) -> list[bytes]:
    frames = data.removeprefix(FRAME_LIST).rstrip(b", \r\n").split(b",", MAX_FRAMES)
    if len(frames) > MAX_FRAMES:
        raise InvalidImage(f"The data URL has over {MAX_FRAMES} frames. Send fewer.")
    return frames


def _read(read: Callable[[bytes], Result], frames: list[bytes], number: int) -> Result:
    where = f"Frame {number + 1} of {len(frames)}"
    try:
        return read(read_data_url(f"data:;base64,{frames[number].decode()}"))
    except InvalidImage as error:
        raise InvalidImage(f"{where}: {error.message}") from None
    except OSError as error:
        raise OSError(f"{where}: {error}") from None
