"""A kernel that is wrong, or does not compile, never serves."""

import pytest
import torch
import triton
import triton.language as tl

from vergence.kernels.checks.checked import with_fallback
from vergence.kernels.checks.random_inputs import RandomInputs, Scheme
from vergence.kernels.checks.trials import (
    AttentionTrial,
    CacheTrial,
    LinearTrial,
    NormTrial,
    RotaryTrial,
)
from vergence.kernels.cuda import kv_cache, norm, paged, unpacking

CACHE = CacheTrial(1, 1, 16, steps=((5, 1), (1, 1)))
QUANTIZED = LinearTrial(8, 32, Scheme(4, 32, zeros=True))
TRIALS = [
    NormTrial("rms", (8,)),
    RotaryTrial(1, 8),
    AttentionTrial(1, 1, 16, batches=((5, 3),)),
    CACHE,
    QUANTIZED,
]


@triton.jit
def forgets_the_zero(words, zero, SHIFT: tl.constexpr, BITS: tl.constexpr):
    return ((words >> SHIFT) & 15).to(zero.dtype)


@triton.jit
def reads_stale_slots(q, state, cache, first, stop, last_visible, SCALE, LAYOUT, COLUMNS):
    whole_blocks = tl.cdiv(stop, 16) * 16
    return SCAN_KEYS(q, state, cache, first, whole_blocks, last_visible, SCALE, LAYOUT, COLUMNS)


SCAN_KEYS = paged.scan_keys


class DoesNotCompile:
    def __init__(self, error):
        self._error = error

    def __getitem__(self, grid):
        raise self._error


class FakeGraphs:
    def warm_up(self, forward):
        return forward()

    def capture(self, forward, like):
        return "a graph"


@pytest.fixture
def checked(backends):
    """The checked kernels, their reference, and a list that grows as they report progress."""

    def make(**options):
        kernels, reference = backends(**options)
        progress = []
        return (
            with_fallback(kernels, lambda: progress.append(None), FakeGraphs()),
            reference,
            progress,
        )

    return make


def decode_step(ops, runs):
    random = RandomInputs(ops)
    batch = random.batch(random.block_tables(1, 1), [range(1)])
    q, blocks = random.normal(1, 1, 16), ops.allocate_cache(1, 16, 1, 16).zero_()
    return lambda: runs.append(ops.paged_attention(q, blocks, batch))


def test_correct_kernels_are_checked_once_and_then_serve(checked, caplog):
    ops, reference, progress = checked()
    for trial in TRIALS * 2:
        assert trial.error(ops, reference) <= trial.tolerance(ops)
    assert len(progress) == len(TRIALS)
    assert not caplog.records
    assert ops.record(decode_step(ops, runs := [])) == "a graph"
    assert len(runs) == 1


def test_a_wrong_kernel_falls_back_and_the_others_stay(checked, monkeypatch, caplog):
    monkeypatch.setattr(unpacking, "subtract_zero_point", forgets_the_zero)
    ops, reference, _ = checked()
    assert QUANTIZED.error(ops, reference) == 0
    assert CACHE.error(ops, reference) <= CACHE.tolerance(ops)
    (warning,) = caplog.messages
    assert "FAILED ITS CHECK" in warning
    assert "Scheme(bits=4" in warning
    assert ops.record(decode_step(ops, [])) == "a graph"


@pytest.mark.parametrize("int8_kv", [False, True])
@pytest.mark.parametrize(
    ("module", "name", "broken"),
    [
        (paged, "scan_keys", reads_stale_slots),
        (kv_cache, "_rope_and_cache", DoesNotCompile(RuntimeError("ptxas failed"))),
    ],
    ids=["reader", "writer"],
)
def test_the_cache_s_read_and_write_fall_back_together_and_are_not_captured(
    checked, monkeypatch, caplog, module, name, broken, int8_kv
):
    monkeypatch.setattr(module, name, broken)
    ops, reference, _ = checked(int8_kv=int8_kv)
    forward = decode_step(ops, runs := [])
    assert ops.record(forward) is forward
    assert len(runs) == 1  # as on a rank that did capture it
    assert CACHE.error(ops, reference) == 0
    assert len(caplog.messages) == 1


def test_the_warning_says_why_a_kernel_did_not_compile(checked, monkeypatch, caplog):
    too_large = triton.OutOfResources(99999, 65536, "shared memory")
    monkeypatch.setattr(norm, "_prepare", DoesNotCompile(too_large))
    ops, reference, _ = checked()
    assert TRIALS[0].error(ops, reference) == 0
    assert "shared memory" in caplog.text


def test_out_of_memory_is_not_blamed_on_a_kernel(checked, monkeypatch):
    monkeypatch.setattr(norm, "_prepare", DoesNotCompile(torch.OutOfMemoryError()))
    ops, reference, _ = checked()
    with pytest.raises(torch.OutOfMemoryError):
        TRIALS[0].error(ops, reference)
