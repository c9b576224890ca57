"""The MLP half of a decoder layer. Tensor parallelism shards it by intermediate channel."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ...engine.specs import DenseMlpSpec
from ...kernels.ops import LinearSpec
from ..loading.weights import Weights
from .half import DecoderNames, Half
from .linear import BranchOutput, Linear, Part, read_linear
from .step_inputs import StepInputs


class DenseMlp(Half):
    def __init__(
        self, spec: DenseMlpSpec, index: int, layers: Weights, names: DecoderNames
    ) -> None:
        weights = layers / index
        norm = names.load_norm(weights / names.mlp_norm, spec.width, spec.norm_eps)
        gate_up, down = read_mlp(weights, spec, names.gate_up, names.down)
        self._gate_up = Linear(weights, gate_up, norm)
        self._down = BranchOutput(
            weights,
            Linear(weights, down, row_parallel=True),
            names.load_post_norm(weights, spec, 1),
        )

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        return self._down(self._gate_up(x), residual=x)


def read_mlp(
    weights: Weights, spec: DenseMlpSpec, gate_up: Sequence[str], down: str
) -> tuple[LinearSpec, LinearSpec]:
    """This rank's shards of an MLP's two layers."""
    shard, width = spec.shard(weights.ranks.rank, weights.ranks.size), spec.intermediate_width
    parts = [Part(name, width, shard) for name in gate_up]
    first = read_linear(weights, spec.width, parts, "decoder", bias=spec.bias)
    second = read_linear(
        weights, width, {down: spec.width}, "decoder", bias=spec.bias, input_shard=shard
    )
    return replace(first, activation=spec.activation, gated=True), second
