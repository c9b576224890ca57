"""Bounds on the memory that open requests hold: their pixels, and the files they fetched."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...engine.fair_queue import FairQueue, Reservation
from ...engine.sizing.memory import SPARE_MEDIA_SHARE
from ..errors import ImageFetchFailed, InvalidValue, ServerOverloaded
from .limits import SMALL_FETCH_BYTES, mebibytes


class PixelBudget(FairQueue):
    """Grants whole prompts, so that none deadlocks."""

    def __init__(self, capacity: int, timeout_s: float) -> None:
        super().__init__(capacity, express=int(capacity * SPARE_MEDIA_SHARE))
        self._timeout_s = timeout_s

    def check(self, size: int) -> None:
        if size > self.capacity:
            raise InvalidValue(
                f"The request's images and videos need {mebibytes(size)} once decoded, and the "
                f'server holds {mebibytes(self.capacity)}. Send fewer, use detail "low", or raise '
                "--media-memory-gb."
            )

    async def reserve(self, size: int, owner: object = None, patient: bool = False) -> Reservation:
        """If `patient`, or while `owner` holds memory, only the request's timeout ends the wait."""
        self.check(size)
        try:
            return await self.acquire(None if patient else self._timeout_s, size, owner, cost=size)
        except TimeoutError:
            raise ServerOverloaded(
                f"The request waited {self._timeout_s:g} s for {mebibytes(size)} of image memory, "
                "which other requests hold. Try again later, or raise --media-memory-gb."
            ) from None


class FetchBudget:
    """Counts bytes as they arrive, since a download's size is not known beforehand.

    When it is full, the oldest holder may take more, so that one can always finish, and small
    holders may take the `spare` bytes.
    """

    def __init__(self, capacity: int, request_capacity: int, spare: int = 0) -> None:
        self.used = 0
        self._capacity = capacity
        self._request_capacity = request_capacity
        self._spare = spare
        self._held: dict[object, int] = {}  # by holder, oldest first
        self._owners: dict[object, object] = {}  # by holder
        self._freed = asyncio.Event()

    @contextmanager
    def holder(self, owner: object = None) -> Iterator[object]:
        """A key under which one prompt takes bytes. They are all returned when the block ends."""
        holder = object()
        self._owners[holder] = owner or holder
        try:
            yield holder
        finally:
            del self._owners[holder]
            if holder in self._held:
                self.used -= self._held.pop(holder)
                self._freed.set()
                self._freed = asyncio.Event()

    async def take(self, holder: object, size: int, timeout_s: float) -> None:
        """Does not time out behind its request's earlier prompts: a retry would not help."""
        self._held.setdefault(holder, 0)
        while not self._fits(holder, size):
            try:
                async with asyncio.timeout(timeout_s):
                    while not self._fits(holder, size):
                        await self._freed.wait()
            except TimeoutError:
                if not (self._fits(holder, size) or self._follows_sibling(holder)):
                    raise ServerOverloaded(
                        f"Other requests hold {mebibytes(self.used)} of fetched images. "
                        "Try again later."
                    ) from None
        if self._held[holder] + size > self._request_capacity:
            raise ImageFetchFailed(
                f"The request's media files exceed {mebibytes(self._request_capacity)} in all. "
                "Send fewer or smaller ones."
            )
        self._held[holder] += size
        self.used += size

    def _fits(self, holder: object, size: int) -> bool:
        oldest, excess = next(iter(self._held)), self.used + size - self._capacity
        if excess <= 0 or holder is oldest:
            return True
        # What the oldest has taken beyond the capacity must not use up the spare bytes.
        small = self._held[holder] + size <= min(SMALL_FETCH_BYTES, self._spare)
        return small and excess - self._held[oldest] <= self._spare

    def _follows_sibling(self, holder: object) -> bool:
        owner = self._owners[holder]
        return next(each for each in self._held if self._owners[each] is owner) is not holder


@dataclass(frozen=True)
class DownloadAllowance:
    """A download's access to the fetch budget."""

    budget: FetchBudget
    holder: object
    timeout_s: float

    async def take(self, size: int) -> None:
        await self.budget.take(self.holder, size, self.timeout_s)
