"""Settings on a part, the fields of messages, and the budget of videos."""

import logging
import re

import numpy as np
import pytest
import transformers

from support.clips import clip, video_part
from support.photos import image_part, noise
from support.tiny_families import PUBLISHED
from support.tiny_internvl import save_tiny_internvl
from vergence.frontend.errors import ContextLengthExceeded, RequestError

PHOTO = noise(0, (400, 300))
VIDEO = clip([np.asarray(noise(0, (448, 336)))] * 80, fps=4, preset="ultrafast")  # 20 s


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    return PUBLISHED["qwen2_vl"](tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
async def qwen(build, qwen_folder):
    return await build(qwen_folder)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


async def grids(builder, *parts, **options):
    return [span.grid for span in (await builder.chat(user(*parts), **options)).spans]


async def test_each_part_gets_the_pixels_of_its_own_settings(qwen):
    reference = transformers.Qwen2VLImageProcessorPil(do_rescale=False, do_normalize=False)
    cases = [
        (image_part(PHOTO, max_pixels=20_000), 3136, 20_000),
        (image_part(PHOTO), 3136, 50_000),
        (image_part(PHOTO) | {"max_pixels": 9e4, "uuid": "a"}, 3136, 90_000),
        (image_part(PHOTO, max_pixels=10**9, min_pixels="140000"), 140_000, 156_800),
    ]
    messages = user(*(part for part, *_ in cases))
    prompt = await qwen.chat(messages, mm_processor_kwargs={"max_pixels": 50_000})
    for item, (_, least, most) in zip(prompt.items, cases, strict=True):
        expected = reference(PHOTO, size={"shortest_edge": least, "longest_edge": most})
        patches, *_ = reference.patchify(item.pixels[0].transpose(2, 0, 1), 14, 2, 2)
        assert np.array_equal(patches, expected["pixel_values"])
    assert await grids(qwen, image_part(PHOTO, resized_width=280, resized_height=60)) == [(2, 10)]


@pytest.mark.parametrize(
    ("settings", "options", "pairs", "grid"),
    [
        ({}, {}, 20, (12, 16)),
        ({"fps": 0.5, "max_pixels": 48 * 28**2}, {}, 5, (6, 8)),
        ({"nframes": 6}, {"mm_processor_kwargs": {"fps": 1}}, 3, (12, 16)),
        ({"max_frames": 4}, {"mm_processor_kwargs": {"num_frames": 8}}, 2, (12, 16)),
        ({"fps": 0.1, "min_frames": 8, "max_frames": 2048}, {}, 4, (12, 16)),
        ({"nframes": 4, "total_pixels": 300 * 28**2}, {}, 2, (10, 14)),
        (
            {"video_start": 5, "video_end": 8, "resized_width": 56, "resized_height": 84},
            {},
            3,
            (3, 2),
        ),
        ({}, {"media_io_kwargs": {"video": {"num_frames": 8}}}, 4, (12, 16)),
        ({}, {"media_io_kwargs": {"video": {"num_frames": 8, "fps": 0.3}}}, 3, (12, 16)),
        ({}, {"media_io_kwargs": {"video": {"num_frames": -1, "fps": 0.5}}}, 5, (12, 16)),
    ],
)
async def test_a_videos_settings_choose_its_frames(qwen, settings, options, pairs, grid):
    assert await grids(qwen, video_part(VIDEO, **settings), **options) == [grid] * pairs


@pytest.mark.parametrize(
    ("part", "named"),
    [
        (image_part(PHOTO, max_pixels=-1), "max_pixels"),
        (image_part(PHOTO, min_pixels=10**6), "min_pixels"),
        (image_part(PHOTO, min_dynamic_patch=9), "min_dynamic_patch"),
        (image_part(PHOTO, resized_width=56), "resized_height"),
        (image_part(PHOTO, resized_width=9000, resized_height=9000), "this server takes"),
        (video_part(VIDEO, fps=1, nframes=4), "fps"),
        (video_part(VIDEO, video_start=60), "video_start"),
        (video_part(VIDEO, use_audio_in_video=True), "use_audio_in_video"),
        ({"type": "image_url", "image_url": None, "uuid": "a"}, "uuid"),
        ({"image_embeds": "AAAA"}, "image_embeds"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(qwen, part, named):
    with pytest.raises(RequestError, match=named) as refusal:
        await qwen.chat(user("Hi", part))
    assert refusal.value.param == "messages[0].content[1]"


@pytest.mark.parametrize("name", ["video.backend", "video.fps", "image.rgba_background_color"])
async def test_other_media_io_kwargs_are_refused_by_name(qwen, name):
    kind, key = name.split(".")
    with pytest.raises(RequestError) as refusal:
        await qwen.chat(user("Hi"), media_io_kwargs={kind: {key: [0, 0, 0]}})
    assert refusal.value.param == f"media_io_kwargs.{name}"


async def test_only_unknown_fields_of_parts_are_logged_and_once(qwen, caplog):
    caplog.set_level(logging.INFO, "vergence")
    parts = [image_part(PHOTO, sharpen=1, fps=1), {"text": "Hi", "tone": 1, "cache_control": {}}]
    await qwen.chat(user(*parts, *parts), count_only=True)
    assert sorted(re.findall(r"part field '(\w+)'", caplog.text)) == ["sharpen", "tone"]


async def test_an_overflow_blames_a_parts_own_settings(qwen):
    with pytest.raises(ContextLengthExceeded, match=r"messages\[0\].content\[0\] asks") as refusal:
        await qwen.chat(user(video_part(VIDEO, fps=4)), 900)
    assert "mm_processor_kwargs" not in refusal.value.message


async def test_a_last_message_marked_as_a_prefix_is_continued(qwen):
    begun = {"role": "assistant", "content": "It is", "prefix": True}
    assert (await qwen.text([*user("Hi"), begun])).endswith("<|im_start|>assistant\nIt is")
    assert (await qwen.text([begun, *user("Hi")])).endswith("<|im_start|>assistant\n")


async def test_a_video_loses_resolution_and_then_frames(qwen):
    assert await grids(qwen, video_part(VIDEO), max_model_len=4096) == [(10, 14)] * 20
    assert await grids(qwen, video_part(VIDEO), max_model_len=2048) == [(9, 13)] * 13


async def test_chosen_frames_or_sizes_are_kept(qwen):
    assert await grids(qwen, video_part(VIDEO, fps=2), max_model_len=2048) == [(7, 10)] * 20
    sharp = video_part(VIDEO, min_pixels=190 * 28**2)
    assert await grids(qwen, sharp, max_model_len=2048) == [(12, 16)] * 8


async def test_videos_share_what_text_and_images_leave(qwen):
    short = video_part(clip(8))
    parts = [video_part(VIDEO), short, image_part(PHOTO), video_part(VIDEO), "z" * 1000]
    prompt = await qwen.chat(user(*parts), 4096)
    assert 2048 < len(prompt.tokens) <= 4096 * 7 / 8
    unshrunk = await qwen.chat(user(*parts), 65536, count_only=True)
    assert prompt.tokens_per_image[1:3] == unshrunk.tokens_per_image[1:3]


async def test_videos_fit_the_memory_for_pixels(qwen, monkeypatch):
    monkeypatch.setattr(qwen.media.pixels, "capacity", 5 << 20)
    prompt = await qwen.chat(user(video_part(VIDEO)))
    assert 2 << 20 < prompt.image_tokens * 2 * 28**2 * 3 <= 5 << 20


async def test_a_growing_chat_keeps_its_videos_spans(qwen):
    first = await qwen.chat(messages := user(video_part(VIDEO), "What?"), 4096)
    later = [*messages, {"role": "assistant", "content": "z" * 400}, *user("Why?")]
    assert (await qwen.chat(later, 4096, max_tokens=4096)).spans == first.spans


async def test_truncation_drops_old_turns_rather_than_starve_a_video(qwen):
    turn = [*user("z" * 900), {"role": "assistant", "content": "Yes"}]
    prompt = await qwen.chat([*turn * 5, *user(video_part(VIDEO))], 4096, truncation="auto")
    assert prompt.dropped.messages
    assert 900 < prompt.image_tokens <= 1024


@pytest.mark.parametrize(
    ("name", "overrides", "system"),
    [
        ("InternVL2-2B", {"system_message": 'Say "{{ hi }}" %}'}, 'Say "{{ hi }}" %}'),
        ("InternVL-Chat-V1-5-AWQ", {}, "You are an AI assistant whose name is InternLM"),
        ("InternVL2-26B", {"system_message": None}, "你是由"),
    ],
)
async def test_internvls_system_message(build, internvl_folder, tmp_path, name, overrides, system):
    (folder := tmp_path / name).symlink_to(internvl_folder)
    builder = await build(folder, hf_overrides={"template": "internlm2-chat"} | overrides)
    assert f"<|im_start|>system\n{system}" in await builder.text(user("Hi"))


@pytest.fixture(scope="module")
def internvl_folder(tmp_path_factory):
    save_tiny_internvl(folder := tmp_path_factory.mktemp("internvl"))
    return folder
