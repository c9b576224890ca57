"""The checks that every kind of video must pass."""

from ..errors import InvalidImage
from .limits import MAX_FRAME_PIXELS, MAX_VIDEO_FRAMES


def check_frame_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise InvalidImage(
            f"The video's frames have {width}x{height} pixels, and the limit is "
            f"{MAX_FRAME_PIXELS // 10**6} megapixels. Scale it down."
        )


def check_frame_count(count: int) -> None:
    if count > MAX_VIDEO_FRAMES:
        raise InvalidImage(f"The video has over {MAX_VIDEO_FRAMES} frames. Send a shorter one.")
