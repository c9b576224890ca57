"""Load generation: closed loop (clients wait for their answers) and open loop (a fixed rate)."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from msgspec import Struct

from ..client import HUNG, Failure, Reply
from .samples import Sample
from .spool import Spool, SpooledRequest

MAX_HUNG_IN_A_ROW = 3
MAX_OPEN_BYTES = 1 << 30
NOT_SENT = "not sent"


class Load(Struct, frozen=True, omit_defaults=True):
    """Either a number of clients, or requests a second."""

    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        if self.rate:
            return f"{self.rate:g} req/s"
        return "1 client" if self.concurrency == 1 else f"{self.concurrency} clients"


def poisson_times(count: int, rate: float, seed: int) -> list[float]:
    """Poisson arrivals with a fixed count are uniform, so even a short run has exactly `rate`."""
    rng = random.Random(seed)
    return sorted(rng.uniform(0, count / rate) for _ in range(count))


class LoadGenerator:
    """Sends each request of a spool once, and returns exactly one sample for each."""

    def __init__(
        self,
        spool: Spool,
        send: Callable[[str, bytes], Awaitable[Reply]],
        on_sample: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.perf_counter,  # must be the clock that `send` uses
    ) -> None:
        self._spool = spool
        self._send = send
        self._on_sample = on_sample
        self._clock = clock
        self._samples: list[Sample] = []
        self._started_at = 0.0
        self._open_bytes = 0
        self._hung_in_a_row = 0

    async def closed_loop(self, clients: int) -> list[Sample]:
        waiting = iter(range(len(self._spool.conversations)))

        async def client() -> None:
            for number in waiting:
                await self._run_conversation(number)

        self._started_at = self._clock()
        await asyncio.gather(*(client() for _ in range(clients)))
        return self._in_order()

    async def open_loop(self, times_s: list[float]) -> list[Sample]:
        """Starts each conversation at its time, however many are still unanswered."""
        self._started_at = self._clock()
        async with asyncio.TaskGroup() as tasks:
            for number, time_s in enumerate(times_s):
                planned_at = self._started_at + time_s
                while not self._gave_up:
                    if (wait_s := planned_at - self._clock()) <= 0:  # a timer may fire early
                        break
                    await asyncio.sleep(wait_s)
                tasks.create_task(self._run_conversation(number, planned_at))
        return self._in_order()

    @property
    def _gave_up(self) -> bool:
        return self._hung_in_a_row >= MAX_HUNG_IN_A_ROW

    async def _run_conversation(self, number: int, arrival_at: float | None = None) -> None:
        for turn, entry in enumerate(self._spool.conversations[number]):
            reply = await self._request(entry)
            planned_at = reply.sent_at
            if turn == 0 and arrival_at is not None:
                planned_at = min(arrival_at, planned_at)  # after giving up, requests fail early
            self._samples.append(Sample.of(reply, number, turn, planned_at, self._started_at))
            self._on_sample()

    async def _request(self, entry: SpooledRequest) -> Reply:
        if self._gave_up:
            return self._unsent(f"{MAX_HUNG_IN_A_ROW} requests in a row had hung.")
        if self._open_bytes + entry.size > MAX_OPEN_BYTES:
            return self._unsent(f"{MAX_OPEN_BYTES >> 20} MiB of requests were unanswered.")
        self._open_bytes += entry.size
        reply = await self._send(entry.route, self._spool.read(entry))
        self._open_bytes -= entry.size
        hung = reply.failure is not None and reply.failure.kind == HUNG
        self._hung_in_a_row = self._hung_in_a_row + 1 if hung else 0
        return reply

    def _unsent(self, reason: str) -> Reply:
        now = self._clock()
        return Reply(sent_at=now, ended_at=now, failure=Failure(NOT_SENT, reason))

    def _in_order(self) -> list[Sample]:
        return sorted(self._samples, key=lambda sample: (sample.conversation, sample.turn))
