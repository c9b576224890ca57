"""LoRA: every adapter's low-rank update of one linear layer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .formats import Activation

RANK_MULTIPLE = 4
MAX_TILE_COLUMNS = 256


class Segment(NamedTuple):
    """Outputs that come from one of the checkpoint's layers, of which a fused layer has several."""

    start: int
    stop: int
    group: int  # which of those layers it is


@dataclass(frozen=True, slots=True)
class LoraSpec:
    """The adapters lie one after another along the rank. Slot 0 is the base, whose rank is 0."""

    down: Tensor  # A: [total rank, groups, inputs]
    up: Tensor  # B, transposed and scaled: [total rank, outputs]
    starts: list[int]  # slot s has the ranks from starts[s] to starts[s + 1], by RANK_MULTIPLE
    segments: list[Segment]  # the outputs that any adapter changes
    activation: Activation | None = None  # of the layer, which must leave it to this op
    gated: bool = False

    @property
    def max_rank(self) -> int:
        return max(stop - start for start, stop in zip(self.starts, self.starts[1:], strict=False))

    def tables(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """`starts`, and the segments cut into tiles [tiles, 3], in int32."""
        tiles = [
            (at, min(at + MAX_TILE_COLUMNS, stop), group)
            for start, stop, group in self.segments
            for at in range(start, stop, MAX_TILE_COLUMNS)
        ]
        first, second = (torch.tensor(x, dtype=torch.int32) for x in (self.starts, tiles))
        return first.to(device), second.to(device)
