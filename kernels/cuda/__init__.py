"""The back end for NVIDIA GPUs."""

from collections.abc import Callable
from typing import Any

import torch

from ..formats import Numerics
from ..ops import Ops
from .checked import CheckedOps
from .chip import Chip
from .ops import CudaOps

__all__ = ["CheckedOps", "Chip", "CudaOps", "select_cuda_ops"]


def select_cuda_ops(
    numerics: Numerics, device: torch.device, report_progress: Callable[[], None]
) -> Ops[Any, Any]:
    """The kernels, each of which gives way to the reference if it fails its check."""
    return CheckedOps(CudaOps(numerics, device, Chip.of(device)), report_progress)
