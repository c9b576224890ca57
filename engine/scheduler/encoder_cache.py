"""The core's record of which encoder outputs the workers hold."""

from collections import Counter, OrderedDict


class EncoderCache:
    """Sizes are in tokens. An item is either pinned or idle, and only idle ones are evicted."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sizes: dict[bytes, int] = {}
        self._pins: Counter[bytes] = Counter()
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self._held = 0
        self._pinned = 0
        self._evicted: list[bytes] = []

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._sizes

    @property
    def pinned_items(self) -> int:
        return len(self._pins)

    def has_room(self, tokens: int) -> bool:
        return self._pinned + tokens <= self._capacity

    def add(self, digest: bytes, tokens: int) -> None:
        while self._held + tokens > self._capacity:
            self.discard(next(iter(self._idle)))
        self._sizes[digest] = tokens
        self._idle[digest] = None
        self._held += tokens

    def touch(self, digest: bytes) -> None:
        if digest in self._idle:
            self._idle.move_to_end(digest)

    def pin(self, digest: bytes) -> None:
        if digest in self._idle:
            del self._idle[digest]
            self._pinned += self._sizes[digest]
        self._pins[digest] += 1

    def unpin(self, digest: bytes) -> None:
        self._pins[digest] -= 1
        if not self._pins[digest]:
            del self._pins[digest]
            self._idle[digest] = None
            self._pinned -= self._sizes[digest]

    def discard(self, digest: bytes) -> None:
        """Evicts an item, unless it is pinned or absent."""
        if digest in self._idle:
            del self._idle[digest]
            self._held -= self._sizes.pop(digest)
            self._evicted.append(digest)

    def take_evicted(self) -> list[bytes]:
        """The digests evicted since the last call, for the workers to drop."""
        evicted, self._evicted = self._evicted, []
        return evicted
