"""Keeps one replica's core alive: replaces it when it or a worker dies or stalls."""

import asyncio
import logging
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import NoReturn

from msgspec.structs import replace

from ...engine.config import EngineConfig
from ...engine.errors import StartupError, VergenceError
from ...engine.ipc.process import Child, ProcessFailed, ProcessLost
from ...engine.protocol import FromCore, Outputs, Ping, Ready, Scheduled, Spawn, Start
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

    _start: Start  # known from `start` on

    def __init__(
        self, config: EngineConfig, replica: int, journal: Journal, monitor: Monitor
    ) -> None:
        self._config = config
        self._replica = replica
        is_alone = config.data_parallel_size == 1
        self._subject = "The engine" if is_alone else f"Replica {replica}"
        self._title = "core" if is_alone else f"core {replica}"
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

    async def spawn(self) -> None:
        """Starts the first core and its workers, which need no model yet. Any failure is final."""
        with self._failing_to_start():
            await self._spawn()

    async def start(self, start: Start, stages: Stages) -> Ready:
        """Has the first core load the model. Any failure is final."""
        self._start = replace(start, replica=self._replica)
        if not self._core:
            await self.spawn()
        with self._failing_to_start():
            ready = await self._load(stages)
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
                        await self._spawn()
                        await self._load(stages)
                    elapsed_s = time.monotonic() - began
                    logger.warning("%s is ready again after %.1f s", self._subject, elapsed_s)
                await self._relay()
            except (ProcessFailed, StartupError, OSError) as error:
                await self._recover(error, all_keep_failing)

    async def stop(self) -> None:
        self._ready = False
        if self._core:
            await self._core.stop()

    @contextmanager
    def _failing_to_start(self) -> Generator[None]:
        try:
            yield
        except ProcessFailed as error:
            raise StartupError(f"{self._subject} did not start: {error}.") from None

    async def _spawn(self) -> None:
        self._core = await Child.start(CORE_MODULE, self._title, FromCore)
        self._core.send(Spawn(self._config, self._replica))

    async def _load(self, stages: Stages) -> Ready:
        core = self._core
        assert core is not None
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
