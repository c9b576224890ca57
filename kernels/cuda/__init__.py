"""The back end for NVIDIA GPUs."""

from collections.abc import Callable
from typing import Any

import torch

from ..checks.checked import with_fallback
from ..formats import Numerics
from ..ops import Ops
from .ops import CudaOps
from .tiling import GpuInfo

__all__ = ["CudaOps", "GpuInfo", "select_cuda_ops"]


def select_cuda_ops(
    numerics: Numerics, device: torch.device, report_progress: Callable[[], None]
) -> Ops[Any, Any]:
    """The Triton kernels, each of which falls back to the reference if it fails its trial."""
    kernels = CudaOps(numerics, device, GpuInfo.of(device))
    return with_fallback(kernels, report_progress, kernels.graphs)
