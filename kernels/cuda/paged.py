"""Causal attention over the KV cache.

A tile's rows are the query heads that share a KV head, token after token, so each key is read once
for all of them. Sequences with one new token go to `_decode`, which splits their keys between
programs (flash decoding), and the rest to `_prefill`. Both launch over the whole batch, and skip
the other's sequences by reading `query_starts` on the device.
"""

import torch
from torch import Tensor

from ..ops import PagedBatch
from .flash import (
    find_tile,
    load_heads,
    padded_dim,
    score_scale,
    start_softmax,
    store_heads,
    varlen_tiles,
)
from .kv_cache import cache_layout
from .scan import scan_keys
from .tiling import Arch, GpuInfo, Tiles, ceil_div, next_power_of_two
from .untyped_triton import tl, triton

# Keys are found by block table, so prefetching one tile further takes two pipeline stages.
PREFILL_TILES: dict[Arch, Tiles] = {
    "scalar": Tiles(32, 32, warps=8, stages=1),
    "ampere": Tiles(128, 32, warps=8, stages=5),
    "hopper": Tiles(128, 64, warps=8, stages=5),
}
# Converting int8 keys takes more registers than Ampere's usual tile leaves free.
INT8_PREFILL_TILES = PREFILL_TILES | {"ampere": Tiles(64, 32, warps=8, stages=3)}
DECODE_TILES: dict[Arch, Tiles] = {  # their rows grow to hold a group of heads
    "scalar": Tiles(1, 32, warps=4, stages=1),
    "ampere": Tiles(16, 64, warps=4, stages=3),
    "hopper": Tiles(16, 64, warps=4, stages=3),
}
DECODE_PROGRAMS_PER_SM = 4
MIN_SPLITS = 4  # so that a long sequence does not become the straggler
MAX_SPLITS = tl.constexpr(64)
MIN_KEYS_PER_SPLIT = tl.constexpr(128)  # a multiple of every tile's columns
SPLITS_PER_MERGE_STEP = tl.constexpr(8)

# These arguments vary between batches, and specializing on them is not worth a recompilation.
_VARYING = ["starts", "lengths", "table_rows", "table_stride", "sequences", "splits"]


def paged_attention(
    q: Tensor, cache: Tensor, batch: PagedBatch, gpu: GpuInfo, prefill: bool = True
) -> Tensor:
    """Without `prefill`, the rows of sequences that have several tokens are left unwritten."""
    (tokens, heads, dim), sequences = q.shape, len(batch.context_lengths)
    kv_heads, arch = cache.shape[3], gpu.arch(q.dtype)
    group, out = heads // kv_heads, q.new_empty(tokens, heads * dim)
    starts, lengths, tables = batch.query_starts, batch.context_lengths, batch.block_tables
    inputs = (q, *cache.unbind(), starts, lengths, batch.table_rows, tables)
    inputs += (q.stride(0), tables.stride(0))
    shape = {"HEAD_STRIDE": q.stride(1), "GROUP": group, "SCALE": score_scale(dim)}
    shape |= cache_layout(cache, dim) | {"WIDTH": padded_dim(dim)}
    if prefill and tokens > sequences:
        tiles = (INT8_PREFILL_TILES if cache.dtype == torch.int8 else PREFILL_TILES)[arch]
        grid = kv_heads, varlen_tiles(tokens * group, sequences, tiles.rows)
        _prefill[grid](*inputs, out, sequences, **shape, **tiles.options)

    wanted = ceil_div(gpu.sm_count * DECODE_PROGRAMS_PER_SM, sequences * kv_heads)
    splits = min(max(wanted, MIN_SPLITS), MAX_SPLITS.value)
    parts = q.new_empty(sequences, heads, splits, dim, dtype=torch.float32)
    lse = q.new_empty(sequences, heads, splits, dtype=torch.float32)
    tiles = DECODE_TILES[arch]
    tiles = tiles._replace(rows=max(tiles.rows, next_power_of_two(group)))
    _decode[kv_heads, sequences, splits](*inputs, parts, lse, **shape, **tiles.options)
    _merge[heads, sequences](
        parts, lse, out, starts, lengths, splits, dim, padded_dim(dim), num_warps=1
    )
    return out


@triton.jit(do_not_specialize=_VARYING)
def _prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    table_rows: tl.tensor,
    tables: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    out: tl.tensor,
    sequences: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # In reverse, so that the tiles with the most keys start first.
    kv_head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    sequence, first_row = find_tile(starts, sequences, tile, GROUP, ROWS)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    if (count == 1) | (first_row >= count * GROUP):
        return
    length = tl.load(lengths + sequence)
    table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    rows = first_row + tl.arange(0, ROWS)
    valid, heads = rows < count * GROUP, kv_head * GROUP + rows % GROUP
    tokens = (start + rows // GROUP).to(tl.int64)
    q = load_heads(queries + tokens * q_stride + heads * HEAD_STRIDE, valid, 0, WIDTH, DIM)

    past = length - count
    unmasked_stop = (past + first_row // GROUP + 1) // COLUMNS * COLUMNS
    masked_stop = tl.minimum(past + (first_row + ROWS - 1) // GROUP + 1, length)
    row_max, row_sum = start_softmax(ROWS)
    state, cache = (
        (tl.zeros((ROWS, WIDTH), tl.float32), row_max, row_sum),
        (keys, values, table, kv_head),
    )
    LAYOUT: tl.constexpr = (BLOCK_SIZE, KV_HEADS, DIM, BLOCK_STRIDE)
    state = scan_keys(q, state, cache, 0, unmasked_stop, None, SCALE, LAYOUT, COLUMNS)
    last_visible = (past + rows // GROUP)[:, None]
    state = scan_keys(
        q, state, cache, unmasked_stop, masked_stop, last_visible, SCALE, LAYOUT, COLUMNS
    )
    sums, _, row_sum = state
    out += (tokens * (KV_HEADS * GROUP) + heads) * DIM
    store_heads(out, sums / row_sum[:, None], valid, 0, DIM)


@triton.jit
def _keys_per_split(length: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """The grid is fixed when a graph is captured, so the splits follow the length as it grows."""
    return tl.cdiv(length, splits * MIN_KEYS_PER_SPLIT) * MIN_KEYS_PER_SPLIT


@triton.jit(do_not_specialize=_VARYING)
def _decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    table_rows: tl.tensor,
    tables: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    kv_head, sequence, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    share = _keys_per_split(length, tl.num_programs(2))
    first, stop = split * share, tl.minimum((split + 1) * share, length)
    if (tl.load(starts + sequence + 1) - token != 1) | (first >= length):
        return
    valid, heads = tl.arange(0, ROWS) < GROUP, kv_head * GROUP + tl.arange(0, ROWS)
    queries += token.to(tl.int64) * q_stride + heads * HEAD_STRIDE
    q = load_heads(queries, valid, 0, WIDTH, DIM)

    row_max, row_sum = start_softmax(ROWS)
    state, cache = (
        (tl.zeros((ROWS, WIDTH), tl.float32), row_max, row_sum),
        (keys, values, table, kv_head),
    )
    LAYOUT: tl.constexpr = (BLOCK_SIZE, KV_HEADS, DIM, BLOCK_STRIDE)
    sums, row_max, row_sum = scan_keys(
        q, state, cache, first, stop, stop - 1, SCALE, LAYOUT, COLUMNS
    )
    places = (sequence * (KV_HEADS * GROUP) + heads).to(tl.int64) * tl.num_programs(2) + split
    store_heads(parts + places * DIM, sums / row_sum[:, None], valid, 0, DIM)
    tl.store(lse + places, row_max + tl.log2(row_sum), valid)


@triton.jit(do_not_specialize=_VARYING)
def _merge(
    parts: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head, sequence, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    token, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    if tl.load(starts + sequence + 1) - token != 1:
        return
    used = tl.cdiv(length, _keys_per_split(length, splits))
    first = (sequence * heads + head).to(tl.int64) * splits
    all_splits = tl.arange(0, MAX_SPLITS)
    logs = tl.load(lse + first + all_splits, all_splits < used, float("-inf"))
    row_max = tl.max(logs)
    sums = tl.zeros((SPLITS_PER_MERGE_STEP, WIDTH), tl.float32)
    for at in tl.range(0, used, SPLITS_PER_MERGE_STEP):
        these_splits = at + tl.arange(0, SPLITS_PER_MERGE_STEP)
        weights = tl.exp2(
            tl.load(lse + first + these_splits, these_splits < used, float("-inf")) - row_max
        )
        part = load_heads(parts + (first + these_splits) * DIM, these_splits < used, 0, WIDTH, DIM)
        sums += weights[:, None] * part
    dims = tl.arange(0, WIDTH)
    out += (token.to(tl.int64) * heads + head) * DIM
    tl.store(out + dims, tl.sum(sums, 0) / tl.sum(tl.exp2(logs - row_max)), dims < DIM)
