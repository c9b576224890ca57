import json
import re

import numpy as np
import pytest
import transformers
from transformers.video_utils import VideoMetadata

from support.clips import ask_about_video, clip, every_frame, video_part
from support.photos import image_part, noise
from vergence.engine.checkpoint import Checkpoint
from vergence.frontend.errors import (
    ContextLengthExceeded,
    InvalidImage,
    InvalidValue,
    TooManyImages,
    UnsupportedParameter,
)
from vergence.frontend.families import ItemShape, SmolVLM, VideoHeader
from vergence.frontend.prompts import media_quota

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
VIDEO = clip(26, fps=8)


@pytest.fixture(scope="module")
async def smolvlm2(build):
    return await build(SMOLVLM2, limit_mm_per_prompt={"video": 2})


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(Checkpoint.open(SMOLVLM2).folder)


async def test_tokens_and_pixels_equal_the_processors(smolvlm2, processor):
    question = {"type": "text", "text": "What moves?"}
    messages = [{"role": "user", "content": [{"type": "video", "video": VIDEO}, question]}]
    expected = processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True),
        videos=[every_frame(VIDEO)],
        video_metadata=[VideoMetadata(26, 8, duration=26 / 8)],
        do_sample_frames=True,
        do_rescale=False,
        do_normalize=False,
    )
    prompt = await smolvlm2.chat(messages)
    assert prompt.tokens == expected["input_ids"][0]
    frames = np.concatenate([item.pixels for item in prompt.items]).transpose(0, 3, 1, 2)
    # Its resizing is torchvision's, which rounds differently.
    assert np.abs(frames.astype(int) - np.asarray(expected["pixel_values"][0])).max() <= 2


def test_frames_and_their_introduction_are_transformers(processor):
    tile, random = ItemShape(1, 512, 512, 1024, 64), np.random.default_rng(0)
    family = SmolVLM(
        tile=tile, resample=1, longest_edge=512, do_image_splitting=True, fps=1.0, max_frames=64
    )
    for most in range(1, 769, 3):
        video = VideoHeader(
            (64, 48), int(200_000 ** random.random()), float(random.choice([1, 29.97]))
        )
        layout = family.configure({"num_frames": most}).video_layout(video)
        metadata = VideoMetadata(video.frames, video.fps, duration=video.duration_s)
        metadata.frames_indices = processor.video_processor.sample_frames(metadata, most)
        assert layout.frames == tuple(metadata.frames_indices)
        expected = processor.replace_video_token({"video_metadata": [metadata]}, 0)
        assert layout.text.join(layout.caption) == expected.replace("<image>" * 64, "<image>")


async def test_a_path_bytes_and_a_url_are_one_video(smolvlm2, tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(VIDEO)
    expected = await smolvlm2.chat([{"role": "user", "content": [video_part(VIDEO)]}])
    for source in (VIDEO, path, str(path)):
        messages = [{"role": "user", "content": [{"type": "video_url", "video_url": source}]}]
        prompt = await smolvlm2.chat(messages, trusted=True)
        assert (prompt.tokens, prompt.spans) == (expected.tokens, expected.spans)


async def test_a_video_keeps_its_place_among_typed_placeholders(smolvlm2):
    content = ["Is <image> in ", video_part(VIDEO), image_part(noise(0), detail="low"), "<video>?"]
    text = await smolvlm2.text([{"role": "user", "content": content}], count_only=True)
    assert re.search(r"Is <fake.*> in You are provided.*00:03:<fake.*\n\n<video>\?", text, re.S)


async def test_an_overlong_video_is_refused_undecoded_with_a_fix(smolvlm2, monkeypatch):
    monkeypatch.setattr(smolvlm2.media, "decode", None)
    messages = ask_about_video("Hi", clip(40, fps=1))
    with pytest.raises(ContextLengthExceeded, match="1 video") as refusal:
        await smolvlm2.chat(messages, 1000, mm_processor_kwargs={"fps": 1})
    kwargs = json.loads(re.search(r"\{.*\}", refusal.value.message)[0])
    counted = await smolvlm2.chat(messages, mm_processor_kwargs=kwargs, count_only=True)
    assert 500 < len(counted.tokens) < 1000


async def test_frames_count_against_the_pixel_budget(smolvlm2, monkeypatch):
    monkeypatch.setattr(smolvlm2.media.pixels, "capacity", 2 * 512 * 512 * 3)
    with pytest.raises(InvalidValue, match="--media-memory-gb"):
        await smolvlm2.chat(ask_about_video("Hi", VIDEO))


async def test_too_many_videos_are_refused_or_truncated(smolvlm2):
    messages = ask_about_video("Hi", VIDEO) * 3
    with pytest.raises(TooManyImages, match="--limit-mm-per-prompt video=3"):
        await smolvlm2.chat(messages)
    shortened = await smolvlm2.chat(messages, truncation="auto")
    assert shortened.tokens == (await smolvlm2.chat(messages[1:])).tokens


@pytest.mark.parametrize(
    ("data", "message"),
    [(VIDEO[:999], "video is cut off"), (b"<html>", "HTML")],
    ids=["cut", "html"],
)
async def test_a_bad_file_names_its_part(smolvlm2, data, message):
    with pytest.raises(InvalidImage, match=message) as refusal:
        await smolvlm2.chat(ask_about_video("Hi", VIDEO, data))
    assert refusal.value.param == "messages[0].content[1]"


async def test_other_models_refuse_video(smolvlm, smollm):
    for builder, message in [(smolvlm, "takes no video"), (smollm, "takes only text")]:
        with pytest.raises(UnsupportedParameter, match=message):
            await builder.chat(ask_about_video("Hi", VIDEO))


async def test_without_pyav_the_install_is_named(build, monkeypatch):
    monkeypatch.setattr(media_quota, "find_spec", lambda name: None)
    builder = await build(SMOLVLM2)
    with pytest.raises(UnsupportedParameter, match=r"pip install 'vergence\[video\]'"):
        await builder.chat(ask_about_video("Hi", VIDEO))


async def test_a_long_video_gets_the_frames_that_fit(smolvlm2):
    prompt = await smolvlm2.chat(ask_about_video("Hi", clip(40, fps=1)), 1000, count_only=True)
    assert 650 < prompt.image_tokens <= 750
