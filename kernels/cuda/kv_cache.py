"""The KV cache's layout, and the kernels that apply RoPE and write to the cache.

A cache has the reference's shape, [2, blocks, block size, heads, width], so that either back end
can use it. The bytes of a block are arranged differently: [heads, block size, dim], and for
int8 then the float32 scales, [heads, block size]. Every head is thus aligned for the widest loads.
"""

from torch import Tensor

from .rounding import quantize_rows, row_amax
from .tiling import ceil_div, next_power_of_two
from .untyped_triton import tl, triton

HEADS_PER_PROGRAM, VALUES_PER_PROGRAM = 32, 4096  # at most


def cache_layout(cache: Tensor, dim: int) -> dict[str, int]:
    _, _, block_size, kv_heads, _ = cache.shape
    sizes = {"BLOCK_SIZE": block_size, "KV_HEADS": kv_heads, "DIM": dim}
    return sizes | {"BLOCK_STRIDE": cache.stride(1)}


def _rows(dim: int) -> int:
    return min(HEADS_PER_PROGRAM, VALUES_PER_PROGRAM // next_power_of_two(dim))


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    tokens, heads, dim = x.shape
    _rope[(ceil_div(tokens * heads, _rows(dim)),)](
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
        ROWS=_rows(dim),
        COLUMNS=next_power_of_two(dim // 2),
    )


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor
) -> None:
    tokens, heads, dim = q.shape
    _rope_and_cache[(ceil_div(tokens * heads, _rows(dim)), 2)](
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
        ROWS=_rows(dim),
        COLUMNS=next_power_of_two(dim // 2),
        **cache_layout(cache, dim),
    )


@triton.jit
def cache_offsets(
    blocks: tl.tensor,
    head: tl.tensor,
    offsets: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> tl.tuple:
    """The heads' offsets within the keys or the values, and for int8 their scales' offsets."""
    blocks, index = blocks.to(tl.int64), head * BLOCK_SIZE + offsets
    scale_places = blocks * (BLOCK_STRIDE // 4) + (KV_HEADS * BLOCK_SIZE * DIM // 4 + index)
    return blocks * BLOCK_STRIDE + index * DIM, scale_places


@triton.jit
def scales_at(cache: tl.tensor, places: tl.tensor) -> tl.tensor:
    return cache.to(tl.pointer_type(tl.float32)) + places


@triton.jit
def _load_halves(
    heads: tl.tensor, valid: tl.tensor, HALF: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    columns = tl.arange(0, COLUMNS)[None, :]
    places, mask = heads[:, None] + columns, valid[:, None] & (columns < HALF)
    return tl.load(places, mask, 0), tl.load(places + HALF, mask, 0)


@triton.jit
def _store_halves(
    heads: tl.tensor, low: tl.tensor, high: tl.tensor, valid: tl.tensor, HALF: tl.constexpr
) -> None:
    columns = tl.arange(0, low.shape[1])[None, :]
    places, mask = heads[:, None] + columns, valid[:, None] & (columns < HALF)
    tl.store(places, low, mask)
    tl.store(places + HALF, high, mask)


@triton.jit
def _load_with_rope(
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    valid: tl.tensor,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    low, high = _load_halves(heads, valid, HALF, COLUMNS)
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = valid[:, None] & (columns < HALF)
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
    valid: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    if cache.dtype.element_ty == tl.int8:
        low, high = low.to(tl.float32), high.to(tl.float32)
        amax = tl.maximum(row_amax(low), row_amax(high), propagate_nan=tl.PropagateNan.ALL)
        low, scales = quantize_rows(low, amax)
        high, _ = quantize_rows(high, amax)
        tl.store(scales_at(cache, scale_places), scales, valid)
    _store_halves(cache + places, low, high, valid, HALF)


@triton.jit(do_not_specialize=["count"])
def _rope(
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
    low, high = _load_with_rope(x, cos, sin, tokens < count, HALF, COLUMNS)
    tl.debug_barrier()  # small tiles are loaded by several threads, and stored by only one of them
    _store_halves(x, low, high, tokens < count, HALF)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["slots"])
def _rope_and_cache(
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
    cos, sin, valid = cos + tokens * cos_stride, sin + tokens * sin_stride, tokens < count
    if takes_queries:
        q_heads = q + tokens * q_stride + heads * Q_HEAD_STRIDE
        low, high = _load_with_rope(q_heads, cos, sin, valid, HALF, COLUMNS)
        tl.debug_barrier()  # as in _rope
        _store_halves(q_heads, low, high, valid, HALF)
    else:
        slot = tl.load(slots + tokens, valid, 0)
        places, scale_places = cache_offsets(
            slot // BLOCK_SIZE, heads, slot % BLOCK_SIZE, BLOCK_SIZE, KV_HEADS, DIM, BLOCK_STRIDE
        )
        k_heads = k + tokens * k_stride + heads * K_HEAD_STRIDE
        low, high = _load_with_rope(k_heads, cos, sin, valid, HALF, COLUMNS)
        _write(keys, places, scale_places, low, high, valid, HALF)
        low, high = _load_halves(
            v + tokens * v_stride + heads * V_HEAD_STRIDE, valid, HALF, COLUMNS
        )
        _write(values, places, scale_places, low, high, valid, HALF)
