"""What the attention kernels share: tiling of variable-length runs, and the online softmax."""

import math

from .tiling import next_power_of_two
from .untyped_triton import tl, triton

MIN_DOT_DEPTH = 16


def score_scale(dim: int) -> float:
    """Scores are kept in base 2, since the hardware's exponential is exp2."""
    return math.log2(math.e) / math.sqrt(dim)


def padded_dim(dim: int) -> int:
    return max(next_power_of_two(dim), MIN_DOT_DEPTH)


def varlen_tiles(rows: int, runs: int, tile_rows: int) -> int:
    """Enough tiles however the rows divide into runs, so the host need not read the lengths."""
    return rows // tile_rows + runs


@triton.jit
def find_tile(
    starts: tl.tensor, runs: tl.tensor, tile: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """A tile's run, and its first row there, which may be past the end. A token has GROUP rows.

    Run r's tiles begin at its first row // ROWS + r, so every run gets enough of them.
    """
    low, high = tl.zeros_like(runs), runs
    while high - low > 1:
        middle = (low + high) // 2
        begun = tl.load(starts + middle) * GROUP // ROWS + middle <= tile
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle)
    return low, (tile - tl.load(starts + low) * GROUP // ROWS - low) * ROWS


@triton.jit
def start_softmax(ROWS: tl.constexpr) -> tl.tuple:
    """Each row's running maximum score, and its sum of weights relative to that maximum."""
    return tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def advance_softmax(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, SCALE: tl.constexpr
) -> tl.tuple:
    """The new keys' weights, the factor that rescales earlier sums, and the new max and sum."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    return weights, rescale[:, None], new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def load_heads(
    heads: tl.tensor, valid: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """WIDTH values from each of a vector of pointers, with zeros past DIM and in invalid rows."""
    dims = FIRST + tl.arange(0, WIDTH)[None, :]
    return tl.load(heads[:, None] + dims, valid[:, None] & (dims < DIM), 0)


@triton.jit
def store_heads(
    heads: tl.tensor, values: tl.tensor, valid: tl.tensor, FIRST: tl.constexpr, DIM: tl.constexpr
) -> None:
    dims = FIRST + tl.arange(0, values.shape[1])[None, :]
    tl.store(heads[:, None] + dims, values, valid[:, None] & (dims < DIM))
