"""The trials of the vision encoder's RoPE and attention."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...ops import Ops
from ..random_inputs import RandomInputs
from .trial import TOLERANCES, Trial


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
        default=((1, 201, 64), (64, 16, 36), (70,)), repr=False
    )

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return TOLERANCES[torch.float16 if ops.numerics.int16_vision_attention else ops.dtype]

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random = RandomInputs(ops)
        for lengths in self.batches:
            q, k, v = random.heads(sum(lengths), self.heads, self.kv_heads, self.dim)
            yield ops.attention(q.mul_(2), k, v, random.bounds([*lengths]))
