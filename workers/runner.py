"""The model runner: carries out the core's plans on one device."""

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
from .layers import MediaRows, StepInputs
from .models import Network
from .ranks import Ranks
from .rows import RowTable
from .sampling.grammar import Grammars
from .sampling.step import PendingStep, SamplingStep

IDLE_COMPILE_WAIT_S = 0.01  # in a step with nothing else to do, so that the core does not spin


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
        """Decode steps are recorded (on a GPU, captured as CUDA graphs) at `recorded_sizes`.

        A step is padded to the next of those batch sizes, and replays that recording.
        """
        self._network = network
        self._decoder = network.decoder
        # Padding writes to a spare block and a spare row, after the scheduler's.
        self._decoder.allocate_cache(limits.kv_blocks + 1, limits.step_sequences + 1)
        self._media = MediaEmbeddings(network.vision, spec, ops, ranks)
        self._rows = RowTable(limits, ops.device)
        self._ops = ops
        self._ranks = ranks
        self._grammars = grammars
        self._report_progress = report_progress
        # A recording reads its inputs from fixed addresses.
        tokens, decoder = limits.step_tokens, spec.decoder
        self._x = torch.empty(tokens, decoder.width, dtype=ops.dtype, device=ops.device)
        self._cos_sin = {
            rope: torch.empty(2, tokens, rope.dim // 2, device=ops.device).unbind()
            for rope in decoder.ropes
        }
        self._recorded_sizes = recorded_sizes if network.recordable else []
        self._recordings: dict[int, Callable[[], Tensor]] = {}
        self._previous = PendingStep(Download(ops.device))

    def warm_up(self, record_all: bool) -> bool:
        """Runs a token through the model, and says whether its logits were finite."""
        # The largest first, so that the smaller ones can reuse its memory.
        for size in reversed(self._recorded_sizes) if record_all else ():
            self._record(size)
            self._report_progress()
        row = NewRow(0, [0], 1, [], Sampling(max_tokens=1))
        step = self.launch(Plan(new_rows=[row], chunks=[Chunk(0, 0, 1, [0])]))
        return step.result().samples != ["corrupt"]

    def launch(self, plan: Plan) -> PendingStep:
        """Queues a step on the device. At most MAX_PLANS_IN_FLIGHT may be unfinished."""
        self._rows.free(plan.freed_rows)
        self._media.evict(plan.evicted)
        encoding, encoded = self._encode(plan.encode) if plan.encode else (None, False)
        for new_row in plan.new_rows:
            self._assign(new_row)
        step = self._sample(plan.chunks) if plan.chunks else PendingStep(Download(self._ops.device))
        step.encoding, step.encoded = encoding, encoded
        if plan.grammars:
            idle = not (plan.chunks or plan.encode)
            step.compiled = self._grammars.compile(plan.grammars, IDLE_COMPILE_WAIT_S * idle)
        return step

    def _encode(self, work: Encode) -> tuple[Stopwatch, bool]:
        stopwatch = Stopwatch(self._ops.device)
        encoded = self._media.encode(work)
        stopwatch.stop()
        return stopwatch, encoded

    def _sample(self, chunks: list[Chunk]) -> PendingStep:
        logits = self._forward(self._rows.expand_drafts(chunks)).float()
        if any(self._rows[chunk.row].grammar for chunk in chunks):
            self._previous.result()  # the masks depend on its tokens; this step's forward is queued
        self._previous = SamplingStep(logits, chunks, self._rows, self._grammars, self._ranks)
        return self._previous

    def _assign(self, new: NewRow) -> None:
        sampling = new.sampling
        positions = self._network.positions(new.spans)
        output = new.tokens[new.prompt_length :]
        grammar = self._grammars.start(sampling.grammar, output) if sampling.grammar else None
        self._rows.assign(new, positions, grammar)
        self._report_progress()  # replaying a long output through a grammar takes a while

    def _forward(self, chunks: list[Chunk]) -> Tensor:
        """The logits after each chunk's last token."""
        if size := self._recorded_size(chunks):
            replay = self._recordings.get(size) or self._record(size)
            self._prepare_inputs(chunks, padding=size - len(chunks))
            return replay()[: len(chunks)]
        tokens, media = self._prepare_inputs(chunks, padding=0)
        x, step = self._input_views(len(chunks), tokens, media)
        return self._decoder.logits(self._decoder(x, step)[step.batch.query_starts[1:] - 1])

    def _recorded_size(self, chunks: list[Chunk]) -> int | None:
        """The padded batch size; None unless every chunk is one token that is not media."""
        for chunk in chunks:
            spans = self._rows[chunk.row].spans
            if chunk.stop - chunk.start > 1 or (spans and chunk.start < spans[-1].stop):
                return None
        return next((size for size in self._recorded_sizes if size >= len(chunks)), None)

    def _record(self, size: int) -> Callable[[], Tensor]:
        self._prepare_inputs([], padding=size)  # all padding, since recording may also run the step
        x, step = self._input_views(size, size, [])
        decoder = self._decoder
        self._recordings[size] = self._ops.record(lambda: decoder.logits(decoder(x, step)))
        return self._recordings[size]

    def _input_views(
        self, sequences: int, tokens: int, media: list[MediaRows]
    ) -> tuple[Tensor, StepInputs]:
        batch = self._rows.batch(sequences, tokens)
        cos_sin = {rope: (cos[:tokens], sin[:tokens]) for rope, (cos, sin) in self._cos_sin.items()}
        return self._x[:tokens], StepInputs(cos_sin, batch, media)

    def _prepare_inputs(self, chunks: list[Chunk], padding: int) -> tuple[int, list[MediaRows]]:
        """Fills the step's input buffers. Returns the token count, and which tokens are media."""
        ids, positions, prompt_lengths = self._rows.fill_inputs(chunks, padding)
        tokens, offset, media = len(ids), 0, []
        self._x[:tokens] = self._decoder.embed(ids)
        for rope, values in self._decoder.cos_sin(positions, prompt_lengths).items():
            cos, sin = self._cos_sin[rope]
            cos[:tokens], sin[:tokens] = values
        for chunk in chunks:
            row = self._rows[chunk.row]
            if chunk.start < row.prompt_length:
                scheduled = range(chunk.start, chunk.stop)
                media += self._media.merge(self._x, offset, row.spans, scheduled)
            offset += chunk.stop - chunk.start
        return tokens, media
