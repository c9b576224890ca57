"""A model of PyTorch's CUDA caching allocator, with its default settings."""

from collections.abc import Hashable
from dataclasses import dataclass, field

MIB = 1 << 20
BLOCK_ALIGNMENT = 512
MAX_SMALL_BLOCK, SMALL_SEGMENT = MIB, 2 * MIB
MIN_OWN_SEGMENT, SHARED_SEGMENT = 10 * MIB, 20 * MIB
SEGMENT_ALIGNMENT = 2 * MIB


@dataclass(eq=False)
class Segment:
    """One cudaMalloc. Its blocks serve only its own pool, and only their own size class."""

    pool: Hashable
    small: bool
    size: int
    blocks: dict[int, int] = field(default_factory=dict)  # those in use: size by offset

    def gaps(self) -> list[tuple[int, int]]:
        """The size and offset of each free stretch."""
        starts = sorted(self.blocks)
        ends = [0, *(start + self.blocks[start] for start in starts)]
        return [(stop - at, at) for at, stop in zip(ends, [*starts, self.size], strict=True)]


class CachingAllocator:
    def __init__(self) -> None:
        self._segments: list[Segment] = []
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0

    def allocate(self, size: int, pool: Hashable) -> tuple[Segment, int]:
        """Takes the best fit in the pool, which is a stream's or a set of graphs'."""
        size = _round_up(size, BLOCK_ALIGNMENT)
        small = size <= MAX_SMALL_BLOCK
        segments = [each for each in self._segments if each.pool == pool and each.small == small]
        fits = [(gap, at, each) for each in segments for gap, at in each.gaps() if gap >= size]
        if fits:
            gap, offset, segment = min(fits, key=lambda fit: fit[0])
        else:
            gap, offset = _segment_size(size), 0
            self._segments.append(segment := Segment(pool, small, gap))
            self.reserved += gap
        # A large block keeps a remainder that is too small to be a large block itself.
        segment.blocks[offset] = size if small or gap - size > MAX_SMALL_BLOCK else gap
        self.allocated += segment.blocks[offset]
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return segment, offset

    def free(self, segment: Segment, offset: int) -> None:
        self.allocated -= segment.blocks.pop(offset)

    def empty_cache(self, held_pools: set[Hashable]) -> None:
        """Returns the unused segments to the driver, except those of pools that graphs hold."""
        self._segments = [each for each in self._segments if each.blocks or each.pool in held_pools]
        self.reserved = sum(each.size for each in self._segments)

    def reset_peaks(self) -> None:
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved


def _segment_size(block: int) -> int:
    if block <= MAX_SMALL_BLOCK:
        return SMALL_SEGMENT
    return SHARED_SEGMENT if block < MIN_OWN_SEGMENT else _round_up(block, SEGMENT_ALIGNMENT)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
