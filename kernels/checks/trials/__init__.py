"""Short workloads that tell whether a back end agrees with the reference.

Kernels are compiled for particular sizes, so a trial holds those sizes, and takes every code path
that serving can. A new op needs a trial, and an entry in one of the tables here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .attention import AttentionTrial, RotaryTrial
from .kv_cache import CacheTrial
from .linear import MAX_FUSED_NORM_WIDTH, LinearTrial, NormTrial
from .trial import INT8_TOLERANCE, TOLERANCES, LayerTrial, Op, Trial

__all__ = [
    "GUARDS",
    "INT8_TOLERANCE",
    "LAYER_TRIALS",
    "MAX_FUSED_NORM_WIDTH",
    "TOLERANCES",
    "AttentionTrial",
    "CacheTrial",
    "Guard",
    "LayerTrial",
    "LinearTrial",
    "NormTrial",
    "Op",
    "RotaryTrial",
    "Trial",
]


class Guard(NamedTuple):
    """Says which trial a call of an op must have passed."""

    trial: Callable[..., Trial]
    sizes: Callable[..., tuple[Any, ...]]  # from the op's arguments to the trial's
    reference_syncs: bool = False  # it reads tensors on the host, which a graph cannot capture


def _cache_sizes(q: Tensor, cache: Tensor) -> tuple[int, int, int]:
    _, heads, dim = q.shape
    return heads, cache.shape[3], dim


GUARDS = {
    "normalize": Guard(NormTrial, lambda x, norm: (norm.kind, tuple(x.shape)[1:])),
    "apply_rope": Guard(RotaryTrial, lambda x, cos, sin: tuple(x.shape)[1:]),
    "attention": Guard(
        AttentionTrial,
        lambda q, k, v, bounds: (q.shape[1], k.shape[1], q.shape[2]),
        reference_syncs=True,
    ),
    "rope_and_cache": Guard(
        CacheTrial, lambda q, k, v, cos, sin, cache, slots: _cache_sizes(q, cache)
    ),
    "paged_attention": Guard(
        CacheTrial, lambda q, cache, batch: _cache_sizes(q, cache), reference_syncs=True
    ),
}
# Ops of the form NAME(x, layer, ...), whose layer comes from pack_NAME(spec).
LAYER_TRIALS: dict[str, type[LayerTrial]] = {"linear": LinearTrial}
