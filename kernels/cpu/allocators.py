"""Allocates host memory for weights, KV caches and activations."""

import mmap
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]

LINE_BYTES = 64
HUGE_PAGE_BYTES = 2 << 20
SLAB_BYTES = 64 << 20


def map_pages(size: int, *, huge: bool) -> Bytes:
    """Zeroed memory that takes no RAM until it is written."""
    slack = HUGE_PAGE_BYTES if huge else 0
    pages = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % slack if huge else 0
    return memory[start : start + size]


class WeightSlabs:
    """Lays weights end to end on huge pages, as decoding reads all of them for every token."""

    def __init__(self) -> None:
        self._rest: Bytes = np.empty(0, np.uint8)

    def take(self, size: int) -> Bytes:
        size += -size % LINE_BYTES
        if size > len(self._rest):
            self._rest = map_pages(max(size, SLAB_BYTES), huge=True)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


@dataclass(slots=True)
class _Buffer:
    memory: Bytes
    lease: weakref.ref[Bytes] | None = None  # lives as long as any tensor on the memory


class BufferPool:
    """Float32 tensors whose memory is reused once they and their views are gone.

    The system allocator returns large blocks to the OS, so every op's output would page-fault.
    Sizes are rounded up to a power of two, and only the last `max_per_size` of each are kept.
    """

    def __init__(self, max_per_size: int | None) -> None:
        self._max_per_size = max_per_size
        self._buffers: defaultdict[int, list[_Buffer]] = defaultdict(list)
        self._addresses: set[int] = set()

    def empty(self, *shape: int) -> Tensor:
        if not (size := 4 * prod(shape)):
            return torch.empty(shape, dtype=torch.float32)
        buffer = self._find_free(1 << (max(size, mmap.PAGESIZE) - 1).bit_length())
        lease = buffer.memory[:size]
        buffer.lease = weakref.ref(lease)
        return torch.frombuffer(lease, dtype=torch.float32).view(shape)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._addresses

    def release_all(self) -> None:
        """Lets later tensors share memory with those that are still alive."""
        for buffers in self._buffers.values():
            for buffer in buffers:
                buffer.lease = None

    def _find_free(self, size: int) -> _Buffer:
        buffers = self._buffers[size]
        for buffer in buffers:
            if buffer.lease is None or buffer.lease() is None:
                return buffer
        if len(buffers) == self._max_per_size:
            self._addresses.remove(buffers.pop(0).memory.ctypes.data)
        buffers.append(_Buffer(map_pages(size, huge=size >= HUGE_PAGE_BYTES)))
        self._addresses.add(buffers[-1].memory.ctypes.data)
        return buffers[-1]
