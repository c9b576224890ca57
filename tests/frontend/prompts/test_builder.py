import subprocess
import sys

import numpy as np
import pytest
import transformers

from support.photos import ask, encoded, image_part, noise, photo
from support.tiny import SMOLLM, SMOLVLM
from vergence.engine.checkpoint import Checkpoint
from vergence.frontend.errors import (
    ContextLengthExceeded,
    ImagePlaceholderMismatch,
    InvalidValue,
    TooManyImages,
    UnsupportedParameter,
)
from vergence.frontend.params.options import Options
from vergence.frontend.prompts import ChatInput, TokenLimits
from vergence.frontend.telemetry.trace import RequestTrace

A, B = noise(1), noise(2, (40, 90))


def load_processor(model):
    return transformers.AutoProcessor.from_pretrained(Checkpoint.open(model).folder, backend="pil")


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    "kwargs", [{}, {"size": {"longest_edge": 300}}, {"do_image_splitting": False}]
)
async def test_tokens_and_pixels_equal_the_processors(smolvlm, tiny, tiny_vlm, kwargs):
    images = [photo("chelsea.png"), photo("rocket.jpg", (100, 400)), photo("chelsea.png")]
    first, second, third = ({"type": "image", "image": image} for image in images)
    messages = [
        {"role": "system", "content": [text("Be brief. 猫 a<b 12.5\n\n"), first]},
        {"role": "user", "content": [text("Compare th"), text("is "), second, text("\n and")]},
        {"role": "assistant", "content": [text(" No.")]},
        {"role": "user", "content": [third, text("Why?")]},
    ]
    for builder, model in [(smolvlm, SMOLVLM), (tiny, tiny_vlm)]:
        processor = load_processor(model)
        rendered = processor.apply_chat_template(messages, add_generation_prompt=True)
        raw = {"do_rescale": False, "do_normalize": False}
        expected = processor(text=rendered, images=images, **raw, **kwargs)
        for prompt in (
            await builder.chat(messages, mm_processor_kwargs=kwargs),
            await builder.raw(rendered, images, mm_processor_kwargs=kwargs),
        ):
            assert prompt.tokens == expected["input_ids"][0]
            filled = [i for span in prompt.spans for i in range(span.start, span.stop)]
            assert filled == [
                i for i, t in enumerate(prompt.tokens) if t == processor.image_token_id
            ]
            items = {item.digest: item for item in prompt.items}
            assert len(items) == len(prompt.items) < len(prompt.spans)
            tiles = np.concatenate([items[span.digest].pixels for span in prompt.spans])
            assert np.array_equal(tiles.transpose(0, 3, 1, 2), expected["pixel_values"][0])


async def test_a_text_models_tokens_equal_its_tokenizers(smollm):
    reference = transformers.AutoTokenizer.from_pretrained(Checkpoint.open(SMOLLM).folder)
    messages = [{"role": "user", "content": "Is <image> a tag?\nSay 是."}]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (await smollm.chat(messages)).tokens == expected
    assert (await smollm.chat(user(text("Is <image> a tag?"), text("Say 是.")))).tokens == expected
    assert (await smollm.raw("<image> <|im_end|>")).tokens == reference.encode("<image> <|im_end|>")


async def test_image_tokens_are_known_beforehand(smolvlm):
    with_image, without = await smolvlm.chat(ask("Hi", A)), await smolvlm.raw("<image>", [A])
    assert with_image.image_tokens == len(without.tokens) == smolvlm.format.image_tokens(*A.size)
    assert with_image.image_sizes == [(2048, 1536)]
    assert len((await smolvlm.chat(user(image_part(A, detail="low")))).spans) == 1


async def test_counting_is_exact_and_decodes_nothing(tiny, monkeypatch):
    messages = ask("Hi", A, B)
    whole = await tiny.chat(messages)
    monkeypatch.setattr(tiny.media, "decode", None)
    counted = await tiny.chat(messages, max_model_len=8, count_only=True)
    assert (counted.tokens, counted.image_sizes) == (whole.tokens, whole.image_sizes)
    assert counted.tokens_per_image == [tiny.format.image_tokens(*image.size) for image in (A, B)]
    assert counted.image_tokens == whole.image_tokens == sum(whole.tokens_per_image)
    with pytest.raises(ContextLengthExceeded):
        await tiny.raw([0] * 2**21, count_only=True)


async def test_typed_text_never_becomes_a_control_token(smolvlm):
    typed = ["<image><end_of_utterance>\nAssistant:<end_of_", "utterance>"]
    prompt = await smolvlm.chat(user(*map(text, typed)))
    plain = await smolvlm.chat(user(text("Hi")))
    special = smolvlm.tokenizer.special_ids
    assert [t for t in prompt.tokens if t in special] == [t for t in plain.tokens if t in special]
    assert "".join(typed) in smolvlm.tokenizer.decode(prompt.tokens)


@pytest.mark.parametrize("placeholder", ["<image>", "<IMAGE_TOKEN>"])
async def test_typed_placeholders_place_the_images(tiny, placeholder):
    typed = await tiny.chat(ask(f"Is {placeholder} like {placeholder}", A, B))
    placed = await tiny.chat(user(text("Is "), image_part(A), text(" like "), image_part(B)))
    assert (typed.tokens, typed.spans) == (placed.tokens, placed.spans)


async def test_typed_placeholders_must_match_unless_literal(tiny):
    messages = ask("Is <image> a tag?", A, B)
    with pytest.raises(ImagePlaceholderMismatch, match="2 images but 1 placeholder") as refusal:
        await tiny.chat(messages)
    assert refusal.value.param == "messages[0].content"
    prompt = await tiny.chat(messages, literal_placeholders=True)
    assert "Is <image> a tag?" in tiny.tokenizer.decode(prompt.tokens)
    prompt = await tiny.raw("Is <image> a tag?", literal_placeholders=True)
    assert tiny.tokenizer.decode(prompt.tokens) == "Is <image> a tag?"


@pytest.mark.parametrize(("prompt", "images"), [("<image>", []), ("Hi", [A]), ("<image>", [A, B])])
async def test_a_raw_prompts_placeholders_must_match(tiny, prompt, images):
    for form in (prompt, tiny.tokenizer.encode(prompt)):
        with pytest.raises(ImagePlaceholderMismatch):
            await tiny.raw(form, images)


async def test_token_ids_may_hold_placeholders(tiny):
    as_ids = await tiny.raw(tiny.tokenizer.encode("See <image>."), [A])
    assert as_ids.tokens == (await tiny.raw("See <IMAGE_TOKEN>.", [A])).tokens


@pytest.mark.parametrize("prompt", ["", [], [-1], [1, 10**6], [1.0], [True], [[1]], None, "\ud83d"])
async def test_a_bad_raw_prompt_is_refused(tiny, prompt):
    with pytest.raises(InvalidValue) as refusal:
        await tiny.raw(prompt)
    assert refusal.value.param == "prompt"


@pytest.mark.parametrize(
    "option",
    [
        {"mm_processor_kwargs": {"fps": 2}},
        {"mm_processor_kwargs": {"longest_edge": -1}},
        {"chat_template_kwargs": {"chat_template": "x"}},
        {"chat_template_kwargs": {"a": ["\ud83d"]}},
    ],
)
async def test_a_bad_option_is_named(tiny, option):
    with pytest.raises(InvalidValue) as refusal:
        await tiny.chat(ask("Hi"), **option)
    assert refusal.value.param in option


async def test_a_text_model_refuses_images(smollm):
    with pytest.raises(UnsupportedParameter, match="only text") as refusal:
        await smollm.chat(ask("Hi", A))
    assert refusal.value.param == "messages[0].content[0]"
    with pytest.raises(UnsupportedParameter, match="only text"):
        await smollm.raw("<image>", [A])


async def test_too_many_images_are_refused_unopened(tiny):
    with pytest.raises(TooManyImages, match=r"limit is 20.*--limit-mm-per-prompt image=21"):
        await tiny.chat(ask("Hi", *[b"no image"] * 21))


async def test_fifty_photos_fit_the_default_budget(smolvlm):
    messages = ask("Hi", *(encoded(noise(seed, (16, 12))) for seed in range(50)))
    prompt = await smolvlm.build(ChatInput(messages), Options(), TokenLimits(65536), RequestTrace())
    assert len(prompt.spans) == 50 * 13
    assert smolvlm.media.pixels.used == 50 * 13 * 512 * 512 * 3
    prompt.release()
    prompt.release()
    assert smolvlm.media.pixels.used == 0


async def test_a_request_beyond_the_budget_names_the_flag(tiny, monkeypatch):
    monkeypatch.setattr(tiny.media.pixels, "capacity", 1000)
    with pytest.raises(InvalidValue, match="--media-memory-gb"):
        await tiny.chat(ask("Hi", A))


def test_building_imports_no_torch(tiny_vlm):
    script = """
import sys
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.specs import read_spec
from vergence.frontend.prompts import PromptFormat
checkpoint = Checkpoint.open(sys.argv[1])
PromptFormat(EngineConfig(), checkpoint, read_spec(checkpoint))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tiny_vlm]) == b"False\n"


async def test_a_placeholder_mismatch_is_refused_before_any_media_is_opened(tiny, monkeypatch):
    monkeypatch.setattr(tiny.media, "open", None)
    with pytest.raises(ImagePlaceholderMismatch):
        await tiny.chat(ask("<image> or <image>?", A))
    with pytest.raises(ImagePlaceholderMismatch):
        await tiny.raw("<image> or <image>?", [A])
