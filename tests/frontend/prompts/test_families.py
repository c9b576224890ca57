"""Each family's whole prompt, from its published settings."""

import json

import numpy as np
import pytest
import torchvision
import transformers
from transformers.video_utils import VideoMetadata

from support.clips import clip, every_frame, video_part
from support.photos import ask, encoded, noise, photo
from vergence.engine.errors import StartupError
from vergence.frontend.errors import InvalidValue, TooManyImages

RAW = {"do_rescale": False, "do_normalize": False}
A, B = photo("chelsea.png", (150, 100)), noise(2, (40, 90))
COGVLM2_MARKUP = [
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|reserved_special_token_0|>",
    "<|eot_id|>",
]


def text(words):
    return {"type": "text", "text": words}


def image(pixels):
    return {"type": "image", "image": pixels}


def pixels_of(prompt):
    items = {item.digest: item.pixels for item in prompt.items}
    return [items[span.digest] for span in prompt.spans]


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


async def outline(builder, messages, **options):
    """The prompt, with each run of one image token written once."""
    tokens = (await builder.chat(messages, count_only=True, **options)).tokens
    marks = builder.tokenizer.special_ids
    kept = [t for i, t in enumerate(tokens) if t not in marks or tokens[i - 1 : i] != [t]]
    return builder.tokenizer.decode(kept, skip_special=False)


@pytest.mark.parametrize(
    "name", ["Qwen2-VL-7B-Instruct", "Qwen2.5-VL-32B-Instruct-AWQ", "Qwen3-VL-4B-Instruct"]
)
async def test_qwens_images_and_video_equal_the_processors(build, published, name):
    folder = published(name)
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    builder, processor = await build(folder), transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    video = clip(29, fps=8)
    messages = [
        {"role": "user", "content": [image(A), text("What is "), image(B)]},
        {"role": "assistant", "content": "A cat."},
        {"role": "user", "content": [text("And "), {"type": "video", "video": video}, text("?")]},
    ]
    expected = processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True),
        images=[A, B],
        videos=[every_frame(video)],
        video_metadata=[VideoMetadata(29, 8)],
        do_sample_frames=True,
        fps=2,
        cap_pixels_per_frame=True,
        return_tensors="pt",
        **RAW,
    )
    prompt = await builder.chat(messages)
    assert prompt.tokens == expected["input_ids"][0].tolist()
    pads = processor.image_token_id, processor.video_token_id
    filled = [i for span in prompt.spans for i in range(span.start, span.stop)]
    assert filled == [i for i, token in enumerate(prompt.tokens) if token in pads]

    grids = [*expected["image_grid_thw"].tolist(), *expected["video_grid_thw"].tolist()]
    assert [s.grid for s in prompt.spans] == [
        (h // 2, w // 2) for t, h, w in grids for _ in range(t)
    ]
    first, second, *pairs = prompt.spans
    assert first.seconds == second.seconds == pairs[0].seconds == 0
    if "second_per_grid_ts" in expected:
        pair_s = float(expected["second_per_grid_ts"][0])
        assert [span.seconds for span in pairs] == pytest.approx([0, pair_s, 2 * pair_s])

    sizes = processor.image_processor.patch_size, 2, 2
    stills = [item[0].transpose(2, 0, 1) for item in pixels_of(prompt)[:2]]
    patches = np.concatenate([processor.image_processor.patchify(s, *sizes)[0] for s in stills])
    assert np.array_equal(patches, expected["pixel_values"])
    frames = np.concatenate(pixels_of(prompt)[2:]).transpose(0, 3, 1, 2)[None]
    patches = processor.video_processor.patchify(expected["input_ids"].new_tensor(frames), *sizes)[
        0
    ]
    assert (patches[0] - expected["pixel_values_videos"]).abs().max() <= 2  # it uses torchvision
    assert set(map(builder.tokenizer.token_id, ["<|im_end|>", "<|endoftext|>"])) == (
        builder.tokenizer.eos_token_ids
    )


async def test_a_request_may_not_exceed_the_servers_max_pixels(build, published):
    folder = published("Qwen2-VL-7B-Instruct")
    builder = await build(folder, mm_processor_kwargs={"max_pixels": 100_000})
    assert 100 < builder.format.image_tokens(4000, 3000) <= 100_000 // 28**2
    with pytest.raises(InvalidValue, match="--mm-processor-kwargs"):
        await builder.chat(ask("Hi", A), mm_processor_kwargs={"max_pixels": 200_000})


async def test_nothing_that_qwen3s_template_skips_is_lost(build, published):
    builder = await build(published("Qwen3-VL-4B-Instruct"))
    messages = [
        {"role": "system", "content": [image(A)]},
        {"role": "assistant", "content": [video_part(clip(2))]},
        {"role": "system", "content": "Be brief."},
    ]
    assert await outline(builder, messages) == (
        "<|im_start|>system\n<|vision_start|><|image_pad|><|vision_end|><|im_end|>\n"
        "<|im_start|>assistant\n<0.1 seconds>"
        "<|vision_start|><|video_pad|><|vision_end|><|im_end|>\n"
        "<|im_start|>user\nBe brief.<|im_end|>\n<|im_start|>assistant\n"
    )


async def test_internvl2_has_its_own_conversation(build, published):
    builder = await build(published("InternVL2-2B"))
    picture = "<img><IMG_CONTEXT></img>"
    messages = [*ask("Hi", A), {"role": "assistant", "content": "Yes?"}, *ask("1: <image>\n?", B)]
    assert await outline(builder, messages) == (
        "<|im_start|>system\n你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，"
        "英文名叫InternVL, 是一个有用无害的人工智能助手。<|im_end|>"
        f"<|im_start|>user\n{picture}\nHi<|im_end|><|im_start|>assistant\nYes?<|im_end|>"
        f"<|im_start|>user\n1: {picture}\n?<|im_end|><|im_start|>assistant\n"
    )
    assert builder.tokenizer.token_id("<|im_end|>") in builder.tokenizer.eos_token_ids
    assert builder.format.image_tokens(1024, 768) == 13 * 256 + 2
    raw = await builder.raw(picture, [A], count_only=True)
    assert len(raw.tokens) == builder.format.image_tokens(*A.size)


async def test_internvl3_equals_its_processor_in_both_layouts(build, published, tmp_path):
    folder = published("InternVL3-38B-AWQ", "<video>")
    # A smaller release ships the conversation as Jinja, which this one's file is not.
    settings = json.loads((published("InternVL3-2B") / "tokenizer_config.json").read_text())
    roles = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        extra_special_tokens={f"{k}_token": v for k, v in (roles | {"video": "<video>"}).items()},
    )
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessorPil(size={"height": 448, "width": 448}),
        tokenizer,
        transformers.InternVLVideoProcessor(),
        chat_template=settings["chat_template"].replace("<image>", "<IMG_CONTEXT>"),
    )
    processor.save_pretrained(tmp_path)
    transformers.InternVLConfig(
        architectures=["InternVLForConditionalGeneration"], image_token_id=processor.image_token_id
    ).save_pretrained(tmp_path)
    messages = [{"role": "user", "content": [image(A), image(B), text("Which?")]}]
    rendered = processor.apply_chat_template(messages, add_generation_prompt=True)
    expected = processor(text=rendered, images=[A, B], **RAW)
    for model in (folder, tmp_path):
        prompt = await (await build(model)).chat(messages)
        assert prompt.tokens == expected["input_ids"][0]
        tiles = np.concatenate(pixels_of(prompt)).transpose(0, 3, 1, 2)
        assert np.array_equal(tiles, expected["pixel_values"])


async def test_an_unknown_conversation_stops_start_up(build, published):
    with pytest.raises(StartupError, match=r"vicuna.*--chat-template"):
        await build(published("InternVL2-2B"), hf_overrides={"template": "vicuna"})


async def test_cogvlm2_has_one_image_straight_after_bos(build, published):
    folder = published("cogvlm2-llama3-chat-19B", *COGVLM2_MARKUP)
    edit(folder / "tokenizer_config.json", bos_token="<|begin_of_text|>", chat_template="Ignored")
    builder = await build(folder)
    earlier = [{"role": "system", "content": "Be brief."}, *ask("Hi")]
    messages = [*earlier, {"role": "assistant", "content": "Yes?"}, *ask("What?", encoded(A))]
    assert await outline(builder, messages) == (
        "<|begin_of_text|><|reserved_special_token_0|>"
        "Be brief.\nQuestion: Hi Answer: Yes?\nQuestion: What? Answer:"
    )
    prompt = await builder.chat(messages)
    assert [(span.start, span.length) for span in prompt.spans] == [(1, 2306)]
    stretch = torchvision.transforms.Resize(
        (1344, 1344), torchvision.transforms.InterpolationMode.BICUBIC
    )
    assert np.array_equal(prompt.items[0].pixels[0], stretch(A))
    assert builder.tokenizer.eos_token_ids == set(
        map(builder.tokenizer.token_id, COGVLM2_MARKUP[1::2])
    )
    with pytest.raises(TooManyImages, match="served with no more"):
        await builder.chat(ask("Hi", A, B))
    shortened = await builder.chat([*messages, *ask("And?", B)], truncation="auto", count_only=True)
    assert shortened.dropped.images == 1


async def test_qwq_opens_its_reasoning(build, published):
    folder = published("QwQ-32B")
    builder = await build(folder)
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hm</think>Yes"},
    ]
    prompt = await builder.chat(messages)
    assert (
        prompt.tokens
        == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert builder.format.may_reason
    assert prompt.opens_reasoning
