"""The HTTP API, through the real openai client."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.photos import ask, data_url, encoded, image_part, noise, photo
from support.reference import downloaded
from support.serving import CHAT, http, is_at_rest, sdk, wait_for
from support.tiny import SMOLVLM
from vergence.bench.server import LocalServer

BATCH = f"{CHAT}/batch"
FIXED = {"model": "tiny", "temperature": 0, "max_tokens": 24, "extra_body": {"ignore_eos": True}}


def text_of(client, messages, **fields):
    reply = client.chat.completions.create(messages=messages, **FIXED | fields)
    return reply.choices[0].message.content


def test_a_streamed_answer_equals_the_unstreamed_one(client):
    request = FIXED | {"messages": ask("What?", noise(10)), "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]

    streamed = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    expected = whole.choices[0].logprobs.content
    assert [token.bytes for token in streamed] == [token.bytes for token in expected]
    assert all(len(token.top_logprobs) == 3 for token in expected)
    assert all(token.logprob == token.top_logprobs[0].logprob < 0 for token in expected)

    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(expected) == 24
    assert last.usage.total_tokens == whole.usage.prompt_tokens + 24
    assert whole.usage.prompt_tokens_details.image_tokens == 5 * 16 + 14  # tiles and marker tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 5 * 16


def test_a_seed_fixes_the_samples_and_choices_differ(client):
    def sample(**fields):
        request = FIXED | {"messages": ask("Hello"), "temperature": 1} | fields
        return [
            choice.message.content for choice in client.chat.completions.create(**request).choices
        ]

    three = sample(seed=7, n=3)
    assert len(set(three)) == 3
    assert sample(seed=7) == three[:1]
    assert sample(seed=8) != three[:1]
    assert sample() != sample()


def test_a_stop_string_ends_the_answer_before_it(client):
    letters = dict.fromkeys(map(str, range(66, 92)), 30)
    whole = text_of(client, ask("Hello"), logit_bias=letters)
    stop = whole[9:12]
    reply = client.chat.completions.create(
        messages=ask("Hello"), stop=[stop], logit_bias=letters, **FIXED
    )
    assert reply.choices[0].message.content == whole[: whole.index(stop)]
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens < 24


def test_stop_tokens_wait_for_min_tokens(web):
    body = {"messages": ask("Hi"), "logit_bias": {"70": 100}, "stop_token_ids": [70]}
    for min_tokens in (0, 5):
        reply = web.post(CHAT, json=body | {"min_tokens": min_tokens}).json()
        assert reply["usage"]["completion_tokens"] == min_tokens + 1
        assert reply["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("max_tokens", [None, 10**6])
def test_output_stops_at_max_model_len(client, max_tokens):
    reply = client.completions.create(prompt=[70] * 4090, **FIXED | {"max_tokens": max_tokens})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (4096, "length")


def test_a_raw_prompt_equals_the_chat_that_renders_to_it(client):
    image = noise(11)
    prompt = "<|im_start|>User: <image>What?<end_of_utterance>\nAssistant:"
    extra = {"extra_body": {"ignore_eos": True, "images": [data_url(image)]}}
    choice = client.completions.create(prompt=prompt, logprobs=2, **FIXED | extra).choices[0]
    assert choice.text == text_of(client, ask("What?", image))
    assert len(choice.logprobs.tokens) == len(choice.logprobs.text_offset) == 24
    assert all(map(math.isfinite, choice.logprobs.token_logprobs))


def test_several_prompts_in_one_completion(client):
    prompts = ["A cat", "The table"]
    alone = [client.completions.create(prompt=each, **FIXED).choices[0].text for each in prompts]
    reply = client.completions.create(prompt=prompts, **FIXED)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
    streamed = ["", ""]
    for chunk in client.completions.create(prompt=prompts, stream=True, **FIXED):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == alone


def test_a_list_of_conversations(client, web):
    conversations = [ask("What?", noise(40 + n)) for n in range(12)]
    body = {"messages": conversations, "temperature": 0, "max_tokens": 24, "ignore_eos": True}
    reply = web.post(BATCH, json=body | {"n": 2}).json()
    alone = [text_of(client, each) for each in conversations for _ in range(2)]
    answers = [(choice["index"], choice["message"]["content"]) for choice in reply["choices"]]
    assert answers == list(enumerate(alone))
    assert reply["usage"]["completion_tokens"] == 24 * 24

    conversations[5] = ask("?", TRUNCATED_JPEG)
    assert web.post(BATCH, json=body).json()["error"]["param"] == "messages[5][0].content[0]"
    wait_for(lambda: is_at_rest(web))


@pytest.mark.parametrize(
    ("path", "field", "item"), [(BATCH, "messages", ask("Hi")), ("/v1/completions", "prompt", "Hi")]
)
def test_a_list_larger_than_the_queue_gets_400_not_429(web, path, field, item):
    assert web.post(path, json={field: [item] * 40, "max_tokens": 1}).status_code == 200
    response = web.post(path, json={field: [item] * 21, "n": 2})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert "42 answers" in response.json()["error"]["message"]


def test_tokenize_counts_what_a_request_would_use(web):
    messages = ask("Compare.", noise(13))
    messages[0]["content"].append(image_part(noise(13), detail="low"))
    body = {"messages": messages, "tools": [{"type": "function", "function": {"name": "zoom"}}]}
    counted = web.post("/tokenize", json=body).json()
    usage = web.post(CHAT, json=body | {"max_tokens": 1}).json()["usage"]
    assert counted["count"] == len(counted["tokens"]) == usage["prompt_tokens"]
    full, low = counted["images"]
    assert full == {"width": 64, "height": 64, "tokens": 94}
    assert (low["width"], low["height"]) == (32, 32)
    assert full["tokens"] + low["tokens"] == usage["prompt_tokens_details"]["image_tokens"]

    raw = web.post(
        "/tokenize", json={"prompt": "<image>" + "x" * 5000, "images": [data_url(noise(13))]}
    )
    assert (raw.json()["count"], raw.json()["max_model_len"]) == (5094, 4096)
    assert web.post("/tokenize", json={}).status_code == 400


def test_penalties_discourage_repeats(client):
    def distinct_tokens(**fields):
        request = FIXED | {"logit_bias": {"70": 3}, "logprobs": 0, "max_tokens": 80} | fields
        tokens = client.completions.create(prompt="Hi", **request).choices[0].logprobs.tokens
        return len(set(tokens))

    assert distinct_tokens() < min(
        distinct_tokens(presence_penalty=2), distinct_tokens(frequency_penalty=2)
    )
    assert distinct_tokens() < distinct_tokens(
        extra_body={"ignore_eos": True, "repetition_penalty": 5}
    )


def test_every_response_has_a_request_id(client, web):
    assert client.models.list()._request_id.startswith("req_")
    for body in ({"messages": ask("Hi"), "max_tokens": 1, "stream": True}, {}):
        response = web.post(CHAT, json=body, headers={"x-request-id": "trace-7"})
        assert response.headers["x-request-id"] == "trace-7"
    unusable = web.get("/nowhere", headers={"x-request-id": "x" * 201})
    assert unusable.headers["x-request-id"].startswith("req_")


def test_other_origins_are_not_allowed_by_default(web):
    response = web.get("/v1/models", headers={"origin": "https://app.example"})
    assert "access-control-allow-origin" not in response.headers


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny", "alias"]
    assert client.models.retrieve("alias").max_model_len == 4096
    with pytest.raises(openai.NotFoundError, match="'tiny' or 'alias'"):
        client.models.retrieve("other")


def test_nulls_and_unknown_fields_are_accepted(web, server):
    nulls = dict.fromkeys(["temperature", "stop", "n", "tools", "stream", "response_format"])
    for _ in range(2):
        body = {"messages": ask("Hi"), "max_tokens": 1, "frobnicate": 1, **nulls}
        assert web.post(CHAT, json=body).status_code == 200
    assert server.log.count("frobnicate") == 1


def test_fifty_images_in_one_request(client):
    images = [noise(100 + n, (30, 10)) for n in range(50)]
    usage = client.chat.completions.create(messages=ask("Count.", *images), **FIXED).usage
    assert usage.prompt_tokens_details.image_tokens == 50 * (3 * 16 + 9)


TRUNCATED_JPEG = encoded(noise(1), "JPEG")[:-400]
TOO_MANY_IMAGES = [noise(1)] * 51


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "code", "param", "phrase"),
    [
        (
            {"messages": ask("<image><image>", noise(1))},
            400,
            "image_placeholder_mismatch",
            ...,
            "2",
        ),
        (
            {"messages": ask("x" * 5000)},
            400,
            "context_length_exceeded",
            ...,
            "length is 4096 tokens",
        ),
        (
            {"messages": ask("?", TRUNCATED_JPEG)},
            400,
            "invalid_image",
            "messages[0].content[0]",
            "cut off",
        ),
        (
            {"messages": ask("?", *TOO_MANY_IMAGES)},
            400,
            "too_many_images",
            ...,
            "--limit-mm-per-prompt",
        ),
        ({"messages": None}, 400, "invalid_value", "messages", "array"),
        ({"temperature": 3}, 400, "invalid_value", "temperature", "<= 2"),
        ({"max_tokens": 0}, 400, "invalid_value", "max_tokens", ">= 1"),
        ({"seed": 2**70}, 400, "invalid_value", "seed", "seed"),
        ({"stop": [1]}, 400, "invalid_value", "stop[0]", "str"),
        ({"logit_bias": {"999999": 1}}, 400, "invalid_value", "logit_bias", "999999"),
        ({"logit_bias": {"x": 1}}, 400, "invalid_value", "logit_bias", "int"),
        ({"min_tokens": 9, "max_tokens": 2}, 400, "invalid_value", "min_tokens", "9"),
        ({"top_logprobs": 2}, 400, "invalid_value", "top_logprobs", "logprobs"),
        ({"audio": {"voice": "x"}}, 400, "unsupported_parameter", "audio", "Leave it out"),
        ({"model": "gpt"}, 404, "model_not_found", "model", "'tiny'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(web, stream, fields, status, code, param, phrase):
    response = web.post(CHAT, json={"messages": ask("Hi"), "stream": stream} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, code)
    assert error.keys() == {"message", "type", "param", "code"}
    assert param in (..., error["param"])
    assert phrase in error["message"]


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"messages": "\xff"}', "UTF-8"),
        (b"[]", "JSON object"),
        (b"{}", "messages"),
        (b'{"a":' * 200, "128 deep"),
    ],
)
def test_malformed_bodies(web, body, phrase):
    response = web.post(CHAT, content=body)
    assert response.status_code == 400
    assert phrase in response.json()["error"]["message"]


def test_unknown_routes_get_openai_style_errors(web):
    assert "/v1" in web.post("/chat/completions").json()["error"]["message"]
    assert web.get(CHAT).status_code == 405


def test_a_bad_image_fails_only_its_own_request(web):
    def send(n):
        body = {"messages": ask("?", TRUNCATED_JPEG if n % 3 == 0 else noise(n)), "max_tokens": 4}
        return web.post(CHAT, json=body).status_code

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(send, range(12))) == [400, 200, 200] * 4


def test_truncation_is_reported(web):
    turn = [{"role": "user", "content": "x" * 900}, {"role": "assistant", "content": "Yes."}]
    body = {"messages": turn * 6 + ask("And now?"), "truncation": "auto", "max_tokens": 2}
    reply = web.post(CHAT, json=body).json()
    assert reply["truncated"]["messages"] >= 4
    assert reply["usage"]["total_tokens"] <= 4096
    opening = web.post(CHAT, json=body | {"stream": True}).text.partition("\n")[0]
    assert json.loads(opening.removeprefix("data: "))["truncated"] == reply["truncated"]


def test_only_the_worker_loads_torch(server, client):
    text_of(client, ask("What?", noise(12)))
    with_torch = {
        name
        for name, process in server.processes().items()
        if any("libtorch" in mapping.path for mapping in process.memory_maps())
    }
    assert server.processes().keys() >= {"frontend", "core", "worker 0", "decoder 0"}
    assert with_torch == {"worker 0"}


@pytest.mark.slow
@pytest.mark.all_cores
def test_the_default_server_gives_repeatable_answers_about_real_photos():
    downloaded(SMOLVLM)
    with LocalServer("--api-key", "secret") as server, sdk(server, api_key="secret") as client:

        def describe(name):
            messages = ask("Describe this image briefly.", photo(name))
            *chunks, last = client.chat.completions.create(
                model=SMOLVLM,
                messages=messages,
                temperature=0,
                max_tokens=48,
                stream=True,
                stream_options={"include_usage": True},
            )
            text = "".join(chunk.choices[0].delta.content for chunk in chunks)
            return text, last.usage.prompt_tokens_details.cached_tokens

        texts, cached = zip(*(describe("chelsea.png") for _ in range(10)), strict=True)
        assert len(set(texts)) == 1
        assert "cat" in texts[0]
        assert cached[0] == 0
        assert min(cached[1:]) > 13 * 64
        other, _ = describe("coffee.png")
        assert "coffee" in other
        assert "cat" not in other.split()

        with http(server) as keyless:
            assert keyless.get("/v1/models").json()["error"]["code"] == "invalid_api_key"
            assert keyless.get("/live").status_code == keyless.get("/health").status_code == 200


def test_empty_values_ask_for_nothing(web):
    body = {"messages": ask("Hi", noise(0)), "temperature": 0, "max_tokens": 9}
    plain = web.post(CHAT, json=body).json()["choices"]
    body["messages"][0] |= {"images": "", "tools": {}}
    body["messages"][0]["content"][0] |= {"max_pixels": 0, "fps": 0}
    body |= {"prediction": {}, "vllm_xargs": [], "verbosity": "", "reasoning_effort": "default"}
    body["structured_outputs"] = {"whitespace_pattern": False}
    assert web.post(CHAT, json=body).json()["choices"] == plain


def test_a_misspelt_constraint_is_refused(web):
    response = web.post(CHAT, json={"messages": ask("Hi"), "structured_outputs": {"regexp": "a"}})
    assert response.json()["error"]["param"] == "structured_outputs.regexp"
