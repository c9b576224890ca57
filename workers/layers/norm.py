"""Loads a norm. The kernels apply it, usually fused into the linear layer that follows."""

from typing import Literal

import torch

from ...kernels.ops import Norm
from ..loading.weights import Weights


def unit_norm(weights: Weights, width: int, eps: float) -> Norm:
    """An RMSNorm with no weights of its own."""
    return Norm(
        "rms", torch.ones(width, dtype=weights.ops.dtype, device=weights.ops.device), None, eps
    )


def load_norm(weights: Weights, kind: Literal["rms", "layer"], width: int, eps: float) -> Norm:
    bias = weights.load("bias", width) if kind == "layer" else None
    return Norm(kind, weights.load("weight", width), bias, eps)
