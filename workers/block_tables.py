"""Each row's blocks in one pool of the KV cache, on the host and on the device."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..engine.protocol import BLOCK_SIZE
from .scatter import scatter


class BlockTables:
    """The last row is for padding, and has only the spare block."""

    def __init__(self, height: int, width: int, spare_block: int, device: torch.device) -> None:
        self._host = np.zeros((height, width), np.int32)
        self._host[-1] = spare_block
        self._lengths = [0] * height
        self.on_device = torch.tensor(self._host, device=device)

    def clear(self, row: int) -> None:
        self._lengths[row] = 0

    def extend(self, additions: Iterable[tuple[int, Sequence[int]]]) -> None:
        """Appends blocks to rows."""
        offsets, blocks = [], []
        for row, new in additions:
            first = row * self._host.shape[1] + self._lengths[row]
            offsets += range(first, first + len(new))
            blocks += new
            self._lengths[row] += len(new)
        if blocks:
            self._host.flat[offsets] = blocks
            scatter(self.on_device, offsets, blocks)

    def slots(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self._host[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE

    def slot(self, row: int, position: int) -> int:
        return self._host.item(row, position // BLOCK_SIZE) * BLOCK_SIZE + position % BLOCK_SIZE
