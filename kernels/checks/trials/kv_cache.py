"""The trial of the KV cache and paged attention."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...formats import BLOCK_SIZE
from ...ops import Ops
from ..random_inputs import RandomInputs
from .trial import INT8_TOLERANCE, TOLERANCES, Trial


@dataclass(frozen=True)
class CacheTrial(Trial):
    """Covers both the KV cache's write and its read, since they must agree on the layout."""

    heads: int
    kv_heads: int
    dim: int
    steps: tuple[tuple[int, ...], ...] = field(  # each sequence's new tokens
        default=((150, 1, 15), (1, 37, 1), (1, 1, 1)), repr=False
    )

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return INT8_TOLERANCE if ops.kv_dtype == torch.int8 else TOLERANCES[ops.kv_dtype]

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random, chunks = RandomInputs(ops), [range(0)] * len(self.steps[0])
        longest = max(map(sum, zip(*self.steps, strict=True)))
        tables = random.block_tables(len(chunks), longest)
        cache = ops.allocate_cache(tables.numel(), BLOCK_SIZE, self.kv_heads, self.dim)
        if isinstance(cache, Tensor):  # exposes reads of unwritten slots
            cache.view(torch.uint8).fill_(0xFF)  # NaN in every float format
        for counts in self.steps:
            chunks = [range(c.stop, c.stop + n) for c, n in zip(chunks, counts, strict=True)]
            batch = random.batch(tables, chunks)
            q, k, v = random.heads(sum(counts), self.heads, self.kv_heads, self.dim)
            cos, sin = random.angles(len(q), self.dim)
            ops.rope_and_cache(q.mul_(2), k, v, cos, sin, cache, batch.slots)
            yield q
            yield ops.paged_attention(q, cache, batch)
