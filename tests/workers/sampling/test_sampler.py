import numpy as np
import pytest
import torch
import transformers
from llguidance.numpy import apply_token_bitmask_inplace

from vergence.engine.protocol import Sampling
from vergence.frontend.params.resolver import pack_rules
from vergence.kernels.cpu import CpuOps, supported_isas
from vergence.kernels.formats import CPU_FLOAT32
from vergence.kernels.reference import ReferenceOps
from vergence.kernels.sampling import Draw
from vergence.workers.sampling import sampler
from vergence.workers.sampling.token_rules import DeviceRules

PROMPT = [3, 3, 9]


@pytest.fixture(scope="module", params=["reference", *supported_isas()])
def sample(request):
    name = request.param
    ops = ReferenceOps() if name == "reference" else CpuOps(CPU_FLOAT32, 2, name)

    def run(logits, rows, bitmask=None):
        draws = [each._replace(logits_row=index) for index, each in enumerate(rows)]
        return ops.sample(logits, draws, bitmask if bitmask is None else torch.from_numpy(bitmask))

    return run


def row(output=(), mask=None, logit_bias=None, allowed=(), banned=(), **fields):
    tokens = torch.tensor([*PROMPT, *output], dtype=torch.int32)
    sampling = Sampling(max_tokens=99, **fields)
    rules = DeviceRules.of(pack_rules(logit_bias or {}, allowed, banned).value, tokens.device)
    settings = sampler.draw_settings(sampling, tokens, len(PROMPT), rules)
    return Draw(settings, 0, len(tokens), sampler.uniform(sampling, len(output)), mask)


def logits_of(size, spread=2.0):
    return spread * torch.randn(1, size, generator=torch.Generator().manual_seed(0))


def tokens_of(sample, logits, rows):
    return sample(logits.repeat(len(rows), 1), rows).tolist()


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7},
        {"temperature": 1.0, "top_k": 5},
        {"temperature": 1.0, "top_k": 400, "top_p": 0.8},
        {"temperature": 2.0, "top_p": 0.95},  # keeps most of the vocabulary
        {"temperature": 1.3, "min_p": 0.1},
        {"temperature": 1.0, "top_k": 10**6, "top_p": 0.5, "min_p": 0.3, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_of_transformers(sample, monkeypatch, fields):
    logits, count = logits_of(600), 4000
    logits[0, 3], logits[0, 9] = 6.0, -1.0
    steps = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    warp = transformers.LogitsProcessorList(steps[k](fields[k]) for k in steps if k in fields)
    expected = warp(torch.tensor([PROMPT]), logits.clone()).softmax(-1)[0]

    # Evenly spaced points in place of random ones make the counts exact to within one.
    monkeypatch.setattr(sampler, "uniform", lambda sampling, _: (sampling.seed + 0.5) / count)
    tokens = tokens_of(sample, logits, [row(seed=seed, **fields) for seed in range(count)])
    counts = torch.tensor(tokens).bincount(minlength=600)
    assert (counts - expected * count).abs().max() <= 1.01
    assert counts[expected == 0].sum() == 0


def test_the_uniform_numbers_are_uniform_and_depend_on_all_three_inputs():
    points = [
        sampler.uniform(Sampling(max_tokens=1, seed=seed, choice=choice), index)
        for seed in range(-10, 10)
        for choice in range(20)
        for index in range(25)
    ]
    assert len(set(points)) == 10_000
    assert np.abs(np.histogram(points, 10, (0, 1))[0] - 1000).max() < 120


def test_a_row_samples_the_same_in_any_batch(sample):
    logits = logits_of(2000)
    settings = [{}, {"top_k": 7}, {"top_p": 0.99}, {"top_p": 0.0}, {"min_p": 0.2}, {"top_k": 900}]
    rows = [row(seed=seed, temperature=1.5, **each) for seed in range(8) for each in settings]
    rows += [row(), row(temperature=1e-9)]
    assert tokens_of(sample, logits, rows) == [
        tokens_of(sample, logits, [each])[0] for each in rows
    ]
    assert tokens_of(sample, logits, rows)[-2:] == [logits.argmax().item()] * 2


def test_presence_and_frequency_penalties_count_only_the_output(sample):
    logits = torch.zeros(1, 10)
    sample(logits, [row([1, 1, 1, 2], presence_penalty=0.5, frequency_penalty=0.25)])
    assert logits[0].tolist() == [0, -1.25, -0.75, 0, 0, 0, 0, 0, 0, 0]


def test_a_grammar_overrides_bias_and_min_tokens(sample):
    fields = {"logit_bias": {4: 100}, "min_tokens": 9, "stop_token_ids": frozenset([7])}
    rows = [
        row(mask=0, **fields),
        row(mask=1, temperature=2.0, **fields),
        row(**fields),
    ]
    only_the_stop_token = np.full((2, 1), 1 << 7, np.int32)
    tokens = sample(logits_of(12).repeat(3, 1), rows, only_the_stop_token)
    assert tokens.tolist() == [7, 7, 4]


@pytest.mark.parametrize("vocab_size", [61, 96, 130])
def test_a_bitmask_is_applied_as_llguidance_applies_it(sample, vocab_size):
    masks = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 3)).astype(np.int32)
    logits = logits_of(4 * vocab_size).view(4, -1)
    expected = logits.clone()
    for index, mask in zip((1, 3), masks, strict=True):
        apply_token_bitmask_inplace(expected[index].numpy(), mask)
    sample(logits, [row(), row(mask=0), row(), row(mask=1)], masks)
    assert torch.equal(logits, expected)


def banned_in(sample, each):
    logits = torch.zeros(1, 12)
    sample(logits, [each])
    return (logits[0] < -1e30).tolist()


def test_bad_words_and_repeated_ngrams_are_banned_as_transformers_bans_them(sample):
    rng, seen = np.random.default_rng(0), 0
    for _ in range(200):
        output = rng.choice([3, 9, 5], rng.integers(12)).tolist()
        size = int(rng.integers(1, 6))
        ids = torch.tensor([[*PROMPT, *output]])
        theirs = transformers.NoRepeatNGramLogitsProcessor(size)(ids, torch.zeros(1, 12))
        assert (
            banned_in(sample, row(output, no_repeat_ngram_size=size)) == theirs[0].isinf().tolist()
        )

        # Only the answer counts, so the reference gets a prompt that no word can begin in.
        words = [rng.choice([3, 9, 5], rng.integers(1, 5)).tolist() for _ in range(3)]
        ids = torch.tensor([[0] * 5 + output])
        banned = transformers.NoBadWordsLogitsProcessor(words)(ids, torch.zeros(1, 12)).isinf()
        assert banned_in(sample, row(output, banned=words)) == banned[0].tolist()
        seen += bool(banned.any() and theirs.isinf().any())
    assert seen > 20


def test_nothing_lifts_a_token_that_is_not_allowed(sample):
    fields = {"logit_bias": {1: 100}, "min_tokens": 9, "stop_token_ids": frozenset([2, 7])}
    rows = [row(allowed=[7], banned=[[7]], temperature=heat, **fields) for heat in (0.0, 2.0)]
    assert tokens_of(sample, logits_of(50), rows) == [7, 7]


@pytest.mark.parametrize("fields", [{"top_k": 2}, {"top_p": 0.4}], ids=str)
def test_a_cut_keeps_ties(sample, fields):
    logits = torch.tensor([[1.0, 2.0, 0.0, 1.0, 1.0]]) / 4
    rows = [row(seed=seed, temperature=1.0, **fields) for seed in range(60)]
    assert set(tokens_of(sample, logits, rows)) == {0, 1, 3, 4}
