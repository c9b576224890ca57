"""Request bodies on their way in: the pace that they must keep, and the room that they share."""

import asyncio
from collections.abc import AsyncGenerator

from starlette.requests import Request

from ..errors import BodyTimeout, InvalidValue, ServerOverloaded

BODY_TIMEOUT_S = 30.0  # of silence, or of being behind MIN_BYTES_PER_S since the start
MIN_BYTES_PER_S = 1 << 15
STALLED_AFTER_S = 1.0  # of being behind that pace, with no credit for earlier speed
COMPRESSIONS = {"br", "compress", "deflate", "gzip", "x-gzip", "zstd"}


class Transfer:
    def __init__(self, request: Request) -> None:
        self.length = int(request.headers.get("content-length", 0))
        self.received = 0
        self.complete = False
        self._request = request
        self._now = asyncio.get_running_loop().time
        self._evicted = False
        self._lag_s = 0.0  # counts only time spent waiting for the client
        self._waiting: tuple[float, asyncio.Timeout] | None = None  # since when, and until

    @property
    def stalled(self) -> bool:
        waited_s = self._now() - self._waiting[0] if self._waiting else 0
        return self._lag_s + waited_s > STALLED_AFTER_S

    async def chunks(self) -> AsyncGenerator[bytes]:
        coding = self._request.headers.get("content-encoding", "").lower()
        if coding in COMPRESSIONS:
            raise InvalidValue(f"Content-Encoding: {coding} is not supported. Do not compress it.")
        began, stream = self._now(), self._request.stream()
        while True:
            self.check_not_evicted()
            now = self._now()
            behind_s = max(now - began - self.received / MIN_BYTES_PER_S, 0)
            try:
                async with asyncio.timeout(BODY_TIMEOUT_S - behind_s) as deadline:
                    self._waiting = now, deadline
                    chunk = await anext(stream)
            except TimeoutError:
                self.check_not_evicted()
                raise BodyTimeout(
                    f"The body stopped arriving after {self.received} bytes, or was slower than "
                    f"{MIN_BYTES_PER_S} bytes a second. Send it again."
                ) from None
            finally:
                self._waiting = None
            self.check_not_evicted()
            if not chunk:
                self.complete = True
                return
            self.received += len(chunk)
            late_s = self._now() - now - len(chunk) / MIN_BYTES_PER_S
            self._lag_s = max(self._lag_s + late_s, 0)
            yield chunk

    def evict(self) -> None:
        self._evicted = True
        if self._waiting and not self._waiting[1].expired():
            self._waiting[1].reschedule(0)

    def check_not_evicted(self) -> None:
        if self._evicted:
            raise ServerOverloaded(
                f"The server is full, and dropped this slow or large body after {self.received} "
                "bytes to make room for others. Try again shortly."
            )


class TransferPool:
    """Room that transfers share. When it is full, stalled ones give way, and then larger ones."""

    def __init__(self, capacity: int, when_full: str) -> None:
        self.held = 0
        self._capacity = capacity
        self._when_full = when_full
        self._shares: dict[Transfer, int] = {}

    async def take(self, transfer: Transfer, amount: int, total: int, reserve: int = 0) -> None:
        """`total` is all that the transfer expects to need. It may exceed capacity by `reserve`."""
        limit = self._capacity + reserve - amount
        if not self._evict_down_to(limit, transfer, total):
            await asyncio.sleep(1.5 * STALLED_AFTER_S)  # shows which of the others have stalled
            transfer.check_not_evicted()
            if not self._evict_down_to(limit, transfer, total):
                raise ServerOverloaded(f"{self._when_full} Try again shortly.")
        self._shares[transfer] = self._shares.get(transfer, 0) + amount
        self.held += amount

    def release(self, transfer: Transfer, keep: int = 0) -> None:
        share = self._shares.pop(transfer, 0)
        if kept := min(keep, share):
            self._shares[transfer] = kept
        self.held -= share - kept

    def _evict_down_to(self, limit: int, newcomer: Transfer, total: int) -> bool:
        if self.held <= limit:
            return True
        victims = {
            other: (other.stalled, share)
            for other, share in self._shares.items()
            if other is not newcomer and not other.complete and (other.stalled or share > total)
        }
        if self.held - sum(share for _, share in victims.values()) > limit:
            return False
        for victim in sorted(victims, key=victims.__getitem__, reverse=True):
            if self.held > limit:
                victim.evict()
                self.release(victim)
        return True
