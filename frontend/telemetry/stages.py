"""Start-up's progress, as log lines: they read the same in a terminal and in a file."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager

from ...engine.sizing.memory import size

# A long stage logs a reminder: often at first, and less often as it goes on.
FIRST_REMINDER_S, LAST_REMINDER_S, REMINDER_SHARE = 2.0, 30.0, 0.25
TICK_S = 0.25
SILENCE_S = 10.0

logger = logging.getLogger("vergence")


class Stages:
    """Any thread may report. Each line begins with the time since the start."""

    def __init__(self) -> None:
        self._began_at = self._stage_at = self._said_at = time.monotonic()
        self._stage = ""
        self._advanced_at: float | None = None  # in a stage that reports its work
        self._bytes: tuple[int, int] | None = None

    @property
    def visible(self) -> bool:
        return logger.isEnabledFor(logging.INFO)

    def begin(self, stage: str) -> None:
        self._stage, self._stage_at = stage, time.monotonic()
        self._advanced_at = self._bytes = None
        self.say(stage[0].upper() + stage[1:])

    def advance(self, stage: str) -> None:
        """Records progress in this stage, beginning it if it is new."""
        if stage != self._stage:
            self.begin(stage)
        self._advanced_at = time.monotonic()

    def downloaded(self, done: int, total: int) -> None:
        self.advance("downloading weights")
        self._bytes = done, total

    def say(self, text: str) -> None:
        self._said_at = time.monotonic()
        logger.info("[%5.1f s] %s", self._said_at - self._began_at, text)

    def remind(self) -> None:
        now = time.monotonic()
        elapsed_s = now - self._stage_at
        pause_s = min(max(elapsed_s * REMINDER_SHARE, FIRST_REMINDER_S), LAST_REMINDER_S)
        if not self._stage or now - self._said_at < pause_s:
            return
        text = f"Still {self._stage}"
        if (counts := self._bytes) and all(counts):
            done, total = counts
            text += (
                f": {done / total:.0%} of {size(total)} at {size(done / elapsed_s)}/s, "
                f"about {(total - done) / done * elapsed_s:.0f} s left"
            )
        if self._advanced_at and (silence_s := now - self._advanced_at) >= SILENCE_S:
            text += f" (no progress for {silence_s:.0f} s)"
        self.say(text)


@asynccontextmanager
async def showing_stages() -> AsyncGenerator[Stages]:
    stages = Stages()

    async def keep_reminding() -> None:
        while True:
            await asyncio.sleep(TICK_S)
            stages.remind()

    reminding = asyncio.create_task(keep_reminding())
    try:
        yield stages
    finally:
        reminding.cancel()
