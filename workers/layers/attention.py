"""The decoder's layers that ranks split between them. Models use them without knowing of that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine.protocol import BLOCK_SIZE
from ...engine.sizing.shards import even_share, head_share, mlp_share
from ...engine.specs import DecoderSpec
from ...kernels.ops import LinearSpec, Norm
from ..loading.weights import Weights
from .linear import Linear, Part, StepInputs


def load_qkv(
    weights: Weights,
    names: Sequence[str],
    spec: DecoderSpec,
    norm: Norm,
    *,
    bias: bool,
    by_kv_head: bool = False,
) -> Linear:
    """From three stored layers, or from one that holds all of q, then k, then v.

    With `by_kv_head` that one holds each KV head's queries, key and value in turn.
    """
    query, kv = head_share(spec, weights.ranks.rank, weights.ranks.size)
    dim, group = spec.head_dim, spec.heads // spec.kv_heads
    counts = [spec.heads, spec.kv_heads, spec.kv_heads]

    def part(name: str, stored_heads: int, first: int, count: int) -> Part:
        return Part(name, stored_heads * dim, range(first * dim, (first + count) * dim))

    if by_kv_head:
        heads = [head + 2 * (head // group) for head in query]
        heads += [head * (group + 2) + group + offset for offset in (0, 1) for head in kv]
        parts = [part(names[0], sum(counts), head, 1) for head in heads]
    elif len(names) == 1:
        parts = [
            part(names[0], sum(counts), sum(counts[:index]) + share.start, len(share))
            for index, share in enumerate((query, kv, kv))
        ]
    else:
        parts = [
            part(name, count, share.start, len(share))
            for name, count, share in zip(names, counts, (query, kv, kv), strict=True)
        ]
    return Linear.load(weights, spec.width, parts, "decoder", bias=bias, norm=norm)


def load_attention_output(weights: Weights, name: str, spec: DecoderSpec) -> Linear:
    query, _ = head_share(spec, weights.ranks.rank, weights.ranks.size)
    inputs, columns = spec.heads * spec.head_dim, _scaled(query, spec.head_dim)
    return Linear.load(
        weights, inputs, {name: spec.width}, "decoder", bias=spec.output_bias, columns=columns
    )


def load_gate_up(weights: Weights, names: Sequence[str], spec: DecoderSpec, norm: Norm) -> Linear:
    share = mlp_share(spec.mlp_width, weights.ranks.rank, weights.ranks.size)
    parts = [Part(name, spec.mlp_width, share) for name in names]
    options: dict[str, Any] = {"norm": norm, "activation": "silu", "gated": True}
    return Linear.load(weights, spec.width, parts, "decoder", bias=spec.mlp_bias, **options)


def load_down(weights: Weights, name: str, spec: DecoderSpec) -> Linear:
    share = mlp_share(spec.mlp_width, weights.ranks.rank, weights.ranks.size)
    return Linear.load(
        weights, spec.mlp_width, {name: spec.width}, "decoder", bias=spec.mlp_bias, columns=share
    )


class PagedAttention:
    """Causal attention of this rank's heads, over its share of one layer's KV cache."""

    def __init__(
        self, weights: Weights, spec: DecoderSpec, qk_norms: tuple[Norm, Norm] | None = None
    ) -> None:
        query, kv = head_share(spec, weights.ranks.rank, weights.ranks.size)
        self._ops = weights.ops
        self._heads = [len(query), len(kv), len(kv)]
        self._dim = spec.head_dim
        self._qk_norms = qk_norms
        self._cache: Any = None

    def allocate(self, blocks: int) -> None:
        self._cache = self._ops.allocate_cache(blocks, BLOCK_SIZE, self._heads[1], self._dim)

    def __call__(self, qkv: Tensor, step: StepInputs) -> Tensor:
        """From the output of `load_qkv`'s layer to the input of `load_attention_output`'s."""
        q, k, v = qkv.view(len(qkv), -1, self._dim).split_with_sizes(self._heads, dim=1)
        if self._qk_norms:
            q, k = map(self._ops.normalize, (q, k), self._qk_norms)
        self._ops.rope_and_cache(q, k, v, step.cos, step.sin, self._cache, step.batch.slots)
        return self._ops.paged_attention(q, self._cache, step.batch)


class Embedding:
    """This rank's share of the token table, kept in its stored dtype."""

    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        self._ranks, self._dtype = weights.ranks, weights.ops.dtype
        self._share = share = even_share(spec.vocab_size, self._ranks.rank, self._ranks.size)
        table = weights.read("weight", spec.vocab_size, spec.width)[share.start : share.stop]
        self.table = table.to(weights.ops.device, copy=True)

    def __call__(self, ids: Tensor) -> Tensor:
        if self._ranks.size == 1:
            return self.table.index_select(0, ids).to(self._dtype)
        local = ids - self._share.start
        nearest = local.clamp(0, len(self._share) - 1)
        rows = self.table.index_select(0, nearest).to(self._dtype)
        return self._ranks.sum(torch.where((local == nearest)[:, None], rows, 0))


class Head:
    """The final norm and the logits. Each rank computes its share of the vocabulary."""

    def __init__(self, weights: Weights, spec: DecoderSpec, norm: Norm, tie: Embedding) -> None:
        self._ranks = ranks = weights.ranks
        shares = [even_share(spec.vocab_size, rank, ranks.size) for rank in range(ranks.size)]
        self._widths = [len(share) for share in shares]
        if spec.tied_head and "weight" not in weights:  # a stored head wins over the flag
            self._linear = Linear(weights, LinearSpec(tie.table, None, "head"), norm)
        else:
            parts = [Part("", spec.vocab_size, shares[ranks.rank])]
            self._linear = Linear.load(weights, spec.width, parts, "head", bias=False, norm=norm)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ranks.join_columns(self._linear(x), self._widths)


def _scaled(heads: range, dim: int) -> range:
    return range(heads.start * dim, heads.stop * dim)
