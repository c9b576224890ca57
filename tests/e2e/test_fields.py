"""The fields that vLLM and LMDeploy add to OpenAI's, against transformers where it has them."""

import json

import pytest

from support.photos import ask
from support.reference import reference_for
from support.serving import CHAT

TEXT = "/v1/completions"
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
RAW = GREEDY | {"prompt": "Hello"}
MARK, MARK_ID = "<global-img>", 305  # a special token that does not end an answer
END, END_ID = "<end_of_utterance>", 303
L_ID = 43
# Greedy, with penalties that make it write L, then MARK, then END.
L_MARK_END = {"prompt": "Hi", "temperature": 0, "max_tokens": 9, "repetition_penalty": 1}
L_MARK_END |= {"logit_bias": {L_ID: 90, MARK_ID: 60, END_ID: 30}, "no_repeat_ngram_size": 1}

pytestmark = pytest.mark.regression


@pytest.fixture
def reference(tiny_vlm):
    return reference_for(tiny_vlm)


@pytest.fixture
def post(web):
    def posted(path, body):
        response = web.post(path, json=body)
        assert response.status_code == 200, response.text
        if not body.get("stream"):
            return response.json()
        events = [line.removeprefix("data: ") for line in response.text.splitlines()]
        return [json.loads(event) for event in events if event.startswith("{")]

    return posted


@pytest.fixture
def complete(post):
    """The text and finish reason of a raw prompt, which must be the same when streamed."""

    def completed(body):
        (whole,) = post(TEXT, body)["choices"]
        pieces = [chunk["choices"][0] for chunk in post(TEXT, body | {"stream": True})]
        assert "".join(piece["text"] for piece in pieces) == whole["text"]
        return whole["text"], whole["finish_reason"]

    return completed


def generated(reference, **settings):
    inputs = reference.processor.tokenizer(RAW["prompt"], return_tensors="pt")
    settings |= {"do_sample": False, "max_new_tokens": RAW["max_tokens"], "eos_token_id": None}
    return reference.model.generate(**inputs, **settings)[0, inputs.input_ids.shape[1] :].tolist()


def token_ids(post, **fields):
    return post(TEXT, RAW | fields | {"return_token_ids": True})["choices"][0]["token_ids"]


def test_a_stop_string_that_is_a_special_token_stops(post, complete):
    body = {"prompt": "Hi", "max_tokens": 9, "logit_bias": {MARK_ID: 100}}
    assert complete(body | {"stop": MARK}) == ("", "stop")
    for fields, tokens in [({"stop": MARK * 3}, 3), ({"stop": MARK, "min_tokens": 4}, 5)]:
        assert post(TEXT, body | fields)["usage"]["completion_tokens"] == tokens
    grammar = {"prompt": "Hi", "guided_grammar": f'start: "ab" <[{MARK_ID}]> "c"'}
    assert complete(grammar) == ("abc", "stop")
    assert complete(grammar | {"stop": f"b{MARK}"}) == ("a", "stop")
    assert complete(grammar | {"stop": f"c{END}"}) == ("ab", "stop")


def test_special_tokens_are_kept_on_request_but_for_the_one_that_ends_the_answer(complete):
    assert complete(L_MARK_END | {"skip_special_tokens": False}) == (f"L{MARK}", "stop")
    assert complete(L_MARK_END | {"skip_special_tokens": True}) == ("L", "stop")
    assert complete(L_MARK_END) == ("L", "stop")


def test_an_answer_that_loops_is_ended_on_request(complete, post):
    body = {"prompt": "Hi", "logit_bias": {L_ID: 100}, "max_tokens": 600}
    rule = {"repetition_detection": {"max_pattern_size": 3, "min_count": 5}}
    assert complete(body) == ("L" * 600, "length")
    assert complete(body | {"repetition_detection": True}) == ("L" * 512, "repetition")
    assert complete(body | rule) == ("L" * 5, "repetition")
    assert complete(body | rule | {"min_tokens": 9}) == ("L" * 9, "repetition")


def test_what_stopped_the_answer_is_included_on_request(complete):
    body = L_MARK_END | {"include_stop_str_in_output": True}
    assert complete(body | {"stop": "L"}) == ("L", "stop")
    assert complete(body | {"stop": MARK}) == (f"L{MARK}", "stop")
    assert complete(body | {"stop_token_ids": [L_ID]}) == ("L", "stop")
    assert complete(body) == ("L", "stop")
    assert complete(body | {"skip_special_tokens": False}) == (f"L{MARK}{END}", "stop")


def test_numbers_and_switches_are_read_as_vllm_reads_them(web, post):
    expected = post(TEXT, RAW | {"max_tokens": 3, "stop": "7", "seed": 1})["choices"]
    for loose in [
        {"max_tokens": 3.0, "n": 1.0, "seed": 1.0, "top_k": -1.0, "ignore_eos": 1},
        {"max_tokens": "3", "temperature": "0.0", "ignore_eos": "true", "priority": "2"},
    ]:
        assert post(TEXT, RAW | loose | {"stop": "7"})["choices"] == expected
    for name, value in [("max_tokens", 3.5), ("max_tokens", "3.5"), ("stop", 7), ("top_p", "nan")]:
        assert web.post(TEXT, json=RAW | {name: value}).json()["error"]["param"] == name
    assert post("/tokenize", {"prompt": "3.0"})["count"] == 3


def test_other_names_for_the_least_and_the_most_tokens(post):
    def length(**fields):
        body = {"prompt": "Hi", "max_tokens": 9, "seed": 1} | fields
        return post(TEXT, body)["usage"]["completion_tokens"]

    assert length(max_completion_tokens=2, ignore_eos=True) == 2
    assert length(min_new_tokens=4, logit_bias={END_ID: 100}) == 5


@pytest.mark.parametrize("alternatives", [0, 2])
def test_a_completions_top_logprobs_have_the_sampled_token(post, alternatives):
    body = {"prompt": "Hi", "max_tokens": 2, "logit_bias": {L_ID: 100}, "logprobs": alternatives}
    found = post(TEXT, body)["choices"][0]["logprobs"]
    assert [top.get("L") for top in found["top_logprobs"]] == found["token_logprobs"]
    named = post(TEXT, body | {"return_tokens_as_token_ids": True})["choices"][0]["logprobs"]
    assert named["tokens"] == [f"token_id:{L_ID}"] * 2


def test_token_ids_come_back_on_request(post, reference):
    assert token_ids(post) == generated(reference)
    prompts = post(TEXT, RAW | {"prompt": [[70], [71]], "n": 2, "return_token_ids": True})
    assert [each["prompt_token_ids"] for each in prompts["choices"]] == [[70], [70], [71], [71]]

    body = GREEDY | {"messages": ask("Hi"), "logit_bias": {MARK_ID: 100}}  # tokens with no text
    assert "token_ids" not in json.dumps(post(CHAT, body))
    body["return_token_ids"] = True
    whole, (first, *rest) = post(CHAT, body), post(CHAT, body | {"stream": True})
    prompt = post("/tokenize", body)["tokens"]
    assert whole["prompt_token_ids"] == first["prompt_token_ids"] == prompt
    streamed = [token for chunk in rest for token in chunk["choices"][0]["token_ids"]]
    assert streamed == whole["choices"][0]["token_ids"] == [MARK_ID] * 24
    listed = post(f"{CHAT}/batch", body | {"messages": [ask("Well?"), ask("Hi")]})
    assert listed["choices"][1]["prompt_token_ids"] == prompt


def test_every_chunk_has_usage_on_request(post):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = post(TEXT, RAW | {"stream": True, "stream_options": options})
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts[0], counts[-2:], sorted(counts)) == (0, [24, 24], counts)


def test_no_repeat_ngram_size_agrees_with_transformers(post, reference):
    letters = range(66, 70)
    bias = {"logit_bias": dict.fromkeys(letters, 8)}
    same_bias = {"sequence_bias": [[[token], 8.0] for token in letters]}
    expected = generated(reference, no_repeat_ngram_size=2, **same_bias)
    assert expected != generated(reference, **same_bias)
    assert token_ids(post, no_repeat_ngram_size=2, **bias) == expected
    as_mineru = {"vllm_xargs": {"no_repeat_ngram_size": 2, "debug": False}}
    assert token_ids(post, **as_mineru, **bias) == expected


def test_allowed_token_ids_and_bad_words_agree_with_transformers(post, reference):
    tokenizer = reference.processor.tokenizer
    allowed = tokenizer.convert_tokens_to_ids(list("JKLQXZ"))
    only = {"prefix_allowed_tokens_fn": lambda *_: allowed}
    free = generated(reference, **only)
    assert token_ids(post, allowed_token_ids=allowed) == free

    words = [tokenizer.decode(free[2:4]), tokenizer.decode(free[-3:])]
    expected = generated(reference, bad_words_ids=[free[2:4], free[-3:]], **only)
    assert token_ids(post, allowed_token_ids=allowed, bad_words=words) == expected != free


def test_a_prediction_is_counted_and_never_changes_the_answer(client):
    def answer(**fields):
        fields["logit_bias"] = dict.fromkeys(range(32, 58), 100)  # capitals, which are a token each
        request = {"model": "tiny", "messages": ask("Hi"), "seed": 1, "max_tokens": 48}
        reply = client.chat.completions.create(**request, **fields)
        return reply.choices[0].message.content, reply.usage

    def predicting(content):
        found, usage = answer(prediction={"type": "content", "content": content})
        assert (found, usage.prompt_tokens) == (text, plain.prompt_tokens)
        details = usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    text, plain = answer()
    assert plain.completion_tokens_details.accepted_prediction_tokens == 0
    accepted, rejected = predicting(text)
    assert (accepted > 0, rejected) == (True, 0)
    parts = [{"type": "text", "text": part} for part in (text[:24], "?" * 24)]
    assert min(predicting(parts)) > 0


@pytest.mark.parametrize(
    "fields",
    [
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
    ],
)
def test_the_final_message_is_left_as_transformers_leaves_it(post, reference, fields):
    messages = [*ask("What?"), {"role": "assistant", "content": "It is a <"}]
    text = reference.processor.apply_chat_template(messages, tokenize=False, **fields)
    expected = reference.processor.tokenizer(text).input_ids
    body = {"messages": messages} | fields
    assert post("/tokenize", body)["tokens"] == expected
    answer = post(CHAT, GREEDY | body)["choices"][0]["message"]["content"]
    assert answer == post(TEXT, GREEDY | {"prompt": expected})["choices"][0]["text"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "Set only one"),
        ({"reasoning_effort": "enormous"}, "reasoning_effort"),
        ({"logprob_token_ids": [1], "logprobs": True}, "logprob_token_ids"),
        ({"do_preprocess": False}, "do_preprocess"),
        ({"vllm_xargs": {"ngram_size": 30}}, "vllm_xargs.ngram_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(web, fields, param):
    response = web.post(CHAT, json={"messages": ask("Hi"), "max_tokens": 1} | fields)
    assert response.status_code == 400
    assert param in response.json()["error"]["message"]
