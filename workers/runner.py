"""Carries out the core's plans on one device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..engine.protocol import Chunk, Encode, Limits, NewRow, Plan, Sampling
from ..engine.specs import ModelSpec
from ..kernels.ops import Ops
from .encoder import MediaEmbeddings
from .hardware.stopwatch import Stopwatch
from .hardware.transfer import Download
from .layers.linear import MediaRows, StepInputs
from .models import Network
from .ranks import Ranks
from .rows import RowTable
from .sampling.draws import Draws, PendingStep
from .sampling.grammar import Grammars


class Runner:
    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        ops: Ops[Any, Any],
        ranks: Ranks,
        limits: Limits,
        grammars: Grammars,
        recorded_sizes: list[int],
        report_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """A decode step is padded to the next of `recorded_sizes`, and replays a recording."""
        self._network = network
        self._decoder = network.decoder
        self._decoder.allocate_cache(limits.kv_blocks + 1)  # padding writes to the last
        self._media = MediaEmbeddings(network.vision, spec.embedding_width, ops, ranks)
        self._rows = RowTable(limits, ops.device)
        self._ops = ops
        self._ranks = ranks
        self._grammars = grammars
        self._report_progress = report_progress
        tokens, decoder = limits.step_tokens, spec.decoder
        self._x = torch.empty(tokens, decoder.width, dtype=ops.dtype, device=ops.device)
        self._cos, self._sin = torch.empty(2, tokens, decoder.head_dim // 2, device=ops.device)
        self._recorded_sizes = recorded_sizes
        self._recordings: dict[int, Callable[[], Tensor]] = {}
        self._previous = PendingStep(Download(ops.device))

    def warm_up(self, record_all: bool) -> bool:
        """Runs a token through the model, and says whether its logits were finite."""
        # The largest first, so that the others fit in the memory that it leaves.
        for size in reversed(self._recorded_sizes) if record_all else ():
            self._record(size)
            self._report_progress()
        row = NewRow(0, [0], 1, [], Sampling(max_tokens=1))
        step = self.launch(Plan(new_rows=[row], chunks=[Chunk(0, 0, 1, [0])]))
        return step.result().samples != ["corrupt"]

    def launch(self, plan: Plan) -> PendingStep:
        """Queues a step on the device. At most two may be launched whose results are not yet in."""
        self._media.evict(plan.evicted)
        encoding = self._encode(plan.encode) if plan.encode else None
        for new_row in plan.new_rows:
            self._assign(new_row)
        step = self._draw(plan.chunks) if plan.chunks else PendingStep(Download(self._ops.device))
        step.encoding = encoding
        return step

    def _encode(self, work: Encode) -> Stopwatch:
        stopwatch = Stopwatch(self._ops.device)
        self._media.encode(work)
        stopwatch.stop()
        return stopwatch

    def _draw(self, chunks: list[Chunk]) -> PendingStep:
        logits = self._forward(self._rows.spread_drafts(chunks)).float()
        if any(self._rows[chunk.row].grammar for chunk in chunks):
            self._previous.result()  # its tokens decide the masks; the device is busy meanwhile
        self._previous = Draws(logits, chunks, self._rows, self._ranks)
        return self._previous

    def _assign(self, new: NewRow) -> None:
        sampling = new.sampling
        positions = self._network.positions(new.spans, new.prompt_length + sampling.max_tokens)
        output = new.tokens[new.prompt_length :]
        grammar = self._grammars.start(sampling.grammar, output) if sampling.grammar else None
        self._rows.assign(new, positions, grammar)
        self._report_progress()  # a grammar may take seconds to compile

    def _forward(self, chunks: list[Chunk]) -> Tensor:
        """The logits after each chunk's last token."""
        if size := self._recorded_size(chunks):
            replay = self._recordings.get(size) or self._record(size)
            self._embed(chunks, padding=size - len(chunks))
            return replay()[: len(chunks)]
        tokens, media = self._embed(chunks, padding=0)
        x, step = self._inputs(len(chunks), tokens, media)
        return self._decoder.logits(self._decoder(x, step)[step.batch.query_starts[1:] - 1])

    def _recorded_size(self, chunks: list[Chunk]) -> int | None:
        for chunk in chunks:
            spans = self._rows[chunk.row].spans
            if chunk.stop - chunk.start > 1 or (spans and chunk.start < spans[-1].stop):
                return None
        return next((size for size in self._recorded_sizes if size >= len(chunks)), None)

    def _record(self, size: int) -> Callable[[], Tensor]:
        self._embed([], padding=size)  # recording may run the step, which must then harm nothing
        x, step = self._inputs(size, size, [])
        decoder = self._decoder
        self._recordings[size] = self._ops.record(lambda: decoder.logits(decoder(x, step)))
        return self._recordings[size]

    def _inputs(
        self, sequences: int, tokens: int, media: list[MediaRows]
    ) -> tuple[Tensor, StepInputs]:
        batch = self._rows.batch(sequences, tokens)
        return self._x[:tokens], StepInputs(self._cos[:tokens], self._sin[:tokens], batch, media)

    def _embed(self, chunks: list[Chunk], padding: int) -> tuple[int, list[MediaRows]]:
        """Fills the step's input buffers. Returns its tokens, and which of them are media."""
        ids, positions, prompt_lengths = self._rows.lay_out(chunks, padding)
        tokens, at, media = len(ids), 0, []
        self._x[:tokens] = self._decoder.embed(ids)
        self._cos[:tokens], self._sin[:tokens] = self._decoder.rotary(positions, prompt_lengths)
        for chunk in chunks:
            row = self._rows[chunk.row]
            if chunk.start < row.prompt_length:
                media += self._media.merge(self._x, at, row.spans, range(chunk.start, chunk.stop))
            at += chunk.stop - chunk.start
        return tokens, media
