"""A linear layer on a GPU: chooses between cuBLAS and the quantized Triton kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import Numerics
from ..ops import LinearSpec, Norm
from .activation import activate
from .matmul import MAX_FUSED_DEQUANT_ROWS, QuantizedMatmul, batch_sizes_for
from .norm import prepare, prepare_int8
from .packing import CUBLAS_ALIGNMENT, GroupedMatrix, Int8Matrix, Layer, pack_layer, pad_inputs
from .tiling import Arch, GpuInfo
from .unpacking import dequantize


class LinearKernels:
    def __init__(self, numerics: Numerics, device: torch.device, gpu: GpuInfo) -> None:
        self._dtype: torch.dtype = getattr(torch, numerics.dtype)
        self._device = device
        self._arch: Arch = gpu.arch(self._dtype)
        self._matmul = QuantizedMatmul(gpu, self._dtype, device)
        self.batch_sizes = batch_sizes_for(self._arch)

    def pack(self, spec: LinearSpec) -> Layer:
        return pack_layer(spec, self._dtype, self._device, self._arch)

    def __call__(
        self, x: Tensor, layer: Layer, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        if isinstance(matrix := layer.matrix, Int8Matrix):
            return self._matmul(*prepare_int8(x, norm, layer.order), layer, residual)
        x = prepare(x, norm, layer.order)
        if not isinstance(matrix, GroupedMatrix):
            x = pad_inputs(x, CUBLAS_ALIGNMENT)
        elif len(x) <= MAX_FUSED_DEQUANT_ROWS[self._arch]:
            return self._matmul(x, None, layer, residual)
        else:
            matrix = dequantize(matrix, x.shape[1], self._dtype)
        if residual is not None and layer.bias is None and layer.activation is None:
            return residual.addmm_(x, matrix.T)
        y = F.linear(x, matrix, layer.bias)
        if layer.activation is not None:
            return activate(y, layer.activation, layer.gated, residual)
        return y if residual is None else residual.add_(y)
