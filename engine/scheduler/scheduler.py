"""Decides what each step computes. It does no I/O and has no phases.

Workers run plans in order. So a row or block may go to another request as soon as it is released:
what a plan still in flight writes there lands before its new owner's values.
"""

from collections import OrderedDict
from dataclasses import dataclass

from msgspec.structs import replace

from ..protocol import (
    BLOCK_SIZE,
    Chunk,
    Fault,
    Limits,
    NewRow,
    Output,
    Plan,
    Sample,
    Stats,
    StepResult,
)
from .blocks import BlockPool, blocks_for
from .encoder_planner import VisionPlanner
from .prefix_cache import Prefixes
from .request import Request, Run
from .speculation import drafts_for


@dataclass(frozen=True, slots=True)
class Step:
    """A plan, and what the scheduler needs to make sense of its result."""

    plan: Plan
    runs: list[Run]  # one for each chunk
    cached_tokens: dict[int, int]  # for each request that it admits


class Scheduler:
    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self._limits = limits
        self._pool = BlockPool(limits.kv_blocks)
        self._prefixes = Prefixes(self._pool, prefix_caching)
        self._vision = VisionPlanner(limits)
        # Both are indexed by Request.background, and hold the oldest first.
        self._waiting: list[OrderedDict[int, Request]] = [OrderedDict(), OrderedDict()]
        self._running: list[dict[int, Run]] = [{}, {}]
        self._free_rows = list(reversed(range(limits.step_sequences)))
        self._checking_drafts: Step | None = None  # until it ends, some rows' lengths are unknown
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
            pinned_items=self._vision.cache.pinned_items,
            reused_items=self._vision.reused_items,
        )

    def add(self, request: Request) -> None:
        self._waiting[request.background][request.id] = request

    def cancel(self, request_id: int) -> None:
        for queue in self._waiting:
            queue.pop(request_id, None)
        for runs in self._running:
            if run := runs.get(request_id):
                self._end(run)

    def plan(self) -> Step | None:
        """The next step, which may be planned while earlier ones run; None if it would be empty."""
        if self._checking_drafts:
            return None
        self._grow()
        interactive, background = self._waiting
        admitted = self._admit(interactive)
        if not interactive:
            admitted += self._admit(background)
        new_rows = [_new_row(run) for run in admitted]
        cached_tokens = {run.request.id: run.planned for run in admitted}
        runs = self._by_precedence()
        encode = self._vision.plan(runs)
        chunks = self._cut_chunks(runs)
        if not (admitted or encode or chunks):
            return None
        drafts = {} if encode else drafts_for(chunks, self._limits)
        for run, draft in drafts.items():
            chunks[run] = self._with_draft(run, chunks[run], draft)
        plan = Plan(self._vision.cache.take_evicted(), encode, new_rows, list(chunks.values()))
        step = Step(plan, list(chunks), cached_tokens)
        self._checking_drafts = step if drafts else None
        return step

    def complete(self, step: Step, result: StepResult) -> list[Output]:
        if step is self._checking_drafts:
            self._checking_drafts = None
        self._count(step.plan, result)
        outputs = []
        for run, chunk, samples in zip(step.runs, step.plan.chunks, result.samples, strict=True):
            if run.ended:
                continue
            if isinstance(samples, str):
                outputs.append(self._fail(run, samples))
            elif samples:
                outputs.append(self._accept(run, chunk, samples))
            else:
                self._prefixes.cache(run, computed=chunk.stop)
        return outputs

    def _count(self, plan: Plan, result: StepResult) -> None:
        counts = self._counts
        counts.batches += bool(plan.chunks)
        counts.batched_sequences += len(plan.chunks)
        counts.encoder_s += result.encoder_s
        if plan.encode and plan.encode.items:
            counts.encoder_batches += 1
            counts.encoded_items += len(plan.encode.items)

    def _by_precedence(self) -> list[Run]:
        interactive, background = self._running
        return [*interactive.values(), *background.values()]

    def _grow(self) -> None:
        """Gives each run the blocks for its next token, at the expense of the last in line."""
        runs = self._by_precedence()
        for run in runs:
            while run.capacity < run.target and not run.ended:
                if self._pool.available:
                    run.add_blocks(self._pool.allocate(1))
                else:
                    self._preempt(runs.pop())

    def _preempt(self, run: Run) -> None:
        self._end(run)
        self.add(run.request)
        self._waiting[run.request.background].move_to_end(run.request.id, last=False)
        self._counts.preemptions += 1

    def _admit(self, queue: OrderedDict[int, Request]) -> list[Run]:
        """Starts a queue's requests in order, until one does not fit."""
        admitted = []
        for request in queue.values():
            if (hits := self._prefixes.find(request)) is None:
                continue
            if not self._make_room(request, hits):
                break
            admitted.append(self._start(request, hits))
        for run in admitted:
            del queue[run.request.id]
        return admitted

    def _make_room(self, request: Request, hits: list[int]) -> bool:
        """The whole prompt gets its blocks at once, and each run is left one to grow into."""
        needed = blocks_for(len(request.tokens)) - len(hits)
        while not self._free_rows or needed + self._run_count > self._pool.available_beside(hits):
            if request.background or not self._running[True]:
                return False
            self._preempt(next(reversed(self._running[True].values())))
        return True

    def _start(self, request: Request, hits: list[int]) -> Run:
        self._pool.share(hits)
        blocks = hits + self._pool.allocate(blocks_for(len(request.tokens)) - len(hits))
        row, planned = self._free_rows.pop(), len(hits) * BLOCK_SIZE
        run = Run(request, row, planned, target=len(request.tokens), cached_blocks=len(hits))
        run.add_blocks(blocks)
        self._running[request.background][request.id] = run
        self._vision.admit(run)
        self._prefixes.promise(run)
        return run

    def _cut_chunks(self, runs: list[Run]) -> dict[Run, Chunk]:
        """Shares out the token budget: one for each run that can move, the rest in order."""
        horizons = self._vision.horizons()
        runs = [run for run in runs if run.planned < horizons.get(run, run.target)]
        spare = self._limits.step_tokens - len(runs)
        chunks, prefills, prefill_tokens = {}, 0, 0
        for run in runs:
            request, start, stop = run.request, run.planned, run.target
            if start < request.prompt_length or stop > start + 1:
                stop = min(horizons.get(run, stop), start + 1 + spare)
                spare -= stop - start - 1
                prefills, prefill_tokens = prefills + 1, prefill_tokens + stop - start
                self._vision.unpin_before(run, stop)
            chunks[run] = Chunk(run.row, start, stop, run.unsent_blocks)
            run.planned, run.unsent_blocks = stop, ()
            if stop == run.target < request.max_length - 1:
                run.target += 1
        self._counts.prefill_tokens += prefill_tokens
        self._counts.decode_tokens += len(runs) - prefills
        return chunks

    def _with_draft(self, run: Run, chunk: Chunk, draft: list[int]) -> Chunk:
        """A draft is cut short rather than take the block that another run will grow into."""
        wanted = blocks_for(chunk.stop + len(draft)) - len(run.blocks)
        spare = self._pool.available - self._run_count
        run.add_blocks(self._pool.allocate(max(min(wanted, spare), 0)))
        new_blocks, run.unsent_blocks = (*chunk.new_blocks, *run.unsent_blocks), ()
        return replace(chunk, new_blocks=new_blocks, draft=draft[: run.capacity - chunk.stop])

    def _accept(self, run: Run, chunk: Chunk, samples: list[Sample]) -> Output:
        output = run.request.extend(samples)
        if chunk.draft:
            self._settle_draft(run, len(chunk.draft), accepted=len(output.samples) - 1)
        computed = len(run.request.tokens) - 1
        if computed // BLOCK_SIZE > run.cached_blocks:
            self._prefixes.cache(run, computed)
        if output.finish_reason:
            self._end(run)
        return output

    def _settle_draft(self, run: Run, drafted: int, accepted: int) -> None:
        run.planned += accepted
        run.target += accepted
        self._counts.drafted_tokens += drafted
        self._counts.accepted_tokens += accepted
        self._counts.decode_tokens += accepted
        if accepted < drafted:
            run.request.lookup.missed()

    def _fail(self, run: Run, fault: Fault) -> Output:
        distrusted = fault == "corrupt"  # then so may be anything that it read
        if distrusted:
            self._pool.uncache(run.blocks)
        self._end(run)
        for digest in run.request.items if distrusted else ():
            self._vision.cache.discard(digest)
        return Output(run.request.id, [], fault)

    def _end(self, run: Run) -> None:
        """The one path by which a run gives up all it holds."""
        run.ended = True
        del self._running[run.request.background][run.request.id]
        self._free_rows.append(run.row)
        self._pool.release(run.blocks)
        self._prefixes.release(run)
        self._vision.release(run)


def _new_row(run: Run) -> NewRow:
    request = run.request
    tokens = request.tokens.copy()
    return NewRow(run.row, tokens, request.prompt_length, request.spans, request.sampling)
