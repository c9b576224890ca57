"""A worker process's main loop: answers the core's calls, in order."""

import time
from collections import deque
from typing import TypeVar

import torch
import zmq
from msgspec.structs import replace

from ..engine.errors import StartupError
from ..engine.ipc.heap import freeze_gc_heap
from ..engine.ipc.transport import Channel
from ..engine.protocol import Allocate, Join, Limits, Load, Loaded, Plan, Progress, ToWorker
from ..engine.sizing.footprint import paused_bytes, with_max_item
from .hardware.devices import Hardware, open_hardware
from .hardware.peak_memory import run_largest_encode, run_largest_prefill
from .loading.cache_folder import CacheFolder
from .models import load_network
from .ranks import Ranks, Rendezvous
from .runner import Runner
from .sampling.grammar import Grammars
from .sampling.step import PendingStep

PROGRESS_INTERVAL_S = 0.1

Call = TypeVar("Call")


class CoreLink(Channel[ToWorker]):
    _quiet_since = 0.0

    async def expect(self, kind: type[Call]) -> Call:
        call = await self.receive(None)
        assert isinstance(call, kind)
        self._quiet_since = time.monotonic()
        return call

    def report_progress(self) -> None:
        """Resets the stall timeout. A call that finishes within the interval sends nothing."""
        if (now := time.monotonic()) - self._quiet_since >= PROGRESS_INTERVAL_S:
            self._quiet_since = now
            self.send(Progress())


async def main(socket: zmq.Socket) -> None:
    core = CoreLink(socket, ToWorker)
    torch.set_grad_enabled(False)
    runner, hardware = await _start(core)
    freeze_gc_heap()
    core.send(Loaded())

    # On a GPU the next step is queued while this one runs. On a CPU, `launch` is synchronous.
    launched: deque[PendingStep] = deque()
    while True:
        if launched and launched[0].done():
            core.send(launched.popleft().result())
        elif core.readable or not launched:
            launched.append(runner.launch(await core.expect(Plan)))
        else:
            hardware.wait_until(lambda: launched[0].done() or core.readable)


async def _start(core: CoreLink) -> tuple[Runner, Hardware]:
    join = await core.expect(Join)
    config, checkpoint, spec = join.start.config, join.start.checkpoint, join.start.spec
    if not checkpoint.path("config.json").exists():
        raise StartupError(
            f"The host of worker {join.rank} has no {checkpoint.folder}. "
            "Put the model at that path on every host."
        )
    hardware = open_hardware(join, core.report_progress)
    ops, ranks = hardware.ops, Ranks(join.rank, config.tensor_parallel_size)
    rendezvous = Rendezvous(ranks, join.host)
    core.send(replace(hardware.description, address=(join.host, rendezvous.port)))

    load = await core.expect(Load)
    spec = with_max_item(spec, load.limits.max_item_patches)
    rendezvous.join(*load.rendezvous, ops.device)
    dummy, first_start = config.load_format == "dummy", not join.start.limits
    cache = CacheFolder.from_environment()
    network = load_network(
        checkpoint, spec, ops, hardware.report_progress, ranks, dummy, first_start, cache
    )
    grammars = Grammars(join.start.vocabulary, spec.decoder.vocab_size)
    grammars.load_tokenizer()

    def make_runner(limits: Limits) -> Runner:
        shapes = hardware.recorded_shapes(limits)
        return Runner(network, spec, ops, ranks, limits, grammars, shapes, hardware.report_progress)

    def worst_step() -> Runner | None:
        # A restart keeps the first start's limits, so it needs no profile. It still runs the
        # encoder, or that would compile and check its kernels inside a request's step.
        runner = None
        if first_start:
            size = paused_bytes(spec.vision, ops.numerics) if spec.vision else 0
            paused_images = torch.empty(size, dtype=torch.uint8, device=ops.device)
            runner = run_largest_prefill(load.limits, make_runner)
            del paused_images
        if network.vision and spec.vision:
            finite = run_largest_encode(network.vision, spec.vision, load.limits, ops.device)
            hardware.wait_until(finite.done)
            if finite.lists() != [True]:
                raise _not_finite(checkpoint.name, "image features")
        return runner

    core.send(Loaded(hardware.measure(worst_step), network.decoder.extra_kv_bytes))

    runner = make_runner((await core.expect(Allocate)).limits)
    if not runner.warm_up(hardware.records_at_start):
        raise _not_finite(checkpoint.name, "logits")
    return runner, hardware


def _not_finite(model: str, results: str) -> StartupError:
    return StartupError(
        f"{model} gives {results} that are not finite. Its weights are damaged, "
        "or they overflow this precision: download it again, or try --dtype float32."
    )
