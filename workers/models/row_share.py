"""Sequence parallelism: ranks that each hold the whole encoder divide one item's patches."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..hardware.transfer import upload
from ..ranks import Ranks


class Runs(NamedTuple):
    """Patches attend within runs, which are items or windows."""

    bounds: Tensor  # int32, like cu_seqlens
    total: int  # how many there are on all ranks together


class RowShare:
    """This rank's range of the patches, which for a lone rank is all of them.

    Every share is padded to the longest, so that all ranks take the same pieces.
    """

    def __init__(self, ranks: Ranks, cuts: np.ndarray) -> None:
        """`cuts` are the rows between which it may cut, from 0 to their total."""
        self.total = int(cuts[-1])
        edges = cuts[cuts.searchsorted(np.linspace(0, self.total, ranks.size + 1))]
        self._ranks = ranks
        self._counts: list[int] = np.diff(edges).tolist()
        self._start, self._stop = edges[ranks.rank : ranks.rank + 2].tolist()
        self._padded = max(self._counts)

    def take(self, x: Tensor) -> Tensor:
        if self._ranks.size == 1:
            return x
        own = x[self._start : self._stop]
        return F.pad(own, (0, 0, 0, self._padded - len(own)))

    def gather(self, x: Tensor) -> Tensor:
        """The inverse of `take`. Several patches may have been merged into each row of x."""
        return self._ranks.all_gather_rows(x, [n * len(x) // self._padded for n in self._counts])

    def runs(self, starts: np.ndarray, device: torch.device) -> Runs:
        """One run spans all the shares. Of several, each must lie within a share."""
        total = len(starts) - 1
        if total > 1:  # the padding is a run of its own
            starts = np.union1d(starts.clip(self._start, self._stop) - self._start, self._padded)
        return Runs(upload(starts, device, torch.int32), total)
