"""The pool of media processes. One is restarted if it crashes, hangs, or its job is cancelled."""

import asyncio
import logging
import math
import re
from collections.abc import Iterable
from functools import partial

from ...engine.ipc.process import Child, ProcessFailed, ProcessHung
from ...engine.ipc.process_pool import ProcessPool
from ...engine.ipc.restartable import ATTEMPTS, RestartableChild
from ..errors import EngineUnavailable, InvalidImage, ServerOverloaded, shutting_down
from ..families import Preprocessor, VideoHeader
from . import animation
from .messages import (
    DecodePage,
    Job,
    LayOut,
    Prepare,
    ReadHeader,
    ReadPages,
    Refused,
    Reply,
    packed,
)
from .sources import FRAME_LIST

logger = logging.getLogger("vergence")

ACK_TIMEOUT_S = 5.0
# A cancelled job may run this much longer: an ordinary image decodes faster than a process starts.
CANCEL_GRACE_S = 0.3
WARM_CANCEL_GRACE_S = 5.0  # for a process that imports torch
MAX_EXPRESS_PIXELS = 52_000_000  # a phone's photo, which takes about a second
PIXELS_PER_FILE_BYTE = 4  # reading a byte of a file takes at most about as long as decoding these


class MediaPool:
    """Its processes start in the background. The last `spares` of them take only quick jobs."""

    def __init__(
        self,
        numbers: Iterable[int],
        timeout_s: float,
        queue_timeout_s: float,
        spares: int = 0,
        warm: Preprocessor | None = None,
    ) -> None:
        """Each process warms that preprocessor up as it starts."""
        setup = Prepare(*packed(warm)) if warm else Prepare()
        self._grace_s = WARM_CANCEL_GRACE_S if warm else CANCEL_GRACE_S
        self._processes = [
            RestartableChild[Reply](f"{__package__}.main", f"decoder {number}", Reply, setup)
            for number in numbers
        ]
        self._pool = ProcessPool(self._processes, spares)
        self._pool.start()
        self._timeout_s = timeout_s
        self._queue_timeout_s = queue_timeout_s
        self._closed = False

    def __len__(self) -> int:
        return self._pool.size

    async def wait_until_started(self) -> None:
        for process in self._processes:
            await process.wait_until_started()

    async def run(self, job: Job) -> Reply:
        task = await self._assign(job)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(self._grace_s, task.cancel)
            raise
        if self._closed:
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
        await self._pool.close()

    async def _assign(self, job: Job) -> asyncio.Task[Reply | None]:
        try:
            run = partial(self._run_job, job)
            return await self._pool.assign(run, self._queue_timeout_s, _cost(job))
        except TimeoutError:
            raise ServerOverloaded(
                f"No image decoder was free for {self._queue_timeout_s:g} s. Try again later."
            ) from None

    async def _run_job(self, job: Job, process: RestartableChild[Reply]) -> Reply | None:
        """One death may have come from outside. A hang is not retried, since it takes too long."""
        try:
            return await _attempt(process, job, self._timeout_s)
        except ProcessFailed as error:
            if isinstance(error, ProcessHung) or self._closed:
                raise
            logger.warning("Trying one %s again because %s", job.kind, error)
        return await _attempt(process, job, self._timeout_s)


def _cost(job: Job) -> float:
    """In pixels decoded; infinite if it might keep the express lane busy for long."""
    pixels = 0 if isinstance(job, LayOut) else job.file.nbytes * PIXELS_PER_FILE_BYTE
    if isinstance(job, LayOut):
        pixels = math.prod(job.size)
    elif isinstance(job, ReadPages | DecodePage):
        if job.file.is_pdf:  # a few bytes may take a minute to draw
            return math.inf
        pixels = max(pixels, math.prod(job.page.size) if isinstance(job, DecodePage) else 0)
    elif isinstance(job, ReadHeader):
        if job.kind == "image":
            return pixels
        # Reading these may decode every frame, however small the file.
        if any(re.match(start, job.file.data) for start in (animation.SIGNATURE, FRAME_LIST)):
            return math.inf
    elif isinstance(job.header, VideoHeader):
        pixels = max(pixels, math.prod(job.header.size) * job.header.frames)
    else:
        pixels = max(pixels, math.prod(job.header))
    return pixels if pixels <= MAX_EXPRESS_PIXELS else math.inf


async def _attempt(process: RestartableChild[Reply], job: Job, timeout_s: float) -> Reply | None:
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
