"""The core's process. It has no deadlines of its own: the frontend's supervisor enforces them."""

import asyncio
from importlib.util import find_spec

import zmq
from msgspec.structs import replace

from .core import Core
from .errors import StartupError
from .ipc.executor import Executor, Worker, join_local_workers, spawn_local_workers
from .ipc.heap import freeze_gc_heap
from .ipc.transport import Channel
from .protocol import (
    Allocate,
    Device,
    Load,
    Loaded,
    Progress,
    Ready,
    Spawn,
    Start,
    StepResult,
    ToCore,
)
from .sizing.footprint import table_bytes
from .sizing.memory import plan_memory


async def main(socket: zmq.Socket) -> None:
    frontend = Channel[ToCore](socket, ToCore)
    start, workers = await _start_workers(frontend)
    executor = Executor(workers, on_progress=lambda: frontend.send(Progress()))
    ready = await _load(start, executor)
    freeze_gc_heap()
    frontend.send(ready)

    core = Core(start.config, ready.limits, frontend.send, executor.broadcast)

    async def serve_frontend() -> None:
        while True:
            message = await frontend.receive(None)
            assert not isinstance(message, Spawn | Start)
            core.handle(message)
            del message  # it may hold pixels
            if not frontend.readable:
                core.advance()

    async def serve_workers() -> None:
        while True:
            result, *others = await executor.collect(StepResult)
            if others and result.compiled:  # each rank compiles at its own pace
                ranks = zip(result.compiled, *(each.compiled for each in others), strict=True)
                result = replace(result, compiled=list(map(all, ranks)))
            core.complete(result)
            core.advance()

    await asyncio.gather(serve_frontend(), serve_workers())


async def _start_workers(frontend: Channel[ToCore]) -> tuple[Start, list[Worker]]:
    spawn = await frontend.receive(None)
    assert isinstance(spawn, Spawn)
    is_local = spawn.config.distributed_executor_backend == "mp"
    workers = await spawn_local_workers(spawn) if is_local else []
    start = await frontend.receive(None)
    assert isinstance(start, Start)
    if is_local:
        join_local_workers(workers, start)
        return start, workers
    if not find_spec("ray"):
        raise StartupError("Ray is not installed. Install Vergence with its extra, [ray].")
    from .ipc.ray_workers import start_ray_workers

    return start, await start_ray_workers(start)


async def _load(start: Start, executor: Executor) -> Ready:
    devices = await executor.collect(Device)
    device = min(devices, key=lambda device: device.free_bytes)
    limits, notes = start.limits or plan_memory(start.config, start.spec, device).limits, []
    loaded = await executor.call(Load(limits, devices[0].address), Loaded)
    if not start.limits:
        measured = max(each.peak_bytes or 0 for each in loaded)
        if measured:  # the plan counts the tables itself, for the context that it finally chooses
            measured -= table_bytes(limits, limits.max_model_len)
        extra_kv_bytes = max(each.extra_kv_bytes for each in loaded)
        memory = plan_memory(start.config, start.spec, device, measured, extra_kv_bytes)
        limits, notes = memory.limits, memory.describe()
    await executor.call(Allocate(limits), Loaded)
    return Ready(limits, notes)
