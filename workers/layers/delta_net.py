"""The gated delta net, in place of a decoder layer's attention. It is sharded by head too."""

import torch
from torch import Tensor

from ...engine.specs import DeltaNetSpec
from ...kernels.delta_net import DeltaLayer, DeltaState
from ..loading.weights import Weights
from .half import DecoderNames, Half
from .linear import Linear, Part
from .norm import load_norm
from .step_inputs import StepInputs


class DeltaNet(Half):
    def __init__(
        self, spec: DeltaNetSpec, index: int, layers: Weights, names: DecoderNames
    ) -> None:
        weights, self._ops = layers / index / "linear_attn", layers.ops
        rank = weights.ranks.rank, weights.ranks.size
        heads, key_heads = spec.shard(*rank)
        self._state_shapes = spec.state_shapes(*rank)
        self._state: DeltaState | None = None

        all_keys, all_values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        values, all_channels = _channels(heads, spec.value_dim), spec.channels(0, 1)
        mixed = [_channels(key_heads, spec.key_dim, first) for first in (0, all_keys)]
        mixed.append(_channels(heads, spec.value_dim, 2 * all_keys))
        self._widths = [spec.channels(*rank), len(values)]

        norm = names.load_norm(layers / index / names.attention_norm, spec.width, spec.norm_eps)
        parts = [Part("in_proj_qkv", all_channels, rows) for rows in mixed]
        parts.append(Part("in_proj_z", all_values, values))
        self._inputs = Linear.load(weights, spec.width, parts, "decoder", bias=False, norm=norm)
        # Apart from those, since quantizers leave these two in floats.
        parts = [Part(name, spec.value_heads, heads) for name in ("in_proj_b", "in_proj_a")]
        self._gates = Linear.load(weights, spec.width, parts, "gate", bias=False, norm=norm)
        self._output_norm = load_norm(weights / "norm", "rms", spec.value_dim, spec.norm_eps)
        self._output = Linear.load(
            weights, all_values, {"out_proj": spec.width}, "decoder", bias=False, input_shard=values
        )

        def own(name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
            whole = weights.read(name, *shape)
            rows = torch.cat([whole[each.start : each.stop] for each in ranges])
            return rows.to(self._ops.device, torch.float32)

        conv = own("conv1d.weight", (all_channels, 1, spec.taps), *mixed)[:, 0].T.contiguous()
        logs, biases = (own(name, (spec.value_heads,), heads) for name in ("A_log", "dt_bias"))
        self._layer = DeltaLayer(
            len(key_heads), spec.key_dim, spec.value_dim, conv, logs.exp(), biases
        )

    def allocate_cache(self, blocks: int, rows: int) -> None:
        (matrices, recent), device = self._state_shapes, self._ops.device
        self._state = None  # frees that of the profiling run first
        self._state = DeltaState(
            torch.empty(rows, *matrices, dtype=torch.float32, device=device),
            torch.empty(rows, *recent, dtype=self._ops.dtype, device=device),
        )

    def copy_state(self, source: int, target: int) -> None:
        for tensor in self._state or ():
            tensor[target] = tensor[source]

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        assert self._state
        mixed, z = self._inputs(x).split_with_sizes(self._widths, dim=1)
        y = self._ops.delta_net(mixed, self._gates(x), self._layer, self._state, step.batch)
        y = self._ops.normalize(y, self._output_norm).view(len(x), -1)
        self._ops.gate(y, z, "silu")
        return self._output(y, residual=x)


def _channels(heads: range, dim: int, first: int = 0) -> range:
    return range(first + heads.start * dim, first + heads.stop * dim)
