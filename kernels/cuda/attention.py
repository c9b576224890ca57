"""Non-causal flash attention for vision, within runs of tokens: images, tiles or windows."""

from torch import Tensor

from .flash import (
    advance_softmax,
    find_tile,
    load_heads,
    padded_dim,
    score_scale,
    start_softmax,
    store_heads,
    varlen_tiles,
)
from .tiling import Arch, Tiles
from .untyped_triton import tl, triton

LONG_RUN_TILES: dict[Arch, Tiles] = {
    "scalar": Tiles(32, 32, warps=8, stages=1),
    "ampere": Tiles(128, 64, warps=8, stages=2),
    "hopper": Tiles(128, 64, warps=8, stages=3),
}
WINDOW_TILES = Tiles(64, 64, warps=4, stages=1)


def attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, arch: Arch) -> Tensor:
    """Not compiled for the count of heads, since a piece of a large image may have only one."""
    (tokens, heads, dim), runs = q.shape, len(bounds) - 1
    windowed = arch != "scalar" and len(k) <= runs * WINDOW_TILES.rows
    tiles = WINDOW_TILES if windowed else LONG_RUN_TILES[arch]
    body, tail = _split_dim(dim)
    out = q.new_empty(tokens, heads * dim)
    _attention[varlen_tiles(tokens, runs, tiles.rows), heads](
        q,
        k,
        v,
        out,
        bounds,
        runs,
        tokens,
        q.stride(0),
        k.stride(0),
        v.stride(0),
        Q_HEAD_STRIDE=q.stride(1),
        K_HEAD_STRIDE=k.stride(1),
        V_HEAD_STRIDE=v.stride(1),
        GROUP=heads // k.shape[1],
        SCALE=score_scale(dim),
        DIM=dim,
        BODY=body,
        TAIL=tail,
        **tiles.options,
    )
    return out


def _split_dim(dim: int) -> tuple[int, int]:
    """Tiles are powers of two, so heads of 72 or 80 are split as 64 + 16, not padded to 128."""
    whole = padded_dim(dim)
    body = whole // 2
    tail = padded_dim(max(dim - body, 1))
    return (body, tail) if tail < body else (whole, 0)


@triton.jit(do_not_specialize=["runs", "query_count"], do_not_specialize_on_alignment=["bounds"])
def _attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    runs: tl.tensor,
    query_count: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    Q_HEAD_STRIDE: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr,
    V_HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    run, first_row = find_tile(bounds, runs, tl.program_id(0), 1, ROWS)
    start = tl.load(bounds + run)
    length = tl.load(bounds + run + 1) - start
    height = tl.minimum(length, query_count - start)  # a lone run may have fewer queries than keys
    if first_row >= height:
        return
    head, start = tl.program_id(1), start.to(tl.int64)
    rows, columns = first_row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    queries += (start + rows) * q_stride + head * Q_HEAD_STRIDE
    keys += start * k_stride + head // GROUP * K_HEAD_STRIDE
    values += start * v_stride + head // GROUP * V_HEAD_STRIDE

    row_max, row_sum = start_softmax(ROWS)
    q, sums = load_heads(queries, rows < height, 0, BODY, DIM), tl.zeros((ROWS, BODY), tl.float32)
    q_tail = load_heads(queries, rows < height, BODY, TAIL, DIM) if TAIL else q
    tail_sums = tl.zeros((ROWS, TAIL), tl.float32) if TAIL else sums
    tl.assume(length > 0)  # or ptxas serializes Hopper's wgmma instructions
    for at in tl.range(0, length, COLUMNS):
        valid = columns < length - at
        k_heads = keys + tl.cast(at, tl.int64) * k_stride + columns * k_stride
        v_heads = values + tl.cast(at, tl.int64) * v_stride + columns * v_stride
        scores = tl.dot(q, load_heads(k_heads, valid, 0, BODY, DIM).T, input_precision="ieee")
        if TAIL:
            k_tail = load_heads(k_heads, valid, BODY, TAIL, DIM)
            scores = tl.dot(q_tail, k_tail.T, scores, input_precision="ieee")
        scores = tl.where(valid[None, :], scores, float("-inf"))
        weights, rescale, row_max, row_sum = advance_softmax(scores, row_max, row_sum, SCALE)
        weights = weights.to(q.dtype)
        v = load_heads(v_heads, valid, 0, BODY, DIM)
        sums = tl.dot(weights, v, sums * rescale, input_precision="ieee")
        if TAIL:
            v_tail = load_heads(v_heads, valid, BODY, TAIL, DIM)
            tail_sums = tl.dot(weights, v_tail, tail_sums * rescale, input_precision="ieee")

    out += ((start + rows) * tl.num_programs(1) + head) * DIM
    store_heads(out, sums / row_sum[:, None], rows < height, 0, DIM)
    if TAIL:
        store_heads(out, tail_sums / row_sum[:, None], rows < height, BODY, DIM)
