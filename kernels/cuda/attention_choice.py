"""Chooses between Triton's kernels and PyTorch's for long attention, by timing them at start-up."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor

from ..formats import BLOCK_SIZE
from ..ops import CAUSAL, Mask, PagedBatch, Prefill
from .attention import attention
from .paged import paged_attention
from .tiling import GpuInfo
from .torch_attention import efficient_attention, efficient_prefill, flash_attention

Attend = Callable[..., Tensor]
Timer = Callable[[Callable[[], object]], float]

MIN_LONG_RUN, MIN_LONG_PREFILL = 256, 32  # on average; shorter ones stay on Triton
SAMPLE_HEADS, SAMPLE_TOKENS, SAMPLE_QUERIES = 16, 4096, 512
TIMED_CALLS = 3
# PyTorch's must be this much faster, so that noise seldom changes the choice between starts.
MIN_GAIN = 1.1

logger = logging.getLogger("vergence")


class AttentionKernels:
    """Each choice is made in the op's start-up trial, which thus checks the kernel that won."""

    def __init__(
        self, gpu: GpuInfo, dtype: torch.dtype, device: torch.device, timer: Timer | None
    ) -> None:
        """With no `timer`, only Triton runs."""
        self._gpu, self._dtype, self._device, self._timer = gpu, dtype, device, timer
        self._triton_vision = partial(attention, arch=gpu.arch(dtype))
        self._triton_paged = partial(paged_attention, gpu=gpu)
        # Triton's paged kernel gathers keys for free, so it loses only for want of tensor cores.
        self.may_gather = timer is not None and gpu.arch(dtype) == "scalar"
        self._best_vision, self._best_paged = cache(self._time_vision), cache(self._time_paged)

    def vision(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        long = len(k) >= MIN_LONG_RUN * (len(bounds) - 1) and q.shape[1] == k.shape[1]
        attend = self._best_vision(q.shape[2]) if long and self._timer else self._triton_vision
        return attend(q, k, v, bounds)

    def paged(self, q: Tensor, kv_cache: Tensor, batch: PagedBatch, mask: Mask = CAUSAL) -> Tensor:
        long = 0 < MIN_LONG_PREFILL * len(batch.prefills) <= len(q)
        if long and self.may_gather and kv_cache.dtype != torch.int8 and mask == CAUSAL:
            return self._best_paged(q.shape[1], *kv_cache.shape[3:])(q, kv_cache, batch)
        return self._triton_paged(q, kv_cache, batch, mask=mask)

    def _gathered(self, q: Tensor, kv_cache: Tensor, batch: PagedBatch) -> Tensor:
        out = self._triton_paged(q, kv_cache, batch, prefill=False)
        efficient_prefill(q, kv_cache, batch, out)
        return out

    def _time_vision(self, dim: int) -> Attend:
        q, k, v = self._normal(SAMPLE_TOKENS, 3, SAMPLE_HEADS, dim).unbind(1)
        rivals = {"FlashAttention": flash_attention, "memory-efficient": efficient_attention}
        inputs = q, k, v, self._indices(0, SAMPLE_TOKENS)
        return self._fastest("Vision attention", self._triton_vision, rivals, inputs)

    def _time_paged(self, heads: int, kv_heads: int, dim: int) -> Attend:
        blocks = SAMPLE_TOKENS // BLOCK_SIZE
        batch = PagedBatch(
            query_starts=self._indices(0, SAMPLE_QUERIES),
            context_lengths=self._indices(SAMPLE_TOKENS),
            table_rows=self._indices(0),
            block_tables=self._indices(*range(blocks))[None],
            slots=self._indices(),
            prefills=[Prefill(slice(SAMPLE_QUERIES), SAMPLE_TOKENS, 0)],
        )
        q = self._normal(SAMPLE_QUERIES, heads, dim)
        inputs = q, self._normal(2, blocks, BLOCK_SIZE, kv_heads, dim), batch
        rivals = {"memory-efficient": self._gathered}
        return self._fastest("Prefill attention", self._triton_paged, rivals, inputs)

    def _fastest(
        self, work: str, ours: Attend, rivals: dict[str, Attend], inputs: tuple[object, ...]
    ) -> Attend:
        assert self._timer
        seconds = {"Triton": self._timer(partial(ours, *inputs))}
        for name, rival in rivals.items():
            with suppress(RuntimeError):  # each refuses some cards, dtypes and head sizes
                seconds[name] = self._timer(partial(rival, *inputs))
        best = min(seconds, key=lambda name: seconds[name] * (MIN_GAIN if name in rivals else 1))
        times = ", ".join(f"{name} {1e3 * each:.2f} ms" for name, each in seconds.items())
        logger.info("%s uses the %s kernel (%s)", work, best, times)
        return rivals.get(best, ours)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)

    def _indices(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)


def time_on_gpu(run: Callable[[], object]) -> float:
    """The seconds of one call, after one that compiles it."""
    run()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(TIMED_CALLS):
        run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / TIMED_CALLS
