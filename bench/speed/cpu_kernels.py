"""Each CPU kernel on SmolVLM-256M's shapes, beside the ceilings measured on this host."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Literal

import torch
from rich.console import Console
from rich.table import Table

from ...engine.sizing.host import usable_cores
from ...kernels.cpu import CpuOps, Isa, supported_isas
from ...kernels.cpu.allocators import map_pages
from ...kernels.cpu.native import Launcher, Program, api, call, pointer
from ...kernels.cpu.packing import PackedLayer
from ...kernels.formats import BLOCK_SIZE, CPU_INT4, CPU_INT8
from ...kernels.ops import LinearSpec, Norm, PagedBatch
from ...kernels.quantized import QuantizedWeight
from ..extra import require_cpu_kernels

SECONDS_PER_BENCHMARK = 0.4
PASSES = 3  # over all the benchmarks, so that one busy spell cannot lower a ceiling
FORMAT_ROUNDS = 9  # interleaved, so that a busy spell slows every format alike
STREAM_BYTES = 384 << 20  # more than most processors' caches hold
READ = "read"


@dataclass(frozen=True, eq=False)
class Benchmark:
    name: str
    step: Callable[[], object]
    work: float  # operations, or bytes if the ceiling is READ
    ceiling: str


def seconds_of(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def best_rate(benchmark: Benchmark) -> float:
    """In billions a second, from the fastest of several calls."""
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < SECONDS_PER_BENCHMARK:
        seconds.append(seconds_of(benchmark.step))
    return benchmark.work / min(seconds) / 1e9


def ceilings(isa: Isa, threads: int) -> Iterator[Benchmark]:
    """Loops that only multiply in registers, or only read memory."""
    launcher, memory = Launcher(isa, threads), map_pages(STREAM_BYTES, huge=True)
    memory[:] = 1

    def read() -> None:
        launcher.run(
            Program([call(api.PROBE, data=pointer(memory.ctypes.data), bytes=STREAM_BYTES)])
        )

    yield Benchmark("Ceiling: memory", read, STREAM_BYTES, READ)
    for name, precision, element_bytes in [
        ("int8", api.I8, 1),
        ("int16", api.I16, 2),
        ("float32", api.F32, 4),
    ]:
        size = STREAM_BYTES * threads
        step = partial(launcher.run, Program([call(api.PROBE, precision=precision, bytes=size)]))
        yield Benchmark(f"Ceiling: {name}", step, 2 * size / element_bytes, name)


def pytorch_gemm() -> Benchmark:
    x, weight, y = torch.randn(1024, 768), torch.randn(768, 3072), torch.empty(1024, 3072)
    step = partial(torch.mm, x, weight, out=y)
    return Benchmark("PyTorch float32 GEMM", step, 2 * len(x) * weight.numel(), "float32")


def gemms(ops: CpuOps) -> Iterator[Benchmark]:
    """With the norm, activation or residual that the model fuses into each."""
    layers: list[tuple[str, int, int, int, Any, dict[str, Any]]] = [
        ("Vision qkv", 1024, 768, 2304, "vision", {}),
        ("Vision MLP up", 1024, 768, 3072, "vision", {"activation": "gelu_tanh"}),
        ("Vision MLP down", 1024, 3072, 768, "vision", {}),
        ("Prefill gate, up", 512, 576, 3072, "decoder", {"activation": "silu", "gated": True}),
        ("Prefill down", 512, 1536, 576, "decoder", {}),
        ("Patch embedding", 1024, 768, 768, "connector", {}),
    ]
    for name, rows, inputs, outputs, role, options in layers:
        spec = LinearSpec(torch.randn(outputs, inputs), torch.randn(outputs), role, **options)
        norm = Norm("rms", torch.ones(inputs), None, 1e-5) if outputs > inputs else None
        residual = None if norm else torch.zeros(rows, outputs)
        step = partial(ops.linear, torch.randn(rows, inputs), ops.pack_linear(spec), norm, residual)
        ceiling = "float32" if role == "connector" else "int8"
        yield Benchmark(name, step, 2 * rows * inputs * outputs, ceiling)


def replay_layers(ops: CpuOps, layers: list[PackedLayer], rows: int) -> Callable[[], object]:
    x = torch.randn(rows, layers[0].layout.inputs)

    def forward() -> torch.Tensor:
        for layer in layers[1:]:
            ops.linear(x, layer)
        return ops.linear(x, layers[0])

    return ops.record(forward)


def cold_layers(ops: CpuOps, weight: torch.Tensor | QuantizedWeight) -> list[PackedLayer]:
    """Copies of a gated layer with STREAM_BYTES weights in all, so none stays in cache."""
    spec = LinearSpec(weight, None, "decoder", "silu", gated=True)
    return [ops.pack_linear(spec) for _ in range(STREAM_BYTES // prod(weight.shape))]


def decode_layers(ops: CpuOps) -> Iterator[Benchmark]:
    layers = cold_layers(ops, torch.randn(3072, 576))
    size = len(layers) * 3072 * 576
    for rows in (1, 8, 16, 32):
        work, ceiling = (size, READ) if rows < 16 else (2 * rows * size, "int8")
        yield Benchmark(
            f"Decode linear, batch {rows}", replay_layers(ops, layers, rows), work, ceiling
        )


def compare_formats(ops: CpuOps, int4: CpuOps) -> Table:
    """The other formats beside the default, on a layer as wide as a 7B model's."""

    def quantized(bits: Literal[4, 8], groups: int) -> QuantizedWeight:
        codes = torch.randint(-8, 8, (4096, 3584), dtype=torch.int8)
        return QuantizedWeight(bits, codes, torch.rand(4096, groups), codes[:, :groups])

    floats = torch.randn(4096, 3584)
    formats = {
        "int8": (ops, floats),
        "int4": (int4, floats),
        "4-bit checkpoint": (ops, quantized(4, 3584 // 128)),
        "w8a8 checkpoint": (ops, quantized(8, 1)),
    }
    layer_sets = [cold_layers(*each) for each in formats.values()]
    table = Table("Batch", *formats, title="Decoding speed, against int8")
    for rows in (1, 4, 16, 64):
        steps = [replay_layers(ops, layers, rows) for layers in layer_sets]
        rounds = [[seconds_of(step) for step in steps] for _ in range(FORMAT_ROUNDS)]
        best = [min(seconds) for seconds in zip(*rounds, strict=True)]
        table.add_row(str(rows), *(f"{best[0] / seconds:.2f}x" for seconds in best))
    return table


def attentions(ops: CpuOps) -> Iterator[Benchmark]:
    integers = partial(torch.arange, dtype=torch.int32)
    q, k, v = torch.randn(1024, 3, 12, 64).unbind(1)
    step = partial(ops.attention, q, k, v, integers(2) * 1024)
    yield Benchmark("Vision attention", step, 4 * 1024 * q.numel(), "int16")

    length, heads, kv_heads, dim = 1024, 9, 3, 64
    sequences = STREAM_BYTES // (length * kv_heads * dim * 2 * ops.kv_dtype.itemsize)
    tables = integers(sequences * length // BLOCK_SIZE).view(sequences, -1)
    cache = ops.allocate_cache(tables.numel(), BLOCK_SIZE, kv_heads, dim)
    q, kv = torch.randn(length, heads, dim), torch.randn(length, kv_heads, dim)
    cos, sin = torch.ones(length, dim // 2), torch.zeros(length, dim // 2)
    for slots in integers(sequences * length).split(length):
        ops.rope_and_cache(q, kv, kv, cos, sin, cache, slots)
    lengths, rows = torch.full((sequences,), length, dtype=torch.int32), integers(sequences)

    batch = PagedBatch(integers(2) * length, lengths[:1], rows[:1], tables, rows)
    step = partial(ops.paged_attention, q, cache, batch)
    yield Benchmark("Prefill attention", step, 2 * length * q.numel(), "float32")
    batch = PagedBatch(integers(sequences + 1), lengths, rows, tables, rows)
    step = partial(ops.paged_attention, q[:sequences], cache, batch)
    yield Benchmark("Decode attention", step, cache.memory.nbytes, READ)


def run() -> None:
    """Prints the tables, for the fastest instruction set here."""
    require_cpu_kernels()
    isa, threads = supported_isas()[0], usable_cores()
    ops = CpuOps(CPU_INT8, threads, isa)
    torch.set_num_threads(1)  # idle PyTorch threads would spin on the kernels' cores
    sections = [[*ceilings(isa, threads)], [*gemms(ops)], [*decode_layers(ops)], [*attentions(ops)]]
    benchmarks = [benchmark for section in sections for benchmark in section]
    passes = [[best_rate(benchmark) for benchmark in benchmarks] for _ in range(PASSES)]
    rates = dict(zip(benchmarks, map(max, *passes), strict=True))
    formats = compare_formats(ops, CpuOps(CPU_INT4, threads, isa))
    torch.set_num_threads(threads)
    sections.append([peer := pytorch_gemm()])
    rates[peer] = max(best_rate(peer) for _ in range(PASSES))

    table = Table("Kernel", "Rate", "Ceiling", "Share", title=f"{isa}, {threads} threads")
    limits = {benchmark.ceiling: rates[benchmark] for benchmark in sections[0]}
    for section in sections:
        for benchmark in section:
            rate, unit = rates[benchmark], "GB/s" if benchmark.ceiling == READ else "GOP/s"
            share = f"{rate / limits[benchmark.ceiling]:.0%}"
            table.add_row(benchmark.name, f"{rate:,.0f} {unit}", benchmark.ceiling, share)
        table.add_section()
    Console().print(table, formats)
