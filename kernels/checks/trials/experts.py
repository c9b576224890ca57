"""The trials of routed experts and of gates."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from ...formats import Activation, Gate
from ...ops import ExpertsSpec, LinearSpec, Ops
from ..random_inputs import RandomInputs, Scheme
from .trial import INT8_TOLERANCE, TOLERANCES, LayerTrial, Trial

EXPERTS = 3  # beyond those that one token takes; no kernel is compiled for their count


@dataclass(frozen=True)
class ExpertsTrial(LayerTrial):
    width: int
    hidden: int
    top_k: int
    activation: Activation = "silu"
    schemes: tuple[Scheme | None, Scheme | None] = (None, None)  # of the two layers
    batches: tuple[int, ...] = field(default=(1, 5, 70), repr=False)
    reference_syncs = True

    @classmethod
    def of(cls, spec: ExpertsSpec, ops: Ops[Any, Any]) -> Self:
        weights, activation = (
            (spec.gate_up[0].weight, spec.down[0].weight),
            spec.gate_up[0].activation,
        )
        first, second = (None if isinstance(x, Tensor) else Scheme.of(x) for x in weights)
        assert activation
        width, hidden = weights[1].shape
        return cls(width, hidden, spec.top_k, activation, (first, second))

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return 2 * (INT8_TOLERANCE if ops.numerics.integer_matmul else TOLERANCES[ops.dtype])

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random, count = RandomInputs(ops), self.top_k + EXPERTS
        gate_up, down = [], []
        for _ in range(count):
            weight = random.matrix(2 * self.hidden, self.width, self.schemes[0])
            gate_up.append(LinearSpec(weight, None, "decoder", self.activation, gated=True))
            weight = random.matrix(self.width, self.hidden, self.schemes[1])
            down.append(LinearSpec(weight, None, "decoder"))
        layer = ops.pack_experts(ExpertsSpec(gate_up, down, self.top_k))
        for tokens in self.batches:
            x = random.normal(tokens, self.width)
            scores = random.normal(tokens, count).argsort().to(ops.dtype) / 4  # with no ties
            scores[:, 1] = -1  # so that one expert has no token
            yield ops.experts(x, layer, scores)
        yield ops.experts(x, layer, scores, random.normal(*x.shape))  # pyright: ignore[reportPossiblyUnboundVariable]


@dataclass(frozen=True)
class GateTrial(Trial):
    width: int
    gate_width: int
    kind: Gate

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random = RandomInputs(ops)
        x, gates = random.normal(9, self.width), random.normal(9, 2, self.gate_width)
        ops.gate(x, gates[:, 1], self.kind)
        yield x
