from dataclasses import replace

import numpy as np
import pytest
import torch

from vergence.kernels.checks.random_inputs import RandomInputs
from vergence.kernels.checks.trials import AttentionTrial, CacheTrial, RotaryTrial

POISONS = [torch.nan, torch.inf]


def finite_runs(y, lengths):
    return [bool(run.isfinite().all()) for run in y.split(lengths)]


@pytest.mark.parametrize("dim", [6, 16, 24, 64, 72, 80, 112, 128])
def test_vision_head_sizes(assert_agrees, dim):
    assert_agrees(AttentionTrial(2, 1, dim, batches=((1, 131, 64),)))


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [("ampere", torch.float16), ("turing", torch.float16), ("hopper", torch.float32)],
)
def test_whole_images_and_windows(assert_agrees, gpu, dtype):
    assert_agrees(AttentionTrial(2, 2, 80, batches=((70,), (64, 4, 16, 1, 65))), gpu, dtype)


def test_empty_runs_are_skipped(backends):
    kernels, reference = backends()
    random = RandomInputs(kernels)
    q, k, v = random.heads(30, 2, 2, 16)
    actual = kernels.attention(q, k, v, random.bounds([0, 21, 0, 0, 9, 0]))
    expected = reference.attention(q, k, v, random.bounds([21, 9]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("poison", POISONS)
@pytest.mark.parametrize("operand", range(3))
def test_a_non_finite_patch_corrupts_its_run_and_no_other(backends, operand, poison):
    kernels, _ = backends()
    random = RandomInputs(kernels)
    qkv = random.heads(60, 1, 1, 72)
    qkv[operand][21, 0, 71] = poison
    with np.errstate(all="ignore"):
        y = kernels.attention(*qkv, random.bounds([21, 19, 20]))
    assert finite_runs(y, [21, 19, 20]) == [True, False, True]


@pytest.mark.parametrize(("heads", "dim"), [(1, 2), (3, 24), (16, 80), (5, 128)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_rope(assert_agrees, heads, dim, dtype):
    assert_agrees(RotaryTrial(heads, dim), dtype=dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "gpu", "dtype", "int8_kv"),
    [
        (7, 1, 128, "hopper", torch.float16, False),
        (2, 2, 80, "ampere", torch.float16, False),
        (6, 2, 64, "ampere", torch.float16, True),
        (1, 1, 24, "turing", torch.float16, True),
        (2, 1, 6, "hopper", torch.float32, False),
        (2, 2, 16, "hopper", torch.float32, True),
    ],
)
def test_mixed_batches(assert_agrees, heads, kv_heads, dim, gpu, dtype, int8_kv):
    assert_agrees(CacheTrial(heads, kv_heads, dim), gpu, dtype, int8_kv)


def test_a_gqa_group_larger_than_a_decode_tile(assert_agrees):
    assert_agrees(CacheTrial(20, 1, 16, steps=((9, 1), (1, 2), (1, 1))))


def test_contexts_that_end_on_the_edges_of_blocks_tiles_and_splits(assert_agrees):
    assert_agrees(CacheTrial(1, 1, 16, steps=((15, 63, 127), (1, 1, 1), (1, 1, 1))))


@pytest.mark.parametrize("int8_kv", [False, True])
def test_draft_tokens_as_separate_sequences_equal_one_chunk(backends, int8_kv):
    kernels, _ = backends(int8_kv=int8_kv)
    random = RandomInputs(kernels)
    tables, cache = random.block_tables(1, 18), kernels.allocate_cache(2, 16, 1, 16)
    whole, (q, k, v) = random.batch(tables, [range(18)]), random.heads(18, 2, 1, 16)
    kernels.rope_and_cache(q, k, v, *random.angles(18, 16), cache, whole.slots)
    spread = random.batch(tables.expand(4, -1), [range(at, at + 1) for at in range(14, 18)])
    spread = replace(spread, block_tables=tables, table_rows=spread.table_rows * 0)
    expected = kernels.paged_attention(q, cache, whole)[14:]
    actual = kernels.paged_attention(q[14:], cache, spread)
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-3)


@pytest.mark.parametrize("sequences", [1, 9], ids=["many splits", "long splits"])
def test_long_contexts_are_split_and_merged(backends, sequences):
    results = []
    for ops in backends():
        random = RandomInputs(ops)
        lengths = [1300, *range(1, sequences)]
        tables = random.block_tables(sequences, 1300)
        cache = ops.allocate_cache(tables.numel(), 16, 1, 16).fill_(torch.nan)
        slots = random.batch(tables, [range(length) for length in lengths]).slots
        q, k, v = random.heads(len(slots), 2, 1, 16)
        ops.rope_and_cache(q, k, v, *random.angles(len(q), 16), cache, slots)
        batch = random.batch(tables, [range(length - 1, length) for length in lengths])
        results.append(ops.paged_attention(4 * q[:sequences], cache, batch))
    torch.testing.assert_close(*results, rtol=0, atol=3e-3)


@pytest.mark.parametrize("int8_kv", [False, True])
@pytest.mark.parametrize("poison", POISONS)
@pytest.mark.parametrize("operand", range(3))
def test_a_non_finite_token_corrupts_its_sequence_and_no_other(backends, operand, poison, int8_kv):
    kernels, _ = backends(int8_kv=int8_kv)
    random, lengths = RandomInputs(kernels), [5, 9, 1, 1]
    batch = random.batch(random.block_tables(4, 16), [range(length) for length in lengths])
    cache = kernels.allocate_cache(4, 16, 1, 16)
    q, k, v = random.heads(16, 2, 1, 16)
    (q, k, v)[operand][[6, 15], 0, 3] = poison
    with np.errstate(all="ignore"):
        kernels.rope_and_cache(q, k, v, *random.angles(16, 16), cache, batch.slots)
        y = kernels.paged_attention(q, cache, batch)
    assert finite_runs(y, lengths) == [True, False, True, False]


@pytest.mark.parametrize("int8_kv", [False, True])
def test_blocks_beyond_32_bit_offsets(backends, tmp_path, int8_kv):
    kernels, _ = backends(int8_kv=int8_kv)
    random, near = RandomInputs(kernels), kernels.allocate_cache(2, 16, 1, 128)
    blocks = 2**31 // near.stride(1) + 3
    values = 2 * blocks * near.stride(1)
    sparse_file = torch.from_file(str(tmp_path / "cache"), True, values, dtype=near.dtype)
    far = sparse_file.view(2, blocks, *near.shape[2:])
    q, k, v = random.heads(4, 1, 1, 128)
    angles, results = random.angles(4, 128), []
    for cache, first in ((near, 0), (far, blocks - 2)):
        batch = random.batch(first + torch.tensor([[0], [1]]).int(), [range(3), range(1)])
        kernels.rope_and_cache(rotated := q.clone(), k, v, *angles, cache, batch.slots)
        results.append(kernels.paged_attention(rotated, cache, batch))
    assert far[:, -1].any()
    assert torch.equal(*results)


def test_an_int8_cache_in_float16_beside_a_sink_at_32k_tokens(backends):
    results, length = [], 32768
    for ops in (backends(int8_kv=True)[0], backends(dtype=torch.float32, int8_kv=True)[1]):
        random = RandomInputs(backends()[0])
        tables = random.block_tables(1, length)
        q, k, v = random.heads(length, 1, 1, 16)
        v += 1
        random.add_sink(q, k, v, random.indices([0]))
        q[..., -1] *= 1.3
        cache, (q, k, v) = ops.allocate_cache(2048, 16, 1, 16), (x.to(ops.dtype) for x in (q, k, v))
        slots, still = random.batch(tables, [range(length)]).slots, torch.zeros(length, 8)
        ops.rope_and_cache(q, k, v, still + 1, still, cache, slots)
        last = random.batch(tables, [range(length - 2, length)])
        results.append(ops.paged_attention(q[-2:], cache, last).float())
    torch.testing.assert_close(*results, rtol=0.01, atol=0)
