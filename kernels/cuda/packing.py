"""The layouts of linear layers on a GPU. Quantized weights stay at their stored width."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import Activation
from ..ops import LinearSpec
from ..quantized import QuantizedWeight
from .tiling import Arch

DEPTH = 128  # inputs in each slab of a packed matrix, which is one K step of a matmul
CUBLAS_ALIGNMENT = 8  # its fastest kernels need rows of a multiple of 16 bytes


@dataclass(frozen=True, slots=True)
class GroupedMatrix:
    """Codes that are dequantized in registers, on their way into the tensor cores.

    A slab's inputs are cut into 16 / bits planes, and a word holds one unsigned code from each, the
    first plane's lowest. So a shift and a mask give a whole tile, with no exchange between threads.
    """

    words: Tensor  # int16 [slabs, outputs, DEPTH * bits / 16]
    zeros_and_scales: Tensor  # [groups, outputs]: pairs of floats, each viewed as one integer
    bits: Literal[4, 8]
    group: int


@dataclass(frozen=True, slots=True)
class Int8Matrix:
    """W8A8 codes, which multiply int8 activations without being dequantized."""

    codes: Tensor  # int8 [slabs, outputs, DEPTH]
    scales: Tensor  # float32 [outputs]


@dataclass(frozen=True, slots=True)
class Layer:
    """A gated layer's outputs alternate between gate and up, so that a tile holds whole pairs."""

    matrix: Tensor | GroupedMatrix | Int8Matrix
    outputs: int
    bias: Tensor | None
    activation: Activation | None
    gated: bool
    order: Tensor | None = None  # int32: the input that each of the matrix's columns takes


def pack_layer(spec: LinearSpec, dtype: torch.dtype, device: torch.device, arch: Arch) -> Layer:
    def by_output(values: Tensor) -> Tensor:
        values = values.to(device, copy=True)
        return torch.stack(values.chunk(2), 1).flatten(0, 1) if spec.gated else values

    weight, order = spec.weight, None
    if isinstance(weight, Tensor):
        matrix = pad_inputs(by_output(weight).to(dtype), CUBLAS_ALIGNMENT).contiguous()
    else:
        codes, scales = pad_inputs(by_output(weight.codes), DEPTH), by_output(weight.scales)
        if arch != "scalar" and _multiplies_in_int8(weight):
            matrix = Int8Matrix(_slabs(codes), scales.flatten())
        else:
            zeros = torch.zeros_like(scales) if weight.zeros is None else by_output(weight.zeros)
            group = weight.group if scales.shape[1] > 1 else codes.shape[1]
            matrix = _pack_grouped(codes, zeros, scales.to(dtype), weight.bits, group)
        order = None if weight.order is None else weight.order.to(device, torch.int32)
    bias = None if spec.bias is None else by_output(spec.bias).to(dtype)
    return Layer(matrix, weight.shape[0], bias, spec.activation, spec.gated, order)


def pad_inputs(x: Tensor, multiple: int) -> Tensor:
    missing = -x.shape[1] % multiple
    return F.pad(x, (0, missing)) if missing else x


def _multiplies_in_int8(weight: QuantizedWeight) -> bool:
    symmetric_rows = weight.zeros is None and weight.scales.shape[1] == 1
    return weight.int8_activations and weight.bits == 8 and symmetric_rows


def _slabs(codes: Tensor) -> Tensor:
    return codes.unflatten(1, (-1, DEPTH)).transpose(0, 1).contiguous()


def _pack_grouped(
    codes: Tensor, zeros: Tensor, scales: Tensor, bits: Literal[4, 8], group: int
) -> GroupedMatrix:
    middle, planes = 1 << (bits - 1), _slabs(codes).chunk(16 // bits, dim=-1)
    words = planes[0].new_zeros(planes[0].shape, dtype=torch.int16)
    for index, plane in enumerate(planes):
        words |= (plane.to(torch.int16) + middle) << (index * bits)
    # One load of at least 4 bytes, which is the least that cp.async can copy.
    pairs = torch.stack([zeros.T.to(scales.dtype) + middle, scales.T], -1).contiguous()
    pair_dtype = torch.int64 if scales.dtype == torch.float32 else torch.int32
    return GroupedMatrix(words, pairs.view(pair_dtype)[..., 0], bits, group)
