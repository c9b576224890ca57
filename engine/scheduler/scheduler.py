"""Decides what each step computes. It does no I/O and has no prefill or decode phase.

Workers run plans in order. So a row or block may go to another request as soon as it is released:
what a plan still in flight writes there lands before its new owner's values.
"""

from collections import OrderedDict
from dataclasses import dataclass

from msgspec.structs import replace

from ..protocol import (
    BLOCK_SIZE,
    Admitted,
    Chunk,
    Fault,
    Limits,
    NewRow,
    Output,
    Outputs,
    Plan,
    Preempted,
    Sample,
    Stats,
    StepResult,
)
from .blocks import BlockPool, blocks_for
from .encoder_planner import EncoderPlanner
from .prefix_cache import PrefixCache
from .request import Request, RunningRequest
from .speculation import drafts_for


@dataclass(frozen=True, slots=True)
class Step:
    """A plan, with the runs that its result belongs to."""

    plan: Plan
    runs: list[RunningRequest]  # one for each chunk


class Scheduler:
    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self._limits = limits
        self._pool = BlockPool(limits.kv_blocks)
        self._prefix_cache = PrefixCache(self._pool, prefix_caching)
        self._encoder = EncoderPlanner(limits)
        # Both are indexed by Request.background, and hold the oldest first.
        self._waiting: list[OrderedDict[int, Request]] = [OrderedDict(), OrderedDict()]
        self._running: list[dict[int, RunningRequest]] = [{}, {}]
        self._free_rows = list(reversed(range(limits.step_sequences)))
        # Until it returns, the lengths of its rows are unknown, so no other step can be planned.
        self._step_with_drafts: Step | None = None
        self._prefilling: set[int] = set()  # the running requests that have not sampled yet
        self._events: list[Admitted | Preempted] = []
        self._counts = Stats()

    def __len__(self) -> int:
        return sum(map(len, self._waiting)) + self._run_count

    @property
    def _run_count(self) -> int:
        return self._limits.step_sequences - len(self._free_rows)

    def stats(self) -> Stats:
        return replace(
            self._counts,
            running=self._run_count,
            waiting=sum(map(len, self._waiting)),
            used_blocks=self._pool.used,
            pinned_items=self._encoder.cache.pinned_items,
            reused_items=self._encoder.reused_items,
        )

    def add(self, request: Request) -> None:
        self._waiting[request.background][request.id] = request

    def cancel(self, request_id: int) -> None:
        for queue in self._waiting:
            queue.pop(request_id, None)
        for runs in self._running:
            if run := runs.get(request_id):
                self._end(run)

    def take_events(self) -> list[Admitted | Preempted]:
        """What `plan` has done to requests since the last call, in order."""
        events, self._events = self._events, []
        return events

    def plan(self) -> Step | None:
        """The next step, which may be planned while earlier ones run; None if it would be empty."""
        if self._step_with_drafts:
            return None
        self._extend_block_tables()
        interactive, background = self._waiting
        admitted = self._admit(interactive)
        if not interactive:
            admitted += self._admit(background)
        new_rows = [_new_row(run) for run in admitted]
        runs = self._by_priority()
        encode = self._encoder.plan(runs)
        chunks = self._schedule_chunks(runs)
        if not (admitted or encode or chunks):
            return None
        drafts = {} if encode else drafts_for(chunks, self._limits)
        for run, draft in drafts.items():
            chunks[run] = self._with_draft(run, chunks[run], draft)
        plan = Plan(self._encoder.cache.take_evicted(), encode, new_rows, list(chunks.values()))
        step = Step(plan, list(chunks))
        self._step_with_drafts = step if drafts else None
        return step

    def complete(self, step: Step, result: StepResult) -> Outputs:
        if step is self._step_with_drafts:
            self._step_with_drafts = None
        self._count(step.plan, result)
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
        return Outputs(outputs, self.stats(), encoder_s)

    def _count(self, plan: Plan, result: StepResult) -> None:
        counts = self._counts
        counts.batches += bool(plan.chunks)
        counts.batched_sequences += len(plan.chunks)
        counts.encoder_s += result.encoder_s
        if plan.encode and plan.encode.items:
            counts.encoder_batches += 1
            counts.encoded_items += len(plan.encode.items)

    def _by_priority(self) -> list[RunningRequest]:
        interactive, background = self._running
        return [*interactive.values(), *background.values()]

    def _extend_block_tables(self) -> None:
        """Gives each run a block for its next token, preempting the lowest priority if need be."""
        runs = self._by_priority()
        for run in runs:
            while run.capacity < run.num_needed and not run.ended:
                if self._pool.available:
                    run.add_blocks(self._pool.allocate(1))
                else:
                    self._preempt(runs.pop())

    def _preempt(self, run: RunningRequest) -> None:
        self._end(run)
        self.add(run.request)
        self._waiting[run.request.background].move_to_end(run.request.id, last=False)
        self._counts.preemptions += 1
        self._events.append(Preempted(run.request.id))

    def _admit(self, queue: OrderedDict[int, Request]) -> list[RunningRequest]:
        """Starts a queue's requests in order, until one does not fit."""
        admitted = []
        for request in queue.values():
            if (hits := self._prefix_cache.find(request)) is None:
                continue
            if not self._make_room(request, hits):
                break
            admitted.append(self._start(request, hits))
        for run in admitted:
            del queue[run.request.id]
        return admitted

    def _make_room(self, request: Request, hits: list[int]) -> bool:
        """Whether the whole prompt's blocks fit, with one to spare for each run's next token."""
        needed = blocks_for(len(request.tokens)) - len(hits)
        pool = self._pool
        while not self._free_rows or needed + self._run_count > pool.available_after_sharing(hits):
            if request.background or not self._running[True]:
                return False
            self._preempt(next(reversed(self._running[True].values())))
        return True

    def _start(self, request: Request, hits: list[int]) -> RunningRequest:
        self._pool.share(hits)
        blocks = hits + self._pool.allocate(blocks_for(len(request.tokens)) - len(hits))
        row, cached_tokens = self._free_rows.pop(), len(hits) * BLOCK_SIZE
        run = RunningRequest(request, row, cached_tokens, len(request.tokens), len(hits))
        run.add_blocks(blocks)
        self._running[request.background][request.id] = run
        self._prefilling.add(request.id)
        self._prefix_cache.mark_in_progress(run)
        has_media = self._encoder.admit(run)
        self._events.append(Admitted(request.id, cached_tokens, has_media))
        return run

    def _schedule_chunks(self, runs: list[RunningRequest]) -> dict[RunningRequest, Chunk]:
        """Shares out the token budget: one for each run that is ready, the rest by priority."""
        ready_until = self._encoder.ready_until()
        runs = [run for run in runs if run.num_scheduled < ready_until.get(run, run.num_needed)]
        spare = self._limits.step_tokens - len(runs)
        chunks, prefills, prefill_tokens = {}, 0, 0
        for run in runs:
            request, start, stop = run.request, run.num_scheduled, run.num_needed
            if start < request.prompt_length or stop > start + 1:
                stop = min(ready_until.get(run, stop), start + 1 + spare)
                spare -= stop - start - 1
                prefills, prefill_tokens = prefills + 1, prefill_tokens + stop - start
                self._encoder.unpin_before(run, stop)
            chunks[run] = Chunk(run.row, start, stop, run.unsent_blocks)
            run.num_scheduled, run.unsent_blocks = stop, ()
            if stop == run.num_needed < request.max_length - 1:
                run.num_needed += 1
        self._counts.prefill_tokens += prefill_tokens
        self._counts.decode_tokens += len(runs) - prefills
        return chunks

    def _with_draft(self, run: RunningRequest, chunk: Chunk, draft: list[int]) -> Chunk:
        """A draft is shortened rather than take the block that another run needs next."""
        wanted = blocks_for(chunk.stop + len(draft)) - len(run.block_table)
        spare = self._pool.available - self._run_count
        run.add_blocks(self._pool.allocate(max(min(wanted, spare), 0)))
        new_blocks, run.unsent_blocks = (*chunk.new_blocks, *run.unsent_blocks), ()
        return replace(chunk, new_blocks=new_blocks, draft=draft[: run.capacity - chunk.stop])

    def _accept(self, run: RunningRequest, chunk: Chunk, samples: list[Sample]) -> Output:
        output = run.request.extend(samples)
        self._prefilling.discard(output.request_id)
        if chunk.draft:
            self._apply_draft_result(run, len(chunk.draft), accepted=len(output.samples) - 1)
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
        if accepted < drafted:
            run.request.lookup.record_rejection()

    def _fail(self, run: RunningRequest, fault: Fault) -> Output:
        corrupt = fault == "corrupt"  # the NaNs may be in its KV blocks or its embeddings
        if corrupt:
            self._pool.uncache(run.block_table)
        self._end(run)
        for digest in run.request.items if corrupt else ():
            self._encoder.cache.discard(digest)
        return Output(run.request.id, [], fault)

    def _end(self, run: RunningRequest) -> None:
        """The one path by which a run frees all that it holds."""
        run.ended = True
        del self._running[run.request.background][run.request.id]
        self._prefilling.discard(run.request.id)
        self._free_rows.append(run.row)
        self._pool.release(run.block_table)
        self._prefix_cache.release(run)
        self._encoder.release(run)


def _new_row(run: RunningRequest) -> NewRow:
    request = run.request
    tokens = request.tokens.copy()
    return NewRow(run.row, tokens, request.prompt_length, request.spans, request.sampling)
