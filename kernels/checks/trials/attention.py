"""The trials of the vision encoder's RoPE and attention."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...ops import Ops
from ..random_inputs import RandomInputs
from .trial import TOLERANCES, Trial

PIECE_KEYS, OUTLIER_GAIN = 260, 8


@dataclass(frozen=True)
class RotaryTrial(Trial):
    heads: int
    dim: int

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random = RandomInputs(ops)
        projection = random.normal(37, 3, self.heads, self.dim)
        ops.apply_rope(projection[:, 1], *random.angles(37, self.dim))
        yield projection


@dataclass(frozen=True)
class AttentionTrial(Trial):
    heads: int
    kv_heads: int
    dim: int
    batches: tuple[tuple[int, ...], ...] = field(
        default=((1, 201, 64), (64, 16, 36), (70,), (300, 257)), repr=False
    )

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return TOLERANCES[torch.float16 if ops.numerics.int16_vision_attention else ops.dtype]

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random = RandomInputs(ops)
        for lengths in self.batches:
            q, k, v = random.heads(sum(lengths), self.heads, self.kv_heads, self.dim)
            bounds = random.bounds([*lengths])
            yield ops.attention(q.mul_(2), k, v, bounds)
        q, k, v = random.heads(PIECE_KEYS, self.heads, self.kv_heads, self.dim)
        bounds, group = random.bounds([PIECE_KEYS]), self.heads // self.kv_heads
        k[..., 0] *= OUTLIER_GAIN
        yield ops.attention(q[7:40, -group:], k[:, -1:], v[:, -1:], bounds)  # a piece of an image
