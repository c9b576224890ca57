"""Published weights against transformers."""

import os

import pytest
from PIL import Image

from support.clips import ask_about_video, clip, panning
from support.photos import ask, photo
from support.reference import Reference, answer_of, assert_greedy_equal, decoded, downloaded
from vergence.frontend import AsyncEngine, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=10, logprobs=5)
QUESTION = "What animal is this?"
FRAME_RATE = 4

pytestmark = [pytest.mark.slow, pytest.mark.all_cores, pytest.mark.usefixtures("in_process")]
large_download = pytest.mark.skipif(
    os.environ.get("VERGENCE_LARGE_DOWNLOADS") != "1",
    reason="downloads gigabytes of weights; set VERGENCE_LARGE_DOWNLOADS=1 to run it",
)


def on_a_photo(reference, settings):
    image = photo("chelsea.png")
    return ask(QUESTION, image), reference.inputs(QUESTION, [image], **settings)


def on_a_clip(reference, settings):
    video = clip(panning(3 * FRAME_RATE, (192, 128), "chelsea.png"), FRAME_RATE)
    inputs = reference.video_inputs(QUESTION, video, FRAME_RATE, **settings)
    # transformers resizes video with torchvision, so redo its chosen frames with Pillow.
    frames, metadata = decoded(video, FRAME_RATE)
    chosen = frames[reference.processor.video_processor.sample_frames(metadata)]
    resize, images = reference.processor.image_processor, [*map(Image.fromarray, chosen)]
    pixels = resize([images], do_image_splitting=False, return_tensors="pt")["pixel_values"]
    assert (pixels - inputs["pixel_values"]).abs().mean() < 2 / 255
    return ask_about_video(QUESTION, video), {**inputs, "pixel_values": pixels}


@pytest.mark.parametrize(
    ("name", "case", "settings"),
    [
        ("HuggingFaceTB/SmolVLM-500M-Instruct", on_a_photo, {"size": {"longest_edge": 512}}),
        ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", on_a_clip, {}),
        pytest.param(
            "Qwen/Qwen2-VL-2B-Instruct",
            on_a_photo,
            {"size": {"shortest_edge": 3136, "longest_edge": 64 * 28**2}},
            marks=large_download,
        ),
        pytest.param(
            "OpenGVLab/InternVL3-1B-hf", on_a_photo, {"max_patches": 1}, marks=large_download
        ),
    ],
)
async def test_equal_to_transformers(name, case, settings):
    reference = Reference(downloaded(name))
    messages, inputs = case(reference, settings)
    async with AsyncEngine(name, dtype="float32", mm_processor_kwargs=settings) as engine:
        answer = await answer_of(engine, messages, GREEDY)
    assert answer.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert_greedy_equal(answer, reference.logprobs(inputs, answer.token_ids))
    assert "cat" in answer.text.lower()
