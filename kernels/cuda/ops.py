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
from .attention import attention
from .graphs import CudaGraphs
from .kv_cache import apply_rope, rope_and_cache
from .linear import LinearKernels
from .norm import prepare
from .packing import Layer
from .paged import paged_attention
from .tiling import Arch, GpuInfo


class CudaOps(Ops[Layer, Tensor]):
    def __init__(self, numerics: Numerics, device: torch.device, gpu: GpuInfo) -> None:
        """Under Triton's interpreter the device is the CPU, and `gpu` may describe any GPU."""
        super().__init__(f"Triton for sm_{gpu.capability}, and cuBLAS", device, numerics)
        self.arch: Arch = gpu.arch(self.dtype)
        self.graphs = CudaGraphs(device) if device.type == "cuda" else None
        self._gpu = gpu
        self._linear = LinearKernels(numerics, device, gpu)
        self.quantized_batch_sizes = self._linear.batch_sizes

    def pack_linear(self, spec: LinearSpec) -> Layer:
        return self._linear.pack(spec)

    def linear(
        self, x: Tensor, layer: Layer, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self._linear(x, layer, norm, residual)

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
