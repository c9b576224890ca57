"""Collective RPC: every call goes to every worker, and every worker answers it."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from ..protocol import FromWorker, Join, Progress, Spawn, Start, ToWorker
from .process import Child

WORKER_MODULE = "vergence.workers.main"

Answer = TypeVar("Answer")


class Worker(Protocol):
    """A worker process, local or on Ray. It dies with the core."""

    name: str

    def send(self, message: object) -> None: ...

    async def receive(self, timeout_s: float | None) -> FromWorker: ...


async def spawn_local_workers(spawn: Spawn) -> list[Worker]:
    """Starts each worker, in the core's process group. It then waits for its Join."""
    ranks = spawn.config.tensor_parallel_size
    names = (f"worker {spawn.replica * ranks + rank}" for rank in range(ranks))
    return await asyncio.gather(
        *(Child.start(WORKER_MODULE, name, FromWorker, own_group=False) for name in names)
    )


def join_local_workers(workers: Sequence[Worker], start: Start) -> None:
    for rank, worker in enumerate(workers):
        number = start.worker_number(rank)
        worker.send(Join(start, rank, "127.0.0.1", start.config.total_workers, local_gpu=number))


async def start_local_workers(start: Start) -> list[Worker]:
    workers = await spawn_local_workers(Spawn(start.config, start.replica))
    join_local_workers(workers, start)
    return workers


class Executor:
    """Its waits have no timeout: the supervisor's stall timeout covers the core and the workers."""

    def __init__(self, workers: Sequence[Worker], on_progress: Callable[[], None]) -> None:
        self._workers = workers
        self._on_progress = on_progress

    def broadcast(self, call: ToWorker) -> None:
        for worker in self._workers:
            worker.send(call)

    async def collect(self, kind: type[Answer]) -> list[Answer]:
        """Each worker's answer to the oldest pending call. Raises as soon as any worker fails."""
        return await asyncio.gather(*(self._answer(worker, kind) for worker in self._workers))

    async def call(self, call: ToWorker, kind: type[Answer]) -> list[Answer]:
        self.broadcast(call)
        return await self.collect(kind)

    async def _answer(self, worker: Worker, kind: type[Answer]) -> Answer:
        while isinstance(message := await worker.receive(None), Progress):
            self._on_progress()
        if not isinstance(message, kind):
            raise TypeError(f"{worker.name} sent {type(message).__name__} for {kind.__name__}")
        return message
