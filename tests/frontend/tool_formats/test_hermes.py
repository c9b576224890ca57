import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tagged_text import call, chunked, texts
from vergence.frontend.tool_formats.parser import ToolCallParser

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def read_calls(pieces, parallel=True):
    parser = ToolCallParser({"look", "click"}, parallel)
    texts, calls = zip(*map(parser.push, pieces), parser.finish(), strict=True)
    return "".join(texts), [(each.name, each.arguments) for some in calls for each in some]


LOOK = ("look", '{"at": 1.50}')
TAGGED = json.dumps({"text": 'say "\\</tool_call>'})


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (call(), "", [LOOK]),
        (f"Wait.\n{call()}\n{call('click', '{}')}\n", "Wait.", [LOOK, ("click", "{}")]),
        (f"A {call()} B", "A B", [LOOK]),
        (call().removesuffix("</tool_call>"), "", [LOOK]),
        (call(arguments=TAGGED), "", [("look", TAGGED)]),
        (call(arguments=json.dumps('{"a": 1}')), "", [("look", '{"a": 1}')]),
        ('<tool_call>{"name": "look"}</tool_call>', "", [("look", "{}")]),
        (f"<tool_call>oops</tool_call>\n{call()}", "<tool_call>oops</tool_call>", [LOOK]),
    ],
)
def test_calls_are_found(text, content, calls):
    assert read_calls([text]) == read_calls(text) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "1 < 2 <tool \n",
        call("unknown"),
        call(arguments="[1]"),
        call(arguments="{'at': 1}"),
        call(arguments='{"at": "1}'),
        call(arguments='{"at":' * 5000 + "1" + "}" * 4999),
        call().replace("arguments", "parameters"),
        " " + call()[:30],
        '{"name": "look"}',
    ],
    ids=lambda text: text[:60],
)
def test_anything_else_stays_content(text):
    assert read_calls([text]) == read_calls(text) == (text, [])


def test_without_parallel_calls_the_first_ends_the_answer():
    assert read_calls([call() + call() + "more"], parallel=False) == ("", [LOOK])


@seeded
@given(texts, st.sets(st.integers(0, 200)), st.booleans())
def test_chunking_changes_nothing(text, places, parallel):
    pieces = chunked(text, places)
    assert read_calls(pieces, parallel) == read_calls([text], parallel)


@seeded
@given(texts)
def test_only_calls_are_taken_out(text):
    content, calls = read_calls(text)
    assert content.count("look") + len(calls) == text.count("look")
    assert calls or content == text
