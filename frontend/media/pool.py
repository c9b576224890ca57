"""The pool of media processes. One is restarted if it crashes, hangs, or its job is cancelled."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress

from ...engine.ipc.process import Child, ProcessFailed
from ...engine.ipc.restartable import ATTEMPTS, RestartableChild
from ..errors import EngineUnavailable, InvalidImage, ServerOverloaded, shutting_down
from .messages import Job, Refused, Reply

logger = logging.getLogger("vergence")

ACK_TIMEOUT_S = 5.0
# A cancelled job may run this much longer: an ordinary image decodes faster than a process starts.
CANCEL_GRACE_S = 0.3


class MediaPool:
    """Runs jobs first come, first served. Its processes start in the background."""

    def __init__(self, numbers: Iterable[int], timeout_s: float, queue_timeout_s: float) -> None:
        self._processes = [
            RestartableChild[Reply](f"{__package__}.main", f"decoder {number}", Reply)
            for number in numbers
        ]
        for process in self._processes:
            process.start()
        self._idle = list(self._processes)
        self._free_slots = asyncio.Semaphore(len(self._processes))
        self._running: set[asyncio.Task[Reply | None]] = set()
        self._timeout_s = timeout_s
        self._queue_timeout_s = queue_timeout_s
        self._closed = False

    def __len__(self) -> int:
        return len(self._processes)

    async def run(self, job: Job) -> Reply:
        task = await self._assign(job)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(CANCEL_GRACE_S, task.cancel)
            raise
        if task.cancelled():
            raise shutting_down()
        try:
            reply = task.result()
        except ProcessFailed as error:
            logger.warning("Refusing one %s because %s", job.kind, error)
            raise InvalidImage(
                f"The {job.kind} could not be decoded: {error}. Scale it down or save it again."
            ) from None
        if reply is None:
            raise EngineUnavailable("No image decoder could be started. The server's log says why.")
        if isinstance(reply, Refused):
            raise InvalidImage(reply.reason)
        return reply

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*(process.close() for process in self._processes))

    async def _assign(self, job: Job) -> asyncio.Task[Reply | None]:
        try:
            async with asyncio.timeout(self._queue_timeout_s):
                await self._free_slots.acquire()
        except TimeoutError:
            raise ServerOverloaded(
                f"No image decoder was free for {self._queue_timeout_s:g} s. Try again later."
            ) from None
        if self._closed:
            self._free_slots.release()
            raise shutting_down()
        # Prefer one that has finished starting, and then the last used, whose caches are warm.
        process = max(reversed(self._idle), key=lambda process: process.ready)
        self._idle.remove(process)

        def finished(task: asyncio.Task[Reply | None]) -> None:
            self._running.remove(task)
            self._idle.append(process)
            self._free_slots.release()
            with suppress(asyncio.CancelledError):
                task.exception()  # marks it as retrieved, in case the caller was cancelled

        task = asyncio.create_task(_run_job(process, job, self._timeout_s))
        task.add_done_callback(finished)
        self._running.add(task)
        return task


async def _run_job(process: RestartableChild[Reply], job: Job, timeout_s: float) -> Reply | None:
    """None if no process acknowledged the job, which then cannot be what killed them."""
    for _ in range(ATTEMPTS):
        async with process.borrow() as child:
            if child and await _acknowledges(child, job):
                return await child.receive(timeout_s)
    return None


async def _acknowledges(child: Child[Reply], job: Job) -> bool:
    child.send(job)
    try:
        await child.receive(ACK_TIMEOUT_S)
    except ProcessFailed as error:
        logger.warning("Replacing an idle decoder: %s", error)
        return False
    return True
