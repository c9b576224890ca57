"""The op interface on an NVIDIA GPU: Triton kernels, with cuBLAS for float matmuls.

No op reads a tensor's values on the host, and grids depend only on shapes, so a step can be
captured as a CUDA graph.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..delta_net import DeltaLayer, DeltaState
from ..formats import Gate, Numerics
from ..lora import LoraSpec
from ..ops import CAUSAL, ExpertsSpec, LinearSpec, Mask, Norm, Ops, PagedBatch
from ..reference import empty_cache
from ..sampling import Draw
from .attention_choice import AttentionKernels, time_on_gpu
from .delta_net import delta_net
from .experts import Experts, experts, pack_experts
from .gate import gate
from .graphs import CudaGraphs
from .kv_cache import apply_rope, rope_and_cache
from .linear import LinearKernels
from .lora import Lora, lora, pack_lora
from .norm import add_normalized, prepare
from .packing import Layer
from .sampler import sample
from .tiling import Arch, GpuInfo


class CudaOps(Ops[Layer, Tensor]):
    def __init__(self, numerics: Numerics, device: torch.device, gpu: GpuInfo) -> None:
        """Under Triton's interpreter the device is the CPU, and `gpu` may describe any GPU."""
        super().__init__(f"Triton for sm_{gpu.capability}, and cuBLAS", device, numerics)
        self._gpu = gpu
        self.arch: Arch = gpu.arch(self.dtype)
        self.graphs = CudaGraphs(device) if device.type == "cuda" else None
        timer = time_on_gpu if device.type == "cuda" else None
        self._attention = AttentionKernels(gpu, self.dtype, device, timer)
        self.records_prefill = not self._attention.may_gather
        self._linear = LinearKernels(numerics, device, gpu)
        self.quantized_batch_sizes = self._linear.batch_sizes

    def pack_linear(self, spec: LinearSpec) -> Layer:
        return self._linear.pack(spec)

    def linear(
        self, x: Tensor, layer: Layer, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self._linear(x, layer, norm, residual)

    def weight_rows(self, ids: Tensor, layer: Layer) -> Tensor:
        matrix = layer.matrix
        assert isinstance(matrix, Tensor)
        return matrix[:, : matrix.shape[1] - layer.padding[1]].index_select(0, ids)

    def pack_lora(self, spec: LoraSpec) -> Lora:
        return pack_lora(spec, self.dtype, self.device)

    def lora(
        self, x: Tensor, layer: Lora, slots: Tensor, y: Tensor, norm: Norm | None = None
    ) -> Tensor:
        return lora(prepare(x, norm), layer, slots, y)

    def pack_experts(self, spec: ExpertsSpec) -> Experts:
        return pack_experts(spec, self.dtype, self.device, self._gpu)

    def experts(
        self, x: Tensor, layer: Experts, scores: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        return experts(x, layer, scores, residual, self.arch)

    def gate(self, x: Tensor, gates: Tensor, kind: Gate) -> None:
        gate(x, gates, kind)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return prepare(x, norm) if residual is None else add_normalized(x, norm, residual)

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        apply_rope(x, cos, sin)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        return self._attention.vision(q, k, v, bounds)

    def allocate_cache(
        self, blocks: int, block_size: int, kv_heads: int, dim: int, allow_int8: bool = True
    ) -> Tensor:
        numerics = self.numerics.for_cache(allow_int8)
        return empty_cache(numerics, self.device, blocks, block_size, kv_heads, dim)

    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: Tensor,
        slots: Tensor,
        mask: Mask = CAUSAL,
    ) -> None:
        rope_and_cache(q, k, v, cos, sin, cache, slots)

    def paged_attention(
        self, q: Tensor, cache: Tensor, batch: PagedBatch, mask: Mask = CAUSAL
    ) -> Tensor:
        return self._attention.paged(q, cache, batch, mask)

    def delta_net(
        self, x: Tensor, gates: Tensor, layer: DeltaLayer, state: DeltaState, batch: PagedBatch
    ) -> Tensor:
        return delta_net(x, gates, layer, state, batch, self.arch)

    def sample(self, logits: Tensor, draws: Sequence[Draw], bitmask: Tensor | None) -> Tensor:
        return sample(logits, draws, bitmask)

    def record(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graphs = self.graphs
        return graphs.capture(forward, graphs.warm_up(forward)) if graphs else forward
