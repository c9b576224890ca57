"""The measurements of each request (a sample), and a run's summary statistics."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

import numpy as np
from msgspec import Struct

from ..client import HUNG, Failure, Reply

Latency = Literal["first-token", "inter-token", "pause", "total"]
Goals = dict[Latency, float]  # upper limits, in seconds

LATENCIES: dict[Latency, str] = {
    "first-token": "First token",
    "inter-token": "Inter-token",
    "pause": "Longest pause",
    "total": "Total",
}


class Sample(Struct, frozen=True, kw_only=True):
    """One request. Its latencies count from the time at which it was planned, not sent."""

    conversation: int
    turn: int = 0
    planned_s: float  # since the run began
    late_s: float = 0.0  # from then until it was sent
    total_s: float = 0.0
    first_token_s: float | None = None
    inter_token_s: float | None = None  # the mean, over the tokens after the first
    pause_s: float | None = None  # the longest between two chunks
    chunks: int = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    failure: Failure | None = None

    @classmethod
    def of(
        cls, reply: Reply, conversation: int, turn: int, planned_at: float, began: float
    ) -> Self:
        times, usage = reply.output_times, reply.usage
        later_tokens = (usage.completion_tokens or 0) / reply.choices - 1
        inter_token_s = None
        # An answer that came in one chunk has no measurable inter-token latency.
        if len(times) > 1 and later_tokens > 0:
            inter_token_s = (max(reply.finished_at or 0, times[-1]) - times[0]) / later_tokens
        return cls(
            conversation=conversation,
            turn=turn,
            planned_s=planned_at - began,
            late_s=reply.sent_at - planned_at,
            total_s=reply.ended_at - planned_at,
            first_token_s=None if reply.failure else reply.first_token_at - planned_at,
            inter_token_s=inter_token_s,
            pause_s=float(np.diff(times).max()) if len(times) > 1 else None,
            chunks=len(times) or 1,  # with no output, the finish chunk counts
            prompt_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            cached_tokens=(details := usage.prompt_tokens_details) and details.cached_tokens,
            failure=reply.failure,
        )

    def latency(self, name: Latency) -> float | None:
        return getattr(self, f"{name.replace('-', '_')}_s")

    def meets(self, goals: Goals) -> bool:
        """A one-chunk answer meets gap goals. One without `usage` fails an inter-token goal."""
        if self.failure or ("inter-token" in goals and self.output_tokens is None):
            return False
        return all((self.latency(name) or 0) <= seconds for name, seconds in goals.items())


class Percentiles(Struct, frozen=True):
    p50: float
    p90: float
    p99: float


class Summary(Struct, frozen=True, kw_only=True):
    """Latencies and tokens are of the answered requests. None means that it is not known."""

    requests: int
    answered: int
    within_goals: int
    hung: int
    errors: dict[str, int]  # by kind
    duration_s: float
    latency_s: dict[Latency, Percentiles]
    requests_per_s: float
    output_tokens_per_s: float | None
    goodput_per_s: float
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    tokens_per_chunk: float | None
    most_in_flight: int
    most_late_s: float

    @property
    def good_share(self) -> float:
        return self.within_goals / max(self.requests, 1)


def summarize(samples: list[Sample], goals: Goals) -> Summary:
    answered = [sample for sample in samples if not sample.failure]
    errors = Counter(kind_of(sample.failure) for sample in samples if sample.failure)
    hung = errors.pop(HUNG, 0)
    within_goals = sum(sample.meets(goals) for sample in samples)
    duration_s = max(sample.planned_s + sample.total_s for sample in samples)
    output_tokens = _total(sample.output_tokens for sample in answered)
    chunks = sum(sample.chunks for sample in answered)
    return Summary(
        requests=len(samples),
        answered=len(answered),
        within_goals=within_goals,
        hung=hung,
        errors=dict(errors),
        duration_s=duration_s,
        latency_s={
            name: Percentiles(*np.percentile(values, [50, 90, 99], method="inverted_cdf").tolist())
            for name in LATENCIES
            if (values := latencies(samples, name))
        },
        requests_per_s=len(answered) / duration_s,
        output_tokens_per_s=output_tokens and output_tokens / duration_s,
        goodput_per_s=within_goals / duration_s,
        prompt_tokens=_total(sample.prompt_tokens for sample in answered),
        output_tokens=output_tokens,
        cached_tokens=_total(sample.cached_tokens for sample in answered),
        tokens_per_chunk=output_tokens / chunks if output_tokens and chunks else None,
        most_in_flight=_most_in_flight(samples),
        most_late_s=max(sample.late_s for sample in samples),
    )


def latencies(samples: list[Sample], name: Latency) -> list[float]:
    values = (sample.latency(name) for sample in samples if not sample.failure)
    return [value for value in values if value is not None]


def kind_of(failure: Failure) -> str:
    return f"{failure.kind} {failure.code}" if failure.code else failure.kind


def _total(counts: Iterable[int | None]) -> int | None:
    """None if any count is unknown, since a partial sum would mislead."""
    total = None
    for count in counts:
        if count is None:
            return None
        total = (total or 0) + count
    return total


def _most_in_flight(samples: list[Sample]) -> int:
    starts = np.sort([sample.planned_s + sample.late_s for sample in samples])
    ends = np.sort([sample.planned_s + sample.total_s for sample in samples])
    return int((np.arange(1, len(samples) + 1) - ends.searchsorted(starts, "right")).max())
