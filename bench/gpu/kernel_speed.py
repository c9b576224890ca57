"""Times each kernel beside PyTorch's fastest op, and beside the card's measured ceilings."""

import statistics
import time
import warnings
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from ...kernels.checks.random_inputs import RandomInputs
from ...kernels.cuda import CudaOps
from ...kernels.cuda.attention_choice import time_on_gpu
from .cases import Calls, Case, Sizes, cases, open_card
from .interpreter import is_interpreted
from .report import Report, verdict

MIN_CALLS_PER_GRAPH = 10
REPLAYS = 7


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops: float


def run(report: Report) -> None:
    make_ops, sizes = open_card()
    ceilings = _ceilings(ops := make_ops(), sizes)
    report.figure("Bandwidth ceiling", ceilings.bytes_per_s / 1e9, "GB/s")
    report.figure("GEMM ceiling", ceilings.flops / 1e12, "TFLOP/s")
    for case in cases(ops, make_ops(int8_kv=True), sizes):
        seconds = _seconds(case.ours, case.capturable)
        report.figure(case.name, 1e6 * seconds, "us", **_compare(case, seconds, ceilings))


def _ceilings(ops: CudaOps, sizes: Sizes) -> Ceilings:
    random, side = RandomInputs(ops), 2 * sizes.tokens
    source, target = random.normal(2, side + 2 * sizes.cold_bytes)
    reading = source.nbytes / _seconds([source.sum])
    copying = 2 * source.nbytes / _seconds([partial(target.copy_, source)])
    a, b = random.normal(2, side, side)
    return Ceilings(max(reading, copying), 2 * side**3 / _seconds([partial(torch.mm, a, b.T)]))


def _compare(case: Case, ours: float, ceilings: Ceilings) -> dict[str, Any]:
    baselines = []
    for baseline in case.baselines:
        # Some PyTorch ops refuse some shapes or GPUs.
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            baselines.append(_seconds(baseline, case.capturable))
    speed = min(baselines) / ours if baselines else None
    context: dict[str, Any] = {"times_pytorch": speed}
    if case.bytes_moved:
        context["of_bandwidth"] = share = case.bytes_moved / ours / ceilings.bytes_per_s
        if target := case.bandwidth_target:
            context["h100_target"] = f"{target:.0%}: {verdict(share >= target)}"
    else:
        context["of_gemm"] = case.flops / ours / ceilings.flops
    if speed and (target := case.speed_target):
        context["h100_target"] = f"{target}x: {verdict(speed >= target)}"
    return context


def _seconds(calls: Calls, capturable: bool = True) -> float:
    if is_interpreted():
        return _host_seconds(calls)
    return _gpu_seconds(calls) if capturable else time_on_gpu(calls[0])


def _gpu_seconds(calls: Calls) -> float:
    """The time of one call. Calls are replayed from a CUDA graph, to exclude launch time."""
    calls = [*calls] * -(-MIN_CALLS_PER_GRAPH // len(calls))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()
    with torch.cuda.graph(graph, stream=stream):
        for call in calls:
            call()
    times_ms = []
    for _ in range(REPLAYS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times_ms.append(start.elapsed_time(stop))
    return statistics.median(times_ms) / 1e3 / len(calls)


def _host_seconds(calls: Calls) -> float:
    start = time.perf_counter()
    calls[0]()
    return time.perf_counter() - start
