"""Short workloads that tell whether a back end agrees with the reference.

Kernels are compiled for particular sizes, so a trial holds those sizes, and takes every code path
that serving can. A new op needs a trial, and an entry in one of the tables here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops import CAUSAL, Mask
from .attention import AttentionTrial, RotaryTrial
from .delta_net import DeltaNetTrial
from .experts import ExpertsTrial, GateTrial
from .kv_cache import CacheTrial
from .linear import MAX_FUSED_NORM_WIDTH, LinearTrial, NormTrial
from .lora import LoraTrial
from .sampler import SampleTrial
from .trial import INT8_TOLERANCE, TOLERANCES, LayerTrial, Op, Trial

__all__ = [
    "GUARDS",
    "INT8_TOLERANCE",
    "LAYER_TRIALS",
    "MAX_FUSED_NORM_WIDTH",
    "TOLERANCES",
    "AttentionTrial",
    "CacheTrial",
    "DeltaNetTrial",
    "ExpertsTrial",
    "GateTrial",
    "Guard",
    "LayerTrial",
    "LinearTrial",
    "LoraTrial",
    "NormTrial",
    "Op",
    "RotaryTrial",
    "SampleTrial",
    "Trial",
]


class Guard(NamedTuple):
    """Says which trial a call of an op must have passed."""

    trial: Callable[..., Trial]
    sizes: Callable[..., tuple[Any, ...]]  # from the op's arguments to the trial's
    reference_syncs: bool = False  # it reads tensors on the host, which a graph cannot capture


def _cache_sizes(q: Tensor, cache: Tensor, mask: Mask) -> tuple[int, int, int, bool, Mask]:
    _, heads, dim = q.shape
    return heads, cache.shape[3], dim, cache.dtype == torch.int8, mask


GUARDS = {
    "normalize": Guard(
        NormTrial,
        lambda x, norm, residual=None: (norm.kind, tuple(x.shape)[1:], residual is not None),
    ),
    "apply_rope": Guard(RotaryTrial, lambda x, cos, sin: tuple(x.shape)[1:]),
    "attention": Guard(
        AttentionTrial,
        # No kernel is compiled for the count of heads, and a piece of an image may have only one.
        lambda q, k, v, bounds: (2 * q.shape[1] // k.shape[1], 2, q.shape[2]),
        reference_syncs=True,
    ),
    "rope_and_cache": Guard(
        CacheTrial,
        lambda q, k, v, cos, sin, cache, slots, mask=CAUSAL: _cache_sizes(q, cache, mask),
    ),
    "paged_attention": Guard(
        CacheTrial,
        lambda q, cache, batch, mask=CAUSAL: _cache_sizes(q, cache, mask),
        reference_syncs=True,
    ),
    "gate": Guard(GateTrial, lambda x, gates, kind: (x.shape[1], gates.shape[1], kind)),
    "delta_net": Guard(
        DeltaNetTrial, lambda x, gates, layer, state, batch: layer.sizes, reference_syncs=True
    ),
    "sample": Guard(SampleTrial, lambda logits, draws, bitmask: (logits.shape[1],)),
}
# Ops of the form NAME(x, layer, ...), whose layer comes from pack_NAME(spec).
LAYER_TRIALS: dict[str, type[LayerTrial]] = {
    "linear": LinearTrial,
    "lora": LoraTrial,
    "experts": ExpertsTrial,
}
