"""The runner's padding, overlap and profiling run, which are for GPUs, tested on a CPU."""

import dataclasses
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from vergence.engine.checkpoint import Checkpoint
from vergence.engine.errors import StartupError
from vergence.engine.protocol import (
    Chunk,
    Encode,
    EncoderItem,
    Limits,
    MediaSpan,
    NewRow,
    Plan,
    Sampling,
    Shared,
    Vocabulary,
)
from vergence.engine.specs import read_spec
from vergence.frontend.params.resolver import pack_rules
from vergence.kernels.formats import CPU_INT8
from vergence.kernels.reference import ReferenceOps
from vergence.kernels.select import select_ops
from vergence.workers.hardware.buckets import graph_buckets, mixed_shapes
from vergence.workers.hardware.devices import require_gpus
from vergence.workers.hardware.peak_memory import run_largest_encode, run_largest_prefill
from vergence.workers.hardware.transfer import upload
from vergence.workers.models import load_network
from vergence.workers.ranks import Ranks
from vergence.workers.rows import StepShape
from vergence.workers.runner import Runner
from vergence.workers.sampling import token_rules
from vergence.workers.sampling.grammar import Grammars

LIMITS = Limits(
    max_model_len=64,
    kv_blocks=32,
    step_sequences=8,
    step_tokens=128,
    step_items=2,
    step_patches=128,
)
TILE = EncoderItem(b"tile", np.arange(3072).astype(np.uint8).reshape(1, 32, 32, 3), 64, 16)
RULES = pack_rules({5: 2.0}, allowed=range(200), banned=[[3, 4], [9]])
SAMPLINGS = [
    Sampling(max_tokens=20, logprobs=2),
    Sampling(max_tokens=20, temperature=1.0, top_p=0.9, top_k=50, logprobs=0),
    Sampling(max_tokens=20, temperature=0.7, top_p=0.5, presence_penalty=1, frequency_penalty=1),
    Sampling(max_tokens=20, repetition_penalty=1.3, token_rules=RULES, logprobs=5),
    Sampling(max_tokens=20, min_tokens=9, stop_token_ids=frozenset([1]), no_repeat_ngram_size=2),
]


def runner_factory(folder, ops, sizes, grammars=None, recordable=True):
    checkpoint = Checkpoint.open(folder)
    spec = read_spec(checkpoint)
    network = dataclasses.replace(load_network(checkpoint, spec, ops), recordable=recordable)
    shapes = [size if isinstance(size, StepShape) else StepShape(size, size) for size in sizes]
    return lambda limits=LIMITS: Runner(network, spec, ops, Ranks(), limits, grammars, shapes)


def plans():
    """Five prompts with a tile, then decode steps in which one row after another drops out."""
    spans = [MediaSpan(TILE.digest, 1, 16)]
    rows = [NewRow(row, [row] * 20, 20, spans, each) for row, each in enumerate(SAMPLINGS)]
    chunks = [Chunk(row, 0, 20, [3 * row, 3 * row + 1, 3 * row + 2]) for row in range(5)]
    yield Plan([], Encode([TILE]), rows, chunks)
    for step in range(15):
        yield Plan(chunks=[Chunk(row, 20 + step, 21 + step, []) for row in range(step // 3, 5)])


def test_padded_recordings_with_two_steps_in_flight_equal_eager_steps(tiny_vlm):
    eager = runner_factory(tiny_vlm, select_ops(CPU_INT8, 1), [])()
    expected = [eager.launch(plan).result().samples for plan in plans()]

    padded = runner_factory(tiny_vlm, select_ops(CPU_INT8, 1), [2, 8])()
    assert padded.warm_up(record_all=True)
    results = []
    for older, newer in pairwise(map(padded.launch, plans())):  # noqa: B007
        results.append(older.result().samples)
    assert [*results, newer.result().samples] == expected


def test_a_recording_that_is_wrong_never_serves(tiny_vlm, caplog):
    class Stale(ReferenceOps):
        def record(self, forward):
            result = forward().clone()
            return lambda: result

    eager = runner_factory(tiny_vlm, ReferenceOps(), [])()
    runner = runner_factory(tiny_vlm, Stale(), [8, StepShape(128, 9)])()
    assert runner.warm_up(record_all=True)
    assert caplog.text.count("GRAPH FAILED ITS CHECK") == 2
    for plan in plans():
        actual, expected = (each.launch(plan).result().samples for each in (runner, eager))
        assert [sample.token for (sample,) in actual] == [sample.token for (sample,) in expected]


@pytest.mark.parametrize(("recordable", "recordings"), [(True, 2), (False, 0)])
def test_only_a_recordable_network_is_recorded(tiny_vlm, recordable, recordings):
    recorded = []

    class Counting(ReferenceOps):
        def record(self, forward):
            recorded.append(forward)
            return forward

    runner = runner_factory(tiny_vlm, Counting(), [2, 8], recordable=recordable)()
    assert runner.warm_up(record_all=True)
    assert len(recorded) == recordings


def test_logprobs_are_raw_and_as_many_as_asked_for(tiny_vlm):
    runner = runner_factory(tiny_vlm, ReferenceOps(), [])()
    plain = Sampling(max_tokens=1, logprobs=400)
    samplings = [
        plain,
        replace(plain, logprobs=2, token_rules=pack_rules({4: 100}), temperature=0.5),
    ]
    rows = [NewRow(row, [7], 1, [], each) for row, each in enumerate(samplings)]
    plan = Plan(new_rows=rows, chunks=[Chunk(row, 0, 1, [row]) for row in range(2)])
    (whole,), (biased,) = runner.launch(plan).result().samples
    assert sum(np.exp(value) for _, value in whole.alternatives) == pytest.approx(1)
    assert (biased.token, biased.logprob) == (4, pytest.approx(dict(whole.alternatives)[4]))
    assert dict(biased.alternatives) == pytest.approx(dict(whole.alternatives[:2]))


class ValuelessOps(ReferenceOps):
    """On the meta device, where reading any tensor's value, as a host sync does, is an error."""

    def __init__(self):
        super().__init__(device="meta")

    def attention(self, q, k, v, bounds):
        return q.flatten(1).clone()

    def paged_attention(self, q, cache, batch, mask):
        return q.flatten(1).clone()


def test_launching_a_step_never_waits_for_the_device(tiny_vlm):
    runner = runner_factory(tiny_vlm, ValuelessOps(), [2, 8])()
    drafted = Plan(chunks=[Chunk(4, 35, 36, [], draft=[5, 6, 7])])
    steps = [runner.launch(plan) for plan in [*plans(), drafted]]
    with pytest.raises(NotImplementedError, match="meta"):
        steps[-1].result()


def test_applying_grammar_masks_never_waits_for_the_device(tiny_vlm):
    vocabulary = Vocabulary(Path(tiny_vlm, "tokenizer.json").read_text(), [0])
    grammars = Grammars(vocabulary, read_spec(Checkpoint.open(tiny_vlm)).decoder.vocab_size)
    row = NewRow(0, [7], 1, [], Sampling(max_tokens=9, grammar=Shared("start: /[a-z]+/")))
    runner = runner_factory(tiny_vlm, ValuelessOps(), [], grammars)()
    step = runner.launch(Plan(new_rows=[row], chunks=[Chunk(0, 0, 1, [0], draft=[70, 71])]))
    with pytest.raises(NotImplementedError, match="meta"):
        step.result()


def test_the_profiled_step_is_a_full_one(tiny_vlm):
    rows = []

    class Counting(ReferenceOps):
        def linear(self, x, *arguments):
            rows.append(len(x))
            return super().linear(x, *arguments)

    run_largest_prefill(LIMITS, runner_factory(tiny_vlm, Counting(), [4]))
    assert (max(rows), rows[-1]) == (LIMITS.step_tokens, LIMITS.step_sequences)

    rows.clear()
    checkpoint = Checkpoint.open(tiny_vlm)
    spec = read_spec(checkpoint)
    encoder = load_network(checkpoint, spec, Counting()).vision
    run_largest_encode(encoder, spec.vision, LIMITS, torch.device("cpu"))
    assert max(rows) == LIMITS.step_patches


@pytest.mark.parametrize("most", [1, 3, 64, 250])
def test_graph_buckets_cover_every_batch_with_little_padding(most):
    sizes = graph_buckets(most)
    assert sizes[-1] == most
    assert all(min(s for s in sizes if s >= n) <= 1.25 * n for n in range(1, most + 1))
    assert len(sizes) <= 28


@pytest.mark.parametrize(("weights", "most"), [(6.5e9, 640), (1.3e9, 2048), (70e9, 32)])
def test_mixed_steps_are_recorded_while_the_host_would_be_the_limit(weights, most):
    shapes = mixed_shapes(replace(LIMITS, step_tokens=4096, step_sequences=256), weights)
    assert shapes[-1].tokens == most
    assert all(shape.is_mixed for shape in shapes)
    for tokens in range(1, most + 1):
        padded = min(shape.tokens for shape in shapes if shape.tokens >= tokens)
        assert padded - tokens < max(32, tokens / 8)


def test_an_unusable_gpu_stops_start_up(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match=r"NVIDIA driver.*--device cpu"):
        require_gpus(1)


def test_token_rules_are_uploaded_once_for_all_rows_and_steps(tiny_vlm, monkeypatch):
    uploads = []
    monkeypatch.setattr(token_rules, "upload", lambda *x: uploads.append(x) or upload(*x))
    runner = runner_factory(tiny_vlm, ReferenceOps(), [])()
    sampling = Sampling(max_tokens=9, token_rules=pack_rules({4: 100}))
    rows = [NewRow(row, [7], 1, [], sampling) for row in range(3)]
    runner.launch(Plan(new_rows=rows, chunks=[Chunk(row, 0, 1, [row]) for row in range(3)]))
    step = runner.launch(Plan(chunks=[Chunk(row, 1, 2) for row in range(3)]))
    assert [sample.token for (sample,) in step.result().samples] == [4, 4, 4]
    assert len(uploads) == 2  # the ids and their biases
