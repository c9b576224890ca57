"""The token embedding and the LM head. Tensor parallelism shards both by token id."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...engine.specs import DecoderSpec
from ...engine.specs.shards import even_share
from ...kernels.ops import LinearSpec, Norm
from ..loading.unpack import is_quantized
from ..loading.weights import Weights
from .linear import Linear, Part


class VocabularyLayers:
    """If the two are tied, the head's weights are the embeddings too, so they are held once."""

    def __init__(self, embedding: Weights, head: Weights, spec: DecoderSpec, norm: Norm) -> None:
        self._ranks = ranks = head.ranks
        self._dtype = head.ops.dtype
        shards = [even_share(spec.vocab_size, rank, ranks.size) for rank in range(ranks.size)]
        self._widths, self._shard = [len(each) for each in shards], shards[ranks.rank]
        # Rounded as the activations are, since it was so in training.
        self._scale = torch.tensor(spec.embedding_scale, dtype=self._dtype).item()
        read = partial(self.read_shard, width=spec.width)
        table, self.table = read(embedding), None
        self.normalize = partial(head.ops.normalize, norm=norm)
        if head.spec.pooling:
            self.table = table.to(head.ops.device, copy=True)
            head.skip_all()
        # A stored head overrides the flag, unless it is only a copy.
        elif spec.tied_head and not (
            is_quantized(head) or ("weight" in head and not torch.equal(read(head), table))
        ):
            self._head = Linear(head, LinearSpec(table, None, "head"), norm)
        else:
            self.table = table.to(head.ops.device, copy=True)  # in the checkpoint's dtype
            parts = [Part("", spec.vocab_size, self._shard)]
            self._head = Linear.load(head, spec.width, parts, "head", bias=False, norm=norm)

    def embed(self, ids: Tensor) -> Tensor:
        rows = self.gather(self._look_up, ids)
        return rows if self._scale == 1 else rows.mul_(self._scale)

    def read_shard(self, weights: Weights, width: int) -> Tensor:
        """This rank's rows of a table with one for each token."""
        return weights.read("weight", sum(self._widths), width)[
            self._shard.start : self._shard.stop
        ]

    def gather(self, look_up: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        """Rows of a sharded table. Each rank contributes zeros for the ids outside its shard."""
        if self._ranks.size == 1:
            return look_up(ids)
        local = ids - self._shard.start
        clamped = local.clamp(0, len(self._shard) - 1)
        return self._ranks.all_reduce(torch.where((local == clamped)[:, None], look_up(clamped), 0))

    def logits(self, x: Tensor) -> Tensor:
        """The final norm and the head. Every rank gets the logits of the whole vocabulary."""
        return self._ranks.all_gather_columns(self._head(x), self._widths)

    def _look_up(self, ids: Tensor) -> Tensor:
        if self.table is None:
            return self._head.weight_rows(ids)
        return self.table.index_select(0, ids).to(self._dtype)
