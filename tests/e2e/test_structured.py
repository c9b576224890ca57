"""Structured output and tool calls, through the openai and LangChain clients.

The model has random weights, so grammars and logit biases make it write what a test needs.
"""

import json
from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from support.photos import ask, image_part, noise
from support.serving import CHAT, sdk, wait_for


class Receipt(BaseModel):
    shop: str = Field(max_length=8)
    currency: Literal["EUR", "USD"]
    cents: list[Literal[5, 10, 20]] = Field(min_length=2, max_length=4)


class Click(BaseModel):
    """Clicks on the screen."""

    x: int = Field(ge=0, le=99)
    button: Literal["left", "right"]


CLICK = openai.pydantic_function_tool(Click)
WAIT = {"type": "function", "function": {"name": "wait"}}
BASE = {"model": "tiny", "messages": ask("What?", noise(20)), "seed": 1, "max_tokens": 600}
CAPITAL_L = "43"  # its token id


def forcing(text):
    """Request fields that force this text, while tool_choice stays "auto".

    The text must start with an L, whose bias keeps the model from opening with a tool call.
    """
    return {"extra_body": {"guided_choice": [text]}, "logit_bias": {CAPITAL_L: 100}}


def tool_call_text(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def calls_in(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


@pytest.fixture
async def async_client(server):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as opened:
        yield opened.with_options(max_retries=0)


def test_parse_and_its_stream_helper_agree(client):
    choices = client.chat.completions.parse(**BASE, response_format=Receipt, n=6).choices
    assert all(isinstance(choice.message.parsed, Receipt) for choice in choices)
    assert len({choice.message.content for choice in choices}) == 6
    with client.chat.completions.stream(**BASE, response_format=Receipt) as stream:
        (done,) = [event for event in stream if event.type == "content.done"]
    assert done.parsed == choices[0].message.parsed
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**BASE | {"max_tokens": 3}, response_format=Receipt)


async def test_the_async_client_parses_structured_output_and_tool_calls(async_client):
    completions = async_client.chat.completions
    reply = await completions.parse(**BASE, response_format=Receipt)
    assert isinstance(reply.choices[0].message.parsed, Receipt)
    named = {"type": "function", "function": {"name": "Click"}}
    async with completions.stream(**BASE, tools=[WAIT, CLICK], tool_choice=named) as stream:
        events = [event async for event in stream]
        (choice,) = (await stream.get_final_completion()).choices
    (done,) = [event for event in events if event.type.endswith("arguments.done")]
    (call,) = choice.message.tool_calls
    assert isinstance(done.parsed_arguments, Click)
    assert (call.function.parsed_arguments, call.id[:5]) == (done.parsed_arguments, "call_")
    assert choice.finish_reason == "tool_calls"


def test_a_json_object_and_a_raw_prompt_with_a_regex(client):
    closing = {"logit_bias": {"92": 6, "1": 4}}  # } and "
    reply = client.chat.completions.create(
        **BASE, response_format={"type": "json_object"}, **closing
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
    extra = {"structured_outputs": {"regex": "[0-9]{3}-(a|b)", "disable_fallback": False}}
    (choice,) = client.completions.create(model="tiny", prompt="Hi", extra_body=extra).choices
    assert (choice.text[:3].isdigit(), choice.text[3], choice.finish_reason) == (True, "-", "stop")


def picking(schema, **function):
    """A request that must call a tool whose arguments are a digit `n`, and `x` of this schema."""
    properties = {"n": {"type": "string", "pattern": "^[0-9]$"}, "x": schema}
    parameters = {"properties": properties, "required": ["n", "x"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "pick", "parameters": parameters, **function}}
    return BASE | {"tools": [tool], "tool_choice": tool}


@pytest.mark.regression
def test_a_pattern_that_cannot_be_compiled_is_passed_over_unless_the_tool_is_strict(client):
    name = {"type": "string", "pattern": r"^(?!\.)[a-z.]+$", "maxLength": 3}
    (choice,) = client.chat.completions.create(**picking(name)).choices
    arguments = json.loads(choice.message.tool_calls[0].function.arguments)
    assert arguments["n"].isdigit()
    assert len(arguments["x"]) <= 3
    with pytest.raises(openai.BadRequestError, match=r'(?s)look-around.*"strict": false'):
        client.chat.completions.create(**picking(name, strict=True))


@pytest.mark.regression
def test_a_format_that_is_not_strict_passes_over_unique_items(client):
    def answer(strict):
        schema = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "maxItems": 2}
        form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        return client.chat.completions.create(**BASE, response_format=form).choices[0].message

    assert set(json.loads(answer(strict=False).content)) <= {1, 2}
    with pytest.raises(openai.BadRequestError, match=r'(?s)uniqueItems.*"strict": false'):
        answer(strict=True)


@pytest.mark.regression
def test_an_object_too_wide_for_the_parser_is_refused_before_its_answer_begins(web):
    def answer(width, *required):
        names = [f"k{n}" for n in range(width)]
        schema = {"type": "object", "properties": {name: {"const": 1} for name in names}}
        schema["required"] = required
        body = BASE | {"guided_json": schema, "max_tokens": 12, "logit_bias": {"1": 5}}  # "
        return web.post(CHAT, json=body)

    for fits in [(498,), (667, "k666"), (999, "k0")]:
        assert answer(*fits).status_code == 200
    assert "499 optional properties" in answer(499).json()["error"]["message"]
    assert "667 optional properties" in answer(668, "k667").json()["error"]["message"]
    assert "999 optional properties" in answer(1000, "k0").json()["error"]["message"]


@pytest.mark.regression
def test_lmdeploys_regex_format(client):
    form = {"type": "regex_schema", "regex_schema": "[0-9]{3}"}
    reply = client.chat.completions.create(**BASE, response_format=form)
    assert reply.choices[0].message.content.isdigit()


@pytest.mark.regression
def test_a_tool_without_a_type_is_a_function(client):
    def answer(tool):
        reply = client.chat.completions.create(**BASE, tools=[tool], tool_choice=tool)
        return calls_in(reply.choices[0].message), reply.usage.prompt_tokens

    assert answer({"function": WAIT["function"]}) == answer(WAIT)


TWO_CALLS = f"Let me see.\n{tool_call_text('wait')}\n{tool_call_text('wait', '{ }')}"
MALFORMED = f"Look: {tool_call_text('wait', '{oops}')} {tool_call_text('unknown')}"


@pytest.mark.parametrize(
    ("text", "fields", "content", "calls"),
    [
        (TWO_CALLS, {}, "Let me see.", [("wait", "{}"), ("wait", "{ }")]),
        (TWO_CALLS, {"parallel_tool_calls": False}, "Let me see.", [("wait", "{}")]),
        (TWO_CALLS, {"tool_choice": "none"}, TWO_CALLS, []),
        (MALFORMED, {}, MALFORMED, []),
    ],
    ids=["parallel", "single", "none", "malformed"],
)
def test_tool_calls_are_parsed_from_the_models_text(client, text, fields, content, calls):
    request = BASE | forcing(text) | fields | {"tools": [WAIT]}
    (whole,) = client.chat.completions.create(**request).choices
    with client.chat.completions.stream(**request) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        (streamed,) = stream.get_final_completion().choices
    assert all(isinstance(chunk.choices[0].delta.content, str) for chunk in chunks)
    for choice in (whole, streamed):
        assert (choice.message.content, calls_in(choice.message)) == (content, calls)
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        assert len({call.id for call in choice.message.tool_calls or ()}) == len(calls)


def test_a_truncated_tool_call_stays_content(client):
    request = BASE | {"tools": [WAIT], "tool_choice": "required", "max_tokens": 14}
    (choice,) = client.chat.completions.create(**request).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.startswith("<tool_call>\n{")


def test_an_agent_loop_with_screenshots_as_results(client):
    def step(messages, **fields):
        request = BASE | {"messages": messages, "tools": [CLICK], "parallel_tool_calls": False}
        return client.chat.completions.parse(**request | fields)

    def result(call, screenshot):
        content = [{"type": "text", "text": "Done."}, image_part(screenshot)]
        return {"role": "tool", "tool_call_id": call.id, "content": content}

    messages, usages = ask("Open the menu."), []
    for number in range(4):
        reply = step(messages, tool_choice="required")
        message = reply.choices[0].message
        (call,) = message.tool_calls
        assert (message.content, type(call.function.parsed_arguments)) == (None, Click)
        messages += [message, result(call, noise(30 + number))]
        usages.append(reply.usage)
    details = [usage.prompt_tokens_details for usage in usages]
    assert [each.image_tokens for each in details] == [0, 94, 188, 282]
    for before, after in zip(usages, details[1:], strict=False):
        assert after.cached_tokens > before.prompt_tokens - 32

    def first_logprob(messages):
        fields = {"tool_choice": "required", "logprobs": True}
        return step(messages, **fields).choices[0].logprobs.content[0].logprob

    other_screen = [*messages[:-1], result(call, noise(99))]
    assert first_logprob(messages) != pytest.approx(first_logprob(other_screen), abs=1e-4)


def test_structured_output_and_tool_calls_resume_after_a_restart(server, web, set_fault):
    long_click = {"properties": {"path": {"type": "string", "pattern": "^[a-z]{60}$"}}}
    long_click |= {"required": ["path"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "drag", "parameters": long_click}}]
    requests = [
        BASE | {"extra_body": {"guided_json": long_click}},
        BASE | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False},
    ]

    def summary(reply):
        return reply.choices[0].message.content or calls_in(reply.choices[0].message)

    with sdk(server) as client:
        expected = [summary(client.chat.completions.create(**each)) for each in requests]
        before = web.get("/health").json()["restarts"]
        logged = len(server.log)
        set_fault("step-delay", 0.05)
        start = client.chat.completions.stream
        with start(**requests[0]) as first, start(**requests[1], logprobs=True) as second:
            for _ in range(12):
                next(second)
            server.processes()["worker 0"].kill()
            wait_for(lambda: server.status("/health") == 503)
            set_fault("step-delay", 0)
            assert [summary(each.get_final_completion()) for each in (first, second)] == expected
    assert web.get("/health").json()["restarts"] == before + 1
    assert " 2 open request(s) will resume" in server.log[logged:]


@pytest.mark.parametrize(
    ("fields", "param", "phrase"),
    [
        ({"response_format": {"type": "yaml"}}, "response_format.type", "yaml"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "needs"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "response_format.json_schema.schema",
            "not",
        ),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "Keep one"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "Leave it out"),
        ({"guided_regex": "a", "min_tokens": 2}, "min_tokens", "Leave it out"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structured_outputs.structural_tag", ""),
        ({"tools": [{"type": "function"}]}, "tools[0]", "function"),
        ({"tools": [WAIT, WAIT]}, "tools", "2 tools are named 'wait'"),
        ({"tools": [CLICK], "tool_choice": WAIT}, "tool_choice", "'wait'"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_come_before_the_stream(web, fields, param, phrase):
    response = web.post(CHAT, json={"messages": ask("Hi"), "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert phrase in error["message"]


def test_langchain(server, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    settings = {"model": "tiny", "api_key": "none", "seed": 1, "max_tokens": 600, "max_retries": 0}
    model = ChatOpenAI(base_url=f"{server.url}/v1", stream_usage=True, **settings)
    question = HumanMessage(ask("What?", noise(21))[0]["content"])

    whole = model.invoke([question], max_tokens=12)
    first, *rest = model.stream([question], max_tokens=12)
    streamed = sum(rest, first)
    assert streamed.content == whole.content
    assert streamed.usage_metadata["total_tokens"] == whole.usage_metadata["total_tokens"]
    assert isinstance(model.with_structured_output(Receipt).invoke([question]), Receipt)

    agent = model.bind_tools([Click], tool_choice="Click", strict=True)
    first, *rest = agent.stream([question])
    turn = sum(rest, first)
    (call,) = turn.tool_calls
    result = ToolMessage([image_part(noise(22))], tool_call_id=call["id"])
    (next_call,) = agent.invoke([question, turn, result]).tool_calls
    assert all(Click(**each["args"]) for each in (call, next_call))
