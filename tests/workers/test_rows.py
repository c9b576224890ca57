"""A small decode step fills its inputs by a shorter path, which must give the same values."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from vergence.engine.protocol import Chunk, Limits, MediaSpan, NewRow, Sampling
from vergence.workers import rows
from vergence.workers.models.positions import collapsed_positions

LIMITS = Limits(max_model_len=64, kv_blocks=16, step_sequences=8, step_tokens=64)
KINDS = [{}, {"window": 16, "window_blocks": 16, "two_way_tokens": 8}, {"recurrent": True}]


def decode_inputs(limits):
    """Of two rows that cross into a new block, after a prefill that left other values behind."""
    table, spans = rows.RowTable(limits, torch.device("cpu")), [MediaSpan(b"", 1, 8)]
    for row, length in [(3, 15), (1, 16)]:
        new = NewRow(row, [*range(length + 1)], length, spans, Sampling(max_tokens=9), adapter=row)
        table.assign(new, collapsed_positions(spans), None)
    prompts = [Chunk(3, 0, 15, [2], new_window_blocks=[7]), Chunk(1, 0, 16, [4], (), None, [1])]
    table.fill_inputs(prompts, rows.StepShape(31, 2))

    drafted = Chunk(3, 15, 16, [9], draft=[40, 41], new_window_blocks=[3])
    chunks = table.expand_drafts([drafted, Chunk(1, 16, 17, [5], new_window_blocks=[6])])
    shape = rows.StepShape(4, 4)
    inputs, batch = table.fill_inputs(chunks, shape), table.batch(shape)
    assert inputs[0].tolist() == [15, 40, 41, 16]
    assert batch.slots.tolist() == [2 * 16 + 15, 9 * 16, 9 * 16 + 1, 5 * 16]
    sequences = batch.query_starts, batch.context_lengths, batch.table_rows
    optional = [batch.lookahead, batch.windowed and batch.windowed.slots]
    if batch.recurrent:
        optional += batch.recurrent.state_lengths, batch.recurrent.draft_counts
    everything = *inputs, *sequences, *optional, table.adapters(shape)
    return [np.asarray(each).tolist() for each in everything]


@pytest.mark.parametrize("kind", KINDS)
def test_a_looped_step_has_the_inputs_of_any_other(monkeypatch, kind):
    looped = decode_inputs(replace(LIMITS, **kind))
    monkeypatch.setattr(rows, "MAX_LOOPED_TOKENS", 0)
    assert decode_inputs(replace(LIMITS, **kind)) == looped
