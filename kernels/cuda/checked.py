"""Lets a kernel serve only once it has agreed with the reference, on this GPU and at its sizes.

The sizes are the model's, so each trial runs when its op is first asked for. That is at start-up,
while the weights load and the largest step is measured.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import LinearSpec, Norm, Ops, PagedBatch
from ..reference import ReferenceOps
from .ops import CudaOps
from .trials import (
    WIDEST_FUSED_NORM,
    AttentionTrial,
    CacheTrial,
    LinearTrial,
    NormTrial,
    RotaryTrial,
    Trial,
)

logger = logging.getLogger("vergence")


class OwnedLayer(NamedTuple):
    ops: Ops[Any, Any]
    packed: Any


class CheckedOps(Ops[OwnedLayer, Tensor]):
    def __init__(self, kernels: CudaOps, report_progress: Callable[[], None]) -> None:
        super().__init__(kernels.description, kernels.device, kernels.numerics)
        self._kernels = kernels
        self._reference = ReferenceOps(self.numerics, self.device)
        self._report_progress = report_progress
        self._winners: dict[Trial, Ops[Any, Any]] = {}
        self._read_on_host = False  # the reference's attention does, which a graph cannot hold

    def pack_linear(self, spec: LinearSpec) -> OwnedLayer:
        ops = self._winner(LinearTrial.of(spec, self._kernels.family))
        return OwnedLayer(ops, ops.pack_linear(spec))

    def linear(
        self, x: Tensor, layer: OwnedLayer, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if norm and x.shape[1] > WIDEST_FUSED_NORM:  # the layer's trial did not cover it
            x, norm = self.normalize(x, norm), None
        return layer.ops.linear(x, layer.packed, norm, residual)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return self._winner(NormTrial(norm.kind, tuple(x.shape[1:]))).normalize(x, norm)

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        self._winner(RotaryTrial(x.shape[1], x.shape[2])).apply_rope(x, cos, sin)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        ops = self._winner(AttentionTrial(q.shape[1], k.shape[1], q.shape[2]))
        self._read_on_host |= ops is self._reference
        return ops.attention(q, k, v, bounds)

    def allocate_cache(self, blocks: int, block_size: int, kv_heads: int, dim: int) -> Tensor:
        return self._kernels.allocate_cache(blocks, block_size, kv_heads, dim)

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
        self._owner(q, cache).rope_and_cache(q, k, v, cos, sin, cache, slots)

    def paged_attention(self, q: Tensor, cache: Tensor, batch: PagedBatch) -> Tensor:
        ops = self._owner(q, cache)
        self._read_on_host |= ops is self._reference
        return ops.paged_attention(q, cache, batch)

    def record(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Runs it once either way, so that ranks stay in step if only some of them fell back."""
        if not (graphs := self._kernels.graphs):
            return forward
        self._read_on_host = False
        result = graphs.warm_up(forward)
        self._report_progress()
        return forward if self._read_on_host else graphs.capture(forward, result)

    def _owner(self, q: Tensor, cache: Tensor) -> Ops[Any, Any]:
        """The one back end that both writes and reads a cache."""
        return self._winner(CacheTrial(q.shape[1], cache.shape[3], q.shape[2]))

    def _winner(self, trial: Trial) -> Ops[Any, Any]:
        if (ops := self._winners.get(trial)) is None:
            if fault := self._fault(trial):
                logger.warning(
                    "A GPU KERNEL FAILED ITS CHECK, and plain PyTorch takes its place: answers "
                    "stay right, but may be many times slower. Please report this, with the "
                    "output of `make gpu-check`. %s on %s in %s: %s",
                    *(trial, self.description, self.dtype, fault),
                )
            ops = self._winners[trial] = self._reference if fault else self._kernels
            torch.cuda.empty_cache()  # or weights would be cut from its blocks, and strand the rest
            self._report_progress()
        return ops

    def _fault(self, trial: Trial) -> str | None:
        try:
            error = trial.error(self._kernels, self._reference)
        except torch.OutOfMemoryError:
            raise  # no fault of the kernel's, and the reference needs more
        except Exception as failure:  # the compiler and the driver raise many kinds
            return f"{type(failure).__name__}: {failure}"
        tolerance = trial.tolerance(self._kernels)
        return None if error <= tolerance else f"off by {error:.2g}, beyond {tolerance:.2g}"
