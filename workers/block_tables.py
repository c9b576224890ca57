"""Each row's blocks in one pool of the KV cache, on the host and on the device."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..engine.protocol import BLOCK_SIZE
from .hardware.transfer import upload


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
        offsets, blocks, device = [], [], self.on_device.device
        for row, new in additions:
            first = row * self._host.shape[1] + self._lengths[row]
            offsets += range(first, first + len(new))
            blocks += new
            self._lengths[row] += len(new)
        if blocks:
            self._host.flat[offsets] = blocks
            values = upload(blocks, device, torch.int32)
            self.on_device.view(-1).index_copy_(0, upload(offsets, device), values)

    def slots(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self._host[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
