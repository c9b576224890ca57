"""Recurrent state, sliding windows and experts, under drafts, crashes and quantization."""

import asyncio
import shutil

import psutil
import pytest
from safetensors.torch import load_file, save_file

from support.photos import ask, noise
from support.quantized_writers import SCHEMES, load_config, save_config
from support.reference import answer_of
from vergence.frontend import AsyncEngine, SamplingParams

NAMES = ["qwen3_5_moe", "gemma4_moe"]
MESSAGES = ask("What is this?", noise(1, (64, 64)))
GREEDY = {"temperature": 0, "logprobs": 3, "ignore_eos": True}


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("name", NAMES)
async def test_drafts_change_no_bit(tiny, name):
    # With two tokens to choose from, drafts are right for a stretch and then wrong.
    params = SamplingParams(
        **GREEDY, max_tokens=90, logit_bias={40: 50, 41: 30}, frequency_penalty=1
    )
    async with AsyncEngine(tiny(name), num_speculative_tokens=0) as engine:
        plain = await answer_of(engine, MESSAGES, params)
    async with AsyncEngine(tiny(name)) as engine:
        for drafted in await asyncio.gather(*(answer_of(engine, MESSAGES, params) for _ in "ab")):
            assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
        assert engine.stats.drafted_tokens > engine.stats.accepted_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
async def test_a_stream_resumes_after_its_worker_is_killed(tiny, name):
    params, others = SamplingParams(**GREEDY, max_tokens=1500), {*psutil.Process().children(True)}
    async with AsyncEngine(tiny(name)) as engine:
        expected = await answer_of(engine, MESSAGES, params)
        ours = {*psutil.Process().children(True)} - others
        (worker,) = (each for each in ours if "worker 0" in " ".join(each.cmdline()))
        before, answer = (
            engine.stats.decode_tokens,
            asyncio.create_task(answer_of(engine, MESSAGES, params)),
        )
        async with asyncio.timeout(60):
            while engine.stats.decode_tokens < before + 40:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        worker.kill()
        assert not answer.done()
        assert (await answer).token_ids == expected.token_ids


def with_a_module_for_each_expert(tensors):
    """As quantizers save them."""
    for name, tensor in tensors.items():
        stem, _, kind = name.rpartition(".")
        if not stem.endswith("experts"):
            yield name, tensor
            continue
        kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for index, matrix in enumerate(tensor):
            for each, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                yield f"{stem}.{index}.{each}.weight", part.clone()


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("scheme", ["awq", "gptq act-order", "fp8 block"])
@pytest.mark.parametrize("name", NAMES)
async def test_a_quantized_checkpoint_equals_its_dequantized_twin(tiny, tmp_path, name, scheme):
    quantized, twin = (shutil.copytree(tiny(name), tmp_path / each) for each in "qt")
    floats, packed = dict(with_a_module_for_each_expert(load_file(twin / "model.safetensors"))), {}
    for key, tensor in floats.items():
        is_linear = key.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight"))
        if is_linear and "language_model" in key:
            parts, floats[key] = SCHEMES[scheme].quantize(tensor)
            packed |= {key.removesuffix("weight") + k: x.contiguous() for k, x in parts.items()}
        else:
            packed[key] = tensor
    save_file(packed, quantized / "model.safetensors")
    save_file({key: x.contiguous() for key, x in floats.items()}, twin / "model.safetensors")
    save_config(quantized, load_config(twin) | {"quantization_config": SCHEMES[scheme].settings()})
    answers = []
    for folder in (quantized, twin):
        async with AsyncEngine(str(folder), dtype="float32") as engine:
            answer = await answer_of(engine, MESSAGES, SamplingParams(**GREEDY, max_tokens=4))
        answers.append([token.logprob for token in answer.logprobs])
    assert answers[0] == pytest.approx(answers[1], abs=1e-3)
