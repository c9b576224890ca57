"""The attention half of a decoder layer. Tensor parallelism shards it by head."""

from typing import Any

from torch import Tensor

from ...engine.protocol import BLOCK_SIZE
from ...engine.specs import AttentionSpec
from ..loading.weights import Weights
from .half import DecoderNames, Half
from .linear import Linear, Part
from .norm import load_norm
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
        self._output = load_output(weights, spec, names)
        self.extra_kv_bytes = self._attend.extra_kv_bytes

    def allocate_cache(self, blocks: int, rows: int) -> None:
        self._attend.allocate_cache(blocks)

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        return self._output(self._attend(self._qkv(x), step), residual=x)


class PagedAttention:
    """All between the projections: QK norm, RoPE, the write to the KV cache, and attention."""

    def __init__(self, weights: Weights, spec: AttentionSpec, names: DecoderNames) -> None:
        query, kv = spec.shard(weights.ranks.rank, weights.ranks.size)
        self._ops = weights.ops
        self._heads = [len(query), len(kv), len(kv)]
        self._dim, self._rope = spec.head_dim, spec.rope
        self._qk_norms = [
            load_norm(weights / name, "rms", spec.head_dim, spec.norm_eps)
            for name in (names.qk_norms if spec.qk_norm else ())
        ]
        self._cache: Any = None
        numerics = self._ops.numerics
        self._allow_int8 = numerics.kv_dtype != "int8" or not _has_large_keys(weights, spec, names)
        own, planned = numerics.for_cache(self._allow_int8), numerics
        rank = weights.ranks.rank, weights.ranks.size
        self.extra_kv_bytes = spec.bytes_per_token(own, *rank) - spec.bytes_per_token(
            planned, *rank
        )

    def allocate_cache(self, blocks: int) -> None:
        shape = blocks, BLOCK_SIZE, self._heads[1], self._dim
        self._cache = self._ops.allocate_cache(*shape, self._allow_int8)

    def __call__(self, qkv: Tensor, step: StepInputs) -> Tensor:
        """[tokens, (heads + 2 * KV heads) * dim] to [tokens, heads * dim], in this rank's heads."""
        q, k, v = qkv.view(len(qkv), -1, self._dim).split_with_sizes(self._heads, dim=1)
        if self._qk_norms:
            q, k = map(self._ops.normalize, (q, k), self._qk_norms)
        cos, sin = step.cos_sin[self._rope]
        self._ops.rope_and_cache(q, k, v, cos, sin, self._cache, step.batch.slots)
        return self._ops.paged_attention(q, self._cache, step.batch)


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
    norm = load_norm(weights / names.attention_norm, "rms", spec.width, spec.norm_eps)
    query, kv = spec.shard(weights.ranks.rank, weights.ranks.size)
    dim, group = spec.head_dim, spec.heads // spec.kv_heads
    counts = [spec.heads, spec.kv_heads, spec.kv_heads]

    def part(name: str, stored_heads: int, first: int, count: int) -> Part:
        return Part(name, stored_heads * dim, range(first * dim, (first + count) * dim))

    if names.qkv_by_kv_head:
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
        ]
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
