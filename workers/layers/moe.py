"""A mixture of experts, in place of a decoder layer's MLP."""

from dataclasses import replace

import torch
from torch import Tensor

from ...engine.specs import MoeSpec
from ...engine.specs.decoder import NormedMoeSpec
from ...kernels.ops import ExpertsSpec, LinearSpec, Norm
from ..loading.linear_weights import as_served
from ..loading.weights import Weights
from .half import DecoderNames, Half
from .linear import Linear
from .mlp import read_mlp
from .step_inputs import StepInputs

GATE_UP, DOWN = ("gate_proj", "up_proj"), "down_proj"


class Moe(Half):
    def __init__(self, spec: MoeSpec, index: int, layers: Weights, names: DecoderNames) -> None:
        weights, mlp = layers / index, layers / index / "mlp"
        self._ops, self._ranks, self._count = weights.ops, weights.ranks, spec.experts
        self._norm = names.load_norm(weights / names.mlp_norm, spec.width, spec.norm_eps)
        gates = {"gate": spec.experts} | ({"shared_expert_gate": 1} if spec.shared else {})
        self._gates = Linear.load(mlp, spec.width, gates, "gate", bias=False)
        self._experts = self._ops.pack_experts(read_experts(mlp / "experts", spec))
        shared = read_mlp(mlp / "shared_expert", spec.shared, GATE_UP, DOWN) if spec.shared else ()
        self._shared = [Linear(weights, each) for each in shared]

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        normalized = self._ops.normalize(x, self._norm)
        gates = self._gates(normalized)
        residual = None if self._ranks.rank else x  # before an all-reduce, only rank 0 adds it
        y = self._ops.experts(normalized, self._experts, gates[:, : self._count], residual)
        if self._shared:
            gate_up, down = self._shared
            hidden = gate_up(normalized)
            self._ops.gate(hidden, gates[:, self._count :], "sigmoid")
            y = down(hidden, residual=y)
        return self._ranks.all_reduce(y)


class NormedMoe(Half):
    """post(post_1(shared(x)) + post_2(experts(x))), where each reads x through its own norm."""

    def __init__(
        self, spec: NormedMoeSpec, index: int, layers: Weights, names: DecoderNames
    ) -> None:
        assert spec.shared
        weights, router = layers / index, layers / index / "router"
        self._ops, self._ranks = weights.ops, weights.ranks
        post = names.post_norms[1]
        norms = (names.mlp_norm, f"{names.mlp_norm}_2", f"{post}_1", f"{post}_2", post)
        shared_norm, self._experts_norm, *self._post_norms = (
            names.load_norm(weights / name, spec.width, spec.norm_eps) for name in norms
        )
        gate_up, down = read_mlp(weights, spec.shared, names.gate_up, names.down)
        self._gate_up = Linear(weights, gate_up, shared_norm)
        self._down = Linear(weights, down, row_parallel=True)
        gains = router.load("scale", spec.width).float() * spec.width**-0.5
        norm = Norm("rms", gains, None, spec.norm_eps)
        self._router = Linear.load(
            router, spec.width, {"proj": spec.experts}, "gate", bias=False, norm=norm
        )
        experts = read_experts(weights / "experts", spec)
        scales = router.read("per_expert_scale", spec.experts).float()
        if not weights.prepacked:
            downs = [_scaled(*each) for each in zip(experts.down, scales, strict=True)]
            experts = replace(experts, down=downs)
        self._experts = self._ops.pack_experts(experts)

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        ops, (after_shared, after_experts, after_both) = self._ops, self._post_norms
        y = ops.normalize(self._down(self._gate_up(x)), after_shared)
        routed = ops.experts(ops.normalize(x, self._experts_norm), self._experts, self._router(x))
        y = ops.normalize(self._ranks.all_reduce(routed), after_experts, residual=y)
        return ops.normalize(y, after_both, residual=x)


def _scaled(layer: LinearSpec, scale: Tensor) -> LinearSpec:
    if isinstance(weight := layer.weight, Tensor):
        return replace(layer, weight=weight.float() * scale)
    return replace(layer, weight=replace(weight, scales=weight.scales * scale))


def read_experts(weights: Weights, spec: MoeSpec) -> ExpertsSpec:
    """This rank's shards, from a module for each expert or from two stacked tensors."""
    if "gate_up_proj" in weights:
        pairs = _unstack(weights, spec)
    else:
        pairs = [read_mlp(weights / n, spec.expert, GATE_UP, DOWN) for n in range(spec.experts)]
    return ExpertsSpec([pair[0] for pair in pairs], [pair[1] for pair in pairs], spec.top_k)


def _unstack(weights: Weights, spec: MoeSpec) -> list[tuple[LinearSpec, LinearSpec]]:
    count, width, hidden = spec.experts, spec.width, spec.expert.intermediate_width
    shapes = {"gate_up_proj": (count, 2 * hidden, width), DOWN: (count, width, hidden)}
    # Qwen3-VL's are published transposed. One of the two may be square, but never both.
    transposed = any(weights.shape_of(name) != shape for name, shape in shapes.items())
    gate_up, down = (
        weights.read(name, count, columns, rows).mT
        if transposed
        else weights.read(name, count, rows, columns)
        for name, (_, rows, columns) in shapes.items()
    )
    shard = spec.expert.shard(weights.ranks.rank, weights.ranks.size)
    own = slice(shard.start, shard.stop)

    def pair(index: int) -> tuple[LinearSpec, LinearSpec]:
        first = gate_up[index]
        if len(shard) < hidden:
            first = torch.cat([half[own] for half in first.chunk(2)])
        first, second = (as_served(weights, x, "decoder") for x in (first, down[index, :, own]))
        gated = LinearSpec(first, None, "decoder", spec.expert.activation, gated=True)
        return gated, LinearSpec(second, None, "decoder")

    return [*map(pair, range(count))]
