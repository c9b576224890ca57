"""The C kernels of experts, LoRA, the delta net and masked attention, in every instruction set."""

from dataclasses import replace

import pytest
import torch

from vergence.kernels.checks.random_inputs import RandomInputs, Scheme
from vergence.kernels.checks.trials import (
    CacheTrial,
    DeltaNetTrial,
    ExpertsTrial,
    GateTrial,
    LoraTrial,
    NormTrial,
)
from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8, FLOAT32
from vergence.kernels.lora import Segment
from vergence.kernels.ops import Mask
from vergence.kernels.reference import ReferenceOps

EMULATE = True
AWQ = Scheme(4, 32, zeros=True)
Q_AND_V = (Segment(0, 300, 0), Segment(330, 361, 1), Segment(361, 370, 0))
MASKS = [Mask(1), Mask(24), Mask(100, True), Mask(0, True), Mask(40, False, 2.0)]


@pytest.mark.parametrize(
    "trial",
    [
        ExpertsTrial(96, 40, 2),
        ExpertsTrial(128, 64, 4, "gelu_tanh", (AWQ, AWQ)),
        DeltaNetTrial(2, 4, 128, 128, 4),
        DeltaNetTrial(1, 3, 24, 64, 2),
        LoraTrial(70, 370, 20, Q_AND_V, batches=(1, 21, 130)),
        LoraTrial(64, 370, 4, Q_AND_V, "gelu", batches=(3, 130)),
        LoraTrial(70, 370, 16, Q_AND_V, "silu", True, batches=(3, 130)),
        GateTrial(70, 1, "sigmoid"),
        GateTrial(70, 70, "silu"),
        GateTrial(70, 70, "gelu_tanh"),
        NormTrial("rms", (3, 70), adds=True),
        CacheTrial(4, 1, 512),
        *(CacheTrial(4, 2, 72, mask=mask) for mask in MASKS),
    ],
    ids=str,
)
def test_the_exact_mode_equals_the_reference(isa, trial):
    assert trial.error(CpuOps(CPU_FLOAT32, threads=3, isa=isa), ReferenceOps()) < 1e-4


def test_the_int8_forms_stay_near_the_reference(isa):
    ops = CpuOps(CPU_INT8.with_int8_kv(), threads=3, isa=isa)
    for trial in (ExpertsTrial(128, 64, 2), CacheTrial(4, 2, 256, mask=Mask(24, True))):
        assert trial.error(ops, ReferenceOps()) < 0.1
    assert LoraTrial(70, 370, 20, Q_AND_V).error(ops, ReferenceOps()) < 2e-3


def attend(ops, chunks, window):
    """Once a block has left the window, it is filled with NaN, as another request might."""
    random = RandomInputs(ops)
    tables, (q, k, v) = random.block_tables(1, 100), random.heads(100, 4, 2, 32)
    cache, (cos, sin), outputs = ops.allocate_cache(7, 16, 2, 32), random.angles(100, 32), []
    for chunk in chunks:
        if gone := max(chunk.start - window + 1, 0):
            nan, slots = (
                torch.full((gone, 2, 32), torch.nan),
                random.batch(tables, [range(gone)]).slots,
            )
            ops.rope_and_cache(nan, nan, nan, cos[:gone], sin[:gone], cache, slots)
        own, batch = slice(chunk.start, chunk.stop), random.batch(tables, [chunk])
        ops.rope_and_cache(q[own], k[own], v[own], cos[own], sin[own], cache, batch.slots)
        outputs.append(ops.paged_attention(q[own], cache, batch, Mask(window)))
    return torch.cat(outputs)


@pytest.mark.parametrize(
    "numerics", [CPU_FLOAT32, CPU_INT8.with_int8_kv()], ids=["float32", "int8"]
)
def test_a_window_reads_nothing_before_it_and_does_not_depend_on_chunks(isa, numerics):
    ops, chunks = CpuOps(numerics, threads=3, isa=isa), [range(41), range(41, 42), range(42, 100)]
    assert torch.equal(attend(ops, chunks, 19), attend(ops, [range(100)], 19))


def test_the_reference_s_masks_equal_the_formula():
    ops = ReferenceOps(FLOAT32)
    random = RandomInputs(ops)
    q, k, v = random.heads(9, 1, 1, 8)
    lookahead = random.indices([0, 0, 3, 2, 1, 0, 0, 0, 0])
    batch = replace(random.batch(random.block_tables(1, 9), [range(9)]), lookahead=lookahead)
    cache = ops.allocate_cache(1, 16, 1, 8)
    ops.rope_and_cache(q, k, v, torch.ones(9, 4), torch.zeros(9, 4), cache, batch.slots)
    actual = ops.paged_attention(q, cache, batch, Mask(3, True, 0.5))
    for token, row in enumerate(actual):
        seen = slice(max(token - 2, 0), token + 1 + lookahead[token])
        scores = 0.5 * torch.tanh(k[seen, 0] @ q[token, 0] / 8**0.5 / 0.5)
        torch.testing.assert_close(row, scores.softmax(0) @ v[seen, 0])
