"""Quantized checkpoints and the int8 KV cache, through the whole engine."""

import logging

import pytest
import torch
import transformers

from support.photos import ask
from support.quantized_models import logprobs
from support.quantized_writers import SCHEMES, copy_quantized
from support.reference import answer_of, assert_greedy_equal
from support.tiny import save_tiny_text_model
from vergence.frontend import AsyncEngine, SamplingParams
from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8

QUESTION = "What is in this photo? " * 4
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=3)


def assert_as_on_one_rank(answer, folder, ops):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    turn = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    expected = logprobs(folder, ops, torch.tensor([*prompt, *answer.token_ids[:-1]]))
    assert_greedy_equal(answer, expected[len(prompt) - 1 :], 1e-4)


@pytest.mark.parametrize("name", ["awq", "w8a8", "fp8 block"])
@pytest.mark.slow
async def test_two_ranks_give_the_tokens_of_one(tmp_path, name):
    # The MLP has 231 groups of 32, and each rank's 48 attention outputs end inside one.
    source = save_tiny_text_model(tmp_path / "float", "qwen2", intermediate_size=231 * 32)
    copy_quantized(source, SCHEMES[name], folder := tmp_path / name)
    async with AsyncEngine(str(folder), dtype="float32", tensor_parallel_size=2) as engine:
        answer = await answer_of(engine, ask(QUESTION), GREEDY)
    assert_as_on_one_rank(answer, folder, CpuOps(CPU_FLOAT32, 1))


@pytest.mark.usefixtures("in_process")
async def test_the_default_is_int8_and_is_logged(tiny_llm, tmp_path, caplog, monkeypatch):
    copy_quantized(tiny_llm, SCHEMES["gptq act-order"], tmp_path)
    monkeypatch.setattr(logging.getLogger("vergence"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "vergence")
    async with AsyncEngine(str(tmp_path), kv_cache_dtype="int8") as engine:
        answer = await answer_of(engine, ask(QUESTION), GREEDY)
    assert_as_on_one_rank(answer, tmp_path, CpuOps(CPU_INT8.with_int8_kv(), 1))
    assert "precision: gptq w4a16 g32 with int8" in caplog.text
