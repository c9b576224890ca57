"""The layouts of linear layers on a GPU. Quantized weights stay at their stored width."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import Activation
from ..ops import LinearSpec
from ..quantized import Fp8Weight, QuantizedWeight
from .rounding import fp8_decoding_factor
from .tiling import GpuInfo, ceil_div

DEPTH = 128  # inputs in each slab of a packed matrix, which is one K step of a matmul
# Triton vectorizes only strides that are multiples of this. It also suits cuBLAS, in FP8 too.
ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class GroupedMatrix:
    """Codes that are dequantized in registers, on their way into the tensor cores.

    A slab's inputs are cut into 16 / bits planes, and a word holds one unsigned code from each, the
    first plane's lowest. So a shift and a mask give a whole tile, with no exchange between threads.
    """

    words: Tensor  # int16 [slabs, outputs, DEPTH * bits / 16]
    zeros_and_scales: Tensor  # [groups, outputs]: pairs of floats, each viewed as one integer
    bits: int
    group: int
    fp8: bool = False  # the codes are e4m3 floats, with no zero points


@dataclass(frozen=True, slots=True)
class Int8Matrix:
    """W8A8 codes, which multiply int8 activations without being dequantized."""

    codes: Tensor  # int8 [slabs, outputs, DEPTH]
    scales: Tensor  # float32 [outputs]


@dataclass(frozen=True, slots=True)
class Fp8Matrix:
    """Codes that multiply FP8 activations. They are in rows, as cuBLAS needs them."""

    codes: Tensor  # float8_e4m3fn [outputs, inputs]
    scales: Tensor  # float32 [groups, outputs]
    group: int  # DEPTH, or all the inputs


@dataclass(frozen=True, slots=True)
class Layer:
    """A gated layer's outputs alternate between gate and up, so that a tile holds whole pairs.

    The matrix is padded with zeros to aligned widths.
    """

    matrix: Tensor | GroupedMatrix | Int8Matrix | Fp8Matrix  # a tensor is [outputs, inputs]
    outputs: int  # of the matrix
    width: int  # of the result, without padding
    padding: tuple[int, int]  # the matrix's columns before and after the true inputs
    bias: Tensor | None
    activation: Activation | None
    gated: bool
    order: Tensor | None = None  # int32: the input that each of the matrix's columns takes


def pack_layer(spec: LinearSpec, dtype: torch.dtype, device: torch.device, gpu: GpuInfo) -> Layer:
    weight, halves = spec.weight, 1 + spec.gated
    width, inputs = weight.shape[0] // halves, weight.shape[1]
    # Other outputs may be all-reduced, which needs them contiguous. No model has odd ones.
    rows = _aligned(width) if spec.activation or spec.role == "head" else width
    before = weight.offset if isinstance(weight, Fp8Weight) else 0
    columns = _aligned(before + inputs)

    def placed(values: Tensor, dtype: torch.dtype, columns: int, first: int = 0) -> Tensor:
        """Copies [outputs, n] to the device, padded, with gate and up interleaved."""
        result = torch.zeros(rows, halves, columns, dtype=dtype, device=device)
        for index, half in enumerate(values.chunk(halves)):
            result[:width, index, first : first + half.shape[1]] = half
        return result.flatten(0, 1)

    order = None
    if isinstance(weight, Tensor):
        matrix = placed(weight, dtype, columns)
    else:
        groups = ceil_div(columns, weight.group) if weight.scales.shape[1] > 1 else 1
        padded = replace(
            weight,
            codes=placed(weight.codes.view(torch.int8), torch.int8, columns, before),
            scales=placed(weight.scales, torch.float32, groups),
            zeros=None if weight.zeros is None else placed(weight.zeros, torch.int8, groups),
        )
        matrix = _pack_quantized(padded, weight.group if groups > 1 else None, dtype, gpu)
        if weight.order is not None:
            order = torch.arange(columns, dtype=torch.int32, device=device)
            order[:inputs] = weight.order
    bias = None if spec.bias is None else placed(spec.bias[:, None], dtype, 1).flatten()
    padding = before, columns - before - inputs
    return Layer(matrix, rows * halves, width, padding, bias, spec.activation, spec.gated, order)


def _aligned(width: int) -> int:
    return width + -width % ALIGNMENT


def _pack_quantized(
    weight: QuantizedWeight, group: int | None, dtype: torch.dtype, gpu: GpuInfo
) -> GroupedMatrix | Int8Matrix | Fp8Matrix:
    """The codes are int8 whatever they stand for. With no `group`, each output has one scale."""
    codes, scales = weight.codes, weight.scales
    tensor_cores = gpu.arch(dtype) != "scalar"
    whole_rows = ceil_div(codes.shape[1], DEPTH) * DEPTH
    if isinstance(weight, Fp8Weight):
        if weight.fp8_activations and tensor_cores and gpu.has_fp8:
            floats = codes.view(torch.float8_e4m3fn)
            return Fp8Matrix(floats, scales.T.contiguous(), group or codes.shape[1])
        # Decoding would turn a NaN code into a number, and hide a damaged checkpoint.
        damaged = (codes & 0x7F).amax(1, keepdim=True) == 0x7F
        scales = (scales * fp8_decoding_factor(dtype)).masked_fill(damaged, torch.nan).to(dtype)
        table = _pairs(torch.zeros_like(scales), scales)
        return GroupedMatrix(
            _words(codes.view(torch.uint8), 8), table, 8, group or whole_rows, True
        )
    symmetric_rows = weight.zeros is None and group is None
    if tensor_cores and weight.int8_activations and weight.bits == 8 and symmetric_rows:
        return Int8Matrix(_slabs(codes), scales.flatten())
    middle = 1 << (weight.bits - 1)
    zeros = torch.zeros_like(scales) if weight.zeros is None else weight.zeros
    words = _words(codes.view(torch.uint8) + middle, weight.bits)  # negative codes wrap around
    table = _pairs(zeros.to(dtype) + middle, scales.to(dtype))
    return GroupedMatrix(words, table, weight.bits, group or whole_rows)


def _slabs(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, -codes.shape[1] % DEPTH))
    return codes.unflatten(1, (-1, DEPTH)).transpose(0, 1).contiguous()


def _words(unsigned: Tensor, bits: int) -> Tensor:
    planes = _slabs(unsigned).chunk(16 // bits, dim=-1)
    words = planes[0].new_zeros(planes[0].shape, dtype=torch.int16)
    for index, plane in enumerate(planes):
        words |= plane.to(torch.int16) << (index * bits)
    return words


def _pairs(zeros: Tensor, scales: Tensor) -> Tensor:
    """So that one load gets both. It has at least 4 bytes, the least that cp.async can copy."""
    pairs = torch.stack([zeros.T, scales.T], -1).contiguous()
    return pairs.view(torch.int64 if scales.dtype == torch.float32 else torch.int32)[..., 0]
