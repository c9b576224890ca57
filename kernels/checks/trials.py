"""Short workloads that tell whether a back end agrees with the reference.

Kernels are compiled for particular sizes, so a trial holds those sizes, and takes every code path
that serving can. A new op needs a trial, and an entry in one of the tables at the end.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from ..formats import BLOCK_SIZE, Activation
from ..ops import LinearSpec, Norm, Ops
from .random_inputs import RandomInputs, Scheme

Op = Callable[..., Any]

# Relative to a row's largest value. They allow for the reference's own rounding.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
INT8_TOLERANCE = 5e-2
# A layer with more inputs is a down projection, which has no norm, so its trial compiles none.
MAX_FUSED_NORM_WIDTH = 16384


class Trial(ABC):
    @abstractmethod
    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]: ...

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return TOLERANCES[ops.dtype]

    def error(self, ops: Ops[Any, Any], reference: Ops[Any, Any]) -> float:
        """The largest error, relative to its row's largest value. NaN if a result is NaN."""
        errors = []
        for actual, expected in zip(self.run(ops), self.run(reference), strict=True):
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                return torch.inf
            actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
            errors.append((actual - expected).abs().amax(1) / expected.abs().amax(1))
        return torch.cat(errors).max().item()


class LayerTrial(Trial):
    """The trial of an op that takes packed weights. It runs when they are packed."""

    @classmethod
    @abstractmethod
    def of(cls, spec: Any, ops: Ops[Any, Any]) -> Self: ...

    def restrict_to_tested(self, op: Op, checked: Ops[Any, Any]) -> Op:
        """Wraps the op, so that cases which this trial skips run as separate checked ops."""
        return op


@dataclass(frozen=True)
class NormTrial(Trial):
    kind: Literal["rms", "layer"]
    shape: tuple[int, ...]  # of one token

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random = RandomInputs(ops)
        x = 1 + 3 * random.normal(37, 2, *self.shape)
        yield ops.normalize(x[:, 0], random.norm(self.kind, self.shape[-1]))


@dataclass(frozen=True)
class RotaryTrial(Trial):
    heads: int
    dim: int

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random = RandomInputs(ops)
        projection = random.normal(37, 3, self.heads, self.dim)
        ops.apply_rope(projection[:, 1], *random.angles(37, self.dim))
        yield projection


@dataclass(frozen=True)
class AttentionTrial(Trial):
    heads: int
    kv_heads: int
    dim: int
    batches: tuple[tuple[int, ...], ...] = field(
        default=((1, 201, 64), (64, 16, 36), (70,)), repr=False
    )

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return TOLERANCES[torch.float16 if ops.numerics.int16_vision_attention else ops.dtype]

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random = RandomInputs(ops)
        for lengths in self.batches:
            q, k, v = random.heads(sum(lengths), self.heads, self.kv_heads, self.dim)
            yield ops.attention(q.mul_(2), k, v, random.bounds([*lengths]))


@dataclass(frozen=True)
class CacheTrial(Trial):
    """Covers both the KV cache's write and its read, since they must agree on the layout."""

    heads: int
    kv_heads: int
    dim: int
    steps: tuple[tuple[int, ...], ...] = field(  # each sequence's new tokens
        default=((150, 1, 15), (1, 37, 1), (1, 1, 1)), repr=False
    )

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return INT8_TOLERANCE if ops.kv_dtype == torch.int8 else TOLERANCES[ops.kv_dtype]

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random, chunks = RandomInputs(ops), [range(0)] * len(self.steps[0])
        longest = max(map(sum, zip(*self.steps, strict=True)))
        tables = random.block_tables(len(chunks), longest)
        cache = ops.allocate_cache(tables.numel(), BLOCK_SIZE, self.kv_heads, self.dim)
        if isinstance(cache, Tensor):  # exposes reads of unwritten slots
            cache.view(torch.uint8).fill_(0xFF)  # NaN in every float format
        for counts in self.steps:
            chunks = [range(c.stop, c.stop + n) for c, n in zip(chunks, counts, strict=True)]
            batch = random.batch(tables, chunks)
            q, k, v = random.heads(sum(counts), self.heads, self.kv_heads, self.dim)
            cos, sin = random.angles(len(q), self.dim)
            ops.rope_and_cache(q.mul_(2), k, v, cos, sin, cache, batch.slots)
            yield q
            yield ops.paged_attention(q, cache, batch)


@dataclass(frozen=True)
class LinearTrial(LayerTrial):
    outputs: int
    inputs: int
    scheme: Scheme | None = None
    bias: bool = False
    activation: Activation | None = None
    gated: bool = False
    batches: tuple[int, ...] = field(default=(3,), repr=False)

    @classmethod
    def of(cls, spec: LinearSpec, ops: Ops[Any, Any]) -> Self:
        outputs, inputs = spec.weight.shape
        scheme = None if isinstance(spec.weight, Tensor) else Scheme.of(spec.weight)
        if scheme is None and spec.activation is None:
            outputs = min(outputs, 256)  # a plain GEMM runs these, and an LM head is gigabytes
        batches = ops.quantized_batch_sizes if scheme else Ops.quantized_batch_sizes
        biased = spec.bias is not None
        return cls(outputs, inputs, scheme, biased, spec.activation, spec.gated, batches)

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        if self.scheme:
            quantizes = self.scheme.int8_activations or ops.numerics.integer_matmul
        else:
            quantizes = ops.numerics.weights["decoder"].kind != "float"
        return INT8_TOLERANCE * (1 + self.gated) if quantizes else TOLERANCES[ops.dtype]

    def restrict_to_tested(self, op: Op, checked: Ops[Any, Any]) -> Op:
        def unfused(
            x: Tensor, layer: Any, norm: Norm | None = None, residual: Tensor | None = None
        ) -> Tensor:
            return op(checked.normalize(x, norm) if norm else x, layer, None, residual)

        return op if self.inputs <= MAX_FUSED_NORM_WIDTH else unfused

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random = RandomInputs(ops)
        bias = random.normal(self.outputs) if self.bias else None
        weight = random.matrix(self.outputs, self.inputs, self.scheme)
        layer = ops.pack_linear(LinearSpec(weight, bias, "decoder", self.activation, self.gated))
        for count in self.batches:
            yield ops.linear(random.normal(count, self.inputs), layer)
        norms = [random.norm("rms", self.inputs), random.norm("layer", self.inputs)]
        for norm in norms if self.inputs <= MAX_FUSED_NORM_WIDTH else [None]:
            x = random.normal(3, self.inputs)
            residual = random.normal(3, self.outputs // (1 + self.gated))
            ops.linear(x, layer, norm, residual)
            yield residual


class Guard(NamedTuple):
    """Says which trial a call of an op must have passed."""

    trial: Callable[..., Trial]
    sizes: Callable[..., tuple[Any, ...]]  # from the op's arguments to the trial's
    reference_syncs: bool = False  # it reads tensors on the host, which a graph cannot capture


def _cache_sizes(q: Tensor, cache: Tensor) -> tuple[int, int, int]:
    _, heads, dim = q.shape
    return heads, cache.shape[3], dim


GUARDS = {
    "normalize": Guard(NormTrial, lambda x, norm: (norm.kind, tuple(x.shape)[1:])),
    "apply_rope": Guard(RotaryTrial, lambda x, cos, sin: tuple(x.shape)[1:]),
    "attention": Guard(
        AttentionTrial,
        lambda q, k, v, bounds: (q.shape[1], k.shape[1], q.shape[2]),
        reference_syncs=True,
    ),
    "rope_and_cache": Guard(
        CacheTrial, lambda q, k, v, cos, sin, cache, slots: _cache_sizes(q, cache)
    ),
    "paged_attention": Guard(
        CacheTrial, lambda q, cache, batch: _cache_sizes(q, cache), reference_syncs=True
    ),
}
# Ops of the form NAME(x, layer, ...), whose layer comes from pack_NAME(spec).
LAYER_TRIALS: dict[str, type[LayerTrial]] = {"linear": LinearTrial}
