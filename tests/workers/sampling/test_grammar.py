"""A step's masks equal those of an llguidance matcher that is advanced one token at a time."""

import random

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from support.tiny import tiny_tokenizer
from vergence.engine.protocol import Shared, Vocabulary
from vergence.workers.sampling.grammar import Grammars

TOKENIZER = tiny_tokenizer([], "<|im_end|>")
X, Y, Z, END = TOKENIZER.convert_tokens_to_ids(["x", "y", "z", "<|im_end|>"])
VOCABULARY = Vocabulary(TOKENIZER.backend_tokenizer.to_str(), [END])
REFERENCE_TOKENIZER = LLTokenizer(VOCABULARY.tokenizer_json, eos_token=[END])
GRAMMARS = Grammars(VOCABULARY, len(TOKENIZER))


def state_of(grammar, output):
    return GRAMMARS.start(Shared(grammar), output)


def ids_in(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def allowed(state, draft=(), grammars=GRAMMARS):
    """For each mask, the ids that it allows, or None if it failed."""
    masks = zip(*grammars.masks([(state, draft)]), strict=True)
    return [None if failed else ids_in(mask) for mask, failed in masks]


@pytest.mark.parametrize(
    "grammar",
    [
        LLMatcher.grammar_from_regex("(the |cat ){2,5}[xy]*"),
        LLMatcher.grammar_from_json_schema({"type": "array", "items": {"enum": ["photo", 12]}}),
        'start: head "y"\nhead[lazy]: /[xz]*/ "zz"',
    ],
    ids=["regex", "json", "lazy"],
)
@pytest.mark.parametrize("seed", range(5))
def test_with_drafts_and_after_resuming(grammar, seed):
    generator, reference = random.Random(seed), LLMatcher(REFERENCE_TOKENIZER, grammar)
    output, expected = [], []
    while len(output) < 30 and END not in output:
        expected.append(ids_in(reference.compute_bitmask()))
        output.append(generator.choice(expected[-1]))
        assert reference.consume_token(output[-1])

    state = state_of(grammar, [])
    for start in range(0, len(output), 3):
        accepted = output[start : start + 3]
        for each in (state, state_of(grammar, output[:start])):
            assert allowed(each, accepted[:-1]) == expected[start : start + 3]
        state.accept(accepted)


@pytest.mark.parametrize("forbidden", [Z, len(TOKENIZER)])
def test_masks_after_a_forbidden_draft_token_fail(forbidden):
    state = state_of(LLMatcher.grammar_from_regex("xyz"), [])
    assert allowed(state, [X, forbidden, Z]) == [[X], [Y], None, None]


def test_a_grammar_that_cannot_roll_back_rejects_drafts_and_goes_on():
    state = state_of('start: head "z"\nhead[max_tokens=9]: /xy/', [])
    assert allowed(state, [X]) == [[X], None]
    state.accept([X])
    assert allowed(state) == [[Y]]


@pytest.mark.parametrize(("vocab_size", "expected"), [(Y + 1, [Y]), (Y, None)])
def test_a_grammar_fails_if_the_model_lacks_every_token_that_it_allows(vocab_size, expected):
    grammars = Grammars(VOCABULARY, vocab_size)
    assert allowed(grammars.start(Shared('start: "y"'), []), grammars=grammars) == [expected]


def test_a_failed_mask_still_allows_a_token_to_be_sampled():
    (mask,), (failed,) = GRAMMARS.masks([(state_of("not a grammar(", []), ())])
    assert failed
    assert ids_in(mask) == list(range(len(TOKENIZER)))
