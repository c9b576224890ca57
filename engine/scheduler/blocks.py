"""Allocates the KV cache's blocks, and finds cached ones by their keys."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

from ..protocol import BLOCK_SIZE


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class BlockPool:
    """Every block is in use, cached but idle, or free; the three always add up to the total."""

    def __init__(self, total: int) -> None:
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free = list(reversed(range(total)))  # a stack, so that little memory is touched
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks for `keys`, up to the first miss."""
        blocks = []
        for key in keys:
            if key not in self._block_of:
                break
            blocks.append(self._block_of[key])
        return blocks

    def available_after_sharing(self, shared: list[int]) -> int:
        """How many blocks could be allocated once these cached ones are shared."""
        return self.available - sum(block in self._idle for block in shared)

    def freed_by_each(self, tables: Iterable[list[int]], shared: list[int]) -> Iterator[int]:
        """How many more blocks each table would free, if they were released in this order."""
        releases = Counter(dict.fromkeys(shared, -1))
        for table in tables:
            releases.update(table)
            yield sum(releases[block] == self._ref_counts[block] for block in table)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.share(blocks)
        return blocks

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prefix is evicted after its continuations
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def cache(self, block: int, key: bytes) -> None:
        """Adds a full block to the prefix cache. It is in use, and will not be written again."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def uncache(self, blocks: list[int]) -> None:
        """Withdraws blocks that are in use from the prefix cache."""
        for block in blocks:
            if block in self._key_of:
                del self._block_of[self._key_of.pop(block)]

    def discard(self, keys: Iterable[bytes]) -> None:
        """Withdraws these keys' blocks from the prefix cache, whether in use or idle."""
        blocks = [self._block_of[key] for key in keys if key in self._block_of]
        self.uncache(blocks)
        for block in blocks:
            if block in self._idle:
                del self._idle[block]
                self._free.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        self.uncache([block])
        return block
