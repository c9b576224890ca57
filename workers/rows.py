"""The persistent batch: a fixed row for each running request, which each plan updates."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..engine.protocol import (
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
from ..kernels.delta_net import RecurrentBatch
from ..kernels.ops import PagedBatch, Prefill
from ..kernels.sampling import DrawSettings
from .block_tables import BlockTables
from .hardware.transfer import upload
from .models.positions import Positions
from .sampling.grammar import Grammar
from .sampling.sampler import draw_settings
from .sampling.token_rules import DeviceRules

POSITION_AXES = 3


class StepShape(NamedTuple):
    tokens: int
    sequences: int

    @property
    def is_mixed(self) -> bool:
        """Whether it has room for sequences of several tokens."""
        return self.tokens > self.sequences


@dataclass(slots=True)
class Row:
    settings: DrawSettings
    length: int
    prompt_length: int
    spans: list[MediaSpan]
    sampling: Sampling
    positions: Positions
    grammar: Grammar | None = None
    sampling_s: float = 0.0  # of a recent slow token, with its mask; it fades as quick ones follow
    state_length: int | None = None  # the tokens that its recurrent state has seen, once it has run
    adapter: int = 0
    hidden_sum: Tensor | float = 0.0  # of its tokens so far, for a model that takes their mean

    def ends_with(self, chunk: Chunk) -> bool:
        return chunk.stop == self.length

    def has_media_from(self, position: int) -> bool:
        return bool(self.spans) and position < self.spans[-1].stop


class StepBuffer:
    """A step's indices, as int32 views of one buffer, so that one copy takes them to a device."""

    def __init__(self, limits: Limits, device: torch.device, pinned: bool = False) -> None:
        sequences, tokens = limits.step_sequences + 1, limits.step_tokens  # and one of padding
        sizes = [sequences + 1, sequences, sequences, *[tokens] * 3, POSITION_AXES * tokens]
        sizes += [tokens * bool(limits.window), tokens * bool(limits.two_way_tokens), tokens]
        sizes += [sequences, sequences] * limits.recurrent
        self.whole = torch.zeros(sum(sizes), dtype=torch.int32, device=device, pin_memory=pinned)
        fields = self.whole.split(sizes)
        self.fields, self.recurrent = fields[:7], fields[10:]
        self.window_slots, self.lookahead = fields[7:9]  # empty if the model has no use for them
        self.adapters = fields[9]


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
        # On the device, so the next step reads a sampled token with no host sync.
        self._tokens = torch.empty(height, self._width, dtype=torch.int32, device=device)
        self._tokens[self._spare_row, 0] = 0
        shape = height, blocks_for(max(self._width, limits.step_tokens))
        self._tables = BlockTables(*shape, limits.kv_blocks, device)
        self._windows = BlockTables(*shape, limits.window_blocks, device) if limits.window else None
        self._two_way, self._two_way_prompts = bool(limits.two_way_tokens), limits.two_way_prompts
        self._inputs = StepBuffer(limits, device)
        # The host fills one of these while the device may still be reading the other.
        cpu, pinned = torch.device("cpu"), device.type == "cuda"
        self._staging = deque(StepBuffer(limits, cpu, pinned) for _ in range(MAX_PLANS_IN_FLIGHT))

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def assign(self, new: NewRow, positions: Positions, grammar: Grammar | None) -> None:
        tokens, length = self._tokens[new.row], len(new.tokens)
        tokens[:length] = upload(new.tokens, self._device, torch.int32)
        self._tables.clear(new.row)
        if self._windows:
            self._windows.clear(new.row)
        rules = self._rules_on_device(new.sampling.token_rules)
        settings = draw_settings(new.sampling, tokens, new.prompt_length, rules)
        row = Row(settings, length, new.prompt_length, new.spans, new.sampling, positions, grammar)
        self._rows[new.row], row.adapter = row, new.adapter

    def free(self, rows: list[int]) -> None:
        for row in rows:
            del self._rows[row]

    def expand_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """Writes draft tokens past the ends of their rows, and gives each its own one-token chunk.

        A layer writes all of a step's keys to the cache before it attends. So these chunks can run
        as independent sequences of a decode step, even a recorded one, and each gets its logits.
        """
        expanded, offsets, tokens = [], [], []
        for chunk in chunks:
            expanded.append(chunk)
            if chunk.draft:
                places = range(chunk.stop, chunk.stop + len(chunk.draft))
                expanded += [Chunk(chunk.row, at, at + 1) for at in places]
                offsets += [chunk.row * self._width + at for at in places]
                tokens += chunk.draft
        if tokens:
            self._write_tokens(offsets, upload(tokens, self._device, torch.int32))
        return expanded

    def append(self, chunks: list[Chunk], tokens: Tensor) -> None:
        """Overwrites each chunk's draft with its samples. The row grows only by the first."""
        offsets = []
        for chunk in chunks:
            first = chunk.row * self._width + chunk.stop
            offsets += range(first, first + 1 + len(chunk.draft))
            self._rows[chunk.row].length += 1
        self._write_tokens(offsets, tokens.int())

    def fill_inputs(self, chunks: list[Chunk], shape: StepShape) -> tuple[Tensor, Tensor, Tensor]:
        """Fills the buffers behind `batch`. Returns each token's id, position and prompt length."""
        self._tables.extend((each.row, each.new_blocks) for each in chunks if each.new_blocks)
        self._staging.rotate()
        fields = [field.numpy() for field in self._staging[0].fields]
        starts, lengths, table_rows, slots, offsets, prompt_lengths, positions = fields
        count, positions = shape.tokens, positions.reshape(POSITION_AXES, -1)

        sequences = self._describe(chunks, shape)
        table_rows[: shape.sequences], firsts, lengths[: shape.sequences], *_ = sequences
        counts = lengths[: shape.sequences] - firsts
        starts[1 : shape.sequences + 1] = counts.cumsum()
        rows, _, _, prompt_lengths[:count], shifts, adapters = sequences.repeat(counts, axis=1)
        self._staging[0].adapters.numpy()[:count] = adapters
        at = np.arange(count) + (firsts - starts[: shape.sequences]).repeat(counts)
        slots[:count] = self._tables.slots(rows, at)
        if self._windows:
            self._windows.extend((each.row, each.new_window_blocks) for each in chunks)
            self._staging[0].window_slots.numpy()[:count] = self._windows.slots(rows, at)
        lookahead = self._staging[0].lookahead.numpy()
        lookahead[:count] = 0
        offsets[:count] = rows * self._width + at * (rows != self._spare_row)
        positions[:, :count] = at + shifts
        for sequence, chunk in enumerate(chunks):
            if chunk.start >= (row := self._rows[chunk.row]).prompt_length:
                continue
            own = slice(*starts[sequence : sequence + 2])
            if row.has_media_from(chunk.start):
                positions[:, own] = row.positions.between(chunk.start, chunk.stop)
                if self._two_way:
                    _mark_images(lookahead[own], chunk, row.spans)
            if self._two_way_prompts:
                lookahead[own] = (row.prompt_length - 1 - at[own]).clip(min=0)

        if recurrent := self._staging[0].recurrent:
            self._advance_states(chunks, *(field.numpy() for field in recurrent))

        self._inputs.whole.copy_(self._staging[0].whole, non_blocking=True)
        *_, offsets, prompt_lengths, positions = self._inputs.fields
        ids = self._tokens.view(-1).index_select(0, offsets[:count])
        return ids, positions.view(POSITION_AXES, -1)[:, :count], prompt_lengths[:count]

    def batch(self, shape: StepShape, chunks: Sequence[Chunk] = ()) -> PagedBatch:
        """Without `chunks` it is valid for any step of this shape."""
        starts, lengths, table_rows, slots, *_ = self._inputs.fields
        stops = accumulate(chunk.stop - chunk.start for chunk in chunks)
        prefills = [
            Prefill(slice(stop - (chunk.stop - chunk.start), stop), chunk.stop, chunk.row)
            for chunk, stop in zip(chunks, stops, strict=True)
            if chunk.stop - chunk.start > 1
        ]
        recurrent = [field[: shape.sequences] for field in self._inputs.recurrent]
        batch = PagedBatch(
            query_starts=starts[: shape.sequences + 1],
            context_lengths=lengths[: shape.sequences],
            table_rows=table_rows[: shape.sequences],
            block_tables=self._tables.on_device,
            slots=slots[: shape.tokens],
            prefills=prefills,
            recurrent=RecurrentBatch(*recurrent) if recurrent else None,
            lookahead=self._inputs.lookahead[: shape.tokens] if self._two_way else None,
        )
        if not self._windows:
            return batch
        slots = self._inputs.window_slots[: shape.tokens]
        windowed = replace(batch, block_tables=self._windows.on_device, slots=slots)
        return replace(batch, windowed=windowed)

    def adapters(self, shape: StepShape) -> Tensor:
        """Each token's slot, once `fill_inputs` has run."""
        return self._inputs.adapters[: shape.tokens]

    def _advance_states(
        self, chunks: list[Chunk], state_lengths: np.ndarray, draft_counts: np.ndarray
    ) -> None:
        """Fills a `RecurrentBatch`. Chunks that follow one of their own row are its drafts."""
        state_lengths[:], draft_counts[:], leader = -1, 0, 0
        for sequence, chunk in enumerate(chunks):
            if sequence and chunk.row == chunks[leader].row:
                draft_counts[leader] += 1
                continue
            row, leader = self._rows[chunk.row], sequence
            state_lengths[sequence] = chunk.start if row.state_length is None else row.state_length
            row.state_length = chunk.stop

    def _describe(self, chunks: list[Chunk], shape: StepShape) -> np.ndarray:
        """[6, sequences]: each one's row, start, stop, prompt length, position shift and adapter.

        A decode step is padded with sequences of one token. In a mixed step one sequence takes all
        the padding, and the rest are empty.
        """
        table = np.zeros((shape.sequences, 6), np.int64)
        rows = (self._rows[chunk.row] for chunk in chunks)
        if chunks:
            table[: len(chunks)] = [
                (x.row, x.start, x.stop, row.prompt_length, row.positions.final_shift, row.adapter)
                for x, row in zip(chunks, rows, strict=True)
            ]
        spare = table[len(chunks) :]
        spare[:, 0] = self._spare_row
        if shape.is_mixed:
            spare[:1, 2] = shape.tokens - (table[:, 2] - table[:, 1]).sum()
        else:
            spare[:, 2] = 1
        return table.T

    def _rules_on_device(self, rules: Shared[TokenRules] | None) -> DeviceRules:
        """One copy serves all of a request's rows."""
        if rules and rules not in self._rules:
            self._rules[rules] = DeviceRules.of(rules.value, self._device)
        return self._rules[rules] if rules else DeviceRules()

    def _write_tokens(self, offsets: list[int], values: Tensor) -> None:
        self._tokens.view(-1).index_copy_(0, upload(offsets, self._device), values)


def _mark_images(lookahead: np.ndarray, chunk: Chunk, spans: list[MediaSpan]) -> None:
    """Lets each of a chunk's tokens see the rest of its image."""
    for span in spans:
        if rows := span.rows_within(chunk.start, chunk.stop):
            first = span.start + rows.start - chunk.start
            lookahead[first : first + len(rows)] = np.arange(len(rows))[::-1]
