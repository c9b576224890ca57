from dataclasses import replace
from itertools import accumulate

import psutil
import pytest
import torch

from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8, FLOAT32
from vergence.kernels.ops import PagedBatch
from vergence.kernels.reference import ReferenceOps

REFERENCE = ReferenceOps()
EMULATE = True
DIMS = [8, 12, 16, 64, 72, 80, 112, 128, 256]
BLOCKS = 40


@pytest.fixture(scope="module", params=["float32", "float16", "int8"])
def paged(request, isa):
    """Ops with each type of KV cache."""
    by_kv_dtype = {"float32": CPU_FLOAT32, "float16": CPU_INT8, "int8": CPU_FLOAT32.with_int8_kv()}
    return CpuOps(by_kv_dtype[request.param], 3, isa)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def projections(tokens, heads, kv_heads, dim):
    return torch.randn(tokens, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], 1)


def assert_near(ops, actual, expected):
    tolerance = {torch.float32: 2e-5, torch.float16: 5e-3, torch.int8: 0.06}[ops.kv_dtype]
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dim", [*DIMS, 1, 7])
@pytest.mark.parametrize("kv_heads", [1, 3])
def test_attention_matches_the_reference(ops, dim, kv_heads):
    bounds = ints([0, 1, 34, 34, 301, 308])
    q, k, v = projections(308, 3, kv_heads, dim)
    expected = REFERENCE.attention(2 * q, k, v, bounds.unique())
    assert_near(ops, ops.attention(2 * q, k, v, bounds), expected)


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e4])
def test_equal_keys_and_extreme_values_do_not_overflow(ops, size):
    x = torch.full((300, 1, 64), float(size))
    torch.testing.assert_close(ops.attention(x, x, x, ints([0, 300])), x[:, 0], rtol=1e-4, atol=0)


def test_a_tile_does_not_depend_on_its_batch(ops):
    q, k, v = projections(250, 2, 2, 72)
    together = ops.attention(q, k, v, ints([0, 45, 200, 250]))
    alone = ops.attention(q[45:200], k[45:200], v[45:200], ints([0, 155]))
    assert torch.equal(together[45:200], alone)


def test_some_queries_of_some_heads_get_the_same_bits(ops):
    (q, k, v), bounds = projections(250, 3, 3, 80), ints([0, 250])
    part = ops.attention(q[33:90, 1:2], k[:, 1:2], v[:, 1:2], bounds)
    assert torch.equal(part, ops.attention(q, k, v, bounds)[33:90, 80:160])
    with pytest.raises((ValueError, IndexError)):
        ops.attention(q[:9], k, v, ints([0, 100, 250]))


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_patch_corrupts_its_run_and_no_other(ops, operand, poison):
    qkv = projections(60, 2, 2, 12)
    qkv[operand][25, 1, 11] = poison
    y = ops.attention(*qkv, ints([0, 21, 40, 60]))
    assert [bool(run.isfinite().all()) for run in y.split([21, 19, 20])] == [True, False, True]


@pytest.mark.parametrize("bounds", [[0, 5], [1, 4], [0, 3], [0, 9, 4], [0, -1, 4]])
def test_bad_bounds_are_refused(ops, bounds):
    with pytest.raises(IndexError):
        ops.attention(*projections(4, 1, 1, 8), ints(bounds))


@pytest.mark.parametrize("dim", DIMS)
def test_rope_matches_the_reference(ops, dim):
    x, angles = torch.randn(9, 5, dim), torch.randn(9, dim // 2)
    expected = x.clone()
    REFERENCE.apply_rope(expected[:, 1:4], angles.cos(), angles.sin())
    ops.apply_rope(x[:, 1:4], angles.cos(), angles.sin())
    torch.testing.assert_close(x, expected)


class Sequences:
    """Three sequences on shuffled blocks."""

    def __init__(self, heads, kv_heads, dim):
        self.shape = (kv_heads, dim)
        self.tables = torch.randperm(BLOCKS, dtype=torch.int32).view(4, -1)[:3]
        self.qkv = [projections(160, heads, kv_heads, dim) for _ in range(3)]
        self.angles = torch.randn(160, dim // 2)

    def stale_cache(self, ops):
        """A cache with NaN in every slot."""
        cache, slots = ops.allocate_cache(BLOCKS, 16, *self.shape), BLOCKS * 16
        x = torch.full((slots, *self.shape), torch.nan)
        angles = torch.ones(slots, self.shape[1] // 2)
        ops.rope_and_cache(x, x, x, angles, angles, cache, torch.arange(slots, dtype=torch.int32))
        return cache

    def batch(self, spans):
        tables = self.tables.tolist()
        slots = [tables[s][p // 16] * 16 + p % 16 for s, a, b in spans for p in range(a, b)]
        starts = ints([0, *accumulate(b - a for _, a, b in spans)])
        rows, _, lengths = zip(*spans, strict=True)
        return PagedBatch(starts, ints(lengths), ints(rows), self.tables, ints(slots))

    def step(self, ops, cache, *spans, **overrides):
        """Runs positions [start, stop) of each (sequence, start, stop)."""
        q, k, v = (torch.cat([self.qkv[s][i][a:b] for s, a, b in spans]) for i in range(3))
        angles = torch.cat([self.angles[a:b] for _, a, b in spans])
        batch = replace(self.batch(spans), **overrides)
        ops.rope_and_cache(q, k, v, angles.cos(), angles.sin(), cache, batch.slots)
        return ops.paged_attention(q, cache, batch)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (9, 3), (7, 1)])
def test_mixed_batches_match_the_reference(paged, dim, heads, kv_heads):
    sequences = Sequences(heads, kv_heads, dim)
    cache, reference_cache = sequences.stale_cache(paged), sequences.stale_cache(REFERENCE)
    for spans in [
        [(0, 0, 70), (2, 0, 1)],
        [(2, 1, 2), (1, 0, 16), (0, 70, 159)],
        [(0, 159, 160), (1, 16, 17), (2, 2, 7)],
    ]:
        expected = sequences.step(REFERENCE, reference_cache, *spans)
        assert_near(paged, sequences.step(paged, cache, *spans), expected)


@pytest.mark.parametrize("chunk", [1, 5, 16, 67])
def test_a_token_does_not_depend_on_chunking_or_its_batch(paged, chunk):
    sequences = Sequences(6, 2, 80)
    whole = sequences.step(paged, sequences.stale_cache(paged), (0, 0, 150))
    cache, parts = sequences.stale_cache(paged), []
    for index, start in enumerate(range(0, 150, chunk)):
        spans = (1, index, index + 1), (0, start, min(start + chunk, 150))
        parts.append(sequences.step(paged, cache, *spans)[1:])
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_token_corrupts_its_sequence_and_no_other(paged, operand, poison):
    sequences = Sequences(1, 1, 12)
    sequences.qkv[1][operand][19, 0, 3] = poison
    y = sequences.step(paged, sequences.stale_cache(paged), (0, 0, 20), (1, 0, 20), (2, 0, 20))
    assert [bool(part.isfinite().all()) for part in y.split(20)] == [True, False, True]


def test_the_reference_has_an_int8_cache_too():
    ops, sequences = ReferenceOps(FLOAT32.with_int8_kv()), Sequences(4, 2, 6)
    sequences.qkv[1][1][3, 0, 0] = torch.inf
    actual, expected = (
        sequences.step(each, sequences.stale_cache(each), (0, 0, 40), (1, 0, 4))
        for each in (ops, REFERENCE)
    )
    assert_near(ops, actual[:40], expected[:40])
    assert actual[-1].isnan().any()


def test_a_large_key_channel_does_not_round_the_others_away(isa):
    sequences = Sequences(1, 1, 128)
    sequences.angles.zero_()
    q, k, _ = sequences.qkv[0]
    q[..., 5], k[..., 5] = 0, 100
    exact, plain, rotated = (
        sequences.step(ops, sequences.stale_cache(ops), (0, 0, 160))
        for ops in (
            REFERENCE,
            ReferenceOps(FLOAT32.with_int8_kv()),
            CpuOps(CPU_FLOAT32.with_int8_kv(), 1, isa),
        )
    )
    assert (rotated - exact).std() < (plain - exact).std() / 3


@pytest.mark.parametrize("operand", [1, 2])
def test_a_value_too_large_for_float16_gives_nan(isa, operand):
    ops, sequences = CpuOps(CPU_INT8, 1, isa), Sequences(1, 1, 16)
    sequences.qkv[0][operand][2, 0, 3] = -1e6
    assert sequences.step(ops, sequences.stale_cache(ops), (0, 0, 9))[-1].isnan().any()


@pytest.mark.parametrize(
    "overrides",
    [
        {"slots": ints([0, -1])},
        {"slots": ints([0, BLOCKS * 16])},
        {"query_starts": ints([0, 3])},
        {"context_lengths": ints([1])},
        {"context_lengths": ints([161])},
        {"table_rows": ints([3])},
        {"table_rows": ints([-1])},
        {"block_tables": ints([[BLOCKS]])},
        {"block_tables": ints([[-1]])},
    ],
)
def test_indices_out_of_range_are_refused(ops, overrides):
    sequences = Sequences(2, 1, 8)
    with pytest.raises(IndexError):
        sequences.step(ops, sequences.stale_cache(ops), (0, 0, 2), **overrides)


def test_bad_layouts_are_refused(ops):
    sequences = Sequences(3, 2, 8)
    cache = sequences.stale_cache(ops)
    with pytest.raises(ValueError, match=r"slots must be torch\.int32"):
        sequences.step(ops, cache, (0, 0, 2), slots=torch.arange(2))
    with pytest.raises(ValueError, match="cannot share"):
        sequences.step(ops, cache, (0, 0, 2))
    with pytest.raises(ValueError, match="blocks of 16"):
        ops.allocate_cache(1, 32, 1, 8)
    with pytest.raises(ValueError, match="from 1 to 512"):
        ops.allocate_cache(1, 16, 1, 514)


def test_a_cache_takes_no_memory_until_it_is_written(paged):
    before = psutil.Process().memory_info().rss
    cache = paged.allocate_cache(1 << 14, 16, 4, 64)
    assert psutil.Process().memory_info().rss - before < cache.memory.nbytes / 16
