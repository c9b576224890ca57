"""Short workloads that tell whether a back end agrees with the reference.

Kernels are compiled for their sizes, so a trial names those and takes every path that serving can.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import torch
from torch import Tensor

from ..formats import BLOCK_SIZE
from ..ops import Activation, LinearSpec, Ops
from .chip import Family
from .matmul import MOST_GROUPED_ROWS, TILES
from .samples import Samples, Scheme

# As shares of a row's largest value. The reference itself rounds at every step.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
INT8_TOLERANCE = 5e-2
WIDEST_FUSED_NORM = 16384  # wider layers end an MLP, and a norm for them would be compiled in vain


class Trial(ABC):
    @abstractmethod
    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]: ...

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return TOLERANCES[ops.dtype]

    def error(self, ops: Ops[Any, Any], reference: Ops[Any, Any]) -> float:
        """The worst of any row, relative to its largest value; NaN if a result is not finite."""
        errors = []
        for actual, expected in zip(self.run(ops), self.run(reference), strict=True):
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                return torch.inf
            actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
            errors.append((actual - expected).abs().amax(1) / expected.abs().amax(1))
        return torch.cat(errors).max().item()


@dataclass(frozen=True)
class NormTrial(Trial):
    kind: Literal["rms", "layer"]
    shape: tuple[int, ...]  # of a token

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        samples = Samples(ops)
        x = 1 + 3 * samples.normal(37, 2, *self.shape)
        yield ops.normalize(x[:, 0], samples.norm(self.kind, self.shape[-1]))


@dataclass(frozen=True)
class RotaryTrial(Trial):
    heads: int
    dim: int

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        samples = Samples(ops)
        projection = samples.normal(37, 3, self.heads, self.dim)
        ops.apply_rope(projection[:, 1], *samples.angles(37, self.dim))
        yield projection


@dataclass(frozen=True)
class AttentionTrial(Trial):
    heads: int
    kv_heads: int
    dim: int
    batches: tuple[tuple[int, ...], ...] = field(
        default=((1, 201, 64), (64, 16, 36), (70,)), repr=False
    )

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        samples = Samples(ops)
        for lengths in self.batches:
            q, k, v = samples.heads(sum(lengths), self.heads, self.kv_heads, self.dim)
            yield ops.attention(q.mul_(2), k, v, samples.bounds([*lengths]))


@dataclass(frozen=True)
class CacheTrial(Trial):
    """Writing and reading are tried together, since they must agree on the layout."""

    heads: int
    kv_heads: int
    dim: int
    steps: tuple[tuple[int, ...], ...] = field(  # each sequence's new tokens
        default=((150, 1, 15), (1, 37, 1), (1, 1, 1)), repr=False
    )

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return INT8_TOLERANCE if ops.kv_dtype == torch.int8 else TOLERANCES[ops.dtype]

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        samples, chunks = Samples(ops), [range(0)] * len(self.steps[0])
        longest = max(map(sum, zip(*self.steps, strict=True)))
        tables = samples.block_tables(len(chunks), longest)
        cache = ops.allocate_cache(tables.numel(), BLOCK_SIZE, self.kv_heads, self.dim)
        cache.view(torch.uint8).fill_(0xFF)  # NaN in every float format
        for counts in self.steps:
            chunks = [range(c.stop, c.stop + n) for c, n in zip(chunks, counts, strict=True)]
            batch = samples.batch(tables, chunks)
            q, k, v = samples.heads(sum(counts), self.heads, self.kv_heads, self.dim)
            cos, sin = samples.angles(len(q), self.dim)
            ops.rope_and_cache(q.mul_(2), k, v, cos, sin, cache, batch.slots)
            yield q
            yield ops.paged_attention(q, cache, batch)


@dataclass(frozen=True)
class LinearTrial(Trial):
    outputs: int
    inputs: int
    scheme: Scheme | None = None
    bias: bool = False
    activation: Activation | None = None
    gated: bool = False
    batches: tuple[int, ...] = field(default=(3,), repr=False)

    @classmethod
    def of(cls, spec: LinearSpec, family: Family) -> Self:
        outputs, inputs = spec.weight.shape
        scheme = None if isinstance(spec.weight, Tensor) else Scheme.of(spec.weight)
        if scheme is None and spec.activation is None:
            outputs = min(outputs, 256)  # only cuBLAS sees them, and a head has gigabytes
        batches = batches_for(family) if scheme else (19,)
        biased = spec.bias is not None
        return cls(outputs, inputs, scheme, biased, spec.activation, spec.gated, batches)

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        rounds = self.scheme is not None and self.scheme.int8_activations
        return max(TOLERANCES[ops.dtype], INT8_TOLERANCE * (1 + self.gated) * rounds)

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        samples = Samples(ops)
        bias = samples.normal(self.outputs) if self.bias else None
        weight = samples.matrix(self.outputs, self.inputs, self.scheme)
        layer = ops.pack_linear(LinearSpec(weight, bias, "decoder", self.activation, self.gated))
        for count in self.batches:
            yield ops.linear(samples.normal(count, self.inputs), layer)
        norms = [samples.norm("rms", self.inputs), samples.norm("layer", self.inputs)]
        for norm in norms if self.inputs <= WIDEST_FUSED_NORM else [None]:
            x = samples.normal(3, self.inputs)
            residual = samples.normal(3, self.outputs // (1 + self.gated))
            ops.linear(x, layer, norm, residual)
            yield residual


def batches_for(family: Family) -> tuple[int, ...]:
    """A row count for each kernel that a quantized layer may run."""
    return (*(tiles.rows - 1 for tiles in TILES[family]), MOST_GROUPED_ROWS[family] + 1)
