"""Every op in plain PyTorch: the fallback, and what the other back ends are tested against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .delta_net import DeltaLayer, DeltaState
from .formats import FLOAT32, KV_SCALE_BYTES, Activation, Gate, Numerics
from .lora import LoraSpec
from .ops import CAUSAL, ExpertsSpec, LinearSpec, Mask, Norm, Ops, PagedBatch
from .quantized import QuantizedWeight
from .reference_delta_net import delta_net
from .reference_sampler import sample_row
from .sampling import Draw

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu_tanh": ACTIVATIONS["gelu_tanh"],
}


@dataclass(frozen=True, slots=True)
class StoredLayer:
    weight: Tensor | QuantizedWeight  # 4-bit codes are packed two to a byte
    bias: Tensor | None
    activation: Activation | None
    gated: bool


@dataclass(frozen=True, slots=True)
class StoredExperts:
    gate_up: list[StoredLayer]
    down: list[StoredLayer]
    top_k: int


class ReferenceOps(Ops[StoredLayer, Tensor]):
    """Quantized weights are dequantized for each call. Activations are never quantized."""

    def __init__(self, numerics: Numerics = FLOAT32, device: torch.device | str = "cpu") -> None:
        """It follows only the dtype of `numerics`, and whether its KV cache is int8."""
        own = Numerics.unquantized(numerics.dtype).with_int8_kv(numerics.kv_dtype == "int8")
        super().__init__("PyTorch reference", torch.device(device), own)

    def pack_linear(self, spec: LinearSpec) -> StoredLayer:
        if isinstance(spec.weight, QuantizedWeight):
            weight = _pack_codes(spec.weight, self.device)
        else:
            weight = spec.weight.to(self.device, self.dtype, copy=True)
        bias = None if spec.bias is None else spec.bias.to(self.device, self.dtype, copy=True)
        return StoredLayer(weight, bias, spec.activation, spec.gated)

    def linear(
        self,
        x: Tensor,
        layer: StoredLayer,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        weight = layer.weight
        if isinstance(weight, QuantizedWeight):
            weight = _dequantize(weight, inputs=x.shape[-1]).to(self.dtype)
        y = F.linear(x if norm is None else self.normalize(x, norm), weight, layer.bias)
        y = _activate(y, layer.activation, layer.gated)
        return y if residual is None else residual.add_(y)

    def weight_rows(self, ids: Tensor, layer: StoredLayer) -> Tensor:
        assert isinstance(layer.weight, Tensor)
        return layer.weight.index_select(0, ids)

    def pack_lora(self, spec: LoraSpec) -> LoraSpec:
        down, up = (x.to(self.device, self.dtype, copy=True) for x in (spec.down, spec.up))
        return replace(spec, down=down, up=up)

    def lora(
        self, x: Tensor, layer: LoraSpec, slots: Tensor, y: Tensor, norm: Norm | None = None
    ) -> Tensor:
        x = x if norm is None else self.normalize(x, norm)
        for slot in slots.unique().tolist():
            rows, ranks = (slots == slot).nonzero()[:, 0], slice(*layer.starts[slot : slot + 2])
            for start, stop, group in layer.segments:
                y[rows, start:stop] += (
                    x[rows] @ layer.down[ranks, group].T @ layer.up[ranks, start:stop]
                )
        return _activate(y, layer.activation, layer.gated)

    def pack_experts(self, spec: ExpertsSpec) -> StoredExperts:
        gate_up, down = ([*map(self.pack_linear, each)] for each in (spec.gate_up, spec.down))
        return StoredExperts(gate_up, down, spec.top_k)

    def experts(
        self, x: Tensor, layer: StoredExperts, scores: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        best, chosen = scores.float().sort(descending=True, stable=True)
        weights, chosen = best[:, : layer.top_k].softmax(-1), chosen[:, : layer.top_k]
        outputs = x.new_empty(len(x), layer.top_k, x.shape[1])
        for expert in chosen.unique().tolist():
            tokens, places = (chosen == expert).nonzero(as_tuple=True)
            hidden = self.linear(x[tokens], layer.gate_up[expert])
            outputs[tokens, places] = self.linear(hidden, layer.down[expert])
        y = (outputs * weights[..., None]).sum(1).to(x.dtype)
        return y if residual is None else residual.add_(y)

    def gate(self, x: Tensor, gates: Tensor, kind: Gate) -> None:
        x.mul_(GATES[kind](gates.float()))

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            return residual.add_(self.normalize(x, norm))
        if norm.kind == "layer":
            return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
        unit = F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps)
        return (unit.to(norm.weight.dtype) * norm.weight).to(x.dtype)

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        low, high = x.float().chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        x.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        return torch.cat([_attend(q[a:b], k[a:b], v[a:b]) for a, b in pairwise(bounds.tolist())])

    def allocate_cache(
        self, blocks: int, block_size: int, kv_heads: int, dim: int, allow_int8: bool = True
    ) -> Tensor:
        numerics = self.numerics.for_cache(allow_int8)
        return empty_cache(numerics, self.device, blocks, block_size, kv_heads, dim)

    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: Tensor,
        slots: Tensor,
        mask: Mask = CAUSAL,
    ) -> None:
        self.apply_rope(q, cos, sin)
        self.apply_rope(k, cos, sin)
        heads = torch.stack([k, v])
        cache.flatten(1, 2)[:, slots] = _quantize_kv(heads) if cache.dtype == torch.int8 else heads

    def paged_attention(
        self, q: Tensor, cache: Tensor, batch: PagedBatch, mask: Mask = CAUSAL
    ) -> Tensor:
        block_size, lookahead = cache.shape[2], batch.lookahead if mask.two_way else None
        outputs = []
        for (start, stop), length, row in zip(
            pairwise(batch.query_starts.tolist()),
            batch.context_lengths.tolist(),
            batch.table_rows.tolist(),
            strict=True,
        ):
            past = length - (stop - start)
            first = max(past - mask.window + 1, 0) if mask.window else 0
            blocks = batch.block_tables[row, first // block_size : -(-length // block_size)]
            heads = cache[:, blocks].flatten(1, 2).narrow(1, first % block_size, length - first)
            k, v = _dequantize_kv(heads).to(q.dtype) if cache.dtype == torch.int8 else heads
            positions = torch.arange(first, length, device=q.device)
            ahead = positions - positions[past - first :, None]
            visible = ahead <= (0 if lookahead is None else lookahead[start:stop, None])
            if mask.window:
                visible &= ahead > -mask.window
            attend = partial(_attend_capped, mask.soft_cap) if mask.soft_cap else _attend
            outputs.append(attend(q[start:stop], k, v, visible))
        return torch.cat(outputs)

    def delta_net(
        self, x: Tensor, gates: Tensor, layer: DeltaLayer, state: DeltaState, batch: PagedBatch
    ) -> Tensor:
        return delta_net(x, gates, layer, state, batch)

    def sample(self, logits: Tensor, draws: Sequence[Draw], bitmask: Tensor | None) -> Tensor:
        return torch.stack([sample_row(logits[each.logits_row], each, bitmask) for each in draws])


def empty_cache(
    numerics: Numerics, device: torch.device, blocks: int, block_size: int, kv_heads: int, dim: int
) -> Tensor:
    """[keys and values, blocks, block size, heads, width]. An int8 head ends with its scale."""
    dtype: torch.dtype = getattr(torch, numerics.kv_dtype)
    width = numerics.kv_head_bytes(dim) // dtype.itemsize
    return torch.empty(2, blocks, block_size, kv_heads, width, dtype=dtype, device=device)


def _pack_codes(weight: QuantizedWeight, device: torch.device) -> QuantizedWeight:
    codes = weight.codes
    if weight.bits == 4:
        codes = F.pad(codes, (0, codes.shape[1] % 2))
        codes = codes[:, ::2] & 15 | codes[:, 1::2] << 4
    parts = {"codes": codes, "scales": weight.scales, "zeros": weight.zeros, "order": weight.order}
    copies = {name: x.to(device, copy=True) for name, x in parts.items() if x is not None}
    return replace(weight, **copies)


def _dequantize(weight: QuantizedWeight, inputs: int) -> Tensor:
    if weight.bits == 4:
        pairs = torch.stack([weight.codes << 4, weight.codes], dim=-1) >> 4
        weight = replace(weight, codes=pairs.flatten(1)[:, :inputs])
    return weight.dequantize()


def _quantize_kv(heads: Tensor) -> Tensor:
    """Each head as int8, then the bytes of its scale, which is NaN if any value is not finite."""
    scales = heads.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    codes = (heads / scales).nan_to_num().round().to(torch.int8)
    return torch.cat([codes, scales.where(scales.isfinite(), torch.nan).view(torch.int8)], dim=-1)


def _dequantize_kv(heads: Tensor) -> Tensor:
    scales = heads[..., -KV_SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
    return heads[..., :-KV_SCALE_BYTES] * scales.view(torch.float32)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, dim]
    output = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return output[0].transpose(0, 1).flatten(1)


def _attend_capped(cap: float, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    grouped = q.float().unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k.float()) / q.shape[2] ** 0.5
    weights = (cap * torch.tanh(scores / cap)).masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, v.float()).flatten(1).to(q.dtype)


def _activate(y: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    if activation is None:
        return y
    gate, up = y.tensor_split(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up if gated else ACTIVATIONS[activation](y)
