"""The kernel part of the GPU check: agreement with the reference, then speed."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ...kernels.checks.random_inputs import RandomInputs, Scheme
from ...kernels.checks.trials import (
    AttentionTrial,
    CacheTrial,
    LinearTrial,
    NormTrial,
    RotaryTrial,
    Trial,
)
from ...kernels.cuda import CudaOps, GpuInfo
from ...kernels.formats import BLOCK_SIZE, Numerics
from ...kernels.ops import Ops
from ...kernels.reference import ReferenceOps
from .cases import AWQ, QWEN_7B, TINY, Calls, Case, Sizes, cases

INTERPRETED_GPU = GpuInfo(90, 2, 227 * 1024)
MIN_CALLS_PER_GRAPH = 10
REPLAYS = 7


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops: float


@dataclass(frozen=True)
class ReplayTrial(Trial):
    """A decode step that is captured at length 1, as the runner's are, and replayed when longer."""

    heads: int
    kv_heads: int
    dim: int

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random, longest = RandomInputs(ops), 300
        tables = random.block_tables(1, longest)
        cache = ops.allocate_cache(tables.numel(), BLOCK_SIZE, self.kv_heads, self.dim)
        q, k, v = random.heads(longest, self.heads, self.kv_heads, self.dim)
        slots = random.batch(tables, [range(longest)]).slots
        ops.rope_and_cache(q, k, v, *random.angles(longest, self.dim), cache, slots)
        batch = random.batch(tables, [range(1)])
        replay = ops.record(partial(ops.paged_attention, q[:1], cache, batch))
        for length in (17, longest):
            batch.context_lengths.fill_(length)
            yield replay()


def check_kernels(interpreted: bool) -> bool:
    """Says whether every kernel was right. A missed speed target is reported, but is no failure."""
    if interpreted:
        device, name, gpu, sizes = torch.device("cpu"), "The interpreter", INTERPRETED_GPU, TINY
    else:
        device = torch.device("cuda", 0)
        name, gpu, sizes = torch.cuda.get_device_name(device), GpuInfo.of(device), QWEN_7B
    dtype = "float16" if interpreted or gpu.capability < 80 else "bfloat16"
    ops = CudaOps(Numerics.unquantized(dtype), device, gpu)
    int8_kv_ops = CudaOps(ops.numerics.with_int8_kv(), device, gpu)
    print(f"{name}: sm_{gpu.capability}, {ops.dtype}")
    print(f"torch {torch.__version__}, triton {triton.__version__}\n")

    checks = [(ops, trial) for trial in _trials(ops, sizes, interpreted)]
    checks.append((int8_kv_ops, CacheTrial(*sizes.heads)))
    if dtype != "float16":  # AWQ mostly runs in float16, which dequantizes differently
        half = CudaOps(Numerics.unquantized("float16"), device, gpu)
        checks.append((half, LinearTrial(sizes.width, sizes.width, AWQ)))
    if failures := sum(not _agrees(*check) for check in checks):
        print(f"\n{failures} of {len(checks)} failed, so nothing was timed.")
        return False

    seconds = _host_seconds if interpreted else _gpu_seconds
    ceilings = _ceilings(ops, sizes, seconds)
    print(f"\nCeilings: {ceilings.bytes_per_s / 1e9:.0f} GB/s, {ceilings.flops / 1e12:.0f} TFLOP/s")
    print(f"{'':40}{'us':>10}{'PyTorch':>10}{'speed':>8}  {'of the ceiling':18}H100 target")
    for case in cases(ops, int8_kv_ops, sizes):
        print(_row(case, ceilings, seconds), flush=True)
    return True


def _trials(ops: CudaOps, sizes: Sizes, interpreted: bool) -> Iterator[Trial]:
    width, mlp_width = sizes.width, sizes.mlp_width
    batches = (3,) if interpreted else ops.quantized_batch_sizes
    yield NormTrial("rms", (width,))
    yield RotaryTrial(*sizes.vision_heads[1:])
    for dim in (sizes.vision_heads[2],) if interpreted else (64, 72, 80, 112, 128):
        yield AttentionTrial(*sizes.vision_heads[:2], dim)
    yield CacheTrial(*sizes.heads)
    yield ReplayTrial(*sizes.heads)
    yield LinearTrial(2 * mlp_width, width, None, True, "silu", True)
    yield LinearTrial(width, mlp_width, AWQ, batches=batches)
    yield LinearTrial(width, width, Scheme(4, 32, order=True), True, "silu", True)
    yield LinearTrial(width, width, Scheme(8, 128))
    yield LinearTrial(width, width, Scheme(8, width, int8_activations=True), batches=batches)


def _agrees(ops: CudaOps, trial: Trial) -> bool:
    reference = ReferenceOps(ops.numerics, ops.device)
    try:
        error = trial.error(ops, reference)
        passed, detail = error <= trial.tolerance(ops), f"{error:.1e}"
    except Exception as failure:  # the other kernels should still be checked
        passed, detail = False, repr(failure)
    kinds = "/".join(str(dtype).removeprefix("torch.") for dtype in (ops.dtype, ops.kv_dtype))
    print(f"{'ok' if passed else 'FAILED':7}{detail}  {kinds}  {trial}", flush=True)
    return passed


def _ceilings(ops: CudaOps, sizes: Sizes, seconds: Callable[[Calls], float]) -> Ceilings:
    random, side = RandomInputs(ops), 2 * sizes.tokens
    source, target = random.normal(2, side + 2 * sizes.cold_bytes)
    reading = source.nbytes / seconds([source.sum])
    copying = 2 * source.nbytes / seconds([partial(target.copy_, source)])
    a, b = random.normal(2, side, side)
    return Ceilings(max(reading, copying), 2 * side**3 / seconds([partial(torch.mm, a, b.T)]))


def _row(case: Case, ceilings: Ceilings, seconds: Callable[[Calls], float]) -> str:
    ours, baselines = seconds(case.ours), []
    for baseline in case.baselines:
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            baselines.append(seconds(baseline))  # some PyTorch ops refuse some shapes or GPUs
    theirs = min(baselines, default=float("nan"))
    if case.bytes_moved:
        share, ceiling = case.bytes_moved / ours / ceilings.bytes_per_s, "bandwidth"
    else:
        share, ceiling = case.flops / ours / ceilings.flops, "GEMM"
    target = ""
    if case.bandwidth_target:
        target = f"{case.bandwidth_target:.0%}: {verdict(share >= case.bandwidth_target)}"
    if case.speed_target:
        target = f"{case.speed_target}x: {verdict(theirs / ours >= case.speed_target)}"
    times = f"{ours * 1e6:10.1f}{theirs * 1e6:10.1f}{theirs / ours:7.2f}x"
    return f"{case.name:40}{times}  {share:4.0%} {ceiling:13}{target}".rstrip()


def verdict(met: bool) -> str:
    return "met" if met else "missed"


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
