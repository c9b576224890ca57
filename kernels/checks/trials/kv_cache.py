"""The trial of the KV cache and paged attention."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...formats import BLOCK_SIZE
from ...ops import CAUSAL, Mask, Ops
from ..random_inputs import RandomInputs
from .trial import INT8_TOLERANCE, TOLERANCES, Trial

IMAGE_TOKENS = 70  # more than a tile of queries has


@dataclass(frozen=True)
class CacheTrial(Trial):
    """Covers both the KV cache's write and its read, since they must agree on the layout."""

    heads: int
    kv_heads: int
    dim: int
    allow_int8: bool = True
    mask: Mask = CAUSAL
    steps: tuple[tuple[int, ...], ...] = field(  # each sequence's new tokens
        default=((150, 1, 15), (1, 37, 1), (1, 1, 1)), repr=False
    )

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        kv_dtype = ops.numerics.for_cache(self.allow_int8).kv_dtype
        return INT8_TOLERANCE if kv_dtype == "int8" else TOLERANCES[getattr(torch, kv_dtype)]

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        yield from self._run(ops, sink=False)
        yield from self._run(ops, sink=True)

    def _run(self, ops: Ops[Any, Any], sink: bool) -> Iterator[Tensor]:
        """With `sink`, each sequence's first token is one, and the host knows the prefills."""
        steps, mask = self.steps, self.mask
        if mask.window:  # so that the first sequence outgrows it
            steps = ((steps[0][0] + mask.window, *steps[0][1:]), *steps[1:])
        random, chunks = RandomInputs(ops), [range(0)] * len(steps[0])
        longest = max(map(sum, zip(*steps, strict=True)))
        tables = random.block_tables(len(chunks), longest)
        shape = tables.numel(), BLOCK_SIZE, self.kv_heads, self.dim
        cache = ops.allocate_cache(*shape, self.allow_int8)
        if isinstance(cache, Tensor):  # exposes reads of unwritten slots
            cache.view(torch.uint8).fill_(0xFF)  # NaN in every float format
        for counts in steps:
            chunks = [range(c.stop, c.stop + n) for c, n in zip(chunks, counts, strict=True)]
            batch = random.batch(tables, chunks, with_prefills=sink)
            if mask.two_way:
                ahead = [
                    min(-n % IMAGE_TOKENS, count - n)
                    for count in counts
                    for n in range(1, count + 1)
                ]
                batch = replace(batch, lookahead=random.indices(ahead))
            q, k, v = random.heads(sum(counts), self.heads, self.kv_heads, self.dim)
            cos, sin = random.angles(len(q), self.dim)
            q *= 2
            if sink:
                random.add_sink(q, k, v, batch.query_starts[: 0 if chunks[0].start else -1])
                cos[:, -1], sin[:, -1] = 1, 0  # the lowest frequency barely turns
            ops.rope_and_cache(q, k, v, cos, sin, cache, batch.slots, mask)
            yield q
            yield ops.paged_attention(q, cache, batch, mask)
