"""Runs the vision encoder, caches its embeddings, and merges them into a step's inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..engine.protocol import Advance, Encode, EncoderItem, MediaSpan
from ..engine.specs import ModelSpec
from ..kernels.ops import Ops
from .hardware.transfer import upload
from .layers import MediaRows
from .models.pieces import Pieces
from .models.vision import VisionEncoder
from .ranks import Ranks

# A piece is a fraction of a step's budget, so that a step overshoots its budget by little.
PIECES_PER_STEP = 4


@dataclass(slots=True)
class _PausedItem:
    tokens: int
    pieces: Pieces[Tensor] | None  # on rank 0, until it is encoded
    features: Tensor | None = None


class MediaEmbeddings:
    """The core decides what is encoded and evicted, so a lookup here never misses.

    The encoder is data-parallel: each rank encodes some of a batch's items, and broadcasts them.
    """

    def __init__(
        self, encoder: VisionEncoder | None, spec: ModelSpec, ops: Ops[Any, Any], ranks: Ranks
    ) -> None:
        self._encoder = encoder
        self._width = spec.embedding_width
        self._patch_flops = 2 * spec.vision.parameters if spec.vision else 0
        self._ops = ops
        self._ranks = ranks
        self._by_digest: dict[bytes, Tensor] = {}
        self._paused: dict[bytes, _PausedItem] = {}

    def evict(self, digests: list[bytes]) -> None:
        for digest in digests:
            del (self._paused if digest in self._paused else self._by_digest)[digest]

    def encode(self, work: Encode) -> bool:
        """Returns whether the item that it advances has reached its end."""
        assert self._encoder is not None
        for digest in work.completed:
            item = self._paused.pop(digest)
            self._store([(digest, item.tokens)], item.features)
        if work.items:
            own = list(map(self._upload, work.items[self._ranks.rank :: self._ranks.size]))
            features = self._encoder(own) if own else None
            self._store([(item.digest, item.tokens) for item in work.items], features)
        return self._advance(self._encoder, work.advance) if work.advance else False

    def merge(
        self, x: Tensor, offset: int, spans: list[MediaSpan], chunk: range
    ) -> list[MediaRows]:
        """Overwrites the media positions of a prompt's chunk, which begins at x[offset]."""
        merged = []
        for span in spans:
            if rows := span.rows_within(chunk.start, chunk.stop):
                first = offset + span.start + rows.start - chunk.start
                features = self._by_digest[span.digest][rows.start : rows.stop]
                target, width = slice(first, first + len(rows)), x.shape[1]
                x[target] = features[:, :width]
                merged.append(MediaRows(target, features[:, width:], rows.stop == span.length))
        return merged

    def _advance(self, encoder: VisionEncoder, work: Advance) -> bool:
        flops = work.patches * self._patch_flops
        if work.item:
            pieces = None
            if self._ranks.rank == 0:
                pieces = encoder.encode([self._upload(work.item)], flops / PIECES_PER_STEP)
            self._paused[work.digest] = _PausedItem(work.item.tokens, pieces)
        item = self._paused[work.digest]
        try:
            while item.pieces and flops > 0:
                flops -= next(item.pieces)
        except StopIteration as end:
            item.pieces, item.features = None, end.value
        return item.pieces is None

    def _upload(self, item: EncoderItem) -> Tensor:
        return upload(item.pixels, self._ops.device, torch.uint8)

    def _store(self, batch: list[tuple[bytes, int]], own: Tensor | None) -> None:
        """`batch` has each item's digest and tokens, and `own` the features of this rank's."""
        ranks = self._ranks
        counts = [tokens for _, tokens in batch[ranks.rank :: ranks.size]]
        parts = iter(() if own is None else own.split(counts))
        for index, (digest, tokens) in enumerate(batch):
            # Copied, since a view would keep its whole batch in memory.
            kept = torch.empty(tokens, self._width, dtype=self._ops.dtype, device=self._ops.device)
            if index % ranks.size == ranks.rank:
                kept.copy_(next(parts))
            self._by_digest[digest] = ranks.broadcast(kept, source=index % ranks.size)
