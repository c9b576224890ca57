"""Formats a report's figures and notes, for both the terminal and the HTML page."""

from .report import Report, Run, Sweep
from .samples import LATENCIES, Goals

UNKNOWN = "-"
HIDDEN_TOKENS_NOTE = (
    "There were fewer chunks than tokens. Any tokens that show no text, as is common past an "
    "answer's natural end, count as a pause unless the request asks for logprobs."
)


def rows(runs: list[Run]) -> dict[str, list[str]]:
    """Each figure's name, and its value in each run."""
    columns = [_column(run) for run in runs]
    table = {name: [column[name] for column in columns] for name in columns[0]}
    return {name: cells for name, cells in table.items() if set(cells) != {UNKNOWN}}


def remarks(report: Report) -> list[str]:
    notes = [
        f"{run.server}, {run.workload}, {run.load}: {note}"
        for run in report.runs
        for note in run.notes
    ]
    has_hidden_tokens = any(
        "pause" in run.summary.latency_s and (run.summary.tokens_per_chunk or 0) > 1
        for run in report.runs
    )
    return [*report.notes, *notes, *[HIDDEN_TOKENS_NOTE] * has_hidden_tokens]


def goal_lines(report: Report) -> list[str]:
    servers: dict[str, dict[str, None]] = {}
    for run in report.runs:
        servers.setdefault(_goals(run.goals), {})[run.server] = None
    if len(servers) == 1:
        return [f"Goodput counts {goals}." for goals in servers]
    return [f"For {', '.join(names)}, goodput counts {goals}." for goals, names in servers.items()]


def sweep_line(sweep: Sweep) -> str:
    passed, failed = sweep.bracket.highest_passed, sweep.bracket.lowest_failed
    share = f"{sweep.attainment:.0%} of requests within the goals"
    if not passed:
        verdict = f"no rate keeps {share}; the lowest tried was {failed:g} req/s"
    elif not failed:
        verdict = f"every rate keeps {share}; the highest tried was {passed:g} req/s"
    else:
        verdict = f"the highest rate with {share} is {passed:g} req/s ({failed:g} fails)"
    return f"{sweep.server}, {sweep.workload}: {verdict}."


def duration(seconds: float) -> str:
    return f"{_number(seconds * 1000)} ms" if seconds < 0.9995 else f"{_number(seconds)} s"


def _column(run: Run) -> dict[str, str]:
    summary = run.summary
    column = {
        "Answered": f"{summary.answered}/{summary.requests}",
        "Errors": str(sum(summary.errors.values())),
        "Hung": str(summary.hung),
        "Duration": duration(summary.duration_s),
        "Requests/s": _number(summary.requests_per_s),
        "Output tokens/s": _number(summary.output_tokens_per_s),
        "Goodput, req/s": _number(summary.goodput_per_s),
        "Within goals": f"{summary.good_share:.0%}" if run.goals else UNKNOWN,
    }
    for name, title in LATENCIES.items():
        percentiles = summary.latency_s.get(name)
        for rank in ("p50", "p90", "p99"):
            column[f"{title} {rank}"] = (
                duration(getattr(percentiles, rank)) if percentiles else UNKNOWN
            )
    cached, prompt, output = summary.cached_tokens, summary.prompt_tokens, summary.output_tokens
    return column | {
        "Prompt tokens": "unknown" if prompt is None else f"{prompt:,}",
        "Cache hits": "unknown" if cached is None or not prompt else f"{cached / prompt:.0%}",
        "Output tokens": "unknown" if output is None else f"{output:,}",
        "Tokens a chunk": _number(summary.tokens_per_chunk),
        "Most in flight": str(summary.most_in_flight),
    }


def _number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _goals(goals: Goals) -> str:
    if not goals:
        return "every answer, as no --goal was stated"
    return "answers with " + ", ".join(f"{name} ≤ {duration(s)}" for name, s in goals.items())
