"""A quantized matrix in the form that every checkpoint format is read into."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import FP8_BLOCK

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
QUANTIZED_ROWS = 1024  # at a time, since a whole layer in float32 can take gigabytes


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    """weight[o, order[k]] = (codes[o, k] - zeros[o, k // group]) * scales[o, k // group]

    Codes are unpacked, one in each byte. It lives only until a back end has packed its layer.
    """

    bits: Literal[4, 8]
    codes: Tensor  # int8 [outputs, inputs]: -8 to 7, or -128 to 127
    scales: Tensor  # float32 [outputs, groups]; the groups divide the inputs evenly
    zeros: Tensor | None = None  # int8 [outputs, groups], in the codes' range or one above it
    order: Tensor | None = None  # int64 [inputs], for act-order, whose groups are scattered
    int8_activations: bool = False  # the checkpoint is W8A8, with activations quantized per token

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.codes.shape
        return outputs, inputs

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def dequantize(self) -> Tensor:
        """The weights as a float32 matrix."""
        groups = self.codes.float().unflatten(1, (-1, self.group))
        if self.zeros is not None:
            groups = groups - self.zeros[..., None]
        weight = (groups * self.scales[..., None]).flatten(1)
        return weight if self.order is None else weight[:, self.order.argsort()]


@dataclass(frozen=True, slots=True, kw_only=True)
class Fp8Weight(QuantizedWeight):
    """weight[o, k] = codes[o, k] * scales[o, (offset + k) // FP8_BLOCK], with float8_e4m3fn codes.

    The first and last blocks may be short. A row that has only one scale may be of any length.
    """

    bits: Literal[4, 8] = 8
    offset: int = 0  # inputs of the first block that belong to the previous rank's shard
    fp8_activations: bool = False  # they may be quantized too, in the same blocks

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        """With a scale for each output."""
        scales = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-20) / FP8_MAX
        codes = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
        for start in range(0, len(weight), QUANTIZED_ROWS):
            rows = slice(start, start + QUANTIZED_ROWS)
            codes[rows] = weight[rows] / scales[rows]
        return cls(codes=codes, scales=scales, fp8_activations=True)

    @property
    def group(self) -> int:
        return FP8_BLOCK if self.scales.shape[1] > 1 else self.codes.shape[1]

    def dequantize(self) -> Tensor:
        inputs, groups = self.shape[1], self.scales.shape[1]
        padding = self.offset, groups * self.group - self.offset - inputs
        codes = F.pad(self.codes.view(torch.uint8), padding).view(self.codes.dtype)
        blocks = codes.float().unflatten(1, (groups, -1)).mul_(self.scales[..., None])
        return blocks.flatten(1)[:, self.offset : self.offset + inputs]
