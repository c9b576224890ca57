import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tiny import SMOLLM
from vergence.engine.checkpoint import Checkpoint
from vergence.frontend.text.detokenizer import Detokenizer
from vergence.frontend.text.tokenizer import Tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
words = st.sampled_from(["a", "b", "ab", " ", "\n", " the", "猫", "咪", "🦜", "é"])
texts = st.lists(words, max_size=20).map("".join)
SPECIAL = "<|im_start|>"
with_special = st.sampled_from(["b", "猫", " ", SPECIAL])
stop_strings = st.lists(st.lists(words, min_size=1, max_size=3).map("".join), max_size=4)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint.open(SMOLLM))


@pytest.fixture(scope="module")
def reference():
    return tokenizers.Tokenizer.from_file(str(Checkpoint.open(SMOLLM).path("tokenizer.json")))


def stream(detokenizer, tokens):
    return "".join(map(detokenizer.push, tokens)) + detokenizer.finish()


def up_to_first_stop(text, stops):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, matches))], True
    return text, False


@seeded
@given(st.lists(texts, max_size=3), stop_strings)
def test_the_stream_is_the_text_up_to_its_first_stop(tokenizer, reference, pieces, stops):
    tokens = reference.encode("<|im_start|>".join(pieces)).ids
    detokenizer = Detokenizer(tokenizer, stops)
    shown = stream(detokenizer, tokens)
    assert (shown, detokenizer.stopped) == up_to_first_stop("".join(pieces), stops)


@settings(seeded, max_examples=150)
@given(
    st.lists(with_special, max_size=12).map("".join),
    st.lists(st.lists(with_special, min_size=1, max_size=3).map("".join), max_size=2),
    st.booleans(),
)
def test_a_stop_string_may_name_a_special_token(tokenizer, reference, text, stops, keep_special):
    stops = [*stops, f"b{SPECIAL}"]
    detokenizer = Detokenizer(tokenizer, stops, hidden=frozenset() if keep_special else None)
    shown = stream(detokenizer, reference.encode(text).ids)
    expected, stopped = up_to_first_stop(text, stops)
    assert detokenizer.stopped == stopped
    assert shown == (expected if keep_special else expected.replace(SPECIAL, ""))


@pytest.mark.parametrize("keep_special", [False, True])
def test_the_end_token_completes_a_stop_string(tokenizer, keep_special):
    detokenizer = Detokenizer(
        tokenizer, [f" two{SPECIAL}"], hidden=frozenset() if keep_special else None
    )
    shown = "".join(map(detokenizer.push, tokenizer.encode("one two")))
    detokenizer.end_at(tokenizer.token_id(SPECIAL))
    assert shown + detokenizer.finish() == "one"


@seeded
@given(st.lists(st.integers(0, 300) | st.integers(0, 50_000), max_size=20))
def test_any_tokens_decode_as_the_library_does(tokenizer, reference, tokens):
    tokens += reference.encode(".").ids
    assert stream(Detokenizer(tokenizer), tokens) == reference.decode(tokens)


def test_only_a_possible_stop_is_held_back(tokenizer):
    detokenizer = Detokenizer(tokenizer, [" two three"])
    pushed = list(map(detokenizer.push, tokenizer.encode("one two four two")))
    assert (pushed, detokenizer.finish()) == (["one", "", " two four", ""], " two")


@pytest.mark.parametrize(("min_tokens", "shown"), [(1, "one"), (2, "one two one")])
def test_stops_wait_for_min_tokens(tokenizer, min_tokens, shown):
    detokenizer = Detokenizer(tokenizer, [" two"], min_tokens)
    assert stream(detokenizer, tokenizer.encode("one two one two one")) == shown


def test_a_partial_last_character_is_dropped_and_the_prompts_is_completed(tokenizer):
    tokens = tokenizer.encode("a🦜")
    assert stream(Detokenizer(tokenizer), tokens[:-1]) == "a"
    assert stream(Detokenizer(tokenizer, prompt=tokens[:-1]), tokens[-1:]) == "🦜"


def test_a_completion_keeps_its_leading_space(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "strips_leading_space", True)
    first, *rest = tokenizer.encode("one two three")
    assert stream(Detokenizer(tokenizer), rest) == "two three"
    assert stream(Detokenizer(tokenizer, prompt=[first]), rest) == " two three"
