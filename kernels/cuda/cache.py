"""The KV cache's layout, and the kernels that rotate heads and write them to it.

A cache has the reference's shape, [2, blocks, block size, heads, width], so that either back end
can take it on. The bytes of a block are arranged differently: [heads, block size, dim], and for
int8 then the float32 scales, [heads, block size]. Every head is thus aligned for the widest loads.
"""

from torch import Tensor

from .chip import ceil_div, power_of_two
from .dialect import tl, triton
from .rounding import quantize_rows, row_peaks

HEADS_PER_PROGRAM = 32


def cache_layout(cache: Tensor, dim: int) -> dict[str, int]:
    _, _, block_size, kv_heads, _ = cache.shape
    sizes = {"BLOCK_SIZE": block_size, "KV_HEADS": kv_heads, "DIM": dim}
    return sizes | {"BLOCK_STRIDE": cache.stride(1)}


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    tokens, heads, dim = x.shape
    _rotate[(ceil_div(tokens * heads, HEADS_PER_PROGRAM),)](
        x,
        cos,
        sin,
        tokens,
        x.stride(0),
        cos.stride(0),
        sin.stride(0),
        HEAD_STRIDE=x.stride(1),
        HEADS=heads,
        HALF=dim // 2,
        ROWS=HEADS_PER_PROGRAM,
        COLUMNS=power_of_two(dim // 2),
    )


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor
) -> None:
    tokens, heads, dim = q.shape
    _rotate_and_store[(ceil_div(tokens * heads, HEADS_PER_PROGRAM), 2)](
        q,
        k,
        v,
        cos,
        sin,
        *cache.unbind(),
        slots,
        tokens,
        q.stride(0),
        k.stride(0),
        v.stride(0),
        cos.stride(0),
        sin.stride(0),
        Q_HEAD_STRIDE=q.stride(1),
        K_HEAD_STRIDE=k.stride(1),
        V_HEAD_STRIDE=v.stride(1),
        HEADS=heads,
        ROWS=HEADS_PER_PROGRAM,
        COLUMNS=power_of_two(dim // 2),
        **cache_layout(cache, dim),
    )


@triton.jit
def locate(
    blocks: tl.tensor,
    head: tl.tensor,
    offsets: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> tl.tuple:
    """Where heads begin within the keys or the values; and for int8, where their scales are."""
    blocks, index = blocks.to(tl.int64), head * BLOCK_SIZE + offsets
    scale_places = blocks * (BLOCK_STRIDE // 4) + (KV_HEADS * BLOCK_SIZE * DIM // 4 + index)
    return blocks * BLOCK_STRIDE + index * DIM, scale_places


@triton.jit
def scales_at(cache: tl.tensor, places: tl.tensor) -> tl.tensor:
    return cache.to(tl.pointer_type(tl.float32)) + places


@triton.jit
def _load_halves(
    heads: tl.tensor, live: tl.tensor, HALF: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    columns = tl.arange(0, COLUMNS)[None, :]
    places, mask = heads[:, None] + columns, live[:, None] & (columns < HALF)
    return tl.load(places, mask, 0), tl.load(places + HALF, mask, 0)


@triton.jit
def _store_halves(
    heads: tl.tensor, low: tl.tensor, high: tl.tensor, live: tl.tensor, HALF: tl.constexpr
) -> None:
    columns = tl.arange(0, low.shape[1])[None, :]
    places, mask = heads[:, None] + columns, live[:, None] & (columns < HALF)
    tl.store(places, low, mask)
    tl.store(places + HALF, high, mask)


@triton.jit
def _load_rotated(
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    live: tl.tensor,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    low, high = _load_halves(heads, live, HALF, COLUMNS)
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = live[:, None] & (columns < HALF)
    cos = tl.load(cosines[:, None] + columns, mask, 0)
    sin = tl.load(sines[:, None] + columns, mask, 0)
    return (low * cos - high * sin).to(low.dtype), (high * cos + low * sin).to(low.dtype)


@triton.jit
def _write(
    cache: tl.tensor,
    places: tl.tensor,
    scale_places: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    live: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    if cache.dtype.element_ty == tl.int8:
        low, high = low.to(tl.float32), high.to(tl.float32)
        peaks = tl.maximum(row_peaks(low), row_peaks(high), propagate_nan=tl.PropagateNan.ALL)
        low, scales = quantize_rows(low, peaks)
        high, _ = quantize_rows(high, peaks)
        tl.store(scales_at(cache, scale_places), scales, live)
    _store_halves(cache + places, low, high, live, HALF)


@triton.jit(do_not_specialize=["count"])
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    cos_stride: tl.tensor,
    sin_stride: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tokens, heads = (rows // HEADS).to(tl.int64), rows % HEADS
    x += tokens * x_stride + heads * HEAD_STRIDE
    cos, sin = cos + tokens * cos_stride, sin + tokens * sin_stride
    low, high = _load_rotated(x, cos, sin, tokens < count, HALF, COLUMNS)
    tl.debug_barrier()  # small tiles are loaded by several threads, and stored by only one of them
    _store_halves(x, low, high, tokens < count, HALF)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["slots"])
def _rotate_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    cos_stride: tl.tensor,
    sin_stride: tl.tensor,
    Q_HEAD_STRIDE: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr,
    V_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> None:
    """The grid's second axis says whether a program takes queries, or keys and values."""
    HALF: tl.constexpr = DIM // 2
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    takes_queries = tl.program_id(1) == 0
    heads_per_token = tl.where(takes_queries, HEADS, KV_HEADS)
    if tl.program_id(0) * ROWS >= count * heads_per_token:
        return
    tokens, heads = (rows // heads_per_token).to(tl.int64), rows % heads_per_token
    cos, sin, live = cos + tokens * cos_stride, sin + tokens * sin_stride, tokens < count
    if takes_queries:
        q_heads = q + tokens * q_stride + heads * Q_HEAD_STRIDE
        low, high = _load_rotated(q_heads, cos, sin, live, HALF, COLUMNS)
        tl.debug_barrier()  # as in _rotate
        _store_halves(q_heads, low, high, live, HALF)
    else:
        slot = tl.load(slots + tokens, live, 0)
        places, scale_places = locate(
            slot // BLOCK_SIZE, heads, slot % BLOCK_SIZE, BLOCK_SIZE, KV_HEADS, DIM, BLOCK_STRIDE
        )
        k_heads = k + tokens * k_stride + heads * K_HEAD_STRIDE
        low, high = _load_rotated(k_heads, cos, sin, live, HALF, COLUMNS)
        _write(keys, places, scale_places, low, high, live, HALF)
        low, high = _load_halves(v + tokens * v_stride + heads * V_HEAD_STRIDE, live, HALF, COLUMNS)
        _write(values, places, scale_places, low, high, live, HALF)
