"""Bounds on the memory that open requests hold: their pixels, and the files they fetched."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ..errors import ImageFetchFailed, InvalidValue, ServerOverloaded
from .limits import mebibytes


class Reservation:
    def __init__(self, budget: "PixelBudget", size: int, owner: object) -> None:
        self.size = size
        self.owner = owner
        self.granted = asyncio.Event()
        self._budget: PixelBudget | None = budget

    def release(self) -> None:
        """Safe to call again."""
        if budget := self._budget:
            self._budget = self.owner = None
            budget.release(self)

    @contextmanager
    def released_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.release()
            raise


class PixelBudget:
    """Grants whole prompts in order, so none deadlocks and small ones cannot starve large."""

    def __init__(self, capacity: int, timeout_s: float) -> None:
        self.capacity = capacity
        self.used = 0
        self._timeout_s = timeout_s
        self._waiting: deque[Reservation] = deque()
        self._granted: set[Reservation] = set()

    def check(self, size: int) -> None:
        if size > self.capacity:
            raise InvalidValue(
                f"The request's images and videos need {mebibytes(size)} once decoded, and the "
                f'server holds {mebibytes(self.capacity)}. Send fewer, use detail "low", or raise '
                "--media-memory-gb."
            )

    async def reserve(self, size: int, owner: object = None, patient: bool = False) -> Reservation:
        """Does not time out if `patient`, or while `owner` holds memory: a retry would not help."""
        self.check(size)
        reservation = Reservation(self, size, owner or object())
        self._waiting.append(reservation)
        self._grant()
        with reservation.released_on_error():
            while not reservation.granted.is_set():  # the request's timeout bounds this
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timeout_s):
                        await reservation.granted.wait()
                if not (patient or any(each.owner is reservation.owner for each in self._granted)):
                    raise ServerOverloaded(
                        f"The request waited {self._timeout_s:g} s for {mebibytes(size)} of image "
                        "memory, which other requests hold. Try again later, or raise "
                        "--media-memory-gb."
                    )
        return reservation

    def release(self, reservation: Reservation) -> None:
        if reservation.granted.is_set():
            self._granted.remove(reservation)
            self.used -= reservation.size
        else:
            self._waiting.remove(reservation)
        self._grant()

    def _grant(self) -> None:
        while self._waiting and self.used + self._waiting[0].size <= self.capacity:
            reservation = self._waiting.popleft()
            self._granted.add(reservation)
            self.used += reservation.size
            reservation.granted.set()


class FetchBudget:
    """Counts bytes as they arrive, since a download's size is not known beforehand.

    When it is full, only the oldest holder may take more, so that one can always finish.
    """

    def __init__(self, capacity: int, request_capacity: int) -> None:
        self.used = 0
        self._capacity = capacity
        self._request_capacity = request_capacity
        self._held: dict[object, int] = {}  # by request, oldest first
        self._freed = asyncio.Event()

    @contextmanager
    def holder(self) -> Iterator[object]:
        """A key under which one prompt takes bytes. They are all returned when the block ends."""
        holder = object()
        try:
            yield holder
        finally:
            if holder in self._held:
                self.used -= self._held.pop(holder)
                self._freed.set()
                self._freed = asyncio.Event()

    async def take(self, holder: object, size: int, timeout_s: float) -> None:
        self._held.setdefault(holder, 0)
        try:
            async with asyncio.timeout(timeout_s):
                while self.used + size > self._capacity and holder is not next(iter(self._held)):
                    await self._freed.wait()
        except TimeoutError:
            raise ServerOverloaded(
                f"Other requests hold {mebibytes(self.used)} of fetched images. Try again later."
            ) from None
        if self._held[holder] + size > self._request_capacity:
            raise ImageFetchFailed(
                f"The request's media files exceed {mebibytes(self._request_capacity)} in all. "
                "Send fewer or smaller ones."
            )
        self._held[holder] += size
        self.used += size


@dataclass(frozen=True)
class DownloadAllowance:
    """A download's access to the fetch budget."""

    budget: FetchBudget
    holder: object
    timeout_s: float

    async def take(self, size: int) -> None:
        await self.budget.take(self.holder, size, self.timeout_s)
