"""The Responses and Anthropic APIs, through their own SDKs and through agent frameworks."""

import base64
import json
from itertools import groupby

import anthropic
import openai
import pydantic
import pytest

from support.pdfs import file_part, scan
from support.photos import data_url, encoded, image_part, noise
from support.rig import run_command
from support.script import FAIL, scripted_server
from support.serving import http, sdk, wait_for

SCHEMA = {"type": "object", "properties": {"where": {"type": "string"}}, "required": ["where"]}
LOOK = {"name": "look", "description": "Take a screenshot.", "parameters": SCHEMA}
FUNCTION = {"type": "function", **LOOK}
CUSTOM = {"name": "look", "description": LOOK["description"], "input_schema": SCHEMA}
ARGUMENTS = {"where": 'at the "top} left, past the sidebar and below the menu'}
CALL = f"<tool_call>\n{json.dumps({'name': 'look', 'arguments': ARGUMENTS})}\n</tool_call>"
THOUGHT_TEXT_AND_CALLS = f"<think>Hm.</think>Let me see.\n{CALL}\n{CALL}"
HI = [{"role": "user", "content": "Hi"}]
SCREEN = noise(7)


class Answer(pydantic.BaseModel):
    sure: bool


@pytest.fixture(scope="module")
def scripted(tiny_vlm, tmp_path_factory):
    with scripted_server(tiny_vlm, tmp_path_factory.mktemp("scripted")) as server:
        yield server


@pytest.fixture
def script(scripted):
    scripted.script.say()
    return scripted.script


@pytest.fixture
def gpt(scripted):
    with sdk(scripted, api_key="secret", _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def claude(scripted):
    settings = {"api_key": "secret", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=scripted.url, **settings) as client:
        yield client


@pytest.fixture
def screen_digests(gpt, script):
    messages = [{"role": "user", "content": [image_part(SCREEN)]}]
    gpt.chat.completions.create(model="tiny", messages=messages, max_tokens=1)
    return script.prompts[0].digests


def block(kind, data):
    media_type = "application/pdf" if kind == "document" else "image/png"
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


def without_repeats(events):
    return [name for name, _ in groupby(event.type for event in events)]


def test_one_conversation_gives_the_same_tokens_on_all_three_apis(gpt, claude, script):
    photo, pdf, arguments = noise(1), scan(noise(2), noise(3)), json.dumps(ARGUMENTS)
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": arguments}}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [image_part(photo), {"type": "text", "text": "<|im_end|>?"}]},
        {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": [image_part(SCREEN), file_part(pdf)]},
        {"role": "user", "content": "Well?"},
    ]
    image = [{"type": "input_image", "image_url": data_url(x)} for x in (photo, SCREEN)]
    result = [image[1], {"type": "input_file", "filename": "a.pdf", **file_part(pdf)["file"]}]
    items = [
        {"role": "user", "content": [image[0], {"type": "input_text", "text": "<|im_end|>?"}]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c1", "output": result},
        {"role": "user", "content": "Well?"},
    ]
    asked = [block("image", encoded(photo)), {"type": "text", "text": "<|im_end|>?"}]
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "c1", "name": "look", "input": ARGUMENTS},
    ]
    result = [block("image", encoded(SCREEN)), block("document", pdf)]
    answered = [
        {"type": "tool_result", "tool_use_id": "c1", "content": result},
        {"type": "text", "text": "Well?", "cache_control": {"type": "ephemeral"}},
    ]
    roles = zip(["user", "assistant", "user"], [asked, said, answered], strict=True)
    turns = {"messages": [{"role": r, "content": c} for r, c in roles], "system": "Be brief."}
    turns |= {"model": "tiny", "tools": [CUSTOM]}
    items = {"model": "tiny", "input": items, "instructions": "Be brief.", "tools": [FUNCTION]}
    extra = {"extra_body": {"seed": 3, "ignore_eos": True}}

    tools = [{"type": "function", "function": LOOK}]
    first = gpt.chat.completions.create(
        model="tiny", messages=chat, tools=tools, max_tokens=20, **extra
    )
    second = gpt.responses.create(**items, max_output_tokens=20, **extra)
    third = claude.messages.create(**turns, max_tokens=20, **extra)

    assert script.prompts[0] == script.prompts[1] == script.prompts[2]
    assert "<think>Hm.</think>Wait." in script.prompts[0].text
    assert first.choices[0].message.content == second.output_text == third.content[0].text
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert third.stop_reason == "max_tokens"
    total = first.usage.prompt_tokens
    cached = (total - 1) // 16 * 16
    assert (
        second.usage.input_tokens == gpt.responses.input_tokens.count(**items).input_tokens == total
    )
    assert second.usage.input_tokens_details.cached_tokens == cached
    assert (third.usage.cache_read_input_tokens, third.usage.input_tokens) == (
        cached,
        total - cached,
    )
    assert claude.messages.count_tokens(**turns).input_tokens == total


def test_a_response_streams_its_reasoning_text_and_arguments(gpt, script):
    script.say(THOUGHT_TEXT_AND_CALLS, THOUGHT_TEXT_AND_CALLS)
    request = {"model": "tiny", "input": "Hi", "tools": [FUNCTION]}
    with gpt.responses.stream(**request) as stream:
        events, streamed = list(stream), stream.get_final_response()

    def item(name, part):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    names = [*item("reasoning_text", True), *item("output_text", True)]
    names = ["created", "in_progress", *names, *item("function_call_arguments", False) * 2]
    assert without_repeats(events) == [f"response.{name}" for name in [*names, "completed"]]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    pieces = [x for x in events if x.type.endswith("arguments.delta") and x.output_index == 2]
    assert len(pieces) > 2
    assert json.loads(pieces[-1].snapshot) == ARGUMENTS
    for response in (streamed, gpt.responses.create(**request)):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "Let me see.")
        assert [json.loads(call.arguments) for call in calls] == [ARGUMENTS] * 2
        assert calls[0].call_id != calls[1].call_id
        assert (
            0 < response.usage.output_tokens_details.reasoning_tokens <= len("<think>Hm.</think>")
        )


def test_a_message_streams_its_thinking_text_and_input(claude, script):
    script.say(THOUGHT_TEXT_AND_CALLS, THOUGHT_TEXT_AND_CALLS)
    request = {"model": "tiny", "messages": HI, "tools": [CUSTOM], "max_tokens": 999}
    with claude.messages.stream(**request) as stream:
        events, streamed = list(stream), stream.get_final_message()
    raw = [event for event in events if event.type.startswith(("message", "content"))]
    blocks = [f"content_block_{name}" for name in ("start", "delta", "stop")] * 4
    assert without_repeats(raw) == ["message_start", *blocks, "message_delta", "message_stop"]
    assert sum(event.type == "input_json" for event in events) > 4
    for message in (streamed, claude.messages.create(**request)):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text) == ("Hm.", "Let me see.")
        assert thought.signature
        assert [call.input for call in calls] == [ARGUMENTS] * 2
        assert message.stop_reason == "tool_use"
    assert streamed.usage.output_tokens == message.usage.output_tokens


@pytest.mark.parametrize("written", [CALL.replace("}}", "},}"), CALL[:60]])
def test_a_call_that_fails_after_it_began_to_stream_cannot_be_run(gpt, claude, script, written):
    script.say(*[written] * 3)
    request = {"model": "tiny", "input": "Hi", "tools": [FUNCTION]}
    with gpt.responses.stream(**request) as stream:
        response = stream.get_final_response()
    assert (response.output[0].status, response.output_text) == ("incomplete", written)
    with pytest.raises(json.JSONDecodeError):
        json.loads(response.output[0].arguments)
    assert [item.type for item in gpt.responses.create(**request).output] == ["message"]
    with claude.messages.stream(
        model="tiny", messages=HI, tools=[CUSTOM], max_tokens=999
    ) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[-1].text) == ("end_turn", written)


def test_formats_and_forced_calls_bind_the_model(gpt, claude, script):
    script.say(*["<think></think>"] * 4)  # then the format holds it
    assert gpt.responses.parse(model="tiny", input="Hi", text_format=Answer).output_parsed
    request = {"model": "tiny", "messages": HI, "max_tokens": 400}
    assert claude.messages.parse(**request, output_format=Answer).parsed_output
    schema = Answer.model_json_schema() | {"additionalProperties": False}
    forced = gpt.responses.create(
        model="tiny",
        input="Hi",
        tools=[FUNCTION, {"type": "function", "name": "answer", "parameters": schema}],
        tool_choice={"type": "function", "name": "answer"},
    )
    assert Answer.model_validate_json(forced.output[0].arguments)
    tools = [CUSTOM, {"name": "answer", "input_schema": schema}]
    message = claude.messages.create(
        **request, tools=tools, tool_choice={"type": "tool", "name": "answer"}
    )
    assert Answer.model_validate(message.content[0].input)


def test_stop_sequences_prefill_thinking_and_failed_tools(claude, script):
    script.say(" two STOP three", "Hm.</think>Yes", "")
    request = {"model": "tiny", "max_tokens": 99}
    begun = [*HI, {"role": "assistant", "content": "One"}]
    message = claude.messages.create(**request, messages=begun, stop_sequences=["x", "STOP"])
    assert (message.content[0].text, message.stop_reason) == (" two ", "stop_sequence")
    assert message.stop_sequence == "STOP"
    assert script.prompts[0].text.endswith("Assistant: One")
    thinking = {"type": "enabled", "budget_tokens": 50}
    message = claude.messages.create(**request, messages=HI, thinking=thinking)
    assert [each.type for each in message.content] == ["thinking", "text"]
    failed = [{"type": "tool_result", "tool_use_id": "c", "content": "No disk", "is_error": True}]
    message = claude.messages.create(**request, messages=[{"role": "user", "content": failed}])
    assert "Error: No disk" in script.prompts[2].text
    assert (message.content[0].text, message.stop_reason) == ("", "end_turn")


def test_a_conversation_goes_on_from_a_stored_response(gpt, script):
    script.say(f"<think>Hm.</think>{CALL}", "A cat.", "Yes.", "Yes.", "Yes.")
    settings = {"model": "tiny", "tools": [FUNCTION]}
    question = {"role": "user", "content": [{"type": "input_image", "image_url": data_url(SCREEN)}]}
    first = gpt.responses.create(**settings, input=[question], instructions="Not kept.")
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Ok"}
    with gpt.responses.stream(**settings, input=[result], previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    third = gpt.responses.create(**settings, input=HI, previous_response_id=second.id, store=False)
    whole = [question, *first.output, result, *gpt.responses.retrieve(second.id).output, *HI]
    gpt.responses.create(**settings, input=whole)
    named = [x if isinstance(x, dict) else {"type": "item_reference", "id": x.id} for x in whole]
    gpt.responses.create(**settings, input=named)
    assert script.prompts[2] == script.prompts[3] == script.prompts[4]

    gpt.responses.delete(first.id)
    for lost in (first.id, second.id, third.id, "resp_none"):
        with pytest.raises(openai.NotFoundError, match="Send the whole conversation") as refusal:
            gpt.responses.create(**settings, input="Hi", previous_response_id=lost)
        assert refusal.value.param == "previous_response_id"


BAD_IMAGE = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [FUNCTION, {"type": "web_search"}]}, "tools[1]", "web_search"),
        ({"tools": [{"type": "function"}]}, "tools[0]", "name"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice", "mcp"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"n": 2}, "n", "/v1/chat/completions"),
        ({"input": []}, "input", "at least one"),
        ({"input": [*HI, {"type": "computer_call"}]}, "input[1]", "computer_call"),
        ({"input": "cat " * 9000}, "input", "maximum context length"),
        ({"input": [*HI, {"role": "user", "content": BAD_IMAGE}]}, "input[1].content[0]", "image"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
    ],
)
def test_a_refused_response_names_its_own_field(gpt, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        gpt.responses.create(model="tiny", input="Hi", extra_body=fields)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, r"tools\[0\].*bash_20250124"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        ({"messages": [{"role": "user", "content": "cat " * 9000}]}, "prompt is too long"),
        ({"messages": [{"role": "user", "content": [{"type": "search_result"}]}]}, "search_result"),
        ({"system": [block("image", b"no image")]}, r"system\[0\]"),
        ({"system": [block("document", b"") | {"citations": {"enabled": True}}]}, "citations"),
    ],
)
def test_a_refused_message_has_anthropic_s_shape(claude, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as refusal:
        claude.messages.create(model="tiny", messages=HI, max_tokens=1, extra_body=fields)
    assert (refusal.value.body["type"], refusal.value.type) == ("error", "invalid_request_error")
    assert refusal.value.request_id


def test_a_wrong_key_or_model_has_that_shape_too(claude):
    request = {"messages": HI, "max_tokens": 1}
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.create(model="tiny", **request)
    with pytest.raises(anthropic.NotFoundError, match=r"Use 'tiny.*not_found_error"):
        claude.messages.create(model="other", **request)


def test_a_stream_that_fails_makes_the_sdk_raise(gpt, claude, script):
    script.say(f"So far{FAIL}", f"So far{FAIL}")
    with pytest.raises(openai.APIError, match="not finite"):
        list(gpt.responses.create(model="tiny", input="Hi", stream=True))
    with pytest.raises(anthropic.APIError, match=r"not finite.*api_error"):
        list(claude.messages.create(model="tiny", messages=HI, max_tokens=99, stream=True))


def test_tokens_become_text_again(scripted):
    with http(scripted) as web:
        web.headers["x-api-key"] = "secret"
        tokens = web.post("/tokenize", json={"prompt": "A 猫<|im_end|>"}).json()["tokens"]
        assert web.post("/detokenize", json={"tokens": tokens}).json() == {
            "prompt": "A 猫<|im_end|>"
        }
        assert (
            web.post("/detokenize", json={"tokens": [10**6]}).json()["error"]["param"] == "tokens"
        )


def test_a_batch_job_of_responses(gpt, script):
    script.say("<think>Hm.</think>Yes")
    line = {"custom_id": "a", "url": "/v1/responses", "body": {"input": "Hi " * 20}}
    file = gpt.files.create(file=json.dumps(line).encode(), purpose="batch")
    job = gpt.batches.create(input_file_id=file.id, endpoint=line["url"], completion_window="24h")
    wait_for(lambda: gpt.batches.retrieve(job.id).status == "completed")
    job = gpt.batches.retrieve(job.id)
    body = gpt.files.content(job.output_file_id).json()["response"]["body"]
    assert body["output"][1]["content"][0]["text"] == "Yes"
    assert job.usage.total_tokens == body["usage"]["total_tokens"]
    assert job.usage.output_tokens_details.reasoning_tokens


@pytest.mark.parametrize("streams", [False, True])
async def test_openai_agents_shows_the_model_a_screenshot(
    scripted, script, screen_digests, streams, monkeypatch
):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    @agents.function_tool
    def look(where: str) -> agents.ToolOutputImage:
        assert where == ARGUMENTS["where"]
        return agents.ToolOutputImage(image_url=data_url(SCREEN))

    script.say(CALL, "A cat.")
    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=f"{scripted.url}/v1", api_key="secret") as client:
        agents.set_default_openai_client(client, use_for_tracing=False)
        agent = agents.Agent(name="eyes", model="tiny", tools=[look])
        if streams:
            result = agents.Runner.run_streamed(agent, "What is there?")
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "What is there?")
    assert result.final_output == "A cat."
    assert [prompt.digests for prompt in script.prompts] == [[], screen_digests]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_pydantic_ai_shows_the_model_a_screenshot(
    scripted, script, screen_digests, provider, streams, monkeypatch
):
    from pydantic_ai import Agent, BinaryContent

    monkeypatch.setenv(
        f"{provider.upper()}_BASE_URL", scripted.url + "/v1" * (provider == "openai")
    )
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "secret")

    def look(where: str) -> BinaryContent:
        assert where == ARGUMENTS["where"]
        return BinaryContent(encoded(SCREEN), media_type="image/png")

    async def listen(_, events):
        async for _ in events:
            pass

    script.say(f"<think>Hm.</think>{CALL}", "A cat.")
    async with Agent(f"{provider}:tiny", tools=[look]) as agent:
        result = await agent.run("What is there?", event_stream_handler=listen if streams else None)
    assert result.output == "A cat."
    assert [prompt.digests for prompt in script.prompts] == [[], screen_digests]
    assert "Hm." in script.prompts[1].text


def test_a_batch_file_may_mix_the_apis_and_name_files_beside_it(tiny_vlm, tmp_path, capfd):
    SCREEN.save(tmp_path / "screen.png")
    shot = {"type": "image", "source": {"type": "url", "url": "screen.png"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [shot]}
    output = [{"type": "input_image", "image_url": "screen.png"}]
    bodies = {
        "/v1/messages": {"messages": [{"role": "user", "content": [result]}]},
        "/v1/responses": {
            "input": [{"type": "function_call_output", "call_id": "c", "output": output}]
        },
    }
    settings = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    lines = [{"custom_id": url, "url": url, "body": b | settings} for url, b in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    out = tmp_path / "out.jsonl"
    assert run_command("batch", tmp_path / "in.jsonl", "-o", out, "--model", tiny_vlm) == 0
    results = sorted(map(json.loads, out.read_text().splitlines()), key=lambda each: each["line"])
    message, response = (each["response"]["body"] for each in results)
    assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"]
    assert response["usage"]["input_tokens_details"]["image_tokens"]
    assert "2 reached the token limit" in capfd.readouterr().err
