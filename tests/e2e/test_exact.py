"""In float32 the engine's logprobs equal those of transformers, however the work is scheduled."""

import asyncio
import functools
import io

import pytest
from PIL import Image

from support.photos import ask, encoded, noise, photo
from support.reference import (
    TINY_TOLERANCE,
    answer_of,
    assert_greedy_equal,
    downloaded,
    reference_for,
)
from support.tiny import SMOLLM, SMOLVLM, save_tiny_text_model
from vergence.frontend import AsyncEngine, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=5)

pytestmark = pytest.mark.usefixtures("in_process_module")


async def answer_all(engine, cases, params=GREEDY, **options):
    answers = [answer_of(engine, ask(text, *images), params, **options) for text, images in cases]
    return await asyncio.gather(*answers)


@functools.cache
def tiny_reference(folder, question, image_files, token_ids):
    """The prompt's length and the answer's logprobs. Cached, as every schedule asks the same."""
    reference = reference_for(folder)
    inputs = reference.inputs(question, [Image.open(io.BytesIO(file)) for file in image_files])
    return inputs["input_ids"].shape[1], reference.logprobs(inputs, token_ids)


def assert_equal_to_reference(folder, cases, answers):
    for (question, images), answer in zip(cases, answers, strict=True):
        files, token_ids = tuple(map(encoded, images)), tuple(answer.token_ids)
        prompt_tokens, expected = tiny_reference(folder, question, files, token_ids)
        assert answer.usage.prompt_tokens == prompt_tokens
        assert_greedy_equal(answer, expected, TINY_TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enable_prefix_caching": False, "async_scheduling": False},
        {"max_num_batched_tokens": 7, "max_num_batched_patches": 10, "encoder_cache_gb": 1e-9},
        {"kv_cache_gb": 320 * 512 / 2**30},
    ],
    ids=[
        "defaults",
        "no prefix cache or async scheduling",
        "chunked prefill and encoding",
        "preemption",
    ],
)
async def test_tiny_vlm(tiny_vlm, options):
    square, wide = noise(1, (64, 64)), noise(2, (90, 30))
    cases = [
        ("What is this?", [square]),
        ("Describe the picture.", [square]),
        ("What is this?", [noise(3, (64, 64))]),
        ("And these two?", [square, wide]),
        ("The same twice?", [wide, wide]),
        *((f"{n} cats on the table", []) for n in range(4)),
    ]
    async with AsyncEngine(tiny_vlm, dtype="float32", **options) as engine:
        answers = await answer_all(engine, cases)
        stats = engine.stats
    assert_equal_to_reference(tiny_vlm, cases, answers)
    assert (stats.preemptions > 0) == ("kv_cache_gb" in options)
    assert (stats.used_blocks, stats.pinned_items) == (0, 0)
    if "enable_prefix_caching" in options:
        assert not any(answer.usage.cached_tokens for answer in answers)
    if "max_num_batched_tokens" in options:
        assert engine.limits.step_tokens == options["max_num_batched_tokens"]
    if not options:
        assert stats.encoded_items == 5 + 5 + 3  # each distinct tile is encoded once
        assert stats.encoder_batches < stats.encoded_items


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
        ("qwen2", {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e6}}),
    ],
)
async def test_tiny_text_models(tmp_path, kind, overrides):
    folder = save_tiny_text_model(tmp_path, kind, **overrides)
    cases = [("What is a cat? " * repeats, []) for repeats in (1, 9, 30)]
    async with AsyncEngine(folder, dtype="float32", max_num_batched_tokens=50) as engine:
        assert_equal_to_reference(folder, cases, await answer_all(engine, cases))


async def test_smollm2_on_real_weights():
    reference = reference_for(downloaded(SMOLLM))
    question = "What is the capital of France?"
    async with AsyncEngine(SMOLLM, dtype="float32") as engine:
        answer = await answer_of(engine, ask(question), SamplingParams(temperature=0, logprobs=5))
    assert_greedy_equal(answer, reference.logprobs(reference.inputs(question), answer.token_ids))
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"


@pytest.mark.slow
@pytest.mark.all_cores
async def test_smolvlm_on_real_photos():
    """With the defaults, cold and cached; then preempted, in prefill chunks smaller than a tile."""
    reference = reference_for(downloaded(SMOLVLM))
    size = {"size": {"longest_edge": 1024}}
    cases = [
        ("What animal is this?", [photo("chelsea.png", (900, 450))]),
        ("What is in the cup?", [photo("coffee.png", (900, 450))]),
    ]
    stressed = {
        "enable_prefix_caching": False,
        "max_num_batched_tokens": 48,
        "kv_cache_gb": 480 * 46080 / 2**30,
    }
    runs = []
    for options in ({}, stressed):
        async with AsyncEngine(dtype="float32", mm_processor_kwargs=size, **options) as engine:
            runs.append(await answer_all(engine, cases))
            if options:
                assert engine.stats.preemptions > 0
            else:
                runs.append(await answer_all(engine, cases))
                assert all(answer.usage.cached_tokens > 192 for answer in runs[-1])
    for (question, images), answers in zip(cases, zip(*runs, strict=True), strict=True):
        inputs = reference.inputs(question, images, **size)
        expected = reference.logprobs(inputs, answers[0].token_ids)
        for answer in answers:
            assert answer.usage.prompt_tokens == inputs["input_ids"].shape[1]
            assert_greedy_equal(answer, expected)
