"""Prefix caching, including prefixes that another request is still computing."""

from itertools import takewhile

from ..protocol import BLOCK_SIZE
from .blocks import BlockPool
from .request import Request, RunningRequest


class PrefixCache:
    """A run marks its prompt's blocks as in progress, and caches each once it is computed.

    A request with the same prefix waits for those blocks, instead of computing them again.
    """

    def __init__(self, pool: BlockPool, enabled: bool) -> None:
        self._pool = pool
        self._enabled = enabled
        self._in_progress: dict[bytes, RunningRequest] = {}  # by block key

    def find(self, request: Request) -> list[int] | None:
        """The request's cached leading blocks; None if it should wait for more of them."""
        if self._must_wait(request):
            return None
        reusable = self._reusable(request)
        hits = self._pool.find_prefix(map(request.block_key, reusable))
        # Waiting for the last of those blocks, not the next, saves a search after every step.
        pending = takewhile(self._in_progress.get, map(request.block_key, reusable[len(hits) :]))
        request.awaited_key = [None, *pending][-1]
        return None if self._must_wait(request) else hits

    def mark_in_progress(self, run: RunningRequest) -> None:
        self._in_progress.update(dict.fromkeys(self._uncached_keys(run), run))

    def cache(self, run: RunningRequest, computed: int) -> None:
        """Caches the full blocks among the run's first `computed` tokens."""
        while self._enabled and run.cached_blocks < computed // BLOCK_SIZE:
            key = run.request.block_key(run.cached_blocks)
            self._pool.cache(run.block_table[run.cached_blocks], key)
            self._in_progress.pop(key, None)
            run.cached_blocks += 1

    def release(self, run: RunningRequest) -> None:
        for key in self._uncached_keys(run):
            if self._in_progress.get(key) is run:
                del self._in_progress[key]

    def _must_wait(self, request: Request) -> bool:
        """Whether a run of equal or higher priority is computing the block that it awaits."""
        run = request.awaited_key and self._in_progress.get(request.awaited_key)
        return bool(run and run.request.urgency <= request.urgency)

    def _reusable(self, request: Request) -> range:
        """The blocks that could be cached. The last token is always computed, for its logits."""
        return range((len(request.tokens) - 1) // BLOCK_SIZE if self._enabled else 0)

    def _uncached_keys(self, run: RunningRequest) -> list[bytes]:
        return [*map(run.request.block_key, self._reusable(run.request)[run.cached_blocks :])]
