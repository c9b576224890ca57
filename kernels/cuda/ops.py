"""The op interface on an NVIDIA GPU: Triton kernels, with cuBLAS for float matmuls.

No op reads a tensor's values on the host, and grids depend only on shapes, so a step can be
captured as a CUDA graph.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import Numerics
from ..ops import LinearSpec, Norm, Ops, PagedBatch
from .activation import activate
from .attention import attention
from .graphs import CudaGraphs
from .kv_cache import apply_rope, rope_and_cache
from .matmul import MAX_FUSED_DEQUANT_ROWS, QuantizedMatmul, batch_sizes_for
from .norm import prepare, prepare_int8
from .packing import CUBLAS_ALIGNMENT, GroupedMatrix, Int8Matrix, Layer, pack_layer, pad_inputs
from .paged import paged_attention
from .tiling import Arch, GpuInfo
from .unpacking import dequantize


class CudaOps(Ops[Layer, Tensor]):
    def __init__(self, numerics: Numerics, device: torch.device, gpu: GpuInfo) -> None:
        """Under Triton's interpreter the device is the CPU, and `gpu` may describe any GPU."""
        super().__init__(f"Triton for sm_{gpu.capability}, and cuBLAS", device, numerics)
        self.arch: Arch = gpu.arch(self.dtype)
        self.quantized_batch_sizes = batch_sizes_for(self.arch)
        self.graphs = CudaGraphs(device) if device.type == "cuda" else None
        self._gpu = gpu
        self._matmul = QuantizedMatmul(gpu, self.dtype, device)

    def pack_linear(self, spec: LinearSpec) -> Layer:
        return pack_layer(spec, self.dtype, self.device, self.arch)

    def linear(
        self, x: Tensor, layer: Layer, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if isinstance(matrix := layer.matrix, Int8Matrix):
            return self._matmul(*prepare_int8(x, norm, layer.order), layer, residual)
        x = prepare(x, norm, layer.order)
        if not isinstance(matrix, GroupedMatrix):
            x = pad_inputs(x, CUBLAS_ALIGNMENT)
        elif len(x) <= MAX_FUSED_DEQUANT_ROWS[self.arch]:
            return self._matmul(x, None, layer, residual)
        else:
            matrix = dequantize(matrix, x.shape[1], self.dtype)
        if residual is not None and layer.bias is None and layer.activation is None:
            return residual.addmm_(x, matrix.T)
        y = F.linear(x, matrix, layer.bias)
        if layer.activation is not None:
            return activate(y, layer.activation, layer.gated, residual)
        return y if residual is None else residual.add_(y)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return prepare(x, norm)

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        apply_rope(x, cos, sin)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        one_turing_run = self.arch == "scalar" and len(bounds) == 2 and q.shape == k.shape
        if one_turing_run or len(q) < len(k):
            # SDPA uses Turing's tensor cores, unlike Triton, but cannot take runs of mixed lengths.
            q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
            return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
        return attention(q, k, v, bounds, self.arch)

    def allocate_cache(self, blocks: int, block_size: int, kv_heads: int, dim: int) -> Tensor:
        width = self.numerics.kv_head_bytes(dim) // self.kv_dtype.itemsize
        size = (2, blocks, block_size, kv_heads, width)
        return torch.empty(size, dtype=self.kv_dtype, device=self.device)

    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> None:
        rope_and_cache(q, k, v, cos, sin, cache, slots)

    def paged_attention(self, q: Tensor, cache: Tensor, batch: PagedBatch) -> Tensor:
        return paged_attention(q, cache, batch, self._gpu)

    def record(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graphs = self.graphs
        return graphs.capture(forward, graphs.warm_up(forward)) if graphs else forward
