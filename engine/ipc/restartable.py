"""A child process for jobs that can crash or hang it, restarted whenever it is lost."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Any, Generic

from ..protocol import Message
from .process import Child, ProcessFailed
from .transport import Incoming

START_TIMEOUT_S = 60.0
ATTEMPTS = 2  # for a job, since a process that died while idle is no fault of the job's

logger = logging.getLogger("vergence")


class RestartableChild(Generic[Incoming]):
    """Runs one job at a time; callers do the queueing.

    Each new process is sent `setup`, if there is one, and sends one message once it is ready.
    """

    def __init__(self, module: str, name: str, incoming: Any, setup: Message | None = None) -> None:
        self._module = module
        self._name = name
        self._incoming = incoming
        self._setup = setup
        self._child: Child[Incoming] | None = None
        self._startup: asyncio.Task[Child[Incoming] | None] | None = None
        self._closed = False

    @property
    def started(self) -> bool:
        return self._startup is not None

    @property
    def ready(self) -> bool:
        """Whether a job would not have to wait for the process to start."""
        return self._startup is not None and self._startup.done()

    def start(self) -> None:
        """Starts or replaces the process, in the background. The first job does so if need be."""
        if not self._closed:
            self._startup = asyncio.create_task(self._replace_child())

    async def wait_until_started(self) -> None:
        """Also returns if the start failed, or if none was begun."""
        if self._startup:
            await asyncio.wait([self._startup])

    @asynccontextmanager
    async def borrow(self) -> AsyncGenerator[Child[Incoming] | None]:
        """The process, for one job; None if it could not start, or after `close`.

        It is replaced if it is dead afterwards. So it is if the job raised or was cancelled, since
        the next job might read that one's reply.
        """
        if self.ready and self._child and not self._child.alive:  # it died while idle
            self.start()
        child = await self._started_child()
        try:
            yield child
        except BaseException:
            self.start()
            raise
        if not (child and child.alive):
            self.start()

    async def close(self) -> None:
        self._closed = True
        if self._startup:
            self._startup.cancel()
            await asyncio.wait([self._startup])
        if self._child:
            await self._child.stop()

    async def _started_child(self) -> Child[Incoming] | None:
        if not self._startup:
            self.start()
        if not self._startup:
            return None
        await asyncio.wait([self._startup])  # unlike a plain await, this passes on no cancellation
        return None if self._closed else self._startup.result()

    async def _replace_child(self) -> Child[Incoming] | None:
        if self._child:
            await self._child.stop()
        try:
            self._child = await Child.start(self._module, self._name, self._incoming)
            if self._setup:
                self._child.send(self._setup)
            await self._child.receive(START_TIMEOUT_S)
        except (ProcessFailed, OSError) as error:
            logger.error("Cannot start %s: %s", self._name, error)
            return None
        return self._child
