"""Routed experts, as two grouped matmuls. Quantized weights are dequantized in registers.

A pair is a token and one of its experts. Pairs are sorted by expert on the device, and each tile
of rows belongs to one expert, so the grid depends only on the count of pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..ops import ExpertsSpec, LinearSpec
from ..quantized import Fp8Weight, QuantizedWeight
from .activation import epilogue
from .packing import DEPTH, GroupedMatrix, Layer, pack_layer
from .tiling import Arch, GpuInfo, Tiles, ceil_div
from .unpacking import load_slab, unpack_plane
from .untyped_triton import tl, triton

# The first tile shape with as many rows as an expert has pairs on average, or else the last.
TILES: dict[Arch, list[Tiles]] = {
    "scalar": [Tiles(4, 32, warps=4, stages=1)],
    "ampere": [Tiles(16, 64, warps=4, stages=3), Tiles(64, 64, warps=4, stages=3)],
    "hopper": [Tiles(16, 64, warps=4, stages=4), Tiles(64, 128, warps=8, stages=3)],
}


@dataclass(frozen=True, slots=True)
class Experts:
    """Two layers whose tensors have a first dimension for the experts."""

    gate_up: Layer
    down: Layer
    top_k: int
    numbers: Tensor  # 0 to the count of experts, inclusive


def pack_experts(
    spec: ExpertsSpec, dtype: torch.dtype, device: torch.device, gpu: GpuInfo
) -> Experts:
    gate_up, down = (_stack(each, dtype, device, gpu) for each in (spec.gate_up, spec.down))
    return Experts(gate_up, down, spec.top_k, torch.arange(len(spec.down) + 1, device=device))


def experts(
    x: Tensor, layer: Experts, scores: Tensor, residual: Tensor | None, arch: Arch
) -> Tensor:
    best, chosen = scores.float().topk(layer.top_k)
    by_expert, pairs = chosen.flatten().sort(stable=True)
    starts, count = torch.searchsorted(by_expert, layer.numbers), scores.shape[1]
    shapes = TILES[arch]
    tiles = next((each for each in shapes if len(pairs) <= each.rows * count), shapes[-1])
    tile_stops = ((starts.diff() + (tiles.rows - 1)) // tiles.rows).cumsum(0)
    most_tiles = min(len(pairs), len(pairs) // tiles.rows + count)

    def multiply(inputs: Tensor, weights: Layer, pairs_per_row: int) -> Tensor:
        out = x.new_empty(len(pairs), weights.outputs // (1 + weights.gated))
        matrix, shape = weights.matrix, tiles
        if isinstance(matrix, GroupedMatrix):
            words, table = matrix.words, matrix.zeros_and_scales
            form = {"BITS": matrix.bits, "FP8": matrix.fp8, "GROUP": matrix.group}
            if matrix.group % words.shape[-1]:  # each weight loads its own scale
                shape = tiles._replace(columns=32, stages=1)
        else:
            assert isinstance(matrix, Tensor)
            words, table, form = matrix, None, {"BITS": 16, "FP8": False, "GROUP": 1}
        _multiply[most_tiles, ceil_div(weights.outputs, shape.columns)](
            inputs,
            words,
            table,
            weights.order,
            out,
            pairs,
            starts,
            tile_stops,
            inputs.stride(0),
            count,
            PAIRS_PER_ROW=pairs_per_row,
            INPUTS=inputs.shape[1],
            PADDING=weights.padding,
            OUTPUTS=weights.outputs,
            DEPTH=DEPTH,
            ACTIVATION=weights.activation,
            GATED=weights.gated,
            **form,
            **shape.options,
        )
        return out[:, : weights.width]

    outputs = multiply(multiply(x, layer.gate_up, layer.top_k), layer.down, 1)
    weights = best.softmax(-1).to(x.dtype)[:, None]
    y = torch.bmm(weights, outputs.unflatten(0, (len(x), layer.top_k)))[:, 0]
    return y if residual is None else residual.add_(y)


def _stack(
    specs: Sequence[LinearSpec], dtype: torch.dtype, device: torch.device, gpu: GpuInfo
) -> Layer:
    layers = [pack_layer(_weight_only(spec), dtype, device, gpu) for spec in specs]
    first, order = layers[0], None
    if any(layer.order is not None for layer in layers):
        columns = specs[0].weight.shape[1] + sum(first.padding)
        plain = torch.arange(columns, dtype=torch.int32, device=device)
        order = torch.stack([plain if layer.order is None else layer.order for layer in layers])
    floats = [layer.matrix for layer in layers if isinstance(layer.matrix, Tensor)]
    codes = [layer.matrix for layer in layers if isinstance(layer.matrix, GroupedMatrix)]
    if floats and codes:
        raise ValueError("A layer's experts must all be quantized, or none of them.")
    if floats:
        return replace(first, matrix=torch.stack(floats))
    words = torch.stack([each.words for each in codes])
    table = torch.stack([each.zeros_and_scales for each in codes])
    return replace(
        first, matrix=replace(codes[0], words=words, zeros_and_scales=table), order=order
    )


def _weight_only(spec: LinearSpec) -> LinearSpec:
    if isinstance(spec.weight, Fp8Weight):
        return replace(spec, weight=replace(spec.weight, fp8_activations=False))
    if isinstance(spec.weight, QuantizedWeight):
        return replace(spec, weight=replace(spec.weight, int8_activations=False))
    return spec


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x: tl.tensor,
    matrices: tl.tensor,
    tables: tl.tensor,
    orders: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    tile_stops: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BITS: tl.constexpr,
    FP8: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    if tile >= tl.load(tile_stops + count - 1):
        return
    expert, high = tl.zeros_like(count), count - 1
    while expert < high:
        middle = (expert + high) // 2
        passed = tl.load(tile_stops + middle) <= tile
        expert, high = tl.where(passed, middle + 1, expert), tl.where(passed, high, middle)
    start, stop = tl.load(starts + expert), tl.load(starts + expert + 1)
    tiles_left = tl.load(tile_stops + expert) - tile
    places = start + (tl.cdiv(stop - start, ROWS) - tiles_left) * ROWS + tl.arange(0, ROWS)[:, None]
    valid = places < stop
    rows = tl.load(pairs + places, valid, 0)
    x += rows // PAIRS_PER_ROW * x_stride
    outputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)

    PADDED: tl.constexpr = PADDING[0] + INPUTS + PADDING[1]
    SLABS: tl.constexpr = (PADDED + DEPTH - 1) // DEPTH
    WIDTH: tl.constexpr = DEPTH * BITS // 16
    matrices += expert.to(tl.int64) * OUTPUTS * (PADDED if tables is None else SLABS * WIDTH)
    DTYPE: tl.constexpr = x.dtype.element_ty
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for slab in tl.range(SLABS):
        words = slab if tables is None else load_slab(matrices, slab, outputs, OUTPUTS, WIDTH)
        for plane in tl.static_range(16 // BITS):
            columns = slab * DEPTH + plane * WIDTH + tl.arange(0, WIDTH)[None, :]
            if tables is None:
                in_matrix = (outputs[:, None] < OUTPUTS) & (columns < PADDED)
                weights = tl.load(matrices + outputs[:, None] * PADDED + columns, in_matrix, 0)
            else:
                table = tables + expert * ((PADDED + GROUP - 1) // GROUP * OUTPUTS)
                weights = unpack_plane(
                    words,
                    table,
                    slab,
                    outputs,
                    plane,
                    DTYPE,
                    PADDED,
                    OUTPUTS,
                    BITS,
                    FP8,
                    GROUP,
                    DEPTH,
                )
            if orders is not None:
                columns = tl.load(orders + expert * PADDED + columns, columns < PADDED, PADDED)
            columns -= PADDING[0]
            inputs = tl.load(x + columns, valid & (columns >= 0) & (columns < INPUTS), 0)
            sums = tl.dot(weights, inputs.T, sums, input_precision="ieee")
    out += rows * (OUTPUTS // 2 if GATED else OUTPUTS)
    epilogue(sums.T, out, valid, False, OUTPUTS, ACTIVATION, GATED)
