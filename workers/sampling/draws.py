"""From a step's logits to its result, which may still be on its way from the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...engine.protocol import Chunk, Fault, Sample, StepResult
from ..hardware.stopwatch import Stopwatch
from ..hardware.transfer import Download, upload
from ..ranks import Ranks
from ..rows import Row, RowTable
from .sampler import sample

Outcome = Sample | Fault | None  # of a line of logits; None if nothing is drawn from it


class PendingStep:
    """A step with no chunks. It is done when the device has reached its end."""

    encoding: Stopwatch | None = None

    def __init__(self, download: Download) -> None:
        self._download = download
        self._result: StepResult | None = None

    def done(self) -> bool:
        return self._download.done()

    def result(self) -> StepResult:
        """Waits for the device. Safe to call again."""
        if self._result is None:
            self._result = StepResult(self._read(), self.encoding.seconds() if self.encoding else 0)
        return self._result

    def _read(self) -> list[list[Sample] | Fault]:
        return []


class Draw(NamedTuple):
    """One token to choose."""

    line: int  # of the logits
    row: Row  # as it stands if the guesses before this place are right
    forbidden: np.ndarray | None  # None without a grammar, or if that cannot go on


class Draws(PendingStep):
    """Draws a token for each chunk that reaches its row's end, and one after each drafted token.

    The first is appended to the row at once, even after a fault, since the next plan may be
    counting on it. The others are when the result is read, which a plan after drafts waits for.
    """

    def __init__(self, logits: Tensor, chunks: list[Chunk], table: RowTable, ranks: Ranks) -> None:
        """`logits` has a line for each chunk, followed by one for each token of its draft."""
        self._chunks = [(chunk, table[chunk.row]) for chunk in chunks]
        self._draws = list(_draws_of(self._chunks))
        finite, drawn = logits.sum(-1).isfinite(), []
        if self._draws:
            if not (logits.is_cpu and finite.all()):
                logits.masked_fill_(~finite[:, None], 0)
            drawn = _choose(logits, self._draws, ranks)
            table.append([chunk for chunk, row in self._chunks if row.ends_with(chunk)], drawn[0])
        super().__init__(Download(logits.device, finite, *drawn))

    def _read(self) -> list[list[Sample] | Fault]:
        outcomes, results, line = self._outcomes(), [], 0
        for chunk, row in self._chunks:
            stop = line + 1 + len(chunk.draft)
            results.append(_settle(row, chunk.draft, *outcomes[line:stop]))
            line = stop
        return results

    def _outcomes(self) -> list[Outcome]:
        finite, *drawn = self._download.lists()
        outcomes: list[Outcome] = [None if sound else "corrupt" for sound in finite]
        samples = _samples(self._draws, *drawn) if drawn else []
        for (line, row, forbidden), each in zip(self._draws, samples, strict=True):
            if finite[line]:
                outcomes[line] = "grammar" if row.grammar and forbidden is None else each
        return outcomes


def _draws_of(chunks: list[tuple[Chunk, Row]]) -> Iterator[Draw]:
    line = 0
    for chunk, row in chunks:
        count = 1 + len(chunk.draft)
        if row.ends_with(chunk):
            masks = row.grammar.forbidden_along(chunk.draft) if row.grammar else [None] * count
            for ahead, mask in enumerate(masks):
                seen = replace(row, length=row.length + ahead) if ahead else row
                yield Draw(line + ahead, seen, mask)
        line += count


def _choose(logits: Tensor, draws: list[Draw], ranks: Ranks) -> list[Tensor]:
    """The tokens; then, if any draw wants them, its logprob and the best tokens with theirs."""
    if len(draws) < len(logits):
        logits = logits[upload([draw.line for draw in draws], logits.device)]
    if not (wanted := _alternatives_wanted(draws)):
        return [_tokens(logits, draws, ranks)]
    reporting = upload([*wanted], logits.device)
    logprobs = logits[reporting].log_softmax(-1)  # the model's own, before sampling alters them
    best = logprobs.topk(min(max(wanted.values()), logprobs.shape[1]))
    tokens = _tokens(logits, draws, ranks)
    return [tokens, logprobs.gather(1, tokens[reporting, None])[:, 0], best.indices, best.values]


def _tokens(logits: Tensor, draws: list[Draw], ranks: Ranks) -> Tensor:
    masks = {at: draw.forbidden for at, draw in enumerate(draws) if draw.forbidden is not None}
    # A GPU's scans are not reproducible to the bit, so the ranks could draw differently.
    return ranks.broadcast(sample(logits, [draw.row for draw in draws], masks), source=0)


def _alternatives_wanted(draws: list[Draw]) -> dict[int, int]:
    """By the index of each draw that reports logprobs."""
    counts = (draw.row.sampling.logprobs for draw in draws)
    return {at: count for at, count in enumerate(counts) if count is not None}


def _samples(draws: list[Draw], tokens: list[int], *reports: list) -> list[Sample]:
    """From what `_choose` gave."""
    samples, wanted = list(map(Sample, tokens)), _alternatives_wanted(draws)
    for (at, count), logprob, others, values in zip(wanted.items(), *reports, strict=True):
        samples[at] = Sample(tokens[at], logprob, [*zip(others, values, strict=True)][:count])
    return samples


def _settle(
    row: Row, draft: Sequence[int], first: Outcome, *later: Outcome
) -> list[Sample] | Fault:
    """Keeps a chunk's draws as far as its draft proves right, and brings the row up to date.

    A fault after the first draw is left for the next step to find: the answer may end before it.
    """
    if not isinstance(first, Sample):
        return first or []
    kept = [first]
    for guess, outcome in zip(draft, later, strict=True):
        if guess != kept[-1].token or not isinstance(outcome, Sample):
            break
        kept.append(outcome)
    row.length += len(kept) - 1
    if row.grammar:
        row.grammar.accept([each.token for each in kept])
    return kept
