"""Decides what each step computes. It does no I/O and has no prefill or decode phase.

Workers run plans in order. So a row or block may go to another request as soon as it is released:
what a plan still in flight writes there lands before its new owner's values.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from ..protocol import (
    BLOCK_SIZE,
    Admitted,
    Chunk,
    Compiling,
    Event,
    Fault,
    Limits,
    NewRow,
    Output,
    Outputs,
    Plan,
    Precedence,
    Preempted,
    Sample,
    Stats,
    StepResult,
)
from .blocks import BlockPool, blocks_for
from .encoder_planner import EncoderPlanner
from .grammars import GrammarCompiles
from .prefill import chunk_lengths
from .prefix_cache import PrefixCache
from .request import Request, RunningRequest
from .slow_rows import SlowRows
from .speculation import drafts_for
from .windows import Windows

# Admitting a request copies all its tokens to the workers, even cached ones, so a step stops
# admitting after this many.
ADMITTED_TOKENS_PER_STEP = 1 << 18

_place, _run_place = attrgetter("place"), attrgetter("request.place")


@dataclass(frozen=True, slots=True)
class Step:
    """A plan, with the runs that its result belongs to."""

    plan: Plan
    runs: list[RunningRequest]  # one for each chunk
    has_drafts: bool = False


class Scheduler:
    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self._limits = limits
        self._pool = BlockPool(limits.kv_blocks)
        self._windows = Windows(limits, prefix_caching) if limits.window else None
        self._prefix_cache = PrefixCache(
            self._pool, prefix_caching, limits.state_snapshots, self._windows
        )
        self._encoder = EncoderPlanner(limits)
        self._grammars = GrammarCompiles()
        self._slow_rows = SlowRows()
        # Both lists are in order of precedence.
        self._waiting: list[Request] = []
        self._running: list[RunningRequest] = []
        self._requests: dict[int, Request] = {}
        # The place of a preempted request that has left to get its pixels. It would not have fitted
        # until a run ends, so until then nothing is admitted behind it.
        self._held_place: Precedence | None = None
        self._freed_rows: list[int] = []  # since the last plan
        self._free_rows = list(reversed(range(limits.step_sequences)))
        # Until it returns, the lengths of its rows are unknown, so no other step can be planned.
        self._step_with_drafts: Step | None = None
        self._prefilling: set[int] = set()  # the running requests that have not sampled yet
        self._events: list[Event] = []
        self._counts = Stats()

    def __len__(self) -> int:
        return len(self._requests)

    def stats(self) -> Stats:
        return replace(
            self._counts,
            running=len(self._running),
            waiting=len(self._waiting),
            used_blocks=self._pool.used,
            pinned_items=self._encoder.cache.pinned_items,
            reused_items=self._encoder.reused_items,
        )

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        insort(self._waiting, request, key=_place)

    def cancel(self, request_id: int) -> None:
        if not (request := self._requests.get(request_id)):
            return
        index = bisect_left(self._waiting, request.place, key=_place)
        if self._waiting[index : index + 1] == [request]:
            del self._waiting[index], self._requests[request_id]
        else:
            self._end(self._running[bisect_left(self._running, request.place, key=_run_place)])

    def take_events(self) -> list[Event]:
        """What `plan` has done to requests since the last call, in order."""
        events, self._events = self._events, []
        return events

    def plan(self, even_if_empty: bool = False) -> Step | None:
        """The next step, which may be planned while earlier ones run."""
        if self._step_with_drafts:
            return None
        for run in self._encoder.lacking_pixels():
            self._end(run)
            self._events.append(Preempted(run.request.id, needs_pixels=True))
        self._extend_block_tables()
        new_rows = [_new_row(run) for run in self._admit()]
        encode = self._encoder.plan(self._running)
        chunks = self._schedule_chunks(self._running)
        grammars = self._grammars.take_wanted()
        if not (new_rows or encode or chunks or even_if_empty):
            return None
        drafts = {} if encode else drafts_for(chunks, self._limits)
        drafts = {run: draft for run, draft in drafts.items() if run not in self._slow_rows}
        for run, draft in drafts.items():
            chunks[run] = self._with_draft(run, chunks[run], draft)
        if windows := self._windows:
            for run, chunk in chunks.items():
                chunks[run] = replace(chunk, new_window_blocks=windows.extend(run, chunk))
            for run in chunks:  # only now, or one chunk could write what another reads
                windows.slide(run)
        evicted = self._encoder.take_evicted()
        freed_rows, self._freed_rows = self._freed_rows, []
        plan = Plan(evicted, encode, new_rows, list(chunks.values()), grammars, freed_rows)
        step = Step(plan, list(chunks), bool(drafts))
        self._step_with_drafts = step if drafts else None
        return step

    def complete(self, step: Step, result: StepResult) -> Outputs:
        if step is self._step_with_drafts:
            self._step_with_drafts = None
        self._count(step.plan, result)
        self._grammars.record(step.plan.grammars, result.compiled)
        if result.encoded and step.plan.encode and step.plan.encode.advance:
            self._encoder.finished(step.plan.encode.advance)
        self._slow_rows.record(step.runs, result.slow_rows)
        outputs, encoder_s = [], dict.fromkeys(self._prefilling, result.encoder_s)
        for run, chunk, samples in zip(step.runs, step.plan.chunks, result.samples, strict=True):
            if run.ended:
                continue
            if isinstance(samples, str):
                outputs.append(self._fail(run, samples))
            elif samples:
                outputs.append(self._accept(run, chunk, samples))
            else:
                self._prefix_cache.cache(run, computed=chunk.stop)
                if embedding := result.embeddings.get(run.row):
                    self._end(run)
                    outputs.append(Output(run.request.id, [], "stop", embedding=embedding))
        return Outputs(outputs, self.stats(), encoder_s)

    def _count(self, plan: Plan, result: StepResult) -> None:
        counts = self._counts
        counts.batches += bool(plan.chunks)
        counts.batched_sequences += len(plan.chunks)
        counts.encoder_s += result.encoder_s
        if work := plan.encode:
            counts.encoder_batches += bool(work.items) + len(work.completed)
            counts.encoded_items += len(work.items) + len(work.completed)

    def _extend_block_tables(self) -> None:
        """Gives each run a block for its next token, preempting the last in line if need be."""
        for run in self._running:  # which a preemption shortens from its end
            while run.capacity < run.num_needed and not run.ended:
                if not (self._pool.available and self._add_blocks(run, 1)):
                    self._preempt(self._running[-1])

    def _add_blocks(self, run: RunningRequest, count: int) -> int:
        """Of these available blocks, gives it as many as its sliding windows have room for."""
        if self._windows:
            count = self._windows.room_for(run, count)
        run.add_blocks(self._pool.allocate(count))
        if self._windows:
            self._windows.reserve(run)
        return count

    def _preempt(self, run: RunningRequest) -> None:
        request = run.request
        needs_pixels = bool(request.spans) and not request.items
        self._end(run)
        if needs_pixels:
            self._held_place = request.precedence
        else:
            self.add(request)
        self._counts.preemptions += 1
        self._events.append(Preempted(request.id, needs_pixels))

    def _admit(self) -> list[RunningRequest]:
        """Starts the waiting requests in order, until one does not fit."""
        admitted, index, tokens = [], 0, 0
        while index < len(self._waiting) and tokens < ADMITTED_TOKENS_PER_STEP:
            request = self._waiting[index]
            if request.precedence.background > self._waiting[0].precedence.background:
                break
            if self._running and self._held_place and request.precedence > self._held_place:
                break
            if (
                not self._request_grammar(request)
                or (hits := self._prefix_cache.find(request)) is None
            ):
                index += 1
                continue
            if (victims := self._victims_for(request, hits)) is None:
                break
            del self._waiting[index]
            for run in victims:  # they come after it, so `index` stays valid
                self._preempt(run)
            admitted.append(self._start(request, hits))
            tokens += len(request.tokens)
        return admitted

    def _request_grammar(self, request: Request) -> bool:
        """Asks the workers to compile its grammar, if need be. True once there is no need."""
        grammar = request.sampling.grammar
        if not grammar or self._grammars.is_compiled(grammar):
            return True
        if self._grammars.want(grammar) and not request.compiling:
            request.compiling = True
            self._events.append(Compiling(request.id))
        return False

    def _victims_for(self, request: Request, hits: list[int]) -> list[RunningRequest] | None:
        """The runs to preempt so that the request fits; None if all that it may are too few.

        It needs a row, blocks for all its tokens, and a block to spare for each run's next token.
        """
        needed = blocks_for(len(request.tokens)) - len(hits) + len(self._running)
        missing = needed - self._pool.available_after_sharing(hits)
        missing_windows = self._missing_window_blocks(request)
        if self._free_rows and missing <= 0 and missing_windows <= 0:
            return []
        later = self._running[bisect_left(self._running, request.place, key=_run_place) :]
        victims = [run for run in reversed(later) if request.displaces(run.request)]
        freed = self._pool.freed_by_each((run.block_table for run in victims), hits)
        for count, blocks in enumerate(freed, 1):
            missing -= blocks + 1
            missing_windows -= victims[count - 1].reserved_window_blocks
            if missing <= 0 and missing_windows <= 0:
                return victims[:count]
        return None

    def _missing_window_blocks(self, request: Request) -> int:
        if not (windows := self._windows):
            return 0
        needed = windows.share_of(blocks_for(len(request.tokens))) + len(self._running)
        return needed - windows.unreserved

    def _start(self, request: Request, hits: list[int]) -> RunningRequest:
        self._pool.share(hits)
        blocks = hits + self._pool.allocate(blocks_for(len(request.tokens)) - len(hits))
        row, cached_tokens = self._free_rows.pop(), len(hits) * BLOCK_SIZE
        run = RunningRequest(request, row, cached_tokens, len(request.tokens), len(hits))
        run.add_blocks(blocks)
        if self._windows:
            self._windows.admit(run)
        insort(self._running, run, key=_run_place)
        self._prefilling.add(request.id)
        self._prefix_cache.admit(run)
        has_media = self._encoder.admit(run)
        self._events.append(Admitted(request.id, cached_tokens, has_media))
        return run

    def _schedule_chunks(self, runs: list[RunningRequest]) -> dict[RunningRequest, Chunk]:
        """One token for each run that is ready, and the rest of the budget for prefills."""
        ready_until = self._encoder.ready_until()
        runs = [run for run in runs if run.num_scheduled < ready_until.get(run, run.num_needed)]
        runs = self._slow_rows.take_turns(runs)
        wanted = {
            run: min([ready_until.get(run, run.num_needed), *run.snapshot_points])
            - run.num_scheduled
            for run in runs
            if run.num_scheduled < run.request.prompt_length
            or run.num_scheduled + 1 < run.num_needed
        }
        lengths = chunk_lengths(wanted, len(runs) - len(wanted), self._limits) if wanted else {}
        if not all(lengths.values()):
            runs = [run for run in runs if lengths.get(run, 1)]
            lengths = {run: length for run, length in lengths.items() if length}
        for run, length in lengths.items():
            self._encoder.unpin_before(run, run.num_scheduled + length)
        chunks = {}
        for run in runs:
            stop = run.num_scheduled + lengths.get(run, 1)
            due = stop in run.snapshot_points
            snapshot = self._prefix_cache.take_snapshot(run) if due else None
            chunks[run] = Chunk(run.row, run.num_scheduled, stop, run.unsent_blocks, (), snapshot)
            run.num_scheduled, run.unsent_blocks = stop, ()
            if stop == run.num_needed < run.request.max_length - 1:
                run.num_needed += 1
        self._counts.prefill_tokens += sum(lengths.values())
        self._counts.decode_tokens += len(runs) - len(lengths)
        return chunks

    def _with_draft(self, run: RunningRequest, chunk: Chunk, draft: list[int]) -> Chunk:
        """A draft is shortened rather than take the block that another run needs next."""
        wanted = blocks_for(chunk.stop + len(draft)) - len(run.block_table)
        spare = self._pool.available - len(self._running)
        self._add_blocks(run, max(min(wanted, spare), 0))
        new_blocks, run.unsent_blocks = (*chunk.new_blocks, *run.unsent_blocks), ()
        return replace(chunk, new_blocks=new_blocks, draft=draft[: run.capacity - chunk.stop])

    def _accept(self, run: RunningRequest, chunk: Chunk, samples: list[Sample]) -> Output:
        output = run.request.extend(samples)
        if output.request_id in self._prefilling:
            self._prefilling.remove(output.request_id)
            run.request.items = {}
        if chunk.draft:
            accepted = len(output.samples) - 1
            self._apply_draft_result(run, len(chunk.draft), accepted)
            count_predicted = partial(run.request.lookup.count_predicted, chunk.stop)
            if drafted := count_predicted(len(chunk.draft)):
                right = count_predicted(accepted)
                output = replace(output, predicted=(right, drafted - right))
        computed = len(run.request.tokens) - 1
        if computed // BLOCK_SIZE > run.cached_blocks:
            self._prefix_cache.cache(run, computed)
        if output.finish_reason:
            self._end(run)
        return output

    def _apply_draft_result(self, run: RunningRequest, drafted: int, accepted: int) -> None:
        run.num_scheduled += accepted
        run.num_needed += accepted
        self._counts.drafted_tokens += drafted
        self._counts.accepted_tokens += accepted
        self._counts.decode_tokens += accepted

    def _fail(self, run: RunningRequest, fault: Fault) -> Output:
        corrupt = fault == "corrupt"  # the NaNs may be in its KV blocks or its embeddings
        if corrupt:
            self._prefix_cache.discard(run)
        self._end(run)
        for span in run.request.spans if corrupt else ():
            self._encoder.cache.discard(span.digest)
        return Output(run.request.id, [], fault)

    def _end(self, run: RunningRequest) -> None:
        """The one path by which a run frees all that it holds."""
        run.ended = True
        del self._running[bisect_left(self._running, run.request.place, key=_run_place)]
        del self._requests[run.request.id]
        self._prefilling.discard(run.request.id)
        self._free_rows.append(run.row)
        self._freed_rows.append(run.row)
        self._pool.release(run.block_table)
        if self._windows:
            self._windows.release(run)
        self._prefix_cache.release(run)
        self._encoder.release(run)
        self._slow_rows.forget(run)
        self._held_place = None


def _new_row(run: RunningRequest) -> NewRow:
    request = run.request
    tokens = request.tokens.tolist()
    spans, sampling, adapter = request.spans, request.sampling, request.prompt.adapter
    return NewRow(run.row, tokens, request.prompt_length, spans, sampling, run.snapshot, adapter)
