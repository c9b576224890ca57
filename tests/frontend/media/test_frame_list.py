import base64
import io

import numpy as np
import pytest
from PIL import Image

from support.clips import clip, frame_list
from support.photos import encoded, noise
from vergence.frontend.errors import InvalidImage
from vergence.frontend.media.frame_list import read_frames, read_video_header
from vergence.frontend.media.sources import read_inline

JPEGS = [encoded(noise(seed), "JPEG") for seed in range(3)]


@pytest.mark.parametrize("ending", ["", ",", "\n"])
@pytest.mark.parametrize("count", [1, 3])
def test_the_frames_are_a_second_apart(count, ending):
    data = read_inline(frame_list(JPEGS[:count]) + ending, "video")
    header = read_video_header(data)
    assert (header.size, header.frames, header.fps) == ((64, 48), count, 1)
    expected = [Image.open(io.BytesIO(file)) for file in JPEGS[:count]]
    assert np.array_equal(list(read_frames(data, range(count))), expected)


def test_a_video_file_may_have_the_same_mime_type():
    file = clip(2)
    assert read_inline("data:video/jpeg;base64," + base64.b64encode(file).decode(), "video") == file


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (frame_list([JPEGS[0], b"<html>"]), "Frame 2 of 2: .* HTML"),
        (frame_list(JPEGS[:1]) + ",{é}", "Frame 2 of 2: .* not valid base64"),
        (frame_list([b"x"] * 5000), "over 4096 frames"),
    ],
    ids=["html", "base64", "count"],
)
def test_a_bad_list_is_explained(url, message):
    with pytest.raises(InvalidImage, match=message):
        read_video_header(read_inline(url, "video"))
