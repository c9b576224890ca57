"""LoRA as two small matmuls. A tile of tokens loops over the adapters that it holds.

So the cost does not grow with the adapters that are loaded, and the grid depends only on shapes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..formats import Activation
from ..lora import MAX_TILE_COLUMNS, LoraSpec
from .activation import activate
from .gate import gate
from .tiling import ceil_div
from .untyped_triton import tl, triton

TILE = 16  # tokens and ranks: the least that tl.dot takes
DEPTH, COLUMNS = 64, 64
# Inputs for each program of the first matmul, which would otherwise have too few to fill a GPU.
SPAN = 1024


@dataclass(frozen=True, slots=True)
class Lora:
    down: Tensor
    up: Tensor
    starts: Tensor
    tiles: Tensor
    rank_tiles: int
    activation: Activation | None
    gated: bool


def pack_lora(spec: LoraSpec, dtype: torch.dtype, device: torch.device) -> Lora:
    down, up = (x.to(device, dtype, copy=True).contiguous() for x in (spec.down, spec.up))
    rank_tiles = ceil_div(spec.max_rank, TILE)
    return Lora(down, up, *spec.tables(device), rank_tiles, spec.activation, spec.gated)


def lora(x: Tensor, layer: Lora, slots: Tensor, y: Tensor) -> Tensor:
    (count, inputs), groups, ranks = x.shape, layer.down.shape[1], layer.rank_tiles * TILE
    spans, row_tiles = ceil_div(inputs, SPAN), ceil_div(count, TILE)
    hidden = x.new_empty(count, spans, groups, ranks, dtype=torch.float32)
    shared = layer.starts, slots, hidden, count, slots.stride(0)
    sizes = {"SPANS": spans, "GROUPS": groups, "RANKS": ranks, "TILE": TILE, "num_stages": 1}
    _shrink[row_tiles, groups * layer.rank_tiles, spans](
        x, layer.down, *shared, x.stride(0), INPUTS=inputs, SPAN=SPAN, DEPTH=DEPTH, **sizes
    )
    _expand[row_tiles, len(layer.tiles), MAX_TILE_COLUMNS // COLUMNS](
        y, layer.up, *shared, y.stride(0), layer.tiles, OUTPUTS=y.shape[1], COLUMNS=COLUMNS, **sizes
    )
    if layer.activation is None:
        return y
    if not layer.gated:
        return activate(y.contiguous(), layer.activation, gated=False)
    gates, up = y.tensor_split(2, dim=1)
    gate(up, gates, layer.activation)
    return up


@triton.jit(do_not_specialize=["count", "slot_stride"])
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    hidden: tl.tensor,
    count: tl.tensor,
    slot_stride: tl.tensor,
    x_stride: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    SPANS: tl.constexpr,
    GROUPS: tl.constexpr,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    group, span = tl.program_id(1) % GROUPS, tl.program_id(2)
    ranks = tl.program_id(1) // GROUPS * TILE + tl.arange(0, TILE)
    hidden += ((rows[:, None] * SPANS + span) * GROUPS + group) * RANKS + ranks[None, :]
    own = tl.load(slots + rows * slot_stride, rows < count, 0)
    slot = tl.max(own)
    while slot > 0:
        chosen, stored = (own == slot)[:, None], (tl.load(starts + slot) + ranks)[:, None]
        in_rank = stored < tl.load(starts + slot + 1)
        weights = down + (stored.to(tl.int64) * GROUPS + group) * INPUTS
        sums = tl.zeros((TILE, TILE), tl.float32)
        for at in range(0, min(SPAN, INPUTS), DEPTH):
            columns = (span * SPAN + at + tl.arange(0, DEPTH))[None, :]
            inputs = tl.load(x + rows[:, None] * x_stride + columns, chosen & (columns < INPUTS), 0)
            factors = tl.load(weights + columns, in_rank & (columns < INPUTS), 0)
            sums = tl.dot(inputs, factors.T, sums, input_precision="ieee")
        tl.store(hidden, sums, chosen)
        slot = tl.max(tl.where(own < slot, own, 0))


@triton.jit(do_not_specialize=["count", "slot_stride"])
def _expand(
    y: tl.tensor,
    up: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    hidden: tl.tensor,
    count: tl.tensor,
    slot_stride: tl.tensor,
    y_stride: tl.tensor,
    tiles: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    GROUPS: tl.constexpr,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, ranks = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, TILE)
    tile = tiles + 3 * tl.program_id(1)
    columns = (tl.load(tile) + tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    in_tile = columns < tl.load(tile + 1)
    hidden += (rows[:, None] * SPANS * GROUPS + tl.load(tile + 2)) * RANKS + ranks[None, :]
    y += rows[:, None] * y_stride + columns
    own = tl.load(slots + rows * slot_stride, rows < count, 0)
    slot = tl.max(own)
    while slot > 0:
        chosen, sums = (own == slot)[:, None], tl.zeros((TILE, COLUMNS), tl.float32)
        start, stop = tl.load(starts + slot), tl.load(starts + slot + 1)
        for at in range(0, RANKS, TILE):
            inputs = tl.zeros((TILE, TILE), tl.float32)
            for span in range(SPANS):
                inputs += tl.load(hidden + span * GROUPS * RANKS + at, chosen, 0)
            stored = (start + at + ranks)[:, None].to(tl.int64)
            factors = tl.load(up + stored * OUTPUTS + columns, (stored < stop) & in_tile, 0)
            sums = tl.dot(inputs.to(factors.dtype), factors, sums, input_precision="ieee")
        tl.store(y, tl.load(y, chosen & in_tile, 0) + sums, chosen & in_tile)
        slot = tl.max(tl.where(own < slot, own, 0))
