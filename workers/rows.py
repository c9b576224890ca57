"""The persistent batch: a fixed row for each running request, which each plan updates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..engine.protocol import (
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
from .scatter import scatter
from .step_buffers import Fields, StepBuffers

# Up to this many, a loop beats NumPy, whose code the kernels have pushed out of the CPU cache.
MAX_LOOPED_TOKENS = 32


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
        self._flat_tokens = self._tokens.view(-1)
        shape = height, blocks_for(max(self._width, limits.step_tokens))
        self._tables = BlockTables(*shape, limits.kv_blocks, device)
        self._windows = BlockTables(*shape, limits.window_blocks, device) if limits.window else None
        self._two_way, self._two_way_prompts = bool(limits.two_way_tokens), limits.two_way_prompts
        self._buffers = StepBuffers(limits, device)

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
            scatter(self._tokens, offsets, tokens)
        return expanded

    def append(self, chunks: list[Chunk], tokens: Tensor) -> None:
        """Overwrites each chunk's draft with its samples. The row grows only by the first."""
        offsets = []
        for chunk in chunks:
            first = chunk.row * self._width + chunk.stop
            offsets += range(first, first + 1 + len(chunk.draft))
            self._rows[chunk.row].length += 1
        scatter(self._tokens, offsets, tokens)

    def fill_inputs(self, chunks: list[Chunk], shape: StepShape) -> tuple[Tensor, Tensor, Tensor]:
        """Fills the buffers behind `batch`. Returns each token's id, position and prompt length."""
        self._tables.extend((each.row, each.new_blocks) for each in chunks if each.new_blocks)
        if self._windows:
            self._windows.extend((each.row, each.new_window_blocks) for each in chunks)
        host, rows = self._buffers.next_host(), self._rows
        few = shape.tokens == len(chunks) <= MAX_LOOPED_TOKENS
        if few and all(chunk.start >= rows[chunk.row].prompt_length for chunk in chunks):
            self._fill_decodes(host, chunks)
        else:
            self._fill_any(host, chunks, shape)
        if len(host.state_lengths):
            self._advance_states(chunks, host.state_lengths, host.draft_counts)
        self._buffers.upload()
        inputs = self._buffers.for_tokens(shape.tokens)
        ids = self._flat_tokens.index_select(0, inputs.offsets)
        return ids, inputs.positions, inputs.prompt_lengths

    def batch(self, shape: StepShape, chunks: Sequence[Chunk] = ()) -> PagedBatch:
        """Without `chunks` it is valid for any step of this shape."""
        inputs = self._buffers.on_device
        stops = accumulate(chunk.stop - chunk.start for chunk in chunks)
        prefills = [
            Prefill(slice(stop - (chunk.stop - chunk.start), stop), chunk.stop, chunk.row)
            for chunk, stop in zip(chunks, stops, strict=True)
            if chunk.stop - chunk.start > 1
        ]
        recurrent = [
            each[: shape.sequences] for each in (inputs.state_lengths, inputs.draft_counts)
        ]
        batch = PagedBatch(
            query_starts=inputs.query_starts[: shape.sequences + 1],
            context_lengths=inputs.context_lengths[: shape.sequences],
            table_rows=inputs.table_rows[: shape.sequences],
            block_tables=self._tables.on_device,
            slots=inputs.slots[: shape.tokens],
            prefills=prefills,
            recurrent=RecurrentBatch(*recurrent) if len(inputs.state_lengths) else None,
            lookahead=inputs.lookahead[: shape.tokens] if self._two_way else None,
        )
        if not self._windows:
            return batch
        slots = inputs.window_slots[: shape.tokens]
        windowed = replace(batch, block_tables=self._windows.on_device, slots=slots)
        return replace(batch, windowed=windowed)

    def adapters(self, shape: StepShape) -> Tensor:
        """Each token's slot, once `fill_inputs` has run."""
        return self._buffers.for_tokens(shape.tokens).adapters

    def _fill_any(self, host: Fields[np.ndarray], chunks: list[Chunk], shape: StepShape) -> None:
        count, starts, lengths = shape.tokens, host.query_starts, host.context_lengths
        sequences = self._describe(chunks, shape)
        host.table_rows[: shape.sequences], firsts, lengths[: shape.sequences], *_ = sequences
        counts = lengths[: shape.sequences] - firsts
        starts[1 : shape.sequences + 1] = counts.cumsum()
        rows, _, _, prompt_lengths, shifts, adapters = sequences.repeat(counts, axis=1)
        host.prompt_lengths[:count], host.adapters[:count] = prompt_lengths, adapters
        at = np.arange(count) + (firsts - starts[: shape.sequences]).repeat(counts)
        host.slots[:count] = self._tables.slots(rows, at)
        if self._windows:
            host.window_slots[:count] = self._windows.slots(rows, at)
        host.lookahead[:count] = 0
        host.offsets[:count] = rows * self._width + at * (rows != self._spare_row)
        host.positions[:, :count] = at + shifts
        for sequence, chunk in enumerate(chunks):
            if chunk.start >= (row := self._rows[chunk.row]).prompt_length:
                continue
            own = slice(*starts[sequence : sequence + 2])
            if row.has_media_from(chunk.start):
                host.positions[:, own] = row.positions.between(chunk.start, chunk.stop)
                if self._two_way:
                    _mark_images(host.lookahead[own], chunk, row.spans)
            if self._two_way_prompts:
                host.lookahead[own] = (row.prompt_length - 1 - at[own]).clip(min=0)

    def _fill_decodes(self, host: Fields[np.ndarray], chunks: list[Chunk]) -> None:
        """Like `_fill_any`, if each chunk is one token of an answer and there is no padding."""
        for index, chunk in enumerate(chunks):
            row, at = self._rows[chunk.row], chunk.start
            host.query_starts[index + 1], host.context_lengths[index] = index + 1, chunk.stop
            host.table_rows[index], host.offsets[index] = chunk.row, chunk.row * self._width + at
            host.prompt_lengths[index], host.adapters[index] = row.prompt_length, row.adapter
            host.positions[:, index] = at + row.positions.final_shift
            host.slots[index] = self._tables.slot(chunk.row, at)
            if self._windows:
                host.window_slots[index] = self._windows.slot(chunk.row, at)
            if self._two_way:
                host.lookahead[index] = 0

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


def _mark_images(lookahead: np.ndarray, chunk: Chunk, spans: list[MediaSpan]) -> None:
    """Lets each of a chunk's tokens see the rest of its image."""
    for span in spans:
        if rows := span.rows_within(chunk.start, chunk.stop):
            first = span.start + rows.start - chunk.start
            lookahead[first : first + len(rows)] = np.arange(len(rows))[::-1]
