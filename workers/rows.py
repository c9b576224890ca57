"""The persistent batch: a fixed row for each running request, which each plan updates."""

from collections import deque
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..engine.protocol import (
    BLOCK_SIZE,
    MAX_PLANS_IN_FLIGHT,
    Chunk,
    Limits,
    MediaSpan,
    NewRow,
    Sampling,
    Shared,
    TokenRules,
)
from ..engine.scheduler.blocks import blocks_for
from ..kernels.ops import PagedBatch
from .hardware.transfer import upload
from .models.positions import Positions
from .sampling.grammar import Grammar
from .sampling.token_rules import DeviceRules

POSITION_AXES = 3


@dataclass(slots=True)
class Row:
    tokens: Tensor  # on the device, so the next step reads a sampled token with no host sync
    length: int
    prompt_length: int
    spans: list[MediaSpan]
    sampling: Sampling
    positions: Positions
    grammar: Grammar | None = None
    rules: DeviceRules | None = None
    bans_s: float = 0.0  # the time that its token rules last took
    sampling_s: float = 0.0  # of a recent slow token, with its mask; it fades as quick ones follow
    blocks: int = 0  # in its block table

    @property
    def output_length(self) -> int:
        return self.length - self.prompt_length

    def ends_with(self, chunk: Chunk) -> bool:
        return chunk.stop == self.length


class StepBuffer:
    """A step's indices, as int32 views of one buffer, so that one copy takes them to a device."""

    def __init__(self, limits: Limits, device: torch.device, pinned: bool = False) -> None:
        sequences, tokens = limits.step_sequences, limits.step_tokens
        sizes = [sequences + 1, sequences, sequences, *[tokens] * 3, POSITION_AXES * tokens]
        self.whole = torch.zeros(sum(sizes), dtype=torch.int32, device=device, pin_memory=pinned)
        self.fields = self.whole.split(sizes)


class RowTable:
    """Each row's tokens and block table, and each step's inputs, at fixed addresses for recording.

    Padding tokens use a spare row and a spare KV block, after those that the scheduler uses.
    """

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._rows: dict[int, Row] = {}
        self._rules: WeakKeyDictionary[Shared[TokenRules], DeviceRules] = WeakKeyDictionary()
        self._device = device
        self._spare_row = limits.step_sequences
        height, self._width = limits.step_sequences + 1, limits.max_model_len
        self._tokens = torch.empty(height, self._width, dtype=torch.int32, device=device)
        self._tokens[self._spare_row, 0] = 0
        self._host_tables = np.zeros((height, blocks_for(self._width)), np.int32)
        self._host_tables[self._spare_row, 0] = limits.kv_blocks
        self._tables = torch.tensor(self._host_tables, device=device)
        self._inputs = StepBuffer(limits, device)
        # The host fills one of these while the device may still be reading the other.
        cpu, pinned = torch.device("cpu"), device.type == "cuda"
        self._staging = deque(StepBuffer(limits, cpu, pinned) for _ in range(MAX_PLANS_IN_FLIGHT))

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def assign(self, new: NewRow, positions: Positions, grammar: Grammar | None) -> None:
        tokens, length = self._tokens[new.row], len(new.tokens)
        tokens[:length] = upload(new.tokens, self._device, torch.int32)
        rules = self._rules_on_device(new.sampling.token_rules)
        self._rows[new.row] = Row(
            tokens, length, new.prompt_length, new.spans, new.sampling, positions, grammar, rules
        )

    def free(self, rows: list[int]) -> None:
        for row in rows:
            del self._rows[row]

    def expand_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """Writes draft tokens past the ends of their rows, and gives each its own one-token chunk.

        A layer writes all of a step's keys to the cache before it attends. So these chunks can run
        as independent sequences of a decode step, even a recorded one, and each gets its logits.
        """
        expanded = []
        for chunk in chunks:
            expanded.append(chunk)
            if chunk.draft:
                offsets = range(chunk.stop, chunk.stop + len(chunk.draft))
                draft = upload(chunk.draft, self._device, torch.int32)
                self._tokens[chunk.row, offsets.start : offsets.stop] = draft
                expanded += [Chunk(chunk.row, at, at + 1) for at in offsets]
        return expanded

    def append(self, chunks: list[Chunk], tokens: Tensor) -> None:
        """Overwrites each chunk's draft with its samples. The row grows only by the first."""
        offsets = []
        for chunk in chunks:
            first = chunk.row * self._width + chunk.stop
            offsets += range(first, first + 1 + len(chunk.draft))
            self._rows[chunk.row].length += 1
        self._tokens.view(-1).index_copy_(0, upload(offsets, self._device), tokens.int())

    def fill_inputs(self, chunks: list[Chunk], padding: int) -> tuple[Tensor, Tensor, Tensor]:
        """Fills the buffers behind `batch`. Returns each token's id, position and prompt length."""
        self._extend_tables(chunks)
        self._staging.rotate()
        fields = [field.numpy() for field in self._staging[0].fields]
        starts, lengths, table_rows, slots, offsets, prompt_lengths, positions = fields
        positions = positions.reshape(POSITION_AXES, -1)
        token_rows, indices = [], []
        for sequence, chunk in enumerate(chunks):
            row, first = self._rows[chunk.row], len(indices)
            indices += range(chunk.start, chunk.stop)
            token_rows += [chunk.row] * (chunk.stop - chunk.start)
            positions[:, first : len(indices)] = row.positions.between(chunk.start, chunk.stop)
            prompt_lengths[first : len(indices)] = row.prompt_length
            starts[sequence + 1], lengths[sequence] = len(indices), chunk.stop
            table_rows[sequence] = chunk.row
        for sequence in range(len(chunks), len(chunks) + padding):
            indices.append(0)
            token_rows.append(self._spare_row)
            starts[sequence + 1], lengths[sequence] = len(indices), 1
            table_rows[sequence] = self._spare_row
        count, rows, at = len(indices), np.array(token_rows), np.array(indices)
        slots[:count] = self._host_tables[rows, at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
        offsets[:count] = rows * self._width + at

        self._inputs.whole.copy_(self._staging[0].whole, non_blocking=True)
        *_, offsets, prompt_lengths, positions = self._inputs.fields
        ids = self._tokens.view(-1).index_select(0, offsets[:count])
        return ids, positions.view(POSITION_AXES, -1)[:, :count], prompt_lengths[:count]

    def batch(self, sequences: int, tokens: int) -> PagedBatch:
        starts, lengths, table_rows, slots, *_ = self._inputs.fields
        return PagedBatch(
            query_starts=starts[: sequences + 1],
            context_lengths=lengths[:sequences],
            table_rows=table_rows[:sequences],
            block_tables=self._tables,
            slots=slots[:tokens],
        )

    def _rules_on_device(self, rules: Shared[TokenRules] | None) -> DeviceRules | None:
        """One copy serves all of a request's rows."""
        if rules and rules not in self._rules:
            self._rules[rules] = DeviceRules(rules.value, self._device)
        return rules and self._rules[rules]

    def _extend_tables(self, chunks: list[Chunk]) -> None:
        offsets, blocks = [], []
        for chunk in chunks:
            if chunk.new_blocks:
                row = self._rows[chunk.row]
                first = chunk.row * self._host_tables.shape[1] + row.blocks
                offsets += range(first, first + len(chunk.new_blocks))
                blocks += chunk.new_blocks
                row.blocks += len(chunk.new_blocks)
        if blocks:
            self._host_tables.flat[offsets] = blocks
            values = upload(blocks, self._device, torch.int32)
            self._tables.view(-1).index_copy_(0, upload(offsets, self._device), values)
