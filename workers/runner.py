"""The model runner: carries out the core's plans on one device."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..engine.protocol import Chunk, Encode, Limits, NewRow, Plan, Sampling
from ..engine.specs import ModelSpec
from ..kernels.ops import Ops
from .encoder import MediaEmbeddings
from .forward import ForwardPass
from .hardware.stopwatch import Stopwatch
from .hardware.transfer import Download
from .models import Network
from .pooling import PoolingStep
from .ranks import Ranks
from .rows import RowTable, StepShape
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
        recorded_shapes: Sequence[StepShape],
        report_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """A step is padded to the smallest of `recorded_shapes` that holds it, if there is one."""
        self._network = network
        # Padding writes to a spare block and a spare row, after the scheduler's. Snapshots of
        # recurrent state are the rows after that.
        self._first_snapshot = limits.step_sequences + 1
        rows = self._first_snapshot + limits.state_snapshots
        network.decoder.allocate_cache(limits.kv_blocks + 1, rows, limits.window_blocks + 1)
        self._media = MediaEmbeddings(network, spec, ops, ranks)
        self._rows = RowTable(limits, ops.device)
        self._forward = ForwardPass(
            network, spec, ops, limits, self._rows, self._media, recorded_shapes
        )
        self._logit_soft_cap = spec.decoder.logit_soft_cap
        self._pooling = spec.pooling
        self._ops = ops
        self._ranks = ranks
        self._grammars = grammars
        self._report_progress = report_progress
        self._previous = PendingStep(Download(ops.device))

    def warm_up(self, record_all: bool) -> bool:
        """Runs a token through the model, and says whether its logits were finite."""
        # The largest first, so that the smaller ones can reuse its memory.
        for shape in reversed(self._forward.shapes) if record_all else ():
            self._forward.record_and_check(shape)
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
        step = self._decode(plan.chunks) if plan.chunks else PendingStep(Download(self._ops.device))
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

    def _decode(self, chunks: list[Chunk]) -> PendingStep:
        result = self._forward(self._rows.expand_drafts(chunks))
        for chunk in chunks:
            if chunk.snapshot is not None:
                self._network.decoder.copy_state(chunk.row, self._first_snapshot + chunk.snapshot)
        if self._pooling:
            return PoolingStep(result, chunks, self._rows, self._pooling)
        return self._sample(result.float(), chunks)

    def _sample(self, logits: Tensor, chunks: list[Chunk]) -> PendingStep:
        if cap := self._logit_soft_cap:
            logits.div_(cap).tanh_().mul_(cap)
        if any(self._rows[chunk.row].grammar for chunk in chunks):
            self._previous.result()  # the masks depend on its tokens; this step's forward is queued
        self._previous = SamplingStep(
            logits, chunks, self._rows, self._grammars, self._ops, self._ranks
        )
        return self._previous

    def _assign(self, new: NewRow) -> None:
        sampling = new.sampling
        positions = self._network.positions(new.spans)
        output = new.tokens[new.prompt_length :]
        grammar = self._grammars.start(sampling.grammar, output) if sampling.grammar else None
        self._rows.assign(new, positions, grammar)
        if new.snapshot is not None:
            self._network.decoder.copy_state(self._first_snapshot + new.snapshot, new.row)
        self._report_progress()  # replaying a long output through a grammar takes a while
