"""Reasoning and tool calls, on a model with tokens for them and a KV cache that must preempt."""

import json

import httpx2
import numpy as np
import openai
import pytest
import transformers

from support.photos import ask
from support.reference import answer_of
from support.tiny import TEXT_TEMPLATE, save_tiny_text_model
from vergence.frontend import AsyncEngine, SamplingParams
from vergence.frontend.http.app import create_app
from vergence.frontend.http.config import ServerConfig

THINK, END_THINK = "303", "304"  # token ids
WORD = {"type": "string", "pattern": "^[a-z]{90}$"}
NOTE = {"properties": {"text": WORD}, "required": ["text"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": NOTE}}]

pytestmark = pytest.mark.usefixtures("in_process_module")


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    folder = save_tiny_text_model(tmp_path_factory.mktemp("thinker"), vocab_size=320)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = (
        TEXT_TEMPLATE + "{% if think or enable_thinking %}<think>\n{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    assert tokenizer.convert_tokens_to_ids("<think>") == int(THINK)
    async with AsyncEngine(folder, dtype="float32", kv_cache_gb=0.0005) as started:
        yield started


@pytest.fixture
async def completions(engine):
    transport = httpx2.ASGITransport(create_app(engine, ServerConfig(served_model_name=["tiny"])))
    web = httpx2.AsyncClient(transport=transport)
    async with openai.AsyncOpenAI(base_url="http://app/v1", api_key="-", http_client=web) as client:
        yield client.chat.completions


@pytest.mark.parametrize("opened_by_prompt", [True, False])
async def test_reasoning_is_split_off_and_only_the_content_is_constrained(
    completions, opened_by_prompt
):
    request = {"model": "tiny", "messages": ask("Well?"), "seed": 2}
    request["logit_bias"] = {THINK: 100, END_THINK: 4}
    request["extra_body"] = {
        "guided_choice": ["yes", "no"],
        "chat_template_kwargs": {"think": opened_by_prompt},
    }
    (whole,) = (await completions.create(**request)).choices
    assert (whole.message.content in ("yes", "no"), whole.finish_reason) == (True, "stop")
    assert whole.message.reasoning_content
    assert "think>" not in whole.message.reasoning_content

    stream = await completions.create(**request, stream=True)
    deltas = [chunk.choices[0].delta.to_dict() async for chunk in stream]
    assert "".join(delta["content"] for delta in deltas) == whole.message.content
    reasoning = "".join(delta.get("reasoning_content", "") for delta in deltas)
    assert reasoning == whole.message.reasoning_content


@pytest.mark.regression
@pytest.mark.parametrize("opened_by_prompt", [True, False])
async def test_reasoning_has_both_names_and_its_tokens_are_counted(completions, opened_by_prompt):
    request = {"model": "tiny", "messages": ask("Well?"), "seed": 2, "logprobs": True, "n": 2}
    request["logit_bias"] = {THINK: 100, END_THINK: 4}
    extra = {"guided_choice": ["yes"], "chat_template_kwargs": {"think": opened_by_prompt}}
    reply = await completions.create(**request, extra_body=extra)
    message = reply.choices[0].message.to_dict()
    assert message.get("reasoning") == message["reasoning_content"]
    tokens = [[each.token for each in choice.logprobs.content] for choice in reply.choices]
    thought = sum(each.index("</think>") + 1 for each in tokens)
    assert reply.usage.completion_tokens_details.reasoning_tokens == thought

    stream = await completions.create(**request | {"n": 1}, extra_body=extra, stream=True)
    deltas = [chunk.choices[0].delta.to_dict() async for chunk in stream]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == message["reasoning"]

    quiet = await completions.create(**request, extra_body=extra | {"include_reasoning": False})
    assert quiet.choices[0].message.to_dict() == {"role": "assistant", "content": "yes"}
    assert quiet.usage.completion_tokens_details.reasoning_tokens == thought


@pytest.mark.regression
async def test_reasoning_effort_and_enable_thinking_reach_the_template(completions):
    async def thinks(**fields):
        request = {"model": "tiny", "messages": ask("Hi"), "max_tokens": 2, "logit_bias": {43: 100}}
        reply = await completions.create(**request, extra_body=fields)
        return reply.choices[0].message.content == ""

    assert await thinks(reasoning_effort="low")
    assert await thinks(enable_thinking=True)
    assert not await thinks()
    assert not await thinks(reasoning_effort="none")
    assert not await thinks(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False})


@pytest.mark.regression
async def test_a_thinking_budget_is_refused_only_if_it_could_be_reached(completions):
    request = {"model": "tiny", "messages": ask("Hi"), "max_tokens": 2}
    for budget in (-1, 2):
        await completions.create(**request, extra_body={"thinking_token_budget": budget})
    with pytest.raises(openai.BadRequestError, match="thinking_token_budget"):
        await completions.create(**request, extra_body={"thinking_token_budget": 1})


@pytest.mark.regression
async def test_python_takes_numpy_numbers(engine):
    params = SamplingParams(
        max_tokens=np.float64(3),
        temperature=np.float32(0.5),
        ignore_eos=np.True_,
        logit_bias={np.int64(43): np.float32(100)},
        stop_token_ids=np.array([7]),
    )
    deltas = engine.generate(np.array([70, 71]), params, literal_placeholders=np.False_)
    assert "".join([delta.text async for delta in deltas]) == "LLL"


async def test_python_takes_the_same_fields(engine):
    fields = {"max_completion_tokens": 3, "include_reasoning": False, "return_token_ids": True}
    params = SamplingParams(**fields, logit_bias={43: 100})
    answer = await answer_of(
        engine, ask("Hi"), params, reasoning_effort="high", priority=np.int8(1)
    )
    assert (answer.reasoning, answer.text, answer.usage.reasoning_tokens) == ("", "", 3)
    assert (
        answer.prompt_token_ids == (await engine.tokenize(ask("Hi"), enable_thinking=True)).tokens
    )


async def test_unfinished_reasoning_is_not_content_and_a_raw_prompt_is_not_parsed(engine):
    params = SamplingParams(max_tokens=3, logit_bias={43: 100})
    answer = await answer_of(engine, ask("Hi"), params, chat_template_kwargs={"think": True})
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("LLL", "", "length")
    assert "".join([delta.text async for delta in engine.generate("<think>", params)]) == "LLL"


@pytest.mark.parametrize("with_tools", [False, True])
async def test_structured_output_and_tool_calls_survive_preemption(engine, with_tools):
    options = {"tools": TOOLS, "tool_choice": TOOLS[0]} if with_tools else {}
    schema = None if with_tools else NOTE | {"type": "object"}
    params = SamplingParams(seed=3, guided_json=schema, logit_bias={int(THINK): -100})
    questions = [f"Note {n}." for n in range(16)]
    alone = [await answer_of(engine, ask(each), params, **options) for each in questions[::3]]
    before = engine.stats.preemptions
    together = await engine.batch(questions, params, **options)
    assert engine.stats.preemptions > before
    assert [answer.token_ids for answer in together[::3]] == [answer.token_ids for answer in alone]
    for answer in together:
        written = answer.tool_calls[0].arguments if with_tools else answer.text
        assert len(json.loads(written)["text"]) == 90
