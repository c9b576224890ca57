"""A file that viewers show or players play gets the answer that a plain one gets."""

import io
import zlib
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from PIL import Image

from support.clips import ask_about_video, clip, frame_list, panning, without_packets
from support.photos import ask, encoded, packed_tiff, photo, png_chunk, with_chunk
from support.rig import thread_server
from support.serving import CHAT, http
from support.tiny_qwen import save_tiny_qwen

pytestmark = pytest.mark.regression

CAT = photo("chelsea.png", (56, 56))
TWO_MB = zlib.compress(bytes(2 << 20))


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    """The prompt's length and the first token's logprobs, which every pixel affects."""

    def answer(messages):
        body = {"messages": messages, "max_tokens": 1, "temperature": 0}
        response = web.post(CHAT, json=body | {"logprobs": True, "top_logprobs": 5})
        assert response.status_code == 200, response.text
        (token,) = response.json()["choices"][0]["logprobs"]["content"]
        logprobs = [each["logprob"] for each in token["top_logprobs"]]
        return [response.json()["usage"]["prompt_tokens"], *logprobs]

    model = save_tiny_qwen(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")
    flags = ["--dtype", "float32", "--no-enable-prefix-caching"]
    with thread_server(model, *flags) as server, http(server) as web:
        yield answer


def lossless(frames, fps):
    frames = [np.asarray(frame) for frame in frames]
    return clip(frames, fps, container="mov", codec="png", tags={"pix_fmt": "rgb24"})


def test_a_12_bit_tiff_is_scaled_by_its_depth(answer):
    grey = CAT.convert("L")
    deep = packed_tiff((np.asarray(grey, float) * 4095 / 255).round(), 12)
    assert answer(ask("?", deep)) == answer(ask("?", grey))


@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + TWO_MB),
        png_chunk(b"iCCP", b"Printer\0\0" + TWO_MB),
    ],
    ids=["XMP", "profile"],
)
def test_a_png_may_carry_megabytes_of_metadata(answer, chunk):
    assert answer(ask("?", with_chunk(encoded(CAT), chunk))) == answer(ask("?", CAT))


def test_h264_may_start_between_keyframes(answer):
    whole = clip(24, container="matroska", g=8, sc_threshold=0)
    between, at_keyframe = (without_packets(whole, range(count), "matroska") for count in (3, 8))
    assert answer(ask_about_video("?", between)) == answer(ask_about_video("?", at_keyframe))


@pytest.mark.parametrize("count", [2, 5, 6])
def test_a_list_of_jpeg_frames_is_a_video(answer, count):
    files = [encoded(Image.fromarray(pixels), "JPEG") for pixels in panning(count)]
    pairs = files + files[-1:] * (count % 2)  # Qwen repeats an odd last frame
    video = lossless([Image.open(io.BytesIO(file)) for file in pairs], fps=1)
    assert answer(ask_about_video("?", frame_list(files))) == answer(ask_about_video("?", video))


def test_an_animated_image_is_a_video(answer):
    first, *rest = frames = [Image.fromarray(pixels) for pixels in panning(16)]
    file = encoded(first, save_all=True, append_images=rest, duration=250)
    assert answer(ask_about_video("?", file)) == answer(ask_about_video("?", lossless(frames, 4)))


@pytest.mark.parametrize("fps", [0.5, 2])
def test_fps_is_the_rate_of_a_list_of_frames(answer, fps):
    files = [encoded(Image.fromarray(pixels), "JPEG") for pixels in panning(12)]
    frames = [Image.open(io.BytesIO(file)) for file in files]
    as_list, as_video = map(
        partial(ask_about_video, "?"), [frame_list(files), lossless(frames, Fraction(fps))]
    )
    for messages in (as_list, as_video):
        messages[0]["content"][0]["fps"] = fps
    assert answer(as_list) == answer(as_video)
