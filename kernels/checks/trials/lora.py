"""The trial of LoRA."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from ...formats import Activation
from ...lora import RANK_MULTIPLE, LoraSpec, Segment
from ...ops import Norm, Ops
from ..random_inputs import RandomInputs
from .trial import TOLERANCES, LayerTrial, Op


@dataclass(frozen=True)
class LoraTrial(LayerTrial):
    inputs: int
    outputs: int
    rank: int
    segments: tuple[Segment, ...]
    activation: Activation | None = None
    gated: bool = False
    batches: tuple[int, ...] = field(default=(1, 21), repr=False)
    reference_syncs = True

    @classmethod
    def of(cls, spec: LoraSpec, ops: Ops[Any, Any]) -> Self:
        sizes = spec.down.shape[2], spec.up.shape[1], spec.max_rank
        return cls(*sizes, tuple(spec.segments), spec.activation, spec.gated)

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return 2e-3 if ops.numerics.integer_matmul else 2 * TOLERANCES[ops.dtype]

    def restrict_to_tested(self, op: Op, checked: Ops[Any, Any]) -> Op:
        def run(
            x: Tensor, layer: Any, slots: Tensor, y: Tensor, norm: Norm | None = None
        ) -> Tensor:
            return op(checked.normalize(x, norm) if norm else x, layer, slots, y)

        return run

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random, total = RandomInputs(ops), RANK_MULTIPLE + self.rank
        groups = 1 + max(segment.group for segment in self.segments)
        down = random.normal(total, groups, self.inputs) * self.inputs**-0.5
        up = random.normal(total, self.outputs) * self.rank**-0.5
        starts = [0, 0, RANK_MULTIPLE, RANK_MULTIPLE, total]  # the second leaves this layer alone
        spec = LoraSpec(down, up, starts, [*self.segments], self.activation, self.gated)
        layer = ops.pack_lora(spec)
        for tokens in self.batches:
            mixed = random.indices([(3 - token * token // 40) % 4 for token in range(tokens)])
            for slots in (mixed, random.indices([1]).expand(tokens)):
                x, y = (random.normal(tokens, 2, n)[:, 1] for n in (self.inputs, self.outputs))
                yield ops.lora(x, layer, slots, y)
