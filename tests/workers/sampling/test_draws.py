"""Checking a draft ends as drawing its tokens one at a time does, faults included."""

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from support.tiny import tiny_tokenizer
from vergence.engine.protocol import Chunk, Limits, NewRow, Sampling, Vocabulary
from vergence.workers.ranks import Ranks
from vergence.workers.rows import RowTable
from vergence.workers.sampling.draws import Draws
from vergence.workers.sampling.grammar import Grammars

LIMITS = Limits(max_model_len=32, kv_blocks=2, step_sequences=8, step_tokens=8)
TOKENIZER = tiny_tokenizer([], "<|im_end|>")
X, Y, Z, END = TOKENIZER.convert_tokens_to_ids(["x", "y", "z", "<|im_end|>"])
UNNAMED = len(TOKENIZER) + 5  # a token of the model's that its tokenizer lacks
GRAMMARS = Grammars(Vocabulary(TOKENIZER.backend_tokenizer.to_str(), [END]), UNNAMED + 1)
NAN = None


def steps(*drafts_and_favourites, regex=None):
    """The tokens or the fault of each step, whose logits favour a token in each line."""
    table = RowTable(LIMITS, torch.device("cpu"))
    grammar = regex and GRAMMARS.start(LLMatcher.grammar_from_regex(regex), [])
    table.assign(NewRow(0, [Z], 1, [], Sampling(max_tokens=20)), np.arange(21)[None], grammar)
    for draft, favourites in drafts_and_favourites:
        chunk = Chunk(0, table[0].length - 1, table[0].length, draft=draft)
        table.spread_drafts([chunk])
        logits = torch.zeros(len(favourites), UNNAMED + 1)
        for line, token in zip(logits, favourites, strict=True):
            line[token or 0] = torch.nan if token is NAN else 1
        (result,) = Draws(logits, [chunk], table, Ranks()).result().samples
        yield result if isinstance(result, str) else [sample.token for sample in result]


def test_a_fault_past_a_wrong_guess_is_none():
    assert [*steps(([X, Y], [X, Z, NAN]))] == [[X, Z]]


def test_a_fault_past_right_guesses_waits_for_the_next_step():
    """The answer may have ended with the tokens before it."""
    assert [*steps(([X, END], [X, END, NAN]), ([], [NAN]))] == [[X, END], "corrupt"]


@pytest.mark.parametrize("guess", [Z, END, UNNAMED])
def test_a_guess_that_the_grammar_forbids_is_only_wrong(guess):
    taken = steps(([X, guess, X], [X, guess, X, X]), ([], [Z]), regex="xy")
    assert [*taken] == [[X, Y], [END]]


@pytest.mark.parametrize("regex", ["xy", "xy+"])
def test_a_draft_may_run_past_the_end_of_a_grammar(regex):
    (tokens,) = steps(([X, Y, END, X], [X, Y, END, X, X]), regex=regex)
    assert tokens[:3] == [X, Y, END]
