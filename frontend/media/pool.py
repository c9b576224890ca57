"""Decoder processes, which are replaced when they crash, hang, or work for nobody."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress

from ...engine.ipc.process import Child, ProcessFailed
from ..errors import EngineUnavailable, InvalidImage, ServerOverloaded
from .messages import Job, Refused, Reply

logger = logging.getLogger("vergence")

START_TIMEOUT_S = 60.0
ACCEPT_TIMEOUT_S = 5.0
# An ordinary image is done in less time than a new process takes to start.
ABANDONED_GRACE_S = 0.3


class MediaProcess:
    """A place in the pool, and the process that fills it now."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._child: Child[Reply] | None = None
        self._launch = asyncio.create_task(self._start())
        self._closed = False

    @property
    def ready(self) -> bool:
        return self._launch.done()

    async def run(self, job: Job, timeout_s: float) -> Reply:
        for _ in range(2):  # one that died while idle is no fault of this job
            child = await asyncio.shield(self._launch)
            try:
                if child and await _accepts(child, job):
                    return await child.receive(timeout_s)
            except BaseException:
                self._replace()
                raise
            self._replace()
        raise EngineUnavailable("No image decoder could be started. The server's log says why.")

    async def close(self) -> None:
        self._closed = True
        self._launch.cancel()
        await asyncio.wait([self._launch])
        if self._child:
            await self._child.stop()

    def _replace(self) -> None:
        if not self._closed:
            self._launch = asyncio.create_task(self._start())

    async def _start(self) -> Child[Reply] | None:
        if self._child:
            await self._child.stop()
        try:
            self._child = await Child.start(f"{__package__}.main", self._name, Reply)
            await self._child.receive(START_TIMEOUT_S)
        except (ProcessFailed, OSError) as error:
            logger.error("Cannot start %s: %s", self._name, error)
            return None
        return self._child


class MediaPool:
    """Serves jobs in order. Its processes start in the background."""

    def __init__(self, numbers: Iterable[int], timeout_s: float, queue_timeout_s: float) -> None:
        self._decoders = [MediaProcess(f"decoder {number}") for number in numbers]
        self._idle = list(self._decoders)
        self._turns = asyncio.Semaphore(len(self._decoders))
        self._running: set[asyncio.Task[Reply]] = set()
        self._timeout_s = timeout_s
        self._queue_timeout_s = queue_timeout_s
        self._closed = False

    def __len__(self) -> int:
        return len(self._decoders)

    async def run(self, job: Job) -> Reply:
        task = await self._assign(job)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(ABANDONED_GRACE_S, task.cancel)
            raise
        if task.cancelled():
            raise _closing()
        try:
            reply = task.result()
        except ProcessFailed as error:
            logger.warning("Refusing one %s because %s", job.kind, error)
            raise InvalidImage(
                f"The {job.kind} could not be decoded: {error}. Scale it down or save it again."
            ) from None
        if isinstance(reply, Refused):
            raise InvalidImage(reply.reason)
        return reply

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*(decoder.close() for decoder in self._decoders))

    async def _assign(self, job: Job) -> asyncio.Task[Reply]:
        try:
            async with asyncio.timeout(self._queue_timeout_s):
                await self._turns.acquire()
        except TimeoutError:
            raise ServerOverloaded(
                f"No image decoder was free for {self._queue_timeout_s:g} s. Try again later."
            ) from None
        if self._closed:
            self._turns.release()
            raise _closing()
        # The one used last has warm caches.
        decoder = max(reversed(self._idle), key=lambda decoder: decoder.ready)
        self._idle.remove(decoder)

        def finished(task: asyncio.Task[Reply]) -> None:
            self._running.remove(task)
            self._idle.append(decoder)
            self._turns.release()
            with suppress(asyncio.CancelledError):
                task.exception()  # nobody may be left to read it

        task = asyncio.create_task(decoder.run(job, self._timeout_s))
        task.add_done_callback(finished)
        self._running.add(task)
        return task


async def _accepts(child: Child[Reply], job: Job) -> bool:
    child.send(job)
    try:
        await child.receive(ACCEPT_TIMEOUT_S)
    except ProcessFailed as error:
        logger.warning("Replacing an idle decoder: %s", error)
        return False
    return True


def _closing() -> EngineUnavailable:
    return EngineUnavailable("The engine is shutting down.")
