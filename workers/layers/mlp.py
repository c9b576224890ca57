"""The MLP half of a decoder layer. Tensor parallelism shards it by intermediate channel."""

from torch import Tensor

from ...engine.specs import DenseMlpSpec
from ..loading.weights import Weights
from .half import DecoderNames, Half
from .linear import Linear, Part
from .norm import load_norm
from .step_inputs import StepInputs


class DenseMlp(Half):
    def __init__(
        self, spec: DenseMlpSpec, index: int, layers: Weights, names: DecoderNames
    ) -> None:
        weights = layers / index
        shard = spec.shard(weights.ranks.rank, weights.ranks.size)
        self._gate_up = Linear.load(
            weights,
            spec.width,
            [Part(name, spec.intermediate_width, shard) for name in names.gate_up],
            "decoder",
            bias=spec.bias,
            norm=load_norm(weights / names.mlp_norm, "rms", spec.width, spec.norm_eps),
            activation=spec.activation,
            gated=True,
        )
        self._down = Linear.load(
            weights,
            spec.intermediate_width,
            {names.down: spec.width},
            "decoder",
            bias=spec.bias,
            input_shard=shard,
        )

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        return self._down(self._gate_up(x), residual=x)
