"""The attention half of a decoder layer. Tensor parallelism shards it by head."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...engine.protocol import BLOCK_SIZE
from ...engine.specs import AttentionSpec, RopeSpec
from ...kernels.ops import Mask, Norm
from ..loading.weights import Weights
from .half import DecoderNames, Half
from .linear import BranchOutput, Linear, Part
from .norm import unit_norm
from .step_inputs import StepInputs

# A key's largest channel sets the int8 step of all. At this size a score is off by about 0.1.
# Qwen2's first and last layers have biases in the hundreds.
MAX_INT8_KEY = 24


class Attention(Half):
    def __init__(
        self, spec: AttentionSpec, index: int, layers: Weights, names: DecoderNames
    ) -> None:
        weights = layers / index
        self._attend = PagedAttention(weights, spec, names)
        self._qkv = load_qkv(weights, spec, names)
        post_norm = names.load_post_norm(weights, spec, 0)
        self._output = BranchOutput(weights, load_output(weights, spec, names), post_norm)
        self.extra_kv_bytes, self.windowed = self._attend.extra_kv_bytes, bool(spec.window)

    def use_cache_of(self, other: "Attention") -> None:
        self._attend.owner = other._attend

    def allocate_cache(self, blocks: int, rows: int) -> None:
        self._attend.allocate_cache(blocks)

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        return self._output(self._attend(self._qkv(x), step), residual=x)


class PagedAttention:
    """All between the projections: QK norm, RoPE, the write to the KV cache, and attention."""

    def __init__(self, weights: Weights, spec: AttentionSpec, names: DecoderNames) -> None:
        query, kv = spec.shard(weights.ranks.rank, weights.ranks.size)
        self._ops = weights.ops
        self._spec, self._kv_heads = spec, len(kv)
        self._heads = [len(query), *[len(kv)] * spec.kv_projections]
        self._mask = Mask(spec.window, spec.two_way, spec.soft_cap)
        self.owner = self  # of the cache
        self._cache: Any = None
        normed = names.qk_norms[: 1 + bool(spec.kv_projections)] if spec.qk_norm else ()
        self._qk_norms = [_load_head_norm(weights / name, spec, names) for name in normed]
        if spec.scale:  # the kernels scale by head_dim ** -0.5
            norm, gain = self._qk_norms[0], spec.scale * spec.head_dim**0.5
            self._qk_norms[0] = replace(norm, weight=norm.weight.float() * gain)
        self._value_norm = (
            unit_norm(weights, spec.head_dim, spec.norm_eps) if spec.value_norm else None
        )
        planned, rank = self._ops.numerics, (weights.ranks.rank, weights.ranks.size)
        self._allow_int8 = planned.kv_dtype != "int8" or not _has_large_keys(weights, spec, names)
        own = planned.for_cache(self._allow_int8)
        self.extra_kv_bytes = spec.kv_bytes(own, *rank) - spec.kv_bytes(planned, *rank)

    def allocate_cache(self, blocks: int) -> None:
        if self.owner is self:
            shape = blocks, BLOCK_SIZE, self._kv_heads, self._spec.head_dim
            self._cache = self._ops.allocate_cache(*shape, self._allow_int8)

    def __call__(self, qkv: Tensor, step: StepInputs) -> Tensor:
        """From this rank's heads of q, k, v and any gates, to [tokens, heads * dim]."""
        ops, spec = self._ops, self._spec
        width = sum(self._heads) * spec.head_dim
        heads = (
            qkv[:, :width].view(len(qkv), -1, spec.head_dim).split_with_sizes(self._heads, dim=1)
        )
        q, *k = map(ops.normalize, heads, self._qk_norms) if self._qk_norms else heads[:2]
        if k:
            k.append(ops.normalize(heads[-1], self._value_norm) if self._value_norm else heads[-1])
        y = self.attend(q, k, step)
        if spec.output_gate:
            ops.gate(y, qkv[:, width:], "sigmoid")
        return y

    def attend(self, q: Tensor, kv: Sequence[Tensor], step: StepInputs) -> Tensor:
        """`kv` is the keys and the values, or empty if the cache's owner has written them."""
        ops, cache, (cos, sin) = self._ops, self.owner._cache, step.cos_sin[self._spec.rope]
        batch = (self._spec.window and step.batch.windowed) or step.batch
        if kv:
            ops.rope_and_cache(q, kv[0], kv[1], cos, sin, cache, batch.slots, self._mask)
        else:
            ops.apply_rope(q, cos, sin)
        return ops.paged_attention(q, cache, batch, self._mask)


def _channel_order(rope: RopeSpec) -> list[range]:
    """The kernels pair channel j with j + head_dim / 2, and partial RoPE pairs j with j + dim / 2.

    So the channels of queries and keys are reordered, both alike, which changes no score.
    """
    half, rest = rope.dim // 2, rope.dim + rope.unrotated // 2
    return [range(half), range(rope.dim, rest), range(half, rope.dim), range(rest, 2 * rope.pairs)]


def _load_head_norm(weights: Weights, spec: AttentionSpec, names: DecoderNames) -> Norm:
    norm = names.load_norm(weights, spec.head_dim, spec.norm_eps)
    pieces = [norm.weight[each.start : each.stop] for each in _channel_order(spec.rope)]
    return replace(norm, weight=torch.cat(pieces))


def _has_large_keys(weights: Weights, spec: AttentionSpec, names: DecoderNames) -> bool:
    """Whether the key norm's gain, or else the key bias, makes some channel large in every key."""
    if spec.qk_norm:
        name = f"{names.qk_norms[1]}.weight"
    else:
        name = f"{names.qkv[len(names.qkv) // 2]}.bias"  # of a fused projection, all of it
    shape = weights.shape_of(name)
    return shape is not None and weights.read(name, *shape).abs().max().item() > MAX_INT8_KEY


def load_qkv(weights: Weights, spec: AttentionSpec, names: DecoderNames) -> Linear:
    """The fused q, k and v projection of this rank's heads (column-parallel), with its norm."""
    norm = names.load_norm(weights / names.attention_norm, spec.width, spec.norm_eps)
    query, kv = spec.shard(weights.ranks.rank, weights.ranks.size)
    dim, group = spec.head_dim, spec.heads // spec.kv_heads
    counts = [spec.heads, spec.kv_heads, spec.kv_heads]

    def part(name: str, stored_heads: int, first: int, count: int) -> Part:
        return Part(name, stored_heads * dim, range(first * dim, (first + count) * dim))

    def reordered(name: str, stored_heads: int, heads: Iterable[int]) -> list[Part]:
        return [
            Part(name, stored_heads * dim, range(head * dim + each.start, head * dim + each.stop))
            for head in heads
            for each in _channel_order(spec.rope)
            if each
        ]

    if spec.output_gate:  # q_proj holds each head's query, and then its gate
        q, k, v = names.qkv
        parts = reordered(q, 2 * spec.heads, (2 * head for head in query))
        parts += [*reordered(k, spec.kv_heads, kv), part(v, spec.kv_heads, kv.start, len(kv))]
        parts += [part(q, 2 * spec.heads, 2 * head + 1, 1) for head in query]
    elif names.qkv_by_kv_head:
        heads = [head + 2 * (head // group) for head in query]
        heads += [head * (group + 2) + group + offset for offset in (0, 1) for head in kv]
        parts = [part(names.qkv[0], sum(counts), head, 1) for head in heads]
    elif len(names.qkv) == 1:
        parts = [
            part(names.qkv[0], sum(counts), sum(counts[:index]) + shard.start, len(shard))
            for index, shard in enumerate((query, kv, kv))
        ]
    else:
        parts = [
            part(name, count, shard.start, len(shard))
            for name, count, shard in zip(names.qkv, counts, (query, kv, kv), strict=True)
        ][: 1 + spec.kv_projections]
    if not spec.kv_projections:  # early checkpoints have them all the same
        for name in (*names.qkv[1:], names.qk_norms[1]):
            (weights / name).skip_all()
    return Linear.load(weights, spec.width, parts, "decoder", bias=spec.qkv_bias, norm=norm)


def load_output(weights: Weights, spec: AttentionSpec, names: DecoderNames) -> Linear:
    """The output projection of this rank's heads (row-parallel)."""
    query, _ = spec.shard(weights.ranks.rank, weights.ranks.size)
    return Linear.load(
        weights,
        spec.heads * spec.head_dim,
        {names.output: spec.width},
        "decoder",
        bias=spec.output_bias,
        input_shard=range(query.start * spec.head_dim, query.stop * spec.head_dim),
    )
