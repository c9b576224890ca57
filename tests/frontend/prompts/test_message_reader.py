import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vergence.frontend.chat_messages import MediaPart
from vergence.frontend.errors import RequestError
from vergence.frontend.prompts.message_reader import MessageReader

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
KEYS = ["role", "content", "type", "text", "image_url", "url", "detail", "tool_calls", "name"]
WORDS = ["user", "tool", "text", "image_url", "low", "", "\ud83d"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)
loose_parts = st.dictionaries(st.sampled_from(KEYS), json_values, max_size=3)
loose_messages = st.fixed_dictionaries(
    {"role": st.just("user") | json_values},
    optional={
        "content": st.lists(loose_parts, max_size=2) | json_values,
        "tool_calls": json_values,
    },
)


def read(**message):
    return MessageReader().read([{"role": "user"} | message])[0]


@seeded
@given(st.lists(loose_messages, max_size=2) | json_values)
def test_any_json_is_read_or_refused_by_name(messages):
    try:
        result = MessageReader().read(messages)
    except RequestError as refusal:
        assert refusal.param.startswith("messages")
        assert refusal.param.encode() in refusal.message.encode()
    else:
        assert len(result) == len(messages)
        assert all(isinstance(text.encode(), bytes) for m in result for text in m.texts())


@seeded
@given(st.lists(st.tuples(st.booleans(), st.text(min_size=1), st.integers(0, 2))))
def test_every_spelling_of_a_part_is_kept_in_order(parts):
    def spell(is_image, value, way):
        if not is_image:
            return [{"type": "text", "text": value}, {"text": value}, value][way]
        image = [{"url": value}, {"url": value, "detail": None}, value][way]
        return {"type": "image_url", "image_url": image}

    message = read(content=[spell(*part) for part in parts])
    found = [(True, p.source) if isinstance(p, MediaPart) else (False, p) for p in message.parts]
    assert found == [part[:2] for part in parts]


@pytest.mark.parametrize("content", [None, "", []])
async def test_empty_content_is_accepted(smolvlm, content):
    messages = [{"role": "developer", "content": content, "name": None, "tool_calls": None}]
    assert await smolvlm.text(messages) == "<|im_start|>System: <end_of_utterance>\nAssistant:"


def test_an_unknown_field_is_logged_once(caplog):
    caplog.set_level(logging.INFO, "vergence")
    assert read(content="Hi", mood="glad") == read(content="Hi", mood="sad") == read(content="Hi")
    assert caplog.text.count("mood") == 1


@pytest.mark.parametrize(
    ("message", "code", "param"),
    [
        ({"role": "robot"}, "invalid_value", "role"),
        ({"content": 5}, "invalid_value", "content"),
        ({"content": ["a", {"type": "text", "text": "\ud83d"}]}, "invalid_value", "content[1]"),
        ({"content": [{"type": "image_url", "image_url": {}}]}, "invalid_value", "content[0]"),
        ({"content": [{"image_url": {"url": "", "detail": "max"}}]}, "invalid_value", "content[0]"),
        ({"content": [{"type": "input_audio"}]}, "unsupported_parameter", "content[0]"),
        ({"function_call": {}}, "unsupported_parameter", "function_call"),
        ({"images": ["AAAA"]}, "unsupported_parameter", "images"),
        ({"tools": [{}]}, "unsupported_parameter", "tools"),
        ({"tool_calls": "f()"}, "invalid_value", "tool_calls"),
        ({"content": ["a"] * 10**6}, "request_too_large", "content"),
    ],
)
def test_a_refusal_names_its_part(message, code, param):
    with pytest.raises(RequestError) as refusal:
        read(**message)
    assert (refusal.value.code, refusal.value.param) == (code, f"messages[0].{param}")


def test_reasoning_is_read_under_both_names():
    assert read(reasoning="Hm").fields == read(reasoning_content="Hm").fields != {}
