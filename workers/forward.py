"""Runs a step's tokens through the decoder: eagerly, or padded to a shape that was recorded."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.protocol import BLOCK_SIZE, Chunk, Limits, NewRow, Sampling
from ..engine.scheduler.blocks import blocks_for
from ..engine.specs import ModelSpec
from ..kernels.checks.trials import TOLERANCES
from ..kernels.ops import Ops, PagedBatch
from .encoder import MediaEmbeddings
from .layers import MediaRows, StepInputs
from .models import Network
from .models.decoder import Decoder
from .rope_tables import RopeTables
from .rows import RowTable, StepShape

Forward = Callable[[], Tensor]

logger = logging.getLogger("vergence")


class ForwardPass:
    """A recording (on a GPU, a CUDA graph) reads its inputs from fixed addresses.

    That of a decode step gives logits. That of a mixed step gives hidden states, since the head
    needs only a few of its rows.
    """

    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        ops: Ops[Any, Any],
        limits: Limits,
        rows: RowTable,
        media: MediaEmbeddings,
        shapes: Sequence[StepShape],
    ) -> None:
        self._network, self._decoder, self._ops = network, network.decoder, ops
        self._rows, self._media = rows, media
        self._vocab_size = spec.decoder.vocab_size
        self._longest_row = min(limits.max_model_len, limits.kv_blocks * BLOCK_SIZE)
        self._pools, self._last_adapter = bool(spec.pooling), len(spec.adapters)
        usable = (shape for shape in shapes if shape.is_mixed or not self._pools)
        self.shapes = sorted(usable) if network.recordable else []
        self._recordings: dict[StepShape, Forward] = {}

        tokens, width = limits.step_tokens, spec.decoder.width
        self._x = torch.empty(tokens, width, dtype=ops.dtype, device=ops.device)
        self._rope = RopeTables(network.decoder, spec.decoder, tokens, ops.device)
        self._layer_inputs = self._x.new_empty(tokens, spec.decoder.layer_inputs_width)
        most = max((shape.tokens for shape in self.shapes if shape.is_mixed), default=0)
        self._deepstack = self._x.new_zeros(most, spec.embedding_width - width)

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """The logits after each chunk's last token; for pooling, every token's hidden state."""
        exact = StepShape(sum(chunk.stop - chunk.start for chunk in chunks), len(chunks))
        shape = self._recorded_shape(chunks, exact)
        with self._network.adapters.using(self._rows.adapters(shape or exact)):
            return self._replay(chunks, exact, shape) if shape else self._run(chunks, exact)

    def _run(self, chunks: list[Chunk], exact: StepShape) -> Tensor:
        ids, positions, media = self._fill(chunks, exact, self._rope.fill)
        step = self._step_inputs(exact, self._rows.batch(exact, chunks), media)
        run = self._decoder.hidden_states if self._pools else self._decoder.next_logits
        return run(self._x[: exact.tokens], replace(step, ids=ids, positions=positions))

    def _replay(self, chunks: list[Chunk], exact: StepShape, shape: StepShape) -> Tensor:
        replay = self._recordings.get(shape) or self._record(shape)
        self._fill_for_replay(chunks, shape)
        result = replay()
        if self._pools:
            return self._recordable.vocabulary.normalize(result[: exact.tokens])
        if not shape.is_mixed:
            return result if shape == exact else result[: len(chunks)]
        last = self._rows.batch(exact).last_tokens
        return self._recordable.logits(result.index_select(0, last))

    def record_and_check(self, shape: StepShape) -> None:
        """For start-up, when no row or block is in use. A wrong recording is replaced by eager.

        The two run the same collectives, so the ranks need not agree on that.
        """
        with self._network.adapters.using(self._rows.adapters(shape)):
            replay, eager, results = self._record(shape), self._forward(shape), []
            for run in (replay, eager):  # the replay first, so that it cannot read the other's keys
                chunks = self._assign_trial_row(shape)
                self._fill_for_replay(chunks, shape)
                results.append(run()[: chunks[-1].stop].float().nan_to_num())
                self._rows.free([0])
        actual, expected = results
        allowed = TOLERANCES[self._ops.dtype] * expected.norm(dim=1)
        if not ((actual - expected).norm(dim=1) <= allowed).all():
            logger.warning(
                "A CUDA GRAPH FAILED ITS CHECK, so steps of %s run eagerly: answers stay right, "
                "but may be slower. Please report this, with the output of `make gpu-check`.",
                shape,
            )
            self._recordings[shape] = eager

    @property
    def _recordable(self) -> Decoder:
        assert isinstance(self._decoder, Decoder)
        return self._decoder

    def _recorded_shape(self, chunks: list[Chunk], exact: StepShape) -> StepShape | None:
        media = any(self._rows[chunk.row].has_media_from(chunk.start) for chunk in chunks)
        if media and not self._network.records_media:
            return None
        mixed = media or exact.is_mixed
        sequences = exact.sequences + mixed  # with one for the padding
        for shape in islice(self.shapes, bisect_left(self.shapes, (exact.tokens, 0)), None):
            if shape.sequences >= sequences and shape.is_mixed == mixed:
                return shape
        return None

    def _record(self, shape: StepShape) -> Forward:
        self._fill_for_replay([], shape)  # all padding, since recording may also run the step
        self._recordings[shape] = self._ops.record(self._forward(shape))
        return self._recordings[shape]

    def _forward(self, shape: StepShape) -> Forward:
        """The work of any step of this shape, on whatever the input buffers then hold."""
        x, decoder, media = self._x[: shape.tokens], self._recordable, []
        if shape.is_mixed and self._deepstack.numel():  # whose rows are zeros for text
            media = [MediaRows(slice(shape.tokens), self._deepstack[: shape.tokens], False)]
        step = self._step_inputs(shape, self._rows.batch(shape), media)
        if shape.is_mixed:
            return lambda: decoder(x, step)
        return lambda: decoder.logits(decoder(x, step))

    def _step_inputs(
        self, shape: StepShape, batch: PagedBatch, media: list[MediaRows]
    ) -> StepInputs:
        count = shape.tokens
        return StepInputs(self._rope.views(count), batch, media, self._layer_inputs[:count])

    def _fill(
        self, chunks: list[Chunk], shape: StepShape, fill_rope: Callable[[Tensor, Tensor], None]
    ) -> tuple[Tensor, Tensor, list[MediaRows]]:
        """Fills the input buffers. Returns the tokens' ids and positions, and which are media."""
        ids, positions, prompt_lengths = self._rows.fill_inputs(chunks, shape)
        self._x[: shape.tokens] = self._decoder.embed(ids)
        fill_rope(positions, prompt_lengths)
        offset, media = 0, []
        for chunk in chunks:
            if (row := self._rows[chunk.row]).has_media_from(chunk.start):
                scheduled = range(chunk.start, chunk.stop)
                media += self._media.merge(self._x, offset, row.spans, scheduled)
            offset += chunk.stop - chunk.start
        if embed := self._decoder.layer_inputs:
            self._layer_inputs[: shape.tokens] = embed(ids, self._x[: shape.tokens], media)
        return ids, positions, media

    def _fill_for_replay(self, chunks: list[Chunk], shape: StepShape) -> None:
        fill_rope = self._rope.fill if shape.is_mixed else self._rope.fill_for_text
        *_, media = self._fill(chunks, shape, fill_rope)
        if shape.is_mixed and self._deepstack.numel():
            self._deepstack[: shape.tokens].zero_()
            for each in media:
                self._deepstack[each.rows] = each.deepstack

    def _assign_trial_row(self, shape: StepShape) -> list[Chunk]:
        """Puts random tokens in row 0, and cuts them into a step unlike the one recorded."""
        length = min(shape.tokens - shape.is_mixed, self._longest_row)
        tokens = np.random.default_rng(shape).integers(self._vocab_size, size=length).tolist()
        row = NewRow(0, tokens, length, [], Sampling(max_tokens=1), adapter=self._last_adapter)
        self._rows.assign(row, self._network.positions([]), None)
        singles = min((shape.sequences - 1) // 2 if shape.is_mixed else length, length - 1)
        later = pairwise(range(length - singles, length + 1))
        blocks = [*range(blocks_for(length))]
        first = Chunk(0, 0, length - singles, blocks, new_window_blocks=blocks)
        return [first, *(Chunk(0, start, stop) for start, stop in later)]
