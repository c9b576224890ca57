"""The token embedding and the LM head. Tensor parallelism shards both by token id."""

import torch
from torch import Tensor

from ...engine.specs import DecoderSpec
from ...engine.specs.shards import even_share
from ...kernels.ops import LinearSpec, Norm
from ..loading.weights import Weights
from .linear import Linear, Part


class Embedding:
    """This rank's shard of the embedding table, kept in the checkpoint's dtype."""

    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        self._ranks, self._dtype = weights.ranks, weights.ops.dtype
        self._shard = shard = even_share(spec.vocab_size, self._ranks.rank, self._ranks.size)
        table = weights.read("weight", spec.vocab_size, spec.width)[shard.start : shard.stop]
        self.table = table.to(weights.ops.device, copy=True)

    def __call__(self, ids: Tensor) -> Tensor:
        if self._ranks.size == 1:
            return self.table.index_select(0, ids).to(self._dtype)
        # Each rank contributes zeros for the ids outside its shard.
        local = ids - self._shard.start
        clamped = local.clamp(0, len(self._shard) - 1)
        rows = self.table.index_select(0, clamped).to(self._dtype)
        return self._ranks.all_reduce(torch.where((local == clamped)[:, None], rows, 0))


class Head:
    """The final norm and the LM head. Every rank gets the logits of the whole vocabulary."""

    def __init__(
        self, weights: Weights, spec: DecoderSpec, norm: Norm, embedding: Embedding
    ) -> None:
        self._ranks = ranks = weights.ranks
        shards = [even_share(spec.vocab_size, rank, ranks.size) for rank in range(ranks.size)]
        self._widths = [len(shard) for shard in shards]
        if spec.tied_head and "weight" not in weights:  # a stored head overrides the flag
            self._linear = Linear(weights, LinearSpec(embedding.table, None, "head"), norm)
        else:
            parts = [Part("", spec.vocab_size, shards[ranks.rank])]
            self._linear = Linear.load(weights, spec.width, parts, "head", bias=False, norm=norm)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ranks.all_gather_columns(self._linear(x), self._widths)
