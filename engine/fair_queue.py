"""Shares a bounded resource between requests: connections, threads, processes, or bytes."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Generator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

_owner: ContextVar[object] = ContextVar("owner", default=None)


@contextmanager
def on_behalf_of(owner: object) -> Generator[None]:
    """What this block and its tasks reserve counts as one request's."""
    token = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(token)


@dataclass(eq=False)
class _Lane:
    capacity: int
    used: int = 0
    holders: Counter[object] = field(default_factory=Counter)  # each owner's reservations


class Reservation:
    def __init__(self, queue: "FairQueue", size: int, owner: object, cost: float) -> None:
        self.size = size
        self.owner = owner
        self.cost = cost
        self.overdue = False  # it has waited long enough for the express lane
        self.lane: _Lane | None = None
        self.granted = asyncio.Event()
        self._queue: FairQueue | None = queue

    def release(self) -> None:
        """Safe to call again."""
        if queue := self._queue:
            queue.release(self)
            self._queue = self.owner = None

    @contextmanager
    def released_on_error(self) -> Generator[None]:
        try:
            yield
        except BaseException:
            self.release()
            raise


class FairQueue:
    """Serves owners round-robin, and each one's reservations in order.

    Nothing is preempted, so taking turns is not enough once slow work holds all the capacity. An
    express lane beside it therefore takes one reservation of each owner, the cheapest first. Since
    nothing overtakes in the main lane, large reservations do not starve.
    """

    def __init__(self, capacity: int, express: int = 0, express_after_s: float = 0) -> None:
        self.capacity = capacity
        self._main, self._express = _Lane(capacity), _Lane(express)
        self._express_after_s = express_after_s
        self._waiting: dict[object, deque[Reservation]] = {}  # by owner, in the order of turns

    @property
    def used(self) -> int:
        return self._main.used + self._express.used

    async def acquire(
        self, timeout_s: float | None, size: int = 1, owner: object = None, cost: float = 0
    ) -> Reservation:
        """Raises TimeoutError, though not while the owner holds some: a retry would not help it.

        `cost` estimates how long it will be held. If infinite, it never takes the express lane.
        """
        reservation = Reservation(self, size, owner or _owner.get() or object(), cost)
        self._waiting.setdefault(reservation.owner, deque()).append(reservation)
        self._grant()
        with reservation.released_on_error():
            if self._express_after_s and await _granted_within(reservation, self._express_after_s):
                return reservation
            reservation.overdue = True
            self._grant()
            while not await _granted_within(reservation, timeout_s):
                if not self._held_by(reservation.owner):
                    raise TimeoutError
        return reservation

    def release(self, reservation: Reservation) -> None:
        if lane := reservation.lane:
            lane.used -= reservation.size
            lane.holders[reservation.owner] -= 1
            if not lane.holders[reservation.owner]:
                del lane.holders[reservation.owner]
        else:
            self._waiting[reservation.owner].remove(reservation)
            if not self._waiting[reservation.owner]:
                del self._waiting[reservation.owner]
        self._grant()

    def _held_by(self, owner: object) -> int:
        return self._main.holders[owner] + self._express.holders[owner]

    def _grant(self) -> None:
        while self._waiting:
            first = next(iter(self._waiting.values()))[0]
            if self._main.used + first.size <= self.capacity:
                self._admit(first, self._main)
            elif cheapest := self._next_for_express():
                self._admit(cheapest, self._express)
            else:
                return

    def _next_for_express(self) -> Reservation | None:
        if not (room := self._express.capacity - self._express.used):
            return None
        # Of equals the newest, which would otherwise wait behind a whole burst of slow work.
        heads = (queue[0] for queue in reversed(self._waiting.values()))
        eligible = (
            each
            for each in heads
            if each.overdue
            and each.size <= room
            and each.cost < math.inf
            and each.owner not in self._express.holders
        )
        return min(eligible, key=lambda each: (self._held_by(each.owner), each.cost), default=None)

    def _admit(self, reservation: Reservation, lane: _Lane) -> None:
        queue = self._waiting.pop(reservation.owner)
        queue.popleft()
        if queue:
            self._waiting[reservation.owner] = queue
        lane.used += reservation.size
        lane.holders[reservation.owner] += 1
        reservation.lane = lane
        reservation.granted.set()


async def _granted_within(reservation: Reservation, timeout_s: float | None) -> bool:
    if not reservation.granted.is_set():
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await reservation.granted.wait()
    return reservation.granted.is_set()
