"""Which of a request's blocks another has computed, or is about to."""

from ..protocol import BLOCK_SIZE
from .blocks import BlockPool
from .request import Request, Run


class Prefixes:
    """A run promises its prompt's blocks as it starts, and caches each once its result is in."""

    def __init__(self, pool: BlockPool, enabled: bool) -> None:
        self._pool = pool
        self._enabled = enabled
        self._promised: dict[bytes, Run] = {}  # by block key

    def find(self, request: Request) -> list[int] | None:
        """The request's cached leading blocks; None if it should wait for more of them."""
        if self._awaits(request):
            return None
        reusable = self._reusable(request)
        hits = self._pool.find_prefix(map(request.block_key, reusable))
        request.awaited_key = request.block_key(len(hits)) if len(hits) in reusable else None
        return None if self._awaits(request) else hits

    def promise(self, run: Run) -> None:
        self._promised.update(dict.fromkeys(self._uncached_keys(run), run))

    def cache(self, run: Run, computed: int) -> None:
        """Offers the full blocks among the run's first `computed` positions."""
        while self._enabled and run.cached_blocks < computed // BLOCK_SIZE:
            key = run.request.block_key(run.cached_blocks)
            self._pool.cache(run.blocks[run.cached_blocks], key)
            self._promised.pop(key, None)
            run.cached_blocks += 1

    def release(self, run: Run) -> None:
        for key in self._uncached_keys(run):
            if self._promised.get(key) is run:
                del self._promised[key]

    def _awaits(self, request: Request) -> bool:
        """Whether a run that does not yield to this request is about to compute more of it."""
        run = request.awaited_key and self._promised.get(request.awaited_key)
        return bool(run and run.request.background <= request.background)

    def _reusable(self, request: Request) -> range:
        """The blocks that could be cached. The last token is always computed, for its logits."""
        return range((len(request.tokens) - 1) // BLOCK_SIZE if self._enabled else 0)

    def _uncached_keys(self, run: Run) -> list[bytes]:
        return [*map(run.request.block_key, self._reusable(run.request)[run.cached_blocks :])]
