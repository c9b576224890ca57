"""The blocks of sliding-window layers, which a request gives up as they leave its window."""

from collections.abc import Iterable

from ..protocol import BLOCK_SIZE, Chunk, Limits
from .blocks import BlockPool, blocks_for
from .request import Request, RunningRequest


class Windows:
    """A pool beside the main one, whose blocks go by the same keys.

    A run reserves as many blocks as it has in the main pool, up to one window's worth. What a step
    takes beyond those is set aside once, and comes back when the step is planned. So only
    reserving can fail, and that is decided along with the main pool's blocks.
    """

    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self._pool = BlockPool(limits.window_blocks)
        self._window, self._most = limits.window, limits.blocks_per_window
        self._caching = prefix_caching
        self.unreserved = limits.window_blocks - limits.window_blocks_per_step

    def share_of(self, blocks: int) -> int:
        """What a run with this many blocks in the main pool reserves."""
        return min(blocks, self._most)

    def room_for(self, run: RunningRequest, blocks: int) -> int:
        """How many of these further blocks of the main pool the run may have."""
        wanted = self.share_of(len(run.block_table) + blocks) - run.reserved_window_blocks
        return blocks if wanted <= self.unreserved else self.unreserved

    def reserve(self, run: RunningRequest) -> None:
        share = self.share_of(len(run.block_table))
        self.unreserved -= share - run.reserved_window_blocks
        run.reserved_window_blocks = share

    def usable_blocks(self, request: Request, cached_blocks: int) -> int:
        """The most of the request's cached blocks after which a whole window is cached too."""
        usable = cached_blocks
        for index in reversed(range(cached_blocks)):
            if index < self._first_block(usable * BLOCK_SIZE):
                break
            if not self._pool.find_prefix([request.block_key(index)]):
                usable = index
        return usable

    def admit(self, run: RunningRequest) -> None:
        run.first_window_block = first = self._first_block(run.num_scheduled)
        hits = self._pool.find_prefix(map(run.request.block_key, range(first, run.cached_blocks)))
        self._pool.share(hits)
        run.window_table = [0] * first + hits
        self.reserve(run)

    def extend(self, run: RunningRequest, chunk: Chunk) -> list[int]:
        """Takes the blocks that a chunk writes. Returns the entries that the workers lack."""
        needed = blocks_for(chunk.stop + len(chunk.draft)) - len(run.window_table)
        run.window_table += self._pool.allocate(max(needed, 0))
        unsent, run.sent_window_blocks = (
            run.window_table[run.sent_window_blocks :],
            len(run.window_table),
        )
        return unsent

    def slide(self, run: RunningRequest) -> None:
        """Frees what no later chunk reads. Workers run plans in order, so it counts as computed."""
        first = self._first_block(run.num_scheduled)
        known = (len(run.request.tokens) - 1) // BLOCK_SIZE
        for index in range(run.first_window_block, first):
            if index < known:
                self.cache(run, index)
            self._pool.release([run.window_table[index]])
            run.first_window_block += 1

    def cache(self, run: RunningRequest, index: int) -> None:
        if self._caching and index >= run.first_window_block:
            self._pool.cache(run.window_table[index], run.request.block_key(index))

    def discard(self, keys: Iterable[bytes]) -> None:
        self._pool.discard(keys)

    def release(self, run: RunningRequest) -> None:
        self._pool.release(run.window_table[run.first_window_block :])
        self.unreserved += run.reserved_window_blocks

    def _first_block(self, position: int) -> int:
        """That the token at this position reads."""
        return max(position - self._window + 1, 0) // BLOCK_SIZE
