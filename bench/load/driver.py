"""Runs each workload at each load on each server."""

import asyncio
import math
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ...engine.errors import VergenceError
from ..workloads import Inputs, Workload
from .arrivals import Load, LoadGenerator, poisson_times
from .checks import notes_on
from .report import Report, Run, Sweep
from .samples import Goals, Summary, summarize
from .spool import Spool
from .sweep import sweep
from .target import OPTIONAL_FIELDS, Target

MAX_REQUESTS = 100_000
MIN_POISSON_CONVERSATIONS = 10
CONVERSATIONS_PER_CLIENT = 4


@dataclass(frozen=True, kw_only=True)
class Settings:
    workloads: list[Workload]
    images_optional: bool = False  # whether a text-only server skips image workloads, or fails
    loads: list[Load]  # if empty, each workload's own; for a sweep, the first rate
    sweep: bool = False
    requests: int | None = None
    duration_s: float
    goals: Goals
    attainment: float
    seed: int
    inputs: Inputs

    def conversations(self, workload: Workload, load: Load) -> int:
        if self.requests:
            return math.ceil(self.requests / workload.turns)
        if load.rate:
            count = round(load.rate * self.duration_s / workload.turns)
            return max(count, MIN_POISSON_CONVERSATIONS)
        if workload.source or not load.concurrency or load.concurrency == workload.concurrency:
            return workload.conversations
        each = math.ceil(CONVERSATIONS_PER_CLIENT / workload.turns)
        return max(workload.conversations, each * load.concurrency)


class Driver:
    """Adds each run to the report as it ends, so that an interruption loses only one."""

    def __init__(self, settings: Settings, targets: list[Target], report: Report) -> None:
        self._settings = settings
        self._targets = targets
        self._report = report
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            refresh_per_second=2,  # redrawing takes CPU from the measurement
        )

    async def run(self) -> None:
        with self._progress:
            for target in self._targets:
                await self._prepare(target)
            for workload in self._settings.workloads:
                eligible = [t for t in self._targets if not (workload.images and t.image_failure)]
                for load in self._settings.loads or [Load(concurrency=workload.concurrency)]:
                    for target in eligible:  # interleaved, so that host noise affects all alike
                        run = self._sweep if self._settings.sweep else self._measure
                        await run(target, workload, load)

    async def _prepare(self, target: Target) -> None:
        task = self._progress.add_task(f"{target.label}: warming up", total=1)
        await target.prepare(any(workload.images for workload in self._settings.workloads))
        self._progress.remove_task(task)
        if failure := target.image_failure:
            problem = f"{target.label} failed a request with an image ({failure.kind})"
            if not (self._settings.images_optional and failure.kind.startswith("HTTP")):
                raise VergenceError(f"{problem}: {failure.message}")
            self._report.notes.append(f"{problem}, so it runs only text: {failure.message}")
        self._report.notes += [
            f"{target.label} refuses {name}, so {OPTIONAL_FIELDS[name]}: {failure.message}"
            for name, failure in target.refused.items()
        ]

    async def _sweep(self, target: Target, workload: Workload, first: Load) -> None:
        settings = self._settings

        async def trial(rate: float) -> Summary:
            return await self._measure(target, workload, Load(rate=rate))

        bracket = await sweep(
            trial, first.rate or 1, MAX_REQUESTS / settings.duration_s, settings.attainment
        )
        self._report.sweeps.append(Sweep(target.label, workload.name, settings.attainment, bracket))

    async def _measure(self, target: Target, workload: Workload, load: Load) -> Summary:
        settings, progress = self._settings, self._progress
        inputs = settings.inputs.part(workload.name).part(load)  # the same for every server
        count = settings.conversations(workload, load)
        title = f"{target.label}: {workload.name}, {load}"
        task = progress.add_task(f"{title} (preparing)", total=count)
        with Spool(target.adapt, workload.source) as spool:
            for index in range(count):
                spool.add(workload.conversation(inputs, index))
                progress.advance(task)
                await asyncio.sleep(0)  # lets the event loop handle Ctrl-C
            if workload.setup:
                reply = await target.client.ask(target.adapt(workload.setup(inputs)))
                if failure := reply.failure:
                    raise VergenceError(
                        f"{title}: The setup failed ({failure.kind}): {failure.message}"
                    )
            progress.reset(task, total=count * workload.turns, description=title)
            started = datetime.now().astimezone().isoformat(timespec="seconds")
            generator = LoadGenerator(spool, target.client.send, partial(progress.advance, task))
            if load.rate:
                times_s = poisson_times(count, load.rate / workload.turns, settings.seed)
                samples = await generator.open_loop(times_s)
            else:
                samples = await generator.closed_loop(load.concurrency or 1)
        run = Run(
            server=target.label,
            url=target.client.base_url,
            model=target.model or "",
            workload=workload.name,
            load=load,
            goals=settings.goals,
            swept=settings.sweep,
            started=started,
            seed=settings.seed,
            salt=settings.inputs.salt,
            digest=spool.digest,
            notes=notes_on(samples, spool, workload.cold),
            summary=summarize(samples, settings.goals),
            samples=samples,
        )
        self._report.runs.append(run)
        return run.summary
