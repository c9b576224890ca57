"""A part's own settings and the default size of a video, over HTTP."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.clips import clip, video_part
from support.photos import image_part, noise
from support.rig import thread_server
from support.serving import CHAT, http
from support.tiny_families import PUBLISHED

pytestmark = pytest.mark.regression


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """A tiny Qwen2-VL, with a context of 4,096 tokens and room for a whole 1080p frame."""
    folder = PUBLISHED["qwen2_vl"](tmp_path_factory.mktemp("qwen"))
    file = Path(folder, "preprocessor_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": 2700 * 28**2}))
    with thread_server(folder, "--max-model-len", "4096") as server, http(server) as opened:
        yield opened


def body(*parts, **fields):
    return {"messages": [{"role": "user", "content": [*parts, "What?"]}], **fields}


def costs(web, *parts, **fields):
    counted = web.post("/tokenize", json=body(*parts, **fields)).json()
    return [image["tokens"] for image in counted["images"]]


def full_hd(seconds):
    return clip([np.zeros((1080, 1920, 3), np.uint8)] * 2 * seconds, fps=2, preset="ultrafast")


def test_max_pixels_applies_to_its_part_alone(web):
    photo, area = noise(0, (448, 336)), 48 * 28**2
    parts = image_part(photo, max_pixels=area), image_part(photo), image_part(photo)
    parts[2]["max_pixels"] = area
    assert costs(web, *parts) == [48, 192, 48]
    usage = web.post(CHAT, json=body(*parts, max_tokens=1)).json()["usage"]
    assert usage["prompt_tokens_details"]["image_tokens"] == 48 + 192 + 48


def test_fps_and_media_io_kwargs_choose_the_frames(web):
    video, few = clip(32, fps=4), {"video": {"fps": 0.5}}
    parts = video_part(video, fps=1), video_part(video)
    assert costs(web, *parts, media_io_kwargs=few) == [4 * 6, 2 * 6]


def test_a_pair_of_frames_has_at_most_768_tokens(web):
    assert costs(web, video_part(full_hd(1))) == [720]


def test_13_seconds_of_1080p_fit_and_hit_the_cache_on_the_next_turn(web):
    request = body(video_part(full_hd(13)), max_tokens=1)
    first = web.post(CHAT, json=request)
    assert first.status_code == 200, first.text
    tokens = first.json()["usage"]["prompt_tokens_details"]["image_tokens"]
    assert 2048 < tokens <= 3072
    request["messages"] += [{"role": "assistant", "content": "z" * 99}, {"role": "user"}]
    again = web.post(CHAT, json=request).json()["usage"]["prompt_tokens_details"]
    assert again["cached_tokens"] > again["image_tokens"] - 16 == tokens - 16
