"""Quantized matmuls: W4A16, W8A16 and W8A8, in integers or FP8, each with a fused epilogue.

They compute weights @ x.T. The left operand is the one that tensor cores take from registers, where
it is dequantized, and the right is the one that may be as narrow as a small batch.
"""

import torch
from torch import Tensor

from .activation import epilogue
from .packing import DEPTH, Fp8Matrix, GroupedMatrix, Int8Matrix, Layer
from .tiling import Arch, GpuInfo, Tiles, ceil_div
from .unpacking import load_slab, unpack_plane
from .untyped_triton import tl, triton

# A batch uses the first tile shape with enough rows for it, or else the largest.
TILES: dict[Arch, list[Tiles]] = {
    "scalar": [Tiles(4, 64, warps=4, stages=2)],
    "ampere": [
        Tiles(16, 64, warps=4, stages=4),
        Tiles(32, 128, warps=4, stages=3),
        Tiles(64, 128, warps=4, stages=3),
        Tiles(128, 128, warps=8, stages=3),
    ],
    "hopper": [
        Tiles(16, 64, warps=4, stages=5),
        Tiles(64, 128, warps=8, stages=4),
        Tiles(128, 128, warps=8, stages=4),
    ],
}
# With more rows, it is faster to dequantize the whole matrix and call cuBLAS.
MAX_FUSED_DEQUANT_ROWS: dict[Arch, int] = {"scalar": 16, "ampere": 256, "hopper": 512}
MAX_FUSED_FP8_ROWS = 128  # with more, cuBLAS multiplies FP8 codes that have no block scales
MAX_BLOCK_SCALED_ROWS = 64  # in a tile: with more, each block's sums and scales would spill
MAX_SPLITS = 8
MIN_SLABS_PER_SPLIT = 4
# Small tiles need several programs on each SM, to keep enough loads in flight.
SMALL_PROGRAMS_PER_SM = 4


def batch_sizes_for(arch: Arch) -> tuple[int, ...]:
    """A row count for each tile shape, and one that goes to cuBLAS."""
    return (*(tiles.rows - 1 for tiles in TILES[arch]), MAX_FUSED_DEQUANT_ROWS[arch] + 1)


class QuantizedMatmul:
    """Uses split-K when a matmul has too few output tiles to fill the GPU."""

    def __init__(self, gpu: GpuInfo, dtype: torch.dtype, device: torch.device) -> None:
        self._tiles = TILES[gpu.arch(dtype)]
        self._sm_count = gpu.sm_count
        self._dtype = dtype
        # For each split tile, how many programs have finished. A launch leaves them all zero.
        max_tiles = gpu.sm_count * SMALL_PROGRAMS_PER_SM
        self._arrivals = torch.zeros(max_tiles, dtype=torch.int32, device=device)

    def __call__(
        self, x: Tensor, x_scales: Tensor | None, layer: Layer, residual: Tensor | None
    ) -> Tensor:
        (count, inputs), matrix, out = x.shape, layer.matrix, residual
        if out is None:
            out = x.new_empty(count, layer.outputs // (1 + layer.gated), dtype=self._dtype)
        tiles = next((tiles for tiles in self._tiles if count <= tiles.rows), self._tiles[-1])
        if isinstance(matrix, GroupedMatrix):
            codes, scales = matrix.words, matrix.zeros_and_scales
            bits, fp8, group = matrix.bits, matrix.fp8, matrix.group
            if group % codes.shape[2]:  # then each weight loads its own scale, so tiles shrink
                tiles = self._tiles[0]._replace(stages=1)
        elif isinstance(matrix, Fp8Matrix):
            codes, scales, bits, fp8, group = matrix.codes, matrix.scales, 8, True, matrix.group
            if len(scales) > 1 and tiles.rows > MAX_BLOCK_SCALED_ROWS:
                tiles = self._tiles[-2]
        else:
            assert isinstance(matrix, Int8Matrix)
            codes, scales, bits, fp8, group = matrix.codes, matrix.scales, 8, False, inputs
        grid = ceil_div(count, tiles.rows), ceil_div(layer.outputs, tiles.columns)
        splits = self._splits(tiles, grid[0] * grid[1], ceil_div(inputs, DEPTH))
        partial_values = splits * count * layer.outputs if splits > 1 else 1
        _matmul[*grid, splits](
            x,
            x_scales,
            codes,
            scales,
            layer.bias,
            out,
            x.new_empty(partial_values, dtype=torch.float32),
            self._arrivals,
            count,
            x.stride(0),
            out.stride(0),
            int(residual is not None),
            INPUTS=inputs,
            OUTPUTS=layer.outputs,
            BITS=bits,
            FP8=fp8,
            GROUP=group,
            DEPTH=DEPTH,
            ACTIVATION=layer.activation,
            GATED=layer.gated,
            **tiles.options,
        )
        return out

    def _splits(self, tiles: Tiles, tile_count: int, slabs: int) -> int:
        programs = self._sm_count * (SMALL_PROGRAMS_PER_SM if tiles.rows <= 32 else 2)
        wanted = programs // max(tile_count, 1)
        return max(min(wanted, slabs // MIN_SLABS_PER_SPLIT, MAX_SPLITS), 1)


@triton.jit(do_not_specialize=["count", "accumulates"])
def _matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    accumulates: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    FP8: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    SLABS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    outputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split, splits = tl.program_id(2), tl.num_programs(2)
    first, stop = SLABS * split // splits, SLABS * (split + 1) // splits
    tl.assume(first < stop)  # or ptxas serializes Hopper's wgmma instructions
    x += rows * x_stride

    if x_scales is None:
        WIDTH: tl.constexpr = DEPTH * BITS // 16
        DTYPE: tl.constexpr = x.dtype.element_ty
        sums = tl.zeros((COLUMNS, ROWS), tl.float32)
        for slab in tl.range(first, stop):
            words = load_slab(matrix, slab, outputs, OUTPUTS, WIDTH)
            for plane in tl.static_range(16 // BITS):
                weights = unpack_plane(
                    words,
                    scales,
                    slab,
                    outputs,
                    plane,
                    DTYPE,
                    INPUTS,
                    OUTPUTS,
                    BITS,
                    FP8,
                    GROUP,
                    DEPTH,
                )
                inputs = _load_inputs(x, rows < count, slab * DEPTH + plane * WIDTH, WIDTH, INPUTS)
                sums = tl.dot(weights, inputs.T, sums, input_precision="ieee")
        y = sums.T
    elif FP8:
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        in_matrix = outputs[:, None] < OUTPUTS
        matrix += outputs[:, None].to(tl.int64) * INPUTS
        sums = tl.zeros((COLUMNS, ROWS), tl.float32)
        for slab in tl.range(first, stop):
            group = slab if GROUPS > 1 else 0
            weights = _load_inputs(matrix, in_matrix, slab * DEPTH, DEPTH, INPUTS)
            inputs = _load_inputs(x, rows < count, slab * DEPTH, DEPTH, INPUTS)
            weight_scales = tl.load(scales + group * OUTPUTS + outputs[:, None], in_matrix, 0)
            input_scales = tl.load(x_scales + rows.T * GROUPS + group, count > rows.T, 0)
            # FP8 tensor cores add with only 14 bits, so each slab's sum is taken out of them.
            sums += tl.dot(weights, inputs.T) * weight_scales * input_scales
        y = sums.T
    else:
        sums = tl.zeros((COLUMNS, ROWS), tl.int32)
        for slab in tl.range(first, stop):
            weights = load_slab(matrix, slab, outputs, OUTPUTS, DEPTH)
            inputs = _load_inputs(x, rows < count, slab * DEPTH, DEPTH, INPUTS)
            sums = tl.dot(weights, inputs.T, sums, out_dtype=tl.int32)
        y = sums.T.to(tl.float32) * tl.load(x_scales + rows, rows < count, 0)
        y *= tl.load(scales + outputs, outputs < OUTPUTS, 0)[None, :]

    if splits > 1:
        # The last program to finish sums the splits in a fixed order. None waits, so none can hang.
        mask = (rows < count) & (outputs < OUTPUTS)[None, :]
        places = rows.to(tl.int32) * OUTPUTS + outputs[None, :]
        tl.store(partials + split * count * OUTPUTS + places, y, mask)
        tl.debug_barrier()  # one thread's release must cover every thread's stores
        arrivals += tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") < splits - 1:
            return
        tl.store(arrivals, 0)
        y = tl.zeros_like(y)
        for part in tl.range(splits, loop_unroll_factor=4 if ROWS <= 32 else 1):
            y += tl.load(partials + part * count * OUTPUTS + places, mask, 0, cache_modifier=".cg")
    if bias is not None:
        y += tl.load(bias + outputs, outputs < OUTPUTS, 0)[None, :]
    epilogue(y, out + rows * out_stride, rows < count, accumulates, OUTPUTS, ACTIVATION, GATED)


@triton.jit
def _load_inputs(
    rows: tl.tensor, valid: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    inputs = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows + inputs, valid & (inputs < INPUTS), 0.0)
