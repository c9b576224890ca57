"""Causal attention over the KV cache.

A tile's rows are the query heads that share a KV head, token after token, so each key is read once
for all of them. Sequences with one new token go to `_decode`, which splits their keys between
programs (flash decoding), and the rest to `_prefill`. Both launch over the whole batch, and skip
the other's sequences by reading `query_starts` on the device.
"""

import torch
from torch import Tensor

from ..ops import CAUSAL, Mask, PagedBatch
from .flash import (
    MIN_DOT_DEPTH,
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
TUNED_DIM = 128  # the widest head that those tiles suit
DECODE_PROGRAMS_PER_SM = 4
MIN_SPLITS = 4  # so that a long sequence does not become the straggler
MAX_SPLITS = tl.constexpr(64)
MIN_KEYS_PER_SPLIT = tl.constexpr(128)  # a multiple of every tile's columns
SPLITS_PER_MERGE_STEP = tl.constexpr(8)

# These arguments vary between batches, and specializing on them is not worth a recompilation.
_VARYING = ["starts", "lengths", "table_rows", "table_stride", "sequences", "splits"]
LOWEST_SCORE = tl.constexpr(-1e30)


def paged_attention(
    q: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    gpu: GpuInfo,
    prefill: bool = True,
    mask: Mask = CAUSAL,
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
    shape |= {"WINDOW": mask.window, "CAP": mask.soft_cap * dim**0.5}
    if prefill and tokens > sequences:
        tiles = (INT8_PREFILL_TILES if cache.dtype == torch.int8 else PREFILL_TILES)[arch]
        tiles, lookahead = _for_heads(tiles, dim), batch.lookahead if mask.two_way else None
        grid = kv_heads, varlen_tiles(tokens * group, sequences, tiles.rows)
        _prefill[grid](*inputs, out, sequences, lookahead, **shape, **tiles.options)

    wanted = ceil_div(gpu.sm_count * DECODE_PROGRAMS_PER_SM, sequences * kv_heads)
    splits = min(max(wanted, MIN_SPLITS), MAX_SPLITS.value)
    parts = q.new_empty(sequences, heads, splits, dim, dtype=torch.float32)
    lse = q.new_empty(sequences, heads, splits, dtype=torch.float32)
    tiles = _for_heads(DECODE_TILES[arch], dim)
    tiles = tiles._replace(rows=max(tiles.rows, next_power_of_two(group)))
    _decode[kv_heads, sequences, splits](*inputs, parts, lse, **shape, **tiles.options)
    _merge[heads, sequences](
        parts,
        lse,
        out,
        starts,
        lengths,
        splits,
        mask.window,
        dim,
        padded_dim(dim),
        num_warps=max(dim // TUNED_DIM, 1),
    )
    return out


def _for_heads(tiles: Tiles, dim: int) -> Tiles:
    """Wider heads get fewer rows and keys, or they would not fit in registers and shared memory."""
    if (factor := padded_dim(dim) // TUNED_DIM) < 2:
        return tiles
    rows, columns = (min(n, max(n // factor, MIN_DOT_DEPTH)) for n in (tiles.rows, tiles.columns))
    return tiles._replace(rows=rows, columns=columns, warps=8, stages=min(tiles.stages, 3))


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["lookahead"])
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
    lookahead: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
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
    first_query, own = past + first_row // GROUP, past + rows // GROUP
    last_visible, stop = own, tl.minimum(past + (first_row + ROWS - 1) // GROUP + 1, length)
    if lookahead is not None:
        last_visible += tl.load(lookahead + tokens, valid, 0)
        stop = tl.minimum(tl.max(last_visible) + 1, length)
    row_max, row_sum = start_softmax(ROWS)
    sums, cache = tl.zeros((ROWS, WIDTH), tl.float32), (keys, values, table, kv_head)
    LAYOUT: tl.constexpr = (BLOCK_SIZE, KV_HEADS, DIM, BLOCK_STRIDE)
    if WINDOW > 0:
        # A row may see none of the first keys, and minus infinity would then meet itself.
        state = sums, tl.maximum(row_max, LOWEST_SCORE), row_sum
        first = tl.maximum(first_query - WINDOW + 1, 0)
        first_visible = (tl.minimum(own, length - 1) - WINDOW + 1)[:, None]
    else:
        state = sums, row_max, row_sum
        first = (first_query + 1) // COLUMNS * COLUMNS
        first_visible: tl.constexpr = None
        state = scan_keys(q, state, cache, 0, first, None, None, SCALE, CAP, LAYOUT, COLUMNS)
    state = scan_keys(
        q,
        state,
        cache,
        first,
        stop,
        first_visible,
        last_visible[:, None],
        SCALE,
        CAP,
        LAYOUT,
        COLUMNS,
    )
    sums, _, row_sum = state
    out += (tokens * (KV_HEADS * GROUP) + heads) * DIM
    store_heads(out, sums / row_sum[:, None], valid, 0, DIM)


@triton.jit
def _skipped_keys(length: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(length - WINDOW, 0) if WINDOW > 0 else 0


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
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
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
    skipped = _skipped_keys(length, WINDOW)
    share = _keys_per_split(length - skipped, tl.num_programs(2))
    first = skipped + split * share
    stop = tl.minimum(first + share, length)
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
        q,
        state,
        cache,
        first,
        stop,
        first if WINDOW > 0 else None,
        stop - 1,
        SCALE,
        CAP,
        LAYOUT,
        COLUMNS,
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
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head, sequence, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    token, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    if tl.load(starts + sequence + 1) - token != 1:
        return
    length -= _skipped_keys(length, WINDOW)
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
