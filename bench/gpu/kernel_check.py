"""The kernels against the reference, at the sizes of published models."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import triton
from torch import Tensor

from ...kernels.checks.random_inputs import RandomInputs, Scheme
from ...kernels.checks.trials import (
    AttentionTrial,
    CacheTrial,
    DeltaNetTrial,
    ExpertsTrial,
    GateTrial,
    LinearTrial,
    NormTrial,
    RotaryTrial,
    SampleTrial,
    Trial,
)
from ...kernels.cuda import CudaOps
from ...kernels.formats import BLOCK_SIZE
from ...kernels.ops import Mask, Ops
from ...kernels.reference import ReferenceOps
from .cases import AWQ, Sizes, fp8_scheme, open_card
from .interpreter import is_interpreted
from .report import Report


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


def run(report: Report) -> None:
    make_ops, sizes = open_card()
    ops, half = make_ops(), make_ops("float16")
    report.check("The kernels load", True, f"{ops.description}; triton {triton.__version__}")
    checks = [(ops, trial) for trial in _trials(ops, sizes)]
    checks.append((make_ops(int8_kv=True), CacheTrial(*sizes.heads)))
    if ops.dtype != half.dtype:  # AWQ mostly runs in float16, which has code of its own
        checks.append((half, LinearTrial(sizes.width, sizes.width, AWQ)))
        checks.append((make_ops("float16", int8_kv=True), CacheTrial(*sizes.heads)))
    for ops, trial in checks:
        name = f"{trial} in {ops.numerics.dtype}/{ops.numerics.kv_dtype}"
        try:
            error = trial.error(ops, ReferenceOps(ops.numerics, ops.device))
        except Exception as failure:  # the other kernels should still be checked
            report.check(name, False, repr(failure))
        else:
            report.check(name, error <= trial.tolerance(ops), f"{error:.1e}")


def _trials(ops: CudaOps, sizes: Sizes) -> Iterator[Trial]:
    width, mlp_width = sizes.width, sizes.mlp_width
    batches = (3,) if is_interpreted() else ops.quantized_batch_sizes
    yield NormTrial("rms", (width,))
    yield RotaryTrial(*sizes.vision_heads[1:])
    for dim in (sizes.vision_heads[2],) if is_interpreted() else (64, 72, 80, 112, 128):
        yield AttentionTrial(*sizes.vision_heads[:2], dim)
    yield CacheTrial(*sizes.heads)
    yield ReplayTrial(*sizes.heads)
    yield GateTrial(width, width, "sigmoid")
    if not is_interpreted():  # at the sizes of Qwen3.5 and Gemma 4
        yield DeltaNetTrial(16, 32, 128, 128, 4)
        yield from (ExpertsTrial(2048, 768, 8, schemes=(each, each)) for each in (None, AWQ))
        yield CacheTrial(16, 8, 256, mask=Mask(1024, two_way=True))
        yield CacheTrial(16, 2, 512)
    yield SampleTrial(sizes.vocabulary)
    yield LinearTrial(2 * mlp_width, width, None, True, "silu", True)
    yield LinearTrial(width, mlp_width, AWQ, batches=batches)
    yield LinearTrial(width, width, Scheme(4, 32, order=True), True, "silu", True)
    yield LinearTrial(width, width, Scheme(8, 128))
    yield LinearTrial(width, width, Scheme(8, width, int8_activations=True), batches=batches)
    for scheme in (fp8_scheme(width), fp8_scheme(128), Scheme(8, 128, fp8=True)):
        yield LinearTrial(width, width, scheme, batches=batches)
