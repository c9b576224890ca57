"""Prefix caching, including prefixes that another request is still computing."""

from itertools import takewhile

from ..protocol import BLOCK_SIZE
from .blocks import BlockPool
from .request import Request, RunningRequest
from .snapshots import Snapshots, snapshot_points
from .windows import Windows


class PrefixCache:
    """A run marks its prompt's blocks as in progress, and caches each once it is computed.

    A request with the same prefix waits for those blocks, instead of computing them again.
    """

    def __init__(
        self, pool: BlockPool, enabled: bool, snapshots: int = 0, windows: Windows | None = None
    ) -> None:
        """With `snapshots`, the model is recurrent, and a hit must end at one."""
        self._snapshots = Snapshots(snapshots) if snapshots and enabled else None
        self._windows = windows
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
        if self._must_wait(request):
            return None
        other = self._snapshots or self._windows  # what else a hit needs
        return hits[: other.usable_blocks(request, len(hits))] if other else hits

    def admit(self, run: RunningRequest) -> None:
        keys = self._uncached_keys(run)
        self._in_progress.update(dict.fromkeys(keys, run))
        if self._snapshots:
            if run.cached_blocks:
                run.snapshot = self._snapshots.use(run.request.block_key(run.cached_blocks - 1))
            shared = run.num_scheduled + len(self._pool.find_prefix(keys)) * BLOCK_SIZE
            run.snapshot_points = snapshot_points(run.request, run.num_scheduled, shared)

    def take_snapshot(self, run: RunningRequest) -> int | None:
        """For a run that has been scheduled up to its next snapshot point."""
        assert self._snapshots
        blocks = run.snapshot_points.pop(0) // BLOCK_SIZE
        return self._snapshots.take(run.request.block_key(blocks - 1))

    def discard(self, run: RunningRequest) -> None:
        """Withdraws all that the run has read or written, as it may hold NaNs."""
        self._pool.uncache(run.block_table)
        if other := self._snapshots or self._windows:
            other.discard(map(run.request.block_key, self._reusable(run.request)))

    def cache(self, run: RunningRequest, computed: int) -> None:
        """Caches the full blocks among the run's first `computed` tokens."""
        while self._enabled and run.cached_blocks < computed // BLOCK_SIZE:
            key = run.request.block_key(run.cached_blocks)
            self._pool.cache(run.block_table[run.cached_blocks], key)
            if self._windows:
                self._windows.cache(run, run.cached_blocks)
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
