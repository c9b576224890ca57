"""The workloads on which the GPU kernels are timed, each with its PyTorch baselines."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels.checks.random_inputs import RandomInputs, Scheme
from ...kernels.cuda import CudaOps, GpuInfo
from ...kernels.cuda.activation import activate
from ...kernels.formats import BLOCK_SIZE, FloatDtype, Numerics
from ...kernels.ops import LinearSpec
from ...kernels.reference import ReferenceOps
from ...kernels.sampling import Draw, DrawSettings
from .interpreter import HOPPER, is_interpreted

AWQ = Scheme(4, 128, zeros=True)
WINDOW = 64

# Calls that do the same work on different memory, so that none finds its data in the L2 cache.
Calls = Sequence[Callable[[], object]]


class Sizes(NamedTuple):
    width: int
    mlp_width: int
    heads: tuple[int, int, int]  # query heads, KV heads, and their size
    vision_heads: tuple[int, int, int]
    tokens: int  # in a prefill, and patches in an image
    decode_batches: tuple[tuple[int, int], ...]  # (sequences, context length)
    batches: tuple[int, ...]  # rows in a matmul
    cold_bytes: int  # the memory to cycle through, to defeat the L2 cache
    vocabulary: int


QWEN_7B = Sizes(
    width=3584,
    mlp_width=18944,
    heads=(28, 4, 128),
    vision_heads=(16, 16, 80),
    tokens=4096,
    decode_batches=((4, 16384), (64, 2048), (256, 1024)),
    batches=(1, 16, 64, 256, 4096),
    cold_bytes=256 << 20,
    vocabulary=152_064,
)
TINY = Sizes(
    128, 128, (2, 1, 16), (1, 1, 16), 128, ((2, 32),), (1, 17), cold_bytes=0, vocabulary=320
)


class Case(NamedTuple):
    name: str
    ours: Calls
    baselines: list[Calls]
    bytes_moved: int = 0  # for memory-bound work
    flops: int = 0  # for compute-bound work
    bandwidth_target: float | None = None  # on an H100, as a share of the measured ceiling
    speed_target: float | None = None  # and as a multiple of PyTorch's speed
    capturable: bool = True  # if not, its time includes the host's


def open_card() -> tuple[Callable[..., CudaOps], Sizes]:
    """A maker of back ends for the first GPU, or for the interpreter, and the sizes to run."""
    device = torch.device("cpu") if is_interpreted() else torch.device("cuda", 0)
    gpu = GpuInfo(*HOPPER) if is_interpreted() else GpuInfo.of(device)
    usual = "float16" if is_interpreted() or gpu.capability < 80 else "bfloat16"

    def make_ops(dtype: FloatDtype = usual, int8_kv: bool = False) -> CudaOps:
        return CudaOps(Numerics.unquantized(dtype).with_int8_kv(int8_kv), device, gpu)

    return make_ops, TINY if is_interpreted() else QWEN_7B


def fp8_scheme(group: int) -> Scheme:
    return Scheme(8, group, fp8=True, fp8_activations=True)


def cases(ops: CudaOps, int8_kv_ops: CudaOps, sizes: Sizes) -> Iterator[Case]:
    for sequences, length in sizes.decode_batches:
        yield _decode(ops, sizes, sequences, length)
    yield _decode(int8_kv_ops, sizes, *sizes.decode_batches[-1])
    yield _prefill(ops, sizes)
    yield _vision(ops, sizes, sizes.tokens)
    yield _vision(ops, sizes, WINDOW)
    for outputs, inputs in ((2 * sizes.mlp_width, sizes.width), (sizes.width, sizes.mlp_width)):
        yield from _matmuls(ops, sizes, "W4A16", outputs, inputs, AWQ)
    for name, scheme in {
        "W8A8": Scheme(8, sizes.width, int8_activations=True),
        "FP8": fp8_scheme(sizes.width),
        "FP8 in blocks": fp8_scheme(128),
    }.items():
        yield from _matmuls(ops, sizes, name, 2 * sizes.mlp_width, sizes.width, scheme)
    yield from _elementwise(ops, sizes)
    for rows in sizes.batches[:-1:2]:
        yield _sampler(ops, sizes, rows)


def _copies(sizes: Sizes, bytes_each: int) -> range:
    return range(1 + sizes.cold_bytes // bytes_each)


def _pytorch_attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False) -> list[Calls]:
    def attend(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    fused = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    return [[partial(attend, backend)] for backend in fused]


def _filled_cache(ops: CudaOps, sizes: Sizes, sequences: int, length: int) -> tuple[Tensor, Tensor]:
    random, (_, kv_heads, dim) = RandomInputs(ops), sizes.heads
    tables = random.block_tables(sequences, length)
    cache = ops.allocate_cache(tables.numel(), BLOCK_SIZE, kv_heads, dim)
    slots = torch.arange(tables.numel() * BLOCK_SIZE, dtype=torch.int32, device=ops.device)
    q, k, v = random.heads(len(slots), kv_heads, kv_heads, dim)
    ops.rope_and_cache(q, k, v, *random.angles(len(slots), dim), cache, slots)
    return cache, tables


def _decode(ops: CudaOps, sizes: Sizes, sequences: int, length: int) -> Case:
    random, (heads, kv_heads, dim) = RandomInputs(ops), sizes.heads
    cache, tables = _filled_cache(ops, sizes, sequences, length)
    batch = random.batch(tables, [range(length - 1, length)] * sequences)
    q = random.heads(sequences, *sizes.heads)[0]
    k, v = random.normal(2, sequences, kv_heads, length, dim)
    return Case(
        f"decode attention, {sequences} x {length}{', int8' * (cache.dtype == torch.int8)}",
        [
            partial(ops.paged_attention, q, cache.clone(), batch)
            for _ in _copies(sizes, cache.nbytes)
        ],
        # A GQA group's heads are passed as tokens, so that PyTorch too reads each key once.
        _pytorch_attention(random.normal(sequences, kv_heads, heads // kv_heads, dim), k, v),
        bytes_moved=cache.nbytes,
        bandwidth_target=0.8,
    )


def _prefill(ops: CudaOps, sizes: Sizes) -> Case:
    random, tokens, (heads, _, dim) = RandomInputs(ops), sizes.tokens, sizes.heads
    cache, tables = _filled_cache(ops, sizes, 1, tokens)
    q, batch = random.heads(tokens, *sizes.heads)[0], random.batch(tables, [range(tokens)])
    return Case(
        f"prefill attention, {tokens}",
        [partial(ops.paged_attention, q, cache, batch)],
        _pytorch_attention(*random.normal(3, 1, heads, tokens, dim), causal=True),
        flops=2 * tokens**2 * heads * dim,
        speed_target=0.9,
    )


def _vision(ops: CudaOps, sizes: Sizes, run: int) -> Case:
    random, runs, (heads, _, dim) = RandomInputs(ops), sizes.tokens // run, sizes.vision_heads
    q, k, v = random.heads(sizes.tokens, *sizes.vision_heads)
    return Case(
        f"vision attention, {runs} x {run}",
        [partial(ops.attention, q, k, v, random.bounds([run] * runs))],
        _pytorch_attention(*random.normal(3, runs, heads, run, dim)),
        flops=4 * sizes.tokens * run * heads * dim,
    )


def _matmuls(
    ops: CudaOps, sizes: Sizes, name: str, outputs: int, inputs: int, scheme: Scheme
) -> Iterator[Case]:
    random, stored_bytes = RandomInputs(ops), outputs * inputs * scheme.bits // 8
    spec = LinearSpec(random.matrix(outputs, inputs, scheme), None, "decoder")
    layers = [ops.pack_linear(spec) for _ in _copies(sizes, stored_bytes)]
    floats = [random.normal(outputs, inputs) for _ in _copies(sizes, 2 * outputs * inputs)]
    for rows in sizes.batches:
        x, decodes = random.normal(rows, inputs), rows <= 16
        baselines: list[Calls] = [[partial(F.linear, x, weight) for weight in floats]]
        if scheme.int8_activations:
            codes = [weight.to(torch.int8).T for weight in floats]
            baselines.append(
                [partial(torch.ops.aten._int_mm, x.to(torch.int8), each) for each in codes]
            )
        yield Case(
            f"{name}, {rows} x {inputs} x {outputs}",
            [partial(ops.linear, x, layer) for layer in layers],
            baselines,
            bytes_moved=stored_bytes if decodes else 0,
            flops=0 if decodes else 2 * rows * inputs * outputs,
            bandwidth_target=0.8 if decodes and scheme == AWQ else None,
        )


def _elementwise(ops: CudaOps, sizes: Sizes) -> Iterator[Case]:
    random, tokens = RandomInputs(ops), sizes.tokens
    norm = random.norm("rms", sizes.width)
    xs = [random.normal(tokens, sizes.width) for _ in _copies(sizes, 2 * tokens * sizes.width)]
    yield Case(
        f"RMS norm, {tokens}",
        [partial(ops.normalize, x, norm) for x in xs],
        [[partial(F.rms_norm, x, x.shape[1:], norm.weight, norm.eps) for x in xs]],
        bytes_moved=2 * xs[0].nbytes,
    )
    y = random.normal(tokens, 2 * sizes.mlp_width)
    gate, up = y.chunk(2, dim=1)
    ours, theirs = partial(activate, y, "silu", True), lambda: F.silu(gate).mul_(up)
    yield Case(f"gated activation, {tokens}", [ours], [[theirs]], bytes_moved=y.nbytes * 3 // 2)

    cache, tables = _filled_cache(ops, sizes, 1, tokens)
    q, k, v = random.heads(tokens, *sizes.heads)
    slots = random.batch(tables, [range(tokens)]).slots
    inputs = (q, k, v, *random.angles(tokens, sizes.heads[2]), cache, slots)
    yield Case(
        f"rotary and KV write, {tokens}",
        [partial(ops.rope_and_cache, *inputs)],
        [[partial(ReferenceOps(ops.numerics, ops.device).rope_and_cache, *inputs)]],
        bytes_moved=2 * (q.nbytes + k.nbytes + v.nbytes),
    )


def _sampler(ops: CudaOps, sizes: Sizes, rows: int) -> Case:
    random = RandomInputs(ops)
    logits = 4 * random.normal(rows, sizes.vocabulary).float()
    history = random.indices([*range(sizes.tokens // 4)])
    settings = DrawSettings(
        history=history, prompt_length=1, temperature=1.0, top_p=0.9, repetition=1.05
    )
    draws = [Draw(settings, row, len(history), 0.5) for row in range(rows)]
    return Case(
        f"top-p with a penalty, {rows}",
        [lambda: ops.sample(logits.clone(), draws, None)],
        [[lambda: logits.softmax(-1).sort().values.cumsum(-1)]],
        bytes_moved=3 * logits.nbytes,  # the copy is counted too
        capturable=False,
    )
