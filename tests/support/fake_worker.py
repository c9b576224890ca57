"""A worker with hashes for tensors. Any wrong block, span or position changes its tokens."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from vergence.engine.protocol import BLOCK_SIZE, Chunk, EncoderItem, NewRow, Sample, StepResult

VOCABULARY = 12
CRASHES = 100  # a prompt token that kills the worker
CORRUPTS = 101  # one that makes the logits non-finite
NAN = "nan"
REPEATS = 2  # a seed whose answer mostly goes round in a circle, as lookup can predict


class WorkerCrash(Exception):
    pass


def item(number, tokens=8, patches=4):
    return EncoderItem(b"item %d" % number, np.array([number], np.uint8), patches, tokens)


def embedding(encoder_item, row):
    return hash((int(encoder_item.pixels[0]), row, 0))


def next_token(state, sampling, output_index):
    value = hash((state, sampling.seed, output_index))
    if sampling.seed == REPEATS and value // VOCABULARY % 10:
        return 4 + output_index % 7
    return value % VOCABULARY


def first_state(limits, prompt, spans):
    """In a two-way prompt, every key depends on the whole of it."""
    return hash((*prompt, *spans)) if limits.two_way_prompts else 0


def undisturbed(limits, prompt, spans, items, sampling):
    """The right answer, worked out with no blocks, chunks or caches."""
    inputs = list(prompt)
    by_digest = {each.digest: each for each in items}
    for span in spans:
        rows = [embedding(by_digest[span.digest], row) for row in range(span.length)]
        inputs[span.start : span.stop] = rows
    state, output = first_state(limits, prompt, spans), []
    for value in inputs:
        state = hash((state, hash((state, value))))
    while True:
        output.append(next_token(state, sampling, len(output)))
        if output[-1] in sampling.stop_token_ids or len(output) == sampling.max_tokens:
            return output
        state = hash((state, hash((state, output[-1]))))


@dataclass
class _Row:
    request: NewRow
    tokens: list
    blocks: list = field(default_factory=list)
    window_blocks: list = field(default_factory=list)
    recurrent: tuple = (0, 0)  # the tokens that it has seen, and their hash


class FakeWorker:
    """Also asserts that every plan keeps to the limits."""

    def __init__(self, limits):
        self.limits = limits
        self.kv = [None] * (limits.kv_blocks * BLOCK_SIZE)
        self.window_kv = [None] * (limits.window_blocks * BLOCK_SIZE)
        self.rows = {}
        self.snapshots = [None] * limits.state_snapshots
        self.embeddings = {}
        self.paused = {}  # each item, and the patches of work that it still needs
        self.compile_steps, self.compiles = 2, Counter()

    def step(self, plan):
        self.compiles.update(plan.grammars)
        for row in plan.freed_rows:
            del self.rows[row]
        for digest in plan.evicted:
            del (self.paused if digest in self.paused else self.embeddings)[digest]
        encoded = self._encode(plan.encode) if plan.encode else False
        for new in plan.new_rows:
            assert new.row < self.limits.step_sequences and new.row not in self.rows
            assert not new.sampling.grammar or self._is_compiled(new.sampling.grammar)
            self.rows[new.row] = _Row(new, list(new.tokens))
            if new.snapshot is not None:
                self.rows[new.row].recurrent = self.snapshots[new.snapshot]
        assert sum(chunk.stop - chunk.start for chunk in plan.chunks) <= self.limits.step_tokens
        assert sum(1 + len(chunk.draft) for chunk in plan.chunks) <= self.limits.step_sequences
        self.window_reads = set()
        samples = [self._check_draft(chunk) for chunk in plan.chunks]
        slow = {x.row: 0.03 for x in plan.chunks if self.rows[x.row].request.sampling.grammar}
        return StepResult(samples, 0, list(map(self._is_compiled, plan.grammars)), slow, encoded)

    def _is_compiled(self, grammar):
        return self.compiles[grammar] >= self.compile_steps

    def _encode(self, work):
        limits, done = self.limits, list(work.items)
        assert len(work.items) <= limits.step_items and not (work.items and work.advance)
        assert sum(each.patches for each in work.items) <= limits.step_patches
        for digest in work.completed:
            each, left = self.paused.pop(digest)
            assert left <= 0, "completed too early"
            done.append(each)
        for each in done:
            assert each.digest not in {*self.embeddings, *self.paused}, "encoded twice"
            self.embeddings[each.digest] = [embedding(each, row) for row in range(each.tokens)]
        assert sum(map(len, self.embeddings.values())) <= limits.encoder_cache_tokens
        if not (advance := work.advance):
            return False
        assert advance.patches <= limits.step_patches_while_streaming
        assert bool(advance.item) != (advance.digest in self.paused)
        each, left = self.paused.get(advance.digest) or (advance.item, advance.item.patches)
        self.paused[each.digest] = each, left - advance.patches
        assert sum(x.patches for x, _ in self.paused.values()) <= 4 / 3 * limits.max_item_patches
        return left <= advance.patches

    def _check_draft(self, chunk):
        """Like a real worker, it also writes the keys of tokens that prove wrong."""
        row, samples = self.rows[chunk.row], self._run(chunk)
        request, right, states = row.request, 0, [row.recurrent]
        if chunk.snapshot is not None:
            self.snapshots[chunk.snapshot] = row.recurrent
        assert len(chunk.draft) <= self.limits.draft_tokens
        assert chunk.stop + len(chunk.draft) < request.prompt_length + request.sampling.max_tokens
        if samples == "corrupt" or not chunk.draft:
            return samples
        for at, token in enumerate(chunk.draft, chunk.stop):
            row.tokens[at] = token
            samples += self._run(Chunk(chunk.row, at, at + 1, []))
            states.append(row.recurrent)
        while right < len(chunk.draft) and samples[right].token == chunk.draft[right]:
            right += 1
        row.tokens[chunk.stop :] = [sample.token for sample in samples[: right + 1]]
        row.recurrent = states[right]
        return samples[: right + 1]

    def _run(self, chunk):
        row = self.rows[chunk.row]
        request = row.request
        row.blocks += chunk.new_blocks
        row.window_blocks += chunk.new_window_blocks
        assert chunk.start < chunk.stop <= len(row.tokens)
        if self.limits.two_way_tokens:
            assert not any(span.start < chunk.stop < span.stop for span in request.spans)
        assert chunk.stop >= request.prompt_length or not self.limits.two_way_prompts
        state = first_state(self.limits, row.tokens[: request.prompt_length], request.spans)
        for position in range(chunk.stop):
            if position == chunk.start and self.limits.recurrent:  # the blocks are not enough
                assert row.recurrent[0] == position
                if state != NAN and row.recurrent[1] != state:
                    state = row.recurrent[1]
            slot = row.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
            if position >= chunk.start:
                value = self._input(row, position)
                if value == CRASHES:
                    raise WorkerCrash
                self.kv[slot] = NAN if value == CORRUPTS else hash((state, value))
            if self.limits.window and position > chunk.start - self.limits.window:
                self._visit_window(row, position, self.kv[slot], position >= chunk.start)
            state = NAN if NAN in (state, self.kv[slot]) else hash((state, self.kv[slot]))
        samples, row.recurrent = [], (chunk.stop, state)
        if chunk.stop == len(row.tokens):
            row.tokens.append(
                next_token(state, request.sampling, chunk.stop - request.prompt_length)
            )
            samples.append(Sample(row.tokens[-1]))
        return "corrupt" if state == NAN else samples

    def _visit_window(self, row, position, value, writes):
        """The sliding windows' blocks must hold what the main ones do. Chunks run at once."""
        slot = row.window_blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
        if writes:
            assert slot not in self.window_reads
            self.window_kv[slot] = value
        self.window_reads.add(slot)
        assert self.window_kv[slot] == value

    def _input(self, row, position):
        for span in row.request.spans:
            if span.start <= position < span.stop:
                return self.embeddings[span.digest][position - span.start]
        return row.tokens[position]
