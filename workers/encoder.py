"""Runs the vision encoder, caches its embeddings, and merges them into a step's inputs."""

from typing import Any

import torch
from torch import Tensor

from ..engine.protocol import Encode, MediaSpan
from ..kernels.ops import Ops
from .hardware.transfer import upload
from .layers import MediaRows
from .models.vision import Patches, VisionEncoder
from .ranks import Ranks


class MediaEmbeddings:
    """The core decides what is encoded and evicted, so a lookup here never misses.

    The encoder is data-parallel: each rank encodes some of a batch's items, and broadcasts them.
    """

    def __init__(
        self, encoder: VisionEncoder | None, width: int, ops: Ops[Any, Any], ranks: Ranks
    ) -> None:
        self._encoder = encoder
        self._width = width
        self._ops = ops
        self._ranks = ranks
        self._by_digest: dict[bytes, Tensor] = {}
        self._batch: list[tuple[bytes, int]] = []  # each item's digest and tokens
        self._patches: Patches | None = None  # this rank's items, while partly encoded

    def evict(self, digests: list[bytes]) -> None:
        for digest in digests:
            del self._by_digest[digest]

    def encode(self, work: Encode) -> None:
        encoder, ranks = self._encoder, self._ranks
        assert encoder is not None
        if work.start_layer == 0:
            self._batch = [(item.digest, item.tokens) for item in work.items]
            own = work.items[ranks.rank :: ranks.size]
            pixels = [upload(item.pixels, self._ops.device, torch.uint8) for item in own]
            self._patches = encoder.embed(pixels) if own else None
        if self._patches:
            encoder.advance(self._patches, work.start_layer, work.stop_layer)
        if work.stop_layer == len(encoder.layers):
            self._store(encoder.project(self._patches) if self._patches else None)
            self._patches = None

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

    def _store(self, own: Tensor | None) -> None:
        ranks = self._ranks
        counts = [tokens for _, tokens in self._batch[ranks.rank :: ranks.size]]
        parts = iter(() if own is None else own.split(counts))
        for index, (digest, tokens) in enumerate(self._batch):
            # Copied, since a view would keep its whole batch in memory.
            kept = torch.empty(tokens, self._width, dtype=self._ops.dtype, device=self._ops.device)
            if index % ranks.size == ranks.rank:
                kept.copy_(next(parts))
            self._by_digest[digest] = ranks.broadcast(kept, source=index % ranks.size)
