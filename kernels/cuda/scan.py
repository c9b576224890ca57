"""The inner loop of paged attention: a tile of queries against a range of cached keys."""

from .activation import sigmoid
from .flash import advance_softmax, load_heads
from .kv_cache import cache_offsets, scales_at
from .rounding import widen
from .untyped_triton import tl, triton


@triton.jit
def scan_keys(
    q: tl.tensor,
    state: tl.tuple,
    cache: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    first_visible: tl.tensor,
    last_visible: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Folds the keys at positions [first, stop) into the online softmax and its weighted sums.

    Each row attends from its `first_visible` to its `last_visible`. Without the second, these are
    whole tiles of keys that need no mask. CAP is the soft cap, in the units of unscaled scores.
    """
    sums, row_max, row_sum = state
    keys, values, table, head = cache
    BLOCK_SIZE: tl.constexpr = LAYOUT[0]
    DIM: tl.constexpr = LAYOUT[2]
    columns = tl.arange(0, COLUMNS)
    start = first if first_visible is None else first // BLOCK_SIZE * BLOCK_SIZE
    for at in tl.range(start, stop, COLUMNS):
        positions = at + columns
        # Stale slots are never loaded: a weight of zero would not cancel a NaN.
        valid = columns < COLUMNS if last_visible is None else positions < stop
        if first_visible is not None:
            valid &= positions >= first
        blocks = tl.load(table + positions // BLOCK_SIZE, valid, 0)
        places, scale_places = cache_offsets(
            blocks, head, columns % BLOCK_SIZE, BLOCK_SIZE, LAYOUT[1], DIM, LAYOUT[3]
        )
        k = widen(load_heads(keys + places, valid, 0, q.shape[1], DIM), q.dtype)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if keys.dtype.element_ty == tl.int8:
            scores *= tl.load(scales_at(keys, scale_places), valid, 0)[None, :]
        if CAP > 0:
            scores = 2 * CAP * sigmoid(scores * (2 / CAP)) - CAP
        if first_visible is not None:
            scores = tl.where(positions[None, :] >= first_visible, scores, float("-inf"))
        if last_visible is not None:
            scores = tl.where(positions[None, :] <= last_visible, scores, float("-inf"))
        weights, rescale, row_max, row_sum = advance_softmax(scores, row_max, row_sum, SCALE)
        v = widen(load_heads(values + places, valid, 0, q.shape[1], DIM), q.dtype)
        if keys.dtype.element_ty == tl.int8:
            scales = tl.load(scales_at(values, scale_places), valid, 0)
            if q.dtype == tl.float16:  # beside an attention sink, scaled weights would underflow
                v *= scales.to(tl.float16)[:, None]
            else:
                weights *= scales[None, :]
        sums = tl.dot(weights.to(q.dtype), v, sums * rescale, input_precision="ieee")
    return sums, row_max, row_sum
