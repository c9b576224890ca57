"""Speculative decoding by prompt lookup changes no token or logprob, under any sampling params."""

import asyncio

import pytest

from support.photos import ask, noise
from support.reference import answer_of
from vergence.frontend import AsyncEngine, SamplingParams

FEW_TOKENS = dict.fromkeys((40, 41, 42), 12.0)  # makes a random model repeat itself
PAIRS = {"type": "array", "items": {"enum": ["cat and dog", "cat and bird"]}, "minItems": 30}
CASES = [
    {"temperature": 0, "logit_bias": FEW_TOKENS},
    {"temperature": 0, "logit_bias": FEW_TOKENS, "frequency_penalty": 0.1, "presence_penalty": 1},
    {"temperature": 0.3, "logit_bias": FEW_TOKENS},
    {"temperature": 1.0, "logit_bias": FEW_TOKENS, "top_k": 2, "repetition_penalty": 1.02},
    {"temperature": 0, "logit_bias": {40: 100}, "stop_token_ids": [41], "max_tokens": 33},
    {"temperature": 0, "logit_bias": {40: 50, 41: 100}, "stop_token_ids": [41], "min_tokens": 21},
    {"temperature": 1.0, "guided_json": PAIRS, "ignore_eos": False},
]


@pytest.mark.usefixtures("in_process")
async def test_answers_are_the_same_with_and_without_draft_tokens(tiny_vlm):
    messages = ask("What is this?", noise(1, (64, 64)))
    common = {"max_tokens": 90, "logprobs": 3, "seed": 1, "ignore_eos": True}
    params = [SamplingParams(**common | case) for case in CASES]

    def comparable(answer):
        return answer.token_ids, answer.logprobs, answer.text, answer.finish_reason

    async with AsyncEngine(tiny_vlm, num_speculative_tokens=0) as engine:
        expected = [comparable(await answer_of(engine, messages, each)) for each in params]
        assert engine.stats.drafted_tokens == 0

    async with AsyncEngine(tiny_vlm) as engine:
        for each, plain in zip(params, expected, strict=True):
            before = engine.stats.accepted_tokens
            assert comparable(await answer_of(engine, messages, each)) == plain
            assert engine.stats.accepted_tokens > before, each
        assert engine.stats.drafted_tokens > engine.stats.accepted_tokens

        before = engine.stats.accepted_tokens
        together = await asyncio.gather(*(answer_of(engine, messages, each) for each in params))
        assert [*map(comparable, together)] == expected
        assert engine.stats.accepted_tokens > before
