"""A linear layer on a GPU: chooses between cuBLAS and the quantized Triton kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..formats import Numerics
from ..ops import LinearSpec, Norm
from .activation import activate, rescale
from .matmul import MAX_FUSED_DEQUANT_ROWS, MAX_FUSED_FP8_ROWS, QuantizedMatmul, batch_sizes_for
from .norm import prepare, prepare_fp8, prepare_int8
from .packing import ALIGNMENT, Fp8Matrix, GroupedMatrix, Int8Matrix, Layer, pack_layer
from .tiling import Arch, GpuInfo
from .unpacking import dequantize


class LinearKernels:
    """A padded layer returns a view of its result, and the next layer reads the whole of that."""

    def __init__(self, numerics: Numerics, device: torch.device, gpu: GpuInfo) -> None:
        self._dtype: torch.dtype = getattr(torch, numerics.dtype)
        self._device = device
        self._gpu = gpu
        self._arch: Arch = gpu.arch(self._dtype)
        self._matmul = QuantizedMatmul(gpu, self._dtype, device)
        self._one = torch.ones((), dtype=torch.float32, device=device)
        # By view. Only these are known to have zeros, and not NaN, beyond their last column.
        self._padded_results = WeakIdKeyDictionary()
        self.batch_sizes = batch_sizes_for(self._arch)
        # Or cuBLAS may add split-K's partial sums in float16, where they can overflow.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def pack(self, spec: LinearSpec) -> Layer:
        return pack_layer(spec, self._dtype, self._device, self._gpu)

    def __call__(
        self, x: Tensor, layer: Layer, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        if any(layer.padding):
            x, norm = self._pad(prepare(x, norm), layer.padding), None
        if layer.outputs == layer.width * (1 + layer.gated):
            return self._multiply(x, layer, norm, residual)
        padded = self._multiply(x, layer, norm, None)
        y = padded[:, : layer.width]
        self._padded_results[y] = padded
        return y if residual is None else residual.add_(y)

    def _pad(self, x: Tensor, padding: tuple[int, int]) -> Tensor:
        padded = None if padding[0] else self._padded_results.get(x)
        return F.pad(x, padding) if padded is None else padded

    def _multiply(
        self, x: Tensor, layer: Layer, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        if isinstance(matrix := layer.matrix, Int8Matrix):
            return self._matmul(*prepare_int8(x, norm, layer.order), layer, residual)
        if isinstance(matrix, Fp8Matrix):
            return self._multiply_fp8(*prepare_fp8(x, norm, matrix.group), matrix, layer, residual)
        x = prepare(x, norm, layer.order)
        if isinstance(matrix, GroupedMatrix):
            if len(x) <= MAX_FUSED_DEQUANT_ROWS[self._arch]:
                return self._matmul(x, None, layer, residual)
            matrix = dequantize(matrix, x.shape[1], self._dtype)
        if residual is not None and layer.bias is None and layer.activation is None:
            return residual.addmm_(x, matrix.T)
        y = F.linear(x, matrix, layer.bias)
        if layer.activation is not None:
            return activate(y, layer.activation, layer.gated, residual)
        return y if residual is None else residual.add_(y)

    def _multiply_fp8(
        self, x: Tensor, x_scales: Tensor, matrix: Fp8Matrix, layer: Layer, residual: Tensor | None
    ) -> Tensor:
        if len(x) <= MAX_FUSED_FP8_ROWS or len(matrix.scales) > 1 or layer.outputs % ALIGNMENT:
            return self._matmul(x, x_scales, layer, residual)
        # The scales are left to the epilogue. PyTorch's row-wise scaling is slower, is missing on
        # some cards, and before 2.12 ignores the stream on sm_89. bfloat16 has the range for this.
        one = self._one
        sums = torch.ops.aten._scaled_mm(x, matrix.codes.T, one, one, out_dtype=torch.bfloat16)
        return rescale(sums, x_scales, matrix.scales, layer, self._dtype, residual)
