import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tagged_text import chunked, texts
from vergence.frontend.text.reasoning import Reasoning, ReasoningParser

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def read_reasoning(pieces, state):
    parser = ReasoningParser(state)
    return tuple(map("".join, zip(*map(parser.push, pieces), parser.finish(), strict=True)))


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
def test_reasoning_is_separated_from_content(state, text, reasoning, content):
    assert read_reasoning([text], state) == read_reasoning(text, state) == (reasoning, content)


@seeded
@given(texts, st.sets(st.integers(0, 200)), st.sampled_from(Reasoning))
def test_chunking_changes_nothing(text, places, state):
    pieces = chunked(text, places)
    assert read_reasoning(pieces, state) == read_reasoning([text], state)


@seeded
@given(texts)
def test_only_tags_and_whitespace_are_taken_out(text):
    def words(text):
        return re.sub(r"\s", "", text)

    reasoning, content = read_reasoning(text, Reasoning.OPEN)
    assert (words(reasoning), words(content)) == tuple(map(words, text.partition("</think>")[::2]))
