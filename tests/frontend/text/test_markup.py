import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vergence.frontend.text.reasoning import Reasoning, ReasoningParser, ToolCallParser

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def call(name="look", arguments='{"at": 1.50}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def read_calls(pieces, parallel=True):
    parser = ToolCallParser({"look", "click"}, parallel)
    texts, calls = zip(*map(parser.push, pieces), parser.finish(), strict=True)
    return "".join(texts), [(each.name, each.arguments) for some in calls for each in some]


def read_reasoning(pieces, state):
    parser = ReasoningParser(state)
    return tuple(map("".join, zip(*map(parser.push, pieces), parser.finish(), strict=True)))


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


@pytest.mark.parametrize(
    ("state", "text", "reasoning", "content"),
    [
        (Reasoning.POSSIBLE, "<think>\nA < b.\n</think>\n\n  Yes.", "A < b.", "  Yes."),
        (Reasoning.POSSIBLE, "\n<think>\n\n</think>\n\nYes.", "", "Yes."),
        (Reasoning.POSSIBLE, " Say <think>x</think>", "", " Say <think>x</think>"),
        (Reasoning.POSSIBLE, " <thi", "", " <thi"),
        (Reasoning.OPEN, "Hm.</think>Yes </think>", "Hm.", "Yes </think>"),
        (Reasoning.OPEN, "Cut off </thi", "Cut off </thi", ""),
        (Reasoning.NEVER, "<think>x</think>y", "", "<think>x</think>y"),
    ],
)
def test_reasoning_is_set_apart(state, text, reasoning, content):
    assert read_reasoning([text], state) == read_reasoning(text, state) == (reasoning, content)


MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "look"}', call()]
texts = st.lists(st.sampled_from([*MARKUP, "</", "<t", *'<"\\ \na']), max_size=12).map("".join)


def cut(text, places):
    edges = [0, *sorted(places), len(text)]
    return [text[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]


@seeded
@given(texts, st.sets(st.integers(0, 200)), st.sampled_from(Reasoning), st.booleans())
def test_cuts_change_nothing(text, places, state, parallel):
    pieces = cut(text, places)
    assert read_calls(pieces, parallel) == read_calls([text], parallel)
    assert read_reasoning(pieces, state) == read_reasoning([text], state)


@seeded
@given(texts)
def test_only_calls_tags_and_whitespace_are_taken_out(text):
    content, calls = read_calls(text)
    assert content.count("look") + len(calls) == text.count("look")
    assert calls or content == text

    def words(text):
        return re.sub(r"\s", "", text)

    reasoning, content = read_reasoning(text, Reasoning.OPEN)
    assert (words(reasoning), words(content)) == tuple(map(words, text.partition("</think>")[::2]))
