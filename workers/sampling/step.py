"""Samples a step's tokens, verifies its draft tokens, and reads the result back from the device."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine.protocol import Chunk, Fault, Sample, StepResult
from ...kernels.ops import Ops
from ...kernels.sampling import Draw
from ..hardware.stopwatch import Stopwatch
from ..hardware.transfer import Download, upload
from ..ranks import Ranks
from ..rows import Row, RowTable
from .grammar import Grammars, Masks
from .sampler import ban_seconds, uniform

SLOW_ROW_S = 0.002  # the scheduler limits how many slower ones a step has
SLOWNESS_DECAY = 0.7  # for each token, since a grammar's slow masks come and go

Outcome = Sample | Fault | None  # of one row of logits; None if nothing is sampled from it


class PendingStep:
    """A launched step, which the device may still be running. This base class samples nothing."""

    encoding: Stopwatch | None = None
    encoded = False
    compiled: Sequence[bool] = ()

    def __init__(self, download: Download) -> None:
        self._download = download
        self._result: StepResult | None = None
        self._slow_rows: dict[int, float] = {}
        self._embeddings: dict[int, bytes] = {}

    def done(self) -> bool:
        return self._download.done()

    def result(self) -> StepResult:
        """Waits for the device. Safe to call again."""
        if self._result is None:
            samples, encoder_s = self._read(), self.encoding.seconds() if self.encoding else 0
            self._result = StepResult(
                samples, encoder_s, self.compiled, self._slow_rows, self.encoded, self._embeddings
            )
        return self._result

    def _read(self) -> list[list[Sample] | Fault]:
        return []


class SamplePosition(NamedTuple):
    """One token to sample."""

    logits_index: int
    row: Row
    length: int  # of the row, if the draft tokens before this one are accepted


class SamplingStep(PendingStep):
    """Samples a token for each chunk that reaches its row's end, and one after each draft token.

    A chunk's first token is appended to its row at once, even after a fault, because the next plan
    may already count on it. Later ones are appended when the result is read: the core waits for
    that before it plans a step that follows draft tokens.
    """

    def __init__(
        self,
        logits: Tensor,
        chunks: list[Chunk],
        table: RowTable,
        grammars: Grammars,
        ops: Ops[Any, Any],
        ranks: Ranks,
    ) -> None:
        """`logits` has a row for each chunk, followed by one for each of its draft tokens."""
        self._chunks = [(chunk, table[chunk.row]) for chunk in chunks]
        self._positions = list(_positions(self._chunks))
        sampling = [(chunk, row) for chunk, row in self._chunks if row.ends_with(chunk)]
        drafts = [(row.grammar, chunk.draft) for chunk, row in sampling if row.grammar]
        self._masks = grammars.masks(drafts) if drafts else None
        sums, sampled = logits.sum(-1), []  # finite only if all of a row's logits are
        if self._positions:
            # On a GPU, looking would wait for the device.
            if not (logits.is_cpu and all(map(math.isfinite, sums.tolist()))):
                logits.masked_fill_(~sums.isfinite()[:, None], 0)
            sampled = _sample_with_logprobs(logits, self._positions, self._masks, ops, ranks)
            table.append([chunk for chunk, _ in sampling], sampled[0])
        super().__init__(Download(logits.device, sums, *sampled))
        for chunk, row in sampling:
            mask_s = row.grammar.mask_s if row.grammar else 0
            if seconds := ban_seconds(row.settings, row.length) + mask_s:
                row.sampling_s = max(seconds, row.sampling_s * SLOWNESS_DECAY)
                if row.sampling_s > SLOW_ROW_S:
                    self._slow_rows[chunk.row] = row.sampling_s

    def _read(self) -> list[list[Sample] | Fault]:
        outcomes, results, start = self._outcomes(), [], 0
        for chunk, row in self._chunks:
            stop = start + 1 + len(chunk.draft)
            results.append(_verify_draft(row, chunk.draft, *outcomes[start:stop]))
            start = stop
        return results

    def _outcomes(self) -> list[Outcome]:
        sums, *sampled = self._download.lists()
        finite = list(map(math.isfinite, sums))
        outcomes: list[Outcome] = [None if is_finite else "corrupt" for is_finite in finite]
        samples = _to_samples(self._positions, *sampled) if sampled else []
        mask_failed = iter(self._masks.failed if self._masks else ())
        for (index, row, _), each in zip(self._positions, samples, strict=True):
            failed = row.grammar and next(mask_failed)
            if finite[index]:
                outcomes[index] = "grammar" if failed else each
        return outcomes


def _positions(chunks: list[tuple[Chunk, Row]]) -> Iterator[SamplePosition]:
    start = 0
    for chunk, row in chunks:
        count = 1 + len(chunk.draft)
        if row.ends_with(chunk):
            for ahead in range(count):
                yield SamplePosition(start + ahead, row, row.length + ahead)
        start += count


def _sample_with_logprobs(
    logits: Tensor,
    positions: list[SamplePosition],
    masks: Masks | None,
    ops: Ops[Any, Any],
    ranks: Ranks,
) -> list[Tensor]:
    """[tokens], or if any position wants logprobs [tokens, logprobs, top ids, top logprobs]."""

    def sample_tokens() -> Tensor:
        bitmask = upload(masks.bitmask, logits.device, torch.int32) if masks else None
        # Ranks that run different kernels could round a draw differently.
        return ranks.broadcast(ops.sample(logits, list(_draws(positions)), bitmask), source=0)

    if not (counts := _top_logprob_counts(positions)):
        return [sample_tokens()]
    reporting, rows = upload(
        [[*counts], [positions[at].logits_index for at in counts]], logits.device
    )
    logprobs = logits[rows].log_softmax(-1)  # raw: before penalties, masks and temperature
    top = logprobs.topk(min(max(counts.values()), logprobs.shape[1]))
    tokens = sample_tokens()
    return [tokens, logprobs.gather(1, tokens[reporting, None])[:, 0], top.indices, top.values]


def _draws(positions: list[SamplePosition]) -> Iterator[Draw]:
    masks = itertools.count()
    for index, row, length in positions:
        point = uniform(row.sampling, length - row.prompt_length) if row.settings.temperature else 0
        yield Draw(row.settings, index, length, point, next(masks) if row.grammar else None)


def _top_logprob_counts(positions: list[SamplePosition]) -> dict[int, int]:
    """For the index of each position that wants logprobs, how many alternatives it wants."""
    counts = (position.row.sampling.logprobs for position in positions)
    return {index: count for index, count in enumerate(counts) if count is not None}


def _to_samples(
    positions: list[SamplePosition], tokens: list[int], *logprobs: list
) -> list[Sample]:
    """From the result of `_sample_with_logprobs`, once it is on the host."""
    samples, counts = list(map(Sample, tokens)), _top_logprob_counts(positions)
    for (index, count), logprob, ids, values in zip(counts.items(), *logprobs, strict=True):
        samples[index] = Sample(tokens[index], logprob, [*zip(ids, values, strict=True)][:count])
    return samples


def _verify_draft(
    row: Row, draft: Sequence[int], first: Outcome, *later: Outcome
) -> list[Sample] | Fault:
    """Accepts samples for as long as the draft tokens equal them, and updates the row.

    A fault after the first sample is left for the next step to find: the answer may end before it.
    """
    if not isinstance(first, Sample):
        return first or []
    accepted = [first]
    for draft_token, outcome in zip(draft, later, strict=True):
        if draft_token != accepted[-1].token or not isinstance(outcome, Sample):
            break
        accepted.append(outcome)
    row.length += len(accepted) - 1
    if row.grammar:
        row.grammar.accept([each.token for each in accepted])
    return accepted
