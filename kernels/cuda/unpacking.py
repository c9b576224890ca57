"""Dequantizes a `GroupedMatrix`: tile by tile inside a matmul, or whole for cuBLAS."""

import torch
from torch import Tensor

from .packing import DEPTH, GroupedMatrix
from .rounding import decode_fp8, subtract_zero_point
from .tiling import ceil_div
from .untyped_triton import tl, triton

OUTPUTS_PER_PROGRAM = 64


def dequantize(matrix: GroupedMatrix, inputs: int, dtype: torch.dtype) -> Tensor:
    slabs, outputs, _ = matrix.words.shape
    out = matrix.words.new_empty(outputs, inputs, dtype=dtype)
    _dequantize[slabs, ceil_div(outputs, OUTPUTS_PER_PROGRAM)](
        matrix.words,
        matrix.zeros_and_scales,
        out,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BITS=matrix.bits,
        FP8=matrix.fp8,
        GROUP=matrix.group,
        DEPTH=DEPTH,
        COLUMNS=OUTPUTS_PER_PROGRAM,
    )
    return out


@triton.jit
def load_slab(
    matrix: tl.tensor,
    slab: tl.tensor,
    outputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Some rows of matrix[slab], for a matrix [slabs, OUTPUTS, WIDTH]."""
    matrix += tl.cast(slab, tl.int64) * (OUTPUTS * WIDTH)
    places = outputs[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(matrix + places, outputs[:, None] < OUTPUTS, 0)


@triton.jit
def unpack_plane(
    words: tl.tensor,
    table: tl.tensor,
    slab: tl.tensor,
    outputs: tl.tensor,
    PLANE: tl.constexpr,
    DTYPE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    FP8: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The weights [outputs, plane width] of one plane of a slab, given its zeros and scales."""
    WIDTH: tl.constexpr = DEPTH * BITS // 16
    if GROUP % DEPTH == 0:  # every plane then makes the same load, and the compiler keeps one
        group = slab // (GROUP // DEPTH)
    elif GROUP % WIDTH == 0:
        group = (slab * DEPTH + PLANE * WIDTH) // GROUP
    else:
        group = (slab * DEPTH + PLANE * WIDTH + tl.arange(0, WIDTH)[None, :]) // GROUP
    valid = (outputs[:, None] < OUTPUTS) & (group * GROUP < INPUTS)
    pairs = tl.load(table + group * OUTPUTS + outputs[:, None], valid, 0)
    HALF: tl.constexpr = tl.int32 if tl.float32 == DTYPE else tl.int16
    zero = pairs.to(HALF).to(DTYPE, bitcast=True)
    scale = (pairs >> HALF.primitive_bitwidth).to(HALF).to(DTYPE, bitcast=True)
    if FP8:
        values = decode_fp8(words, PLANE * BITS, DTYPE)
    else:
        values = subtract_zero_point(words, zero, PLANE * BITS, BITS)
    return values * scale


@triton.jit
def _dequantize(
    matrix: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    FP8: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = DEPTH * BITS // 16
    DTYPE: tl.constexpr = out.dtype.element_ty
    slab, outputs = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    words = load_slab(matrix, slab, outputs, OUTPUTS, WIDTH)
    out += outputs[:, None].to(tl.int64) * INPUTS
    for plane in tl.static_range(16 // BITS):
        weights = unpack_plane(
            words, table, slab, outputs, plane, DTYPE, INPUTS, OUTPUTS, BITS, FP8, GROUP, DEPTH
        )
        inputs = slab * DEPTH + plane * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(out + inputs, weights, (outputs[:, None] < OUTPUTS) & (inputs < INPUTS))
