"""Runs the vision encoder, caches its embeddings, and merges them into a step's inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..engine.protocol import Advance, Encode, EncoderItem, MediaSpan
from ..engine.specs import ModelSpec
from ..kernels.ops import Ops
from .layers import MediaRows
from .models.network import Network
from .models.pieces import Pieces
from .models.vision import VisionEncoder
from .ranks import ALONE, Ranks

# A piece is a fraction of a step's budget, so that a step overshoots its budget by little.
PIECES_PER_STEP = 4
# For a smaller item, exchanging keys and values over PCIe may take longer than dividing it saves.
MIN_SHARED_PATCHES = 8192


@dataclass(slots=True)
class _PausedItem:
    pieces: Pieces[Tensor]
    adapter: int
    features: Tensor | None = None


class MediaEmbeddings:
    """The core decides what is encoded and evicted, so a lookup here never misses.

    If the encoder's weights are split, every rank takes part in every item. If not, each encodes
    some of a batch's items and broadcasts them, and they divide the patches of a large item.
    """

    def __init__(self, network: Network, spec: ModelSpec, ops: Ops[Any, Any], ranks: Ranks) -> None:
        self._encoder, self._adapters = network.vision, network.adapters
        self._width = spec.embedding_width
        # A step's budget is for all the ranks together.
        self._patch_flops = 2 * spec.vision.parameters / ranks.size if spec.vision else 0
        self._ops = ops
        self._replicas = ranks if spec.vision and spec.vision.shards == 1 else ALONE
        # Copies, since features may be views of a larger buffer.
        self._by_digest: dict[bytes, Tensor] = {}
        self._paused: dict[bytes, _PausedItem] = {}

    def evict(self, digests: list[bytes]) -> None:
        for digest in digests:
            del (self._paused if digest in self._paused else self._by_digest)[digest]

    def encode(self, work: Encode) -> bool:
        """Returns whether the item that it advances has reached its end."""
        assert self._encoder is not None
        for digest in work.completed:
            features = self._paused.pop(digest).features
            assert features is not None
            self._by_digest[digest] = features.clone()
        for adapter in sorted({item.adapter for item in work.items}):
            with self._adapters.using(adapter):
                self._encode_batch(self._encoder, [x for x in work.items if x.adapter == adapter])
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

    def _encode_batch(self, encoder: VisionEncoder, items: list[EncoderItem]) -> None:
        fair_share, dealt = sum(item.patches for item in items) / self._replicas.size, []
        for item in items:
            if item.patches > max(fair_share, MIN_SHARED_PATCHES):
                features = encoder([self._upload(item)], self._replicas)
                self._by_digest[item.digest] = features.clone()
            else:
                dealt.append(item)
        self._deal(encoder, dealt)

    def _advance(self, encoder: VisionEncoder, work: Advance) -> bool:
        flops = work.patches * self._patch_flops
        if work.item:
            pixels = [self._upload(work.item)]
            pieces = encoder.encode(pixels, flops / PIECES_PER_STEP, self._replicas)
            self._paused[work.digest] = _PausedItem(pieces, work.item.adapter)
        item = self._paused[work.digest]
        try:
            with self._adapters.using(item.adapter):
                while item.features is None and flops > 0:
                    flops -= next(item.pieces)
        except StopIteration as end:
            item.features = end.value
        return item.features is not None

    def _upload(self, item: EncoderItem) -> Any:
        assert self._encoder is not None
        return self._encoder.upload(item, self._ops.device)

    def _deal(self, encoder: VisionEncoder, items: list[EncoderItem]) -> None:
        """Gives the items to the replicas in turn."""
        ranks, ops = self._replicas, self._ops
        own, parts = items[ranks.rank :: ranks.size], iter(())
        if own:
            features = encoder(list(map(self._upload, own)))
            parts = iter(features.split([item.tokens for item in own]))
        for index, item in enumerate(items):
            kept = torch.empty(item.tokens, self._width, dtype=ops.dtype, device=ops.device)
            if index % ranks.size == ranks.rank:
                kept.copy_(next(parts))
            self._by_digest[item.digest] = ranks.broadcast(kept, source=index % ranks.size)
