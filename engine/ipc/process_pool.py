"""Restartable processes that requests share fairly."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from ..fair_queue import FairQueue
from .restartable import RestartableChild
from .transport import Incoming

Result = TypeVar("Result")

SLOW_JOB_S = 0.25


class ProcessPool(Generic[Incoming]):
    """The last `spares` processes are the express lane. They start once a job is slow."""

    def __init__(self, processes: Sequence[RestartableChild[Incoming]], spares: int) -> None:
        self.processes = processes
        self.size = len(processes) - spares
        self._idle = list(reversed(processes))
        self._queue = FairQueue(self.size, spares, SLOW_JOB_S)
        self._running: set[asyncio.Task[Any]] = set()

    def start(self) -> None:
        """In the background. Without this, each process starts with its first job."""
        for process in self.processes[: self.size]:
            process.start()

    async def assign(
        self,
        job: Callable[[RestartableChild[Incoming]], Coroutine[Any, Any, Result]],
        timeout_s: float | None,
        cost: float,
    ) -> asyncio.Task[Result]:
        """Waits for a free process, as `FairQueue.acquire` does, and starts the job on it."""
        turn = await self._queue.acquire(timeout_s, cost=cost)
        # Prefer one that has finished starting, and then the last used, whose caches are warm.
        process = max(reversed(self._idle), key=lambda process: process.ready)
        self._idle.remove(process)
        slow = asyncio.get_running_loop().call_later(SLOW_JOB_S, self._start_spares)
        if not process.ready:  # the start would be slow, not the job
            slow.cancel()

        def finished(task: asyncio.Task[Result]) -> None:
            slow.cancel()
            self._running.remove(task)
            self._idle.append(process)
            turn.release()
            with suppress(asyncio.CancelledError):
                task.exception()  # marks it as retrieved, in case the caller was cancelled

        task = asyncio.create_task(job(process))
        task.add_done_callback(finished)
        self._running.add(task)
        return task

    async def close(self) -> None:
        """Running and waiting jobs lose their processes, and end."""
        await asyncio.gather(*(process.close() for process in self.processes))
        if self._running:
            await asyncio.wait(self._running)

    def _start_spares(self) -> None:
        if self._queue.used >= self.size:
            for process in self._idle:
                if not process.started:
                    process.start()
