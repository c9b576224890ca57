"""Detects conditions that make a load test's figures misleading."""

import itertools

from .report import Report, Run
from .samples import Sample, kind_of
from .spool import Spool

MAX_LATE_S = 0.05
MAX_TEMPLATE_TOKENS = 64  # the chat template's prefix is cached even for a new prompt


def notes_on(samples: list[Sample], spool: Spool, cold: bool) -> list[str]:
    failures: dict[str, str] = {}
    for number, sample in enumerate(samples, 1):
        if failure := sample.failure:
            failures.setdefault(kind_of(failure), f"first on request {number}: {failure.message}")
    notes = [f"{kind}, {first}" for kind, first in failures.items()]
    answered = [sample for sample in samples if not sample.failure]
    uncounted = short = cached = 0
    for sample in answered:
        forced = spool.conversations[sample.conversation][sample.turn].forced_tokens
        uncounted += sample.output_tokens is None
        short += sample.output_tokens is not None and sample.output_tokens < (forced or 0)
        cached += cold and sample.turn == 0 and (sample.cached_tokens or 0) > MAX_TEMPLATE_TOKENS
    counted = {
        "came with no usage, so token rates and inter-token latency are unknown.": uncounted,
        "ended before max_tokens: the server ignores ignore_eos, or its context is full.": short,
        "had a prompt that should be new, yet came from the cache. Was --salt reused?": cached,
    }
    notes += [f"{n} of {len(answered)} answers {text}" for text, n in counted.items() if n]
    if (late_s := max(sample.late_s for sample in samples)) > MAX_LATE_S:
        notes.append(
            f"The harness sent up to {late_s:.2f} s late, and the latencies include that. "
            "Give it a core of its own."
        )
    return notes


def unequal_work(report: Report) -> list[str]:
    """Why servers that ran the same workload cannot be compared. Empty if they can."""
    problems = []
    for workload, runs in report.by_workload().items():
        servers = dict.fromkeys(run.server for run in runs)
        for first, second in itertools.combinations(servers, 2):
            ours, theirs = ({r.load: r for r in runs if r.server == s} for s in (first, second))
            shared = [load for load in ours if load in theirs]
            if not shared:
                problems.append(f"{workload}: {first} and {second} never ran at the same load.")
            problems += [
                f"{workload}, {load}: {first} and {second} {difference}."
                for load in shared
                for difference in _differences(ours[load], theirs[load])
            ]
    return problems


def _differences(first: Run, second: Run) -> list[str]:
    counts = len(first.samples), len(second.samples)
    if first.digest != second.digest or counts[0] != counts[1]:
        return [f"were sent different requests ({counts[0]} and {counts[1]})"]
    differences = []
    pairs = list(zip(first.samples, second.samples, strict=True))
    # A sweep overloads the server on purpose, and its result already counts the failures.
    if not first.swept and any(bool(a.failure) != bool(b.failure) for a, b in pairs):
        answered = f"{first.summary.answered} and {second.summary.answered}"
        differences.append(f"answered different requests ({answered})")
    pairs = [(a, b) for a, b in pairs if not a.failure and not b.failure]
    for field in ("prompt_tokens", "output_tokens"):
        name = field.replace("_", " ")
        tokens = [(getattr(a, field), getattr(b, field)) for a, b in pairs]
        if any(None in pair for pair in tokens):
            differences.append(f"did not both count their {name}")
        elif unequal := sum(a != b for a, b in tokens):
            ours, theirs = map(sum, zip(*tokens, strict=True))
            differences.append(
                f"differ in {name} on {unequal} of {len(pairs)} requests ({ours} and {theirs})"
            )
    return differences
