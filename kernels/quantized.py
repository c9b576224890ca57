"""A quantized matrix in the one form that every checkpoint format is read into."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor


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
