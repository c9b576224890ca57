"""The trial of the gated delta net."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...delta_net import DeltaLayer, DeltaState, RecurrentBatch
from ...ops import Ops
from ..random_inputs import RandomInputs
from .trial import TOLERANCES, Trial

MAX_DRAFTS = 5


@dataclass(frozen=True)
class DeltaNetTrial(Trial):
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    # For each sequence: how many of its last drafts were accepted, its new tokens, and its drafts.
    steps: tuple[tuple[tuple[int, int, int], ...], ...] = field(
        default=(((0, 37, 0), (0, 1, 2)), ((0, 1, 5), (1, 1, 0)), ((5, 1, 0), (0, 2, 0))),
        repr=False,
    )

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return 2 * TOLERANCES[ops.dtype]

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        random, heads, rows = RandomInputs(ops), self.heads, len(self.steps[0])
        channels = 2 * self.key_heads * self.key_dim + heads * self.value_dim
        rates = torch.logspace(-3, 1, heads, device=ops.device)  # from long memories to none
        conv, biases = random.normal(self.taps, channels).float(), random.normal(heads).float()
        layer = DeltaLayer(self.key_heads, self.key_dim, self.value_dim, conv / 2, rates, biases)
        state = DeltaState(
            rates.new_full((rows, heads, self.key_dim, self.value_dim), torch.nan),
            random.normal(rows, self.taps - 1 + MAX_DRAFTS, channels + 2 * heads).fill_(torch.nan),
        )
        lengths, tables = [0] * rows, random.block_tables(rows * (1 + MAX_DRAFTS), 64)
        for step in self.steps:
            chunks, fields = [], []
            for row, (accepted, count, drafts) in enumerate(step):
                stop = lengths[row] + accepted + count
                chunks += [range(stop - count, stop)]
                chunks += [range(at, at + 1) for at in range(stop, stop + drafts)]
                fields += [(row, lengths[row], drafts), *[(row, -1, 0)] * drafts]
                lengths[row] = stop
            table_rows, *recurrent = (random.indices([*each]) for each in zip(*fields, strict=True))
            batch = random.batch(tables, chunks)
            batch = replace(batch, table_rows=table_rows, recurrent=RecurrentBatch(*recurrent))
            x = 1 + random.normal(len(batch.slots), 2, channels)[:, 0]  # so that keys overlap
            yield ops.delta_net(x, random.normal(len(x), 2 * heads), layer, state, batch)
