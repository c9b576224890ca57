import re
import struct

import numpy as np
import pytest

from support.photos import encoded, noise
from vergence.frontend.errors import InvalidImage
from vergence.frontend.families import VideoHeader
from vergence.frontend.media.animation import SIGNATURE, read_frames, read_video_header

FRAMES = [noise(seed).quantize(64).convert("RGB") for seed in range(4)]


def animation(kind, **options):
    return encoded(FRAMES[0], kind, save_all=True, append_images=FRAMES[1:], **options)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_each_frame_is_on_screen_for_its_duration(kind):
    data = animation(kind, duration=[1100, 200, 200, 100], lossless=True)
    assert re.match(SIGNATURE, data)
    assert read_video_header(data) == VideoHeader((64, 48), 4, 2)
    assert np.array_equal(list(read_frames(data, range(4))), [FRAMES[n] for n in (0, 0, 0, 3)])


def test_frames_with_no_duration_play_as_in_a_browser():
    assert read_video_header(animation("GIF", duration=0)).fps == 10


def test_a_pngs_still_for_old_viewers_is_not_a_frame():
    data = animation("PNG", duration=100, default_image=True)
    assert read_video_header(data).frames == 3
    assert np.array_equal(list(read_frames(data, range(3))), FRAMES[1:])


def test_frames_times_pixels_are_bounded():
    screen = b"GIF89a" + struct.pack("<HHBBB", 4000, 4000, 0x80, 0, 0) + bytes(6)
    one_pixel = b",\0\0\0\0\1\0\1\0\0\2\2D\1\0"
    with pytest.raises(InvalidImage, match="5000 frames of 4000x4000"):
        read_video_header(screen + one_pixel * 5000 + b";")
