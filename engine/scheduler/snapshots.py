"""Snapshots of recurrent state, without which a recurrent model cannot use a cached prefix."""

from collections import OrderedDict
from collections.abc import Iterable

from ..protocol import BLOCK_SIZE
from .request import Request

MIN_SAVED_TOKENS = 32  # a snapshot ends a chunk, which costs a step
# The next turn may spell a prompt's end otherwise: it drops the <think> that opened the answer.
UNSTABLE_TOKENS = 8


class Snapshots:
    """Each is the state at the end of a block, and goes by that block's key.

    Workers run plans in order, so one counts as taken, and another as evicted, once it is planned.
    """

    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self._by_key: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def usable_blocks(self, request: Request, cached_blocks: int) -> int:
        """The most of the request's cached blocks that end at a snapshot."""
        counts = range(cached_blocks, 0, -1)
        return next((n for n in counts if request.block_key(n - 1) in self._by_key), 0)

    def use(self, key: bytes) -> int:
        self._by_key.move_to_end(key)
        return self._by_key[key]

    def take(self, key: bytes) -> int | None:
        """Where to copy the state, unless there is a copy already."""
        if key in self._by_key:
            return None
        self._by_key[key] = self._free.pop() if self._free else self._by_key.popitem(last=False)[1]
        return self._by_key[key]

    def discard(self, keys: Iterable[bytes]) -> None:
        self._free += [self._by_key.pop(key) for key in keys if key in self._by_key]


def snapshot_points(request: Request, start: int, shared: int) -> list[int]:
    """Where later requests will most likely leave this one, which is computed from `start`.

    Those are where it left an earlier one, after `shared` tokens; after its media, for another
    question; and near its end, for the next turn.
    """
    media_end = request.spans[-1].stop if request.spans else 0
    points = [start]
    for point in sorted([shared, media_end, len(request.tokens) - UNSTABLE_TOKENS]):
        point = min(point, len(request.tokens) - 1) // BLOCK_SIZE * BLOCK_SIZE
        if point >= points[-1] + MIN_SAVED_TOKENS:
            points.append(point)
    return points[1:]
