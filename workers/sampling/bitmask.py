"""Applies llguidance's token bitmasks to logits.

A mask is unpacked a byte at a time, by table lookup. On a CPU that is several times faster than
`llguidance.numpy.apply_token_bitmask_inplace`, which shifts out each bit.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..hardware.transfer import upload

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
BIASES_BY_BYTE = np.where(_BITS, 0, -np.inf).astype(np.float32)  # [256, 8]


def apply_bitmask(logits: Tensor, indices: list[int], bitmask: np.ndarray) -> None:
    """In each of these rows of logits, sets to -inf what its mask forbids or does not cover."""
    covered = min(logits.shape[1], 32 * bitmask.shape[1])
    apply = _apply_on_host if logits.is_cpu else _apply_on_device
    apply(logits, indices, bitmask.view(np.uint8), covered)


def _apply_on_host(logits: Tensor, indices: list[int], masks: np.ndarray, covered: int) -> None:
    """Row by row, so that the unpacked mask stays in the CPU cache."""
    rows = logits.numpy()
    for index, mask in zip(indices, masks, strict=True):
        rows[index, :covered] += BIASES_BY_BYTE.take(mask, axis=0).ravel()[:covered]
        rows[index, covered:] = -np.inf


def _apply_on_device(logits: Tensor, indices: list[int], masks: np.ndarray, covered: int) -> None:
    """Uploads all the masks at once, still packed. The launches do not grow with the batch."""
    device = logits.device
    at, packed = upload(indices, device), upload(masks, device, torch.uint8)
    biases = _biases_on(device).index_select(0, packed.flatten().int()).view(len(indices), -1)
    logits[:, :covered].index_add_(0, at, biases[:, :covered])
    logits[:, covered:].index_fill_(0, at, -torch.inf)


@cache
def _biases_on(device: torch.device) -> Tensor:
    return upload(BIASES_BY_BYTE, device, torch.float32)
