"""Keeps one replica's core alive: replaces it when it or a worker dies or stalls."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from msgspec.structs import replace

from ...engine.errors import StartupError, VergenceError
from ...engine.ipc.process import Child, ProcessFailed, ProcessLost
from ...engine.protocol import FromCore, Outputs, Ping, Ready, Scheduled, Start
from ..telemetry.monitor import Monitor
from ..telemetry.stages import Stages, showing_stages
from .journal import Journal

CORE_MODULE = "vergence.engine.main"
START_TIMEOUT_S = 120.0  # between signs of progress; importing torch from a cold disk gives none
PING_AFTER_S = 1.0
CRASH_LOOP_LENGTH = 6  # crashes in a row with no token between them and no request to blame
STABLE_AFTER_S = 60.0
RETRY_DELAY_S, MAX_RETRY_DELAY_S = 0.5, 30.0

logger = logging.getLogger("vergence")


class CrashLoop(VergenceError):
    """The engine keeps dying, so it is not restarted again."""


class Supervisor:
    """Each core gets a socket of its own, so nothing that an older one sent can arrive."""

    def __init__(self, start: Start, journal: Journal, monitor: Monitor) -> None:
        self._start = start
        self._replica = start.replica
        is_alone = start.config.data_parallel_size == 1
        self._subject = "The engine" if is_alone else f"Replica {start.replica}"
        self._title = "core" if is_alone else f"core {start.replica}"
        self._journal = journal
        self._monitor = monitor
        self._core: Child[FromCore] | None = None
        self._ready = False
        self._crashes_in_a_row = 0

    @property
    def ready(self) -> bool:
        return self._ready and self._core is not None and self._core.alive

    @property
    def keeps_failing(self) -> bool:
        return self._crashes_in_a_row >= CRASH_LOOP_LENGTH and not self._ready

    async def start(self, stages: Stages) -> Ready:
        """Starts the first core. Any failure is final."""
        try:
            ready = await self._spawn(stages)
        except ProcessFailed as error:
            raise StartupError(f"{self._subject} did not start: {error}.") from None
        self._start = replace(self._start, limits=ready.limits)  # a restart keeps the limits
        return ready

    async def run(self, all_keep_failing: Callable[[], bool]) -> NoReturn:
        """Relays the core's outputs to the journal, across restarts, until a CrashLoop."""
        while True:
            try:
                if not self._ready:
                    began = time.monotonic()
                    async with showing_stages() as stages:
                        stages.begin("starting the workers")
                        await self._spawn(stages)
                    elapsed_s = time.monotonic() - began
                    logger.warning("%s is ready again after %.1f s", self._subject, elapsed_s)
                await self._relay()
            except (ProcessFailed, StartupError, OSError) as error:
                await self._recover(error, all_keep_failing)

    async def stop(self) -> None:
        self._ready = False
        if self._core:
            await self._core.stop()

    async def _spawn(self, stages: Stages) -> Ready:
        core = self._core = await Child.start(CORE_MODULE, self._title, FromCore)
        core.send(self._start)
        timeout_s = max(START_TIMEOUT_S, self._start.config.stall_timeout)
        while not isinstance(message := await core.receive(timeout_s), Ready):
            stages.advance("loading weights")
        self._ready = True
        self._monitor.core_is_ready(self._replica)
        self._journal.connect(core.send, self._replica)
        return message

    async def _relay(self) -> NoReturn:
        core, stable_at = self._core, time.monotonic() + STABLE_AFTER_S
        assert core is not None
        while True:
            if not await core.wait(PING_AFTER_S):
                core.send(Ping())
            message = await core.receive(self._start.config.stall_timeout)
            if isinstance(message, Scheduled | Outputs):
                self._journal.apply(message)
            if isinstance(message, Outputs):
                self._monitor.step_finished(message.stats, self._replica)
                if message.outputs or time.monotonic() > stable_at:
                    self._crashes_in_a_row = 0

    async def _recover(self, error: Exception, all_keep_failing: Callable[[], bool]) -> None:
        self._ready, cause = False, str(error).rstrip(".")
        held = self._journal.load(self._replica)
        blamed = self._journal.disconnect(cause, self._replica, isinstance(error, ProcessLost))
        self._crashes_in_a_row = 0 if blamed else self._crashes_in_a_row + 1
        giving_up = all_keep_failing()
        self._monitor.core_has_failed(self._replica, restarting=not giving_up)
        if giving_up:
            raise CrashLoop(f"The engine failed {CRASH_LOOP_LENGTH} times in a row: {cause}.")
        logger.error(
            "%s failed: %s. Restarting it; %d open request(s) will resume%s",
            self._subject,
            cause,
            held - blamed if self._start.config.data_parallel_size > 1 else len(self._journal),
            ", without the one that caused this" if blamed else "",
        )
        delay_s = RETRY_DELAY_S * max(self._crashes_in_a_row - 1, 0)
        await asyncio.sleep(min(delay_s, MAX_RETRY_DELAY_S))
