"""Samples a whole batch in one launch, with a program for each draw and no sort.

A cheap bound rules out most of the vocabulary. The cutoffs of top-k and top-p are then found by
bisection among the candidates that are left. Every sum has a fixed order, so that seeds repeat.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..sampling import FIELDS, Draw, draw_table
from ..upload import upload
from .logit_rules import apply_rules, array, integer, real
from .untyped_triton import tl, triton

TILE = tl.constexpr(4096)
STRIPES = tl.constexpr(256)
WARPS = 16
LEAST_WEIGHT = tl.constexpr(torch.finfo(torch.float32).smallest_normal)
BITS_OF_ONE = tl.constexpr(0x3F800000)


def sample(logits: Tensor, draws: Sequence[Draw], bitmask: Tensor | None) -> Tensor:
    table = upload(draw_table(draws, bitmask).view(np.int64), logits.device)
    size, tokens = logits.shape[1], table.new_empty(len(draws))
    scratch = logits.new_empty(len(draws), size, dtype=torch.int32)
    _sample[(len(draws),)](
        logits, table, scratch, tokens, logits.stride(0), size, len(FIELDS), num_warps=WARPS
    )
    return tokens


@triton.jit
def _sample(
    logits: tl.tensor,
    table: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    SIZE: tl.constexpr,
    FIELD_COUNT: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    draw, ids = table + index * FIELD_COUNT, scratch + index * SIZE
    logits += integer(draw, "logits_row").to(tl.int64) * stride
    apply_rules(logits, draw, ids, SIZE)
    _apply_mask(logits, draw, "allowed", "allowed_words", SIZE)
    _apply_mask(logits, draw, "grammar", "grammar_words", SIZE)
    token, top, common = _find_maxima(logits, SIZE)
    temperature = real(draw, "temperature").to(tl.float32)
    if (temperature > 0) & (tl.abs(top) < float("inf")):
        top_k, top_p = integer(draw, "top_k"), real(draw, "top_p")
        min_p = real(draw, "min_p").to(tl.float32)
        # All the weights below the first bound sum to less than top-p leaves out.
        floor = tl.where(top_p < 1, ((1 - top_p) / SIZE).to(tl.float32), min_p)
        stripe_bound = tl.where(top_k <= STRIPES, _weigh(common, top, temperature), 0)
        floor = tl.maximum(tl.where(top_k > 0, stripe_bound, floor), LEAST_WEIGHT)
        count, mass = _keep_candidates(logits, ids, top, temperature, floor, SIZE)
        if top_k > 0:
            floor = _find_cutoff(logits, count, floor, top_k.to(tl.float64), False)
            mass = _measure(logits, count, floor, True)
        if top_p < 1:
            floor = _find_cutoff(logits, count, floor, top_p * mass, True)
        floor = tl.maximum(floor, min_p)
        token = tl.load(ids + _invert_cdf(logits, count, floor, real(draw, "uniform")))
    tl.store(tokens + index, token)


@triton.jit
def _apply_mask(
    logits: tl.tensor, draw: tl.tensor, MASK: tl.constexpr, WORDS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    words, count = array(draw, MASK), integer(draw, WORDS)
    if count > 0:
        for start in tl.range(0, SIZE, TILE):
            at = start + tl.arange(0, TILE)
            allowed = tl.load(words + at // 32, at // 32 < count, 0) >> at % 32 & 1
            tl.store(logits + at, float("-inf"), (at < SIZE) & (allowed == 0))
    tl.debug_barrier()


@triton.jit
def _find_maxima(logits: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The first of the largest logits, its value, and a value that STRIPES logits reach."""
    lanes = tl.arange(0, TILE)
    best, where = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.int32)
    for start in tl.range(0, SIZE, TILE, loop_unroll_factor=2):
        x = tl.load(logits + start + lanes, start + lanes < SIZE, float("-inf"))
        best, where = tl.maximum(best, x), tl.where(x > best, start + lanes, where)
    top, stripes = tl.max(best), tl.max(tl.reshape(best, (STRIPES, TILE // STRIPES)), 1)
    return tl.min(tl.where(best == top, where, SIZE - 1)), top, tl.min(stripes)


@triton.jit
def _weigh(logits: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp(tl.maximum(logits - top, -128 * temperature) / temperature)


@triton.jit
def _keep_candidates(
    logits: tl.tensor,
    ids: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """Moves the weights that reach `floor` to the front of the logits, and writes their ids.

    Returns their count, and the mass of all the weights.
    """
    count, mass = tl.zeros((), tl.int32), tl.zeros((TILE,), tl.float32)
    for start in tl.range(0, SIZE, TILE, num_stages=1):
        at = start + tl.arange(0, TILE)
        weights = _weigh(tl.load(logits + at, at < SIZE, float("-inf")), top, temperature)
        kept = (weights >= floor).to(tl.int32)
        places = count + tl.cumsum(kept, 0) - 1
        tl.debug_barrier()  # every thread has read this tile, which the stores may overwrite
        tl.store(logits + places, weights, kept != 0)
        tl.store(ids + places, at, kept != 0)
        count, mass = count + tl.sum(kept), mass + weights
    tl.debug_barrier()
    return count, tl.sum(mass).to(tl.float64)


@triton.jit
def _load_kept(
    weights: tl.tensor, start: tl.tensor, count: tl.tensor, floor: tl.tensor
) -> tl.tensor:
    at = start + tl.arange(0, TILE)
    x = tl.load(weights + at, at < count, 0)
    return tl.where(x >= floor, x, 0)


@triton.jit
def _measure(
    weights: tl.tensor, count: tl.tensor, floor: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The mass of the candidates that reach `floor`, or else their number."""
    sums = tl.zeros((TILE,), tl.float32)
    for start in tl.range(0, count, TILE):
        x = _load_kept(weights, start, count, floor)
        sums += x if BY_MASS else (x > 0).to(tl.float32)
    return tl.sum(sums).to(tl.float64)


@triton.jit
def _find_cutoff(
    weights: tl.tensor, count: tl.tensor, floor: tl.tensor, wanted: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The largest cutoff from `floor` to 1 whose measure is at least `wanted`, or else `floor`."""
    low = floor.to(tl.int32, bitcast=True)  # positive floats have the order of their bits
    high = tl.full((), BITS_OF_ONE, tl.int32)
    while low < high:
        middle = high - (high - low) // 2
        enough = _measure(weights, count, middle.to(tl.float32, bitcast=True), BY_MASS) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _invert_cdf(
    weights: tl.tensor, count: tl.tensor, floor: tl.tensor, uniform: tl.tensor
) -> tl.tensor:
    """The last kept candidate that has at most this share of the mass before it."""
    rest, chosen = uniform * _measure(weights, count, floor, True), tl.zeros((TILE,), tl.int32)
    for start in tl.range(0, count, TILE):
        x = _load_kept(weights, start, count, floor)
        reached = (x > 0) & (tl.cumsum(x, 0) - x <= rest.to(tl.float32))
        chosen = tl.where(reached, start + tl.arange(0, TILE), chosen)
        rest -= tl.sum(x).to(tl.float64)
    return tl.max(chosen)
