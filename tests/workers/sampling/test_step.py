"""Verifying draft tokens gives the same result as sampling one at a time, faults included."""

import pytest
import torch
from llguidance import LLMatcher

from support.tiny import tiny_tokenizer
from vergence.engine.protocol import Chunk, Limits, NewRow, Sampling, Shared, Vocabulary
from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_FLOAT32
from vergence.workers.models.positions import Positions
from vergence.workers.ranks import Ranks
from vergence.workers.rows import RowTable
from vergence.workers.sampling.grammar import Grammars
from vergence.workers.sampling.step import SamplingStep

LIMITS = Limits(max_model_len=32, kv_blocks=2, step_sequences=8, step_tokens=8)
TOKENIZER = tiny_tokenizer([], "<|im_end|>")
X, Y, Z, END = TOKENIZER.convert_tokens_to_ids(["x", "y", "z", "<|im_end|>"])
UNNAMED = len(TOKENIZER) + 5  # the model has a logit for it, but the tokenizer lacks it
GRAMMARS = Grammars(Vocabulary(TOKENIZER.backend_tokenizer.to_str(), [END]), UNNAMED + 1)
NAN = None
OPS = CpuOps(CPU_FLOAT32, 1)


def steps(*drafts_and_favourites, regex=None):
    """Each step's tokens or fault. A step is its draft, and the argmax of each row of logits."""
    table = RowTable(LIMITS, torch.device("cpu"))
    grammar = regex and GRAMMARS.start(Shared(LLMatcher.grammar_from_regex(regex)), [])
    table.assign(NewRow(0, [Z], 1, [], Sampling(max_tokens=20)), Positions(), grammar)
    for draft, favourites in drafts_and_favourites:
        chunk = Chunk(0, table[0].length - 1, table[0].length, draft=draft)
        table.expand_drafts([chunk])
        logits = torch.zeros(len(favourites), UNNAMED + 1)
        for row, token in zip(logits, favourites, strict=True):
            row[token or 0] = torch.nan if token is NAN else 1
        (result,) = SamplingStep(logits, [chunk], table, GRAMMARS, OPS, Ranks()).result().samples
        yield result if isinstance(result, str) else [sample.token for sample in result]


def test_a_fault_after_a_rejected_draft_token_is_ignored():
    assert [*steps(([X, Y], [X, Z, NAN]))] == [[X, Z]]


def test_a_fault_after_accepted_draft_tokens_waits_for_the_next_step():
    """The answer may have ended with the tokens before it."""
    assert [*steps(([X, END], [X, END, NAN]), ([], [NAN]))] == [[X, END], "corrupt"]


@pytest.mark.parametrize("token", [Z, END, UNNAMED])
def test_a_draft_token_that_the_grammar_forbids_is_only_rejected(token):
    taken = steps(([X, token, X], [X, token, X, X]), ([], [Z]), regex="xy")
    assert [*taken] == [[X, Y], [END]]


@pytest.mark.parametrize("regex", ["xy", "xy+"])
def test_a_draft_may_run_past_the_end_of_a_grammar(regex):
    (tokens,) = steps(([X, Y, END, X], [X, Y, END, X, X]), regex=regex)
    assert tokens[:3] == [X, Y, END]


def test_a_batch_gives_each_row_its_own_masks():
    """Rows with and without grammars and drafts, after a prefill chunk that samples nothing."""
    table = RowTable(LIMITS, torch.device("cpu"))
    cases = [("z", [Z, Z], []), ("xy", [Z], [X]), (None, [Z], [Z]), ("y", [Z], []), ("(", [Z], [])]
    for row, (regex, prompt, _) in enumerate(cases):
        grammar = regex and GRAMMARS.start(Shared(LLMatcher.grammar_from_regex(regex)), [])
        new = NewRow(row, prompt, len(prompt), [], Sampling(max_tokens=20))
        table.assign(new, Positions(), grammar)
    chunks = [Chunk(row, 0, 1, draft=draft) for row, (*_, draft) in enumerate(cases)]
    logits = torch.zeros(len(table.expand_drafts(chunks)), UNNAMED + 1)
    logits[:, UNNAMED] = 1
    *results, invalid = SamplingStep(logits, chunks, table, GRAMMARS, OPS, Ranks()).result().samples
    assert [[each.token for each in result] for result in results] == [[], [X, Y], [UNNAMED], [Y]]
    assert invalid == "grammar"


@pytest.mark.parametrize(("threshold_s", "reported"), [(-1, [1, 2]), (60, [])])
def test_rows_with_slow_masks_or_bans_are_reported(monkeypatch, threshold_s, reported):
    monkeypatch.setattr("vergence.workers.sampling.step.SLOW_ROW_S", threshold_s)
    table = RowTable(LIMITS, torch.device("cpu"))
    kinds = [(None, 0), (GRAMMARS.start(Shared('start: "x"'), []), 0), (None, 1)]
    for row, (grammar, ngram_size) in enumerate(kinds):
        sampling = Sampling(max_tokens=1, no_repeat_ngram_size=ngram_size)
        table.assign(NewRow(row, [Z], 1, [], sampling), Positions(), grammar)
    chunks, logits = [Chunk(row, 0, 1) for row in range(3)], torch.zeros(3, UNNAMED + 1)
    result = SamplingStep(logits, chunks, table, GRAMMARS, OPS, Ranks()).result()
    assert list(result.slow_rows) == reported
