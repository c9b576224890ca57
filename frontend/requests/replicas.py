"""The engine's replicas, each a core with its workers, which start and stop together."""

import asyncio
import logging
from typing import NoReturn

from msgspec.structs import replace

from ...engine.config import EngineConfig
from ...engine.protocol import Limits, Start
from ...engine.sizing.host import usable_cores
from ..telemetry.monitor import Monitor
from ..telemetry.stages import Stages
from .journal import Journal
from .supervisor import Supervisor
from .tasks import all_or_none

MAX_EARLY_WORKERS = 8

logger = logging.getLogger("vergence")


class Replicas:
    def __init__(self, config: EngineConfig, journal: Journal, monitor: Monitor) -> None:
        self._total_workers = config.total_workers
        self._supervisors = [
            Supervisor(config, replica, journal, monitor)
            for replica in range(config.data_parallel_size)
        ]

    @property
    def ready(self) -> int:
        return sum(supervisor.ready for supervisor in self._supervisors)

    async def spawn_early(self) -> None:
        """Lets the workers import torch while the settings are checked, unless they are many.

        A count that the check is about to refuse could otherwise exhaust the host first.
        """
        if self._total_workers <= min(usable_cores(), MAX_EARLY_WORKERS):
            await all_or_none(each.spawn() for each in self._supervisors)

    async def start(self, start: Start, stages: Stages) -> Limits:
        """Returns limits that hold on each, since a request may move to any."""
        stages.begin("starting the workers")
        replies = await all_or_none(each.start(start, stages) for each in self._supervisors)
        stages.say("The model is loaded")
        for replica, ready in enumerate(replies):
            for note in ready.notes:
                logger.info(f"Replica {replica}: {note}" if len(replies) > 1 else note)
        limits = [ready.limits for ready in replies]
        names = "max_model_len", "max_item_patches", "kv_blocks"
        return replace(limits[0], **{x: min(getattr(each, x) for each in limits) for x in names})

    async def run(self) -> NoReturn:
        """Raises once all are in a crash loop. Until then, each is restarted again and again."""

        def all_keep_failing() -> bool:
            return all(supervisor.keeps_failing for supervisor in self._supervisors)

        await all_or_none(each.run(all_keep_failing) for each in self._supervisors)
        raise AssertionError("a supervisor only ever raises")

    async def stop(self) -> None:
        await asyncio.gather(*(supervisor.stop() for supervisor in self._supervisors))
