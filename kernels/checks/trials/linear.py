"""The trials of norms and linear layers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from torch import Tensor

from ...formats import Activation, Role
from ...ops import LinearSpec, Norm, Ops
from ..random_inputs import RandomInputs, Scheme
from .trial import FP8_TOLERANCE, INT8_TOLERANCE, TOLERANCES, LayerTrial, Op, Trial

# A layer with more inputs is a down projection, which has no norm, so its trial compiles none.
MAX_FUSED_NORM_WIDTH = 16384
MASSIVE_INPUT, NEAR_FLOAT16_LIMIT = 2048, 60_000


@dataclass(frozen=True)
class NormTrial(Trial):
    kind: Literal["rms", "layer"]
    shape: tuple[int, ...]  # of one token
    adds: bool = False

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random = RandomInputs(ops)
        x = 1 + 3 * random.normal(37, 2, *self.shape)
        x[0, 0, ..., -1] = NEAR_FLOAT16_LIMIT  # whose square overflows all but float32
        residual = random.normal(37, *self.shape) if self.adds else None
        yield ops.normalize(x[:, 0], random.norm(self.kind, self.shape[-1]), residual)


@dataclass(frozen=True)
class LinearTrial(LayerTrial):
    outputs: int
    inputs: int
    scheme: Scheme | None = None
    bias: bool = False
    activation: Activation | None = None
    gated: bool = False
    batches: tuple[int, ...] = field(default=(3,), repr=False)
    role: Role = field(default="decoder", repr=False)
    readers = ("weight_rows",)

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
        if self.scheme and self.scheme.fp8_activations:
            return FP8_TOLERANCE * (1 + self.gated)
        if self.scheme:
            quantizes = self.scheme.int8_activations or ops.numerics.integer_matmul
        else:
            quantizes = ops.numerics.weights[self.role].kind == "rotated"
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
        layer = ops.pack_linear(LinearSpec(weight, bias, self.role, self.activation, self.gated))
        for count in self.batches:
            x = random.normal(count, self.inputs)
            if self.activation is None:  # a massive activation, whose sums approach float16's limit
                x[0] *= MASSIVE_INPUT
            yield ops.linear(x, layer)
        if self.scheme is None and self.activation is None:
            yield ops.weight_rows(random.indices([self.outputs - 1, 0, self.outputs // 2]), layer)
        norms = [random.norm("rms", self.inputs), random.norm("layer", self.inputs)]
        for norm in norms if self.inputs <= MAX_FUSED_NORM_WIDTH else [None]:
            x = random.normal(3, self.inputs)
            residual = random.normal(3, self.outputs // (1 + self.gated))
            ops.linear(x, layer, norm, residual)
            yield residual
