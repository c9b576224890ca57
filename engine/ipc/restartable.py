"""A child process for jobs that can crash or hang it, restarted whenever it is lost."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from ..protocol import Message
from .process import Child, ProcessFailed
from .transport import Incoming

START_TIMEOUT_S = 60.0

Result = TypeVar("Result")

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
    def ready(self) -> bool:
        """Whether a job would not have to wait for the process to start."""
        return self._startup is not None and self._startup.done()

    def start(self) -> None:
        """Starts a process in the background, in place of any other. Else the first job does."""
        if not self._closed:
            self._startup = asyncio.create_task(self._replace_child())

    async def run(
        self, job: Callable[[Child[Incoming]], Awaitable[Result | None]]
    ) -> Result | None:
        """Runs `job`, which sends its request to the child and reads the reply.

        A job returns None if the child was lost through no fault of its own, as by being killed
        while idle. It is then retried once on a new process. The result is None if that fails too,
        or after `close`.
        """
        for _ in range(2):
            child, result = await self._started_child(), None
            try:
                if child and (result := await job(child)) is not None:
                    return result
            finally:
                # A job that raised or was cancelled may have left its reply for the next to read.
                if result is None or not (child and child.alive):
                    self.start()
        return None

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
