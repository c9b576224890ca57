"""The op interface on an NVIDIA GPU: Triton kernels, with cuBLAS for products of floats.

No op reads a tensor's values on the host, and grids follow from shapes alone.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import Numerics
from ..ops import LinearSpec, Norm, Ops, PagedBatch
from .activation import activate
from .attention import attention
from .cache import apply_rope, rope_and_cache
from .chip import Chip, Family
from .graphs import Graphs
from .matmul import MOST_GROUPED_ROWS, Multiplier
from .norm import prepare, prepare_int8
from .packing import CUBLAS_ALIGNMENT, GroupedMatrix, Int8Matrix, Layer, pack_layer, pad_inputs
from .paged import paged_attention
from .unpacking import dequantize


class CudaOps(Ops[Layer, Tensor]):
    def __init__(self, numerics: Numerics, device: torch.device, chip: Chip) -> None:
        """Triton's interpreter takes tensors on the CPU, with the tiles of any chip."""
        super().__init__(f"Triton for sm_{chip.capability}, and cuBLAS", device, numerics)
        self.family: Family = chip.family(self.dtype)
        self.graphs = Graphs(device) if device.type == "cuda" else None
        self._chip = chip
        self._multiply = Multiplier(chip, self.dtype, device)

    def pack_linear(self, spec: LinearSpec) -> Layer:
        return pack_layer(spec, self.dtype, self.device, self.family)

    def linear(
        self, x: Tensor, layer: Layer, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if isinstance(matrix := layer.matrix, Int8Matrix):
            return self._multiply(*prepare_int8(x, norm, layer.order), layer, residual)
        x = prepare(x, norm, layer.order)
        if not isinstance(matrix, GroupedMatrix):
            x = pad_inputs(x, CUBLAS_ALIGNMENT)
        elif len(x) <= MOST_GROUPED_ROWS[self.family]:
            return self._multiply(x, None, layer, residual)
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
        if self.family == "scalar" and len(bounds) == 2 and q.shape == k.shape:
            # PyTorch's does use Turing's tensor cores, but takes only runs of one length.
            q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
            return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
        return attention(q, k, v, bounds, self.family)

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
        return paged_attention(q, cache, batch, self._chip)

    def record(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graphs = self.graphs
        return graphs.capture(forward, graphs.warm_up(forward)) if graphs else forward
