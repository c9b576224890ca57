"""The line for each request, and the periodic one. Of a client's text they hold only its id."""

import time
from collections.abc import Iterator

from msgspec.structs import asdict

from ..errors import EngineCrashed, RequestTimeout
from .activity import Activity
from .trace import TIMED_PHASES, Phase, Trace

SLOW_READER_S = 1.0
LONG_S = 5.0  # an age or a silence that is worth telling


def describe_request(trace: Trace) -> str:
    lanes = trace.lanes
    milliseconds = {phase: round(trace.seconds[phase] * 1000) for phase in TIMED_PHASES}
    phases = " + ".join(f"{phase} {count / 1000:.3f}" for phase, count in milliseconds.items())
    parts = [
        f"Request {trace.id} {_outcome(trace)}: {trace.prompt_tokens} prompt tokens "
        f"({trace.cached_tokens} cached, {trace.image_tokens} image), "
        f"{sum(lane.output_tokens for lane in lanes)} output"
        + (f" in {len(lanes)} answers" if len(lanes) > 1 else ""),
        f"{sum(milliseconds.values()) / 1000:.3f} s = {phases}",
    ]
    if trace.resumptions:
        parts.append(f"resumed {trace.resumptions} time(s)")
    if (waited := trace.seconds["send"]) >= SLOW_READER_S:
        parts.append(f"then {waited:.1f} s waiting for its reader")
    return "; ".join(parts)


def _outcome(trace: Trace) -> str:
    if trace.finished:
        reasons = sorted({str(lane.finish_reason) for lane in trace.lanes})
        return f"finished ({', '.join(reasons) or 'tokenize'})"
    phase = trace.stopped_in or trace.phase
    if not trace.error:
        return f"cancelled in {phase}"
    if trace.error is RequestTimeout:
        return f"timed out in {phase}"
    refused = phase in ("fetch", "preprocess") and trace.error is not EngineCrashed
    return f"{'refused' if refused else 'failed'} ({trace.error.code}) in {phase}"


class Summary:
    """Each line covers the time since the last."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._last_at, self._last = time.monotonic(), self._read()

    def line(self) -> str | None:
        """None if no request is open, and none has ended since the last."""
        now, counts = time.monotonic(), self._read()
        grown = {name: count - self._last[name] for name, count in counts.items()}
        elapsed_s, self._last_at, self._last = now - self._last_at, now, counts
        if not (self._activity.open or grown["ended_requests"]):
            return None
        running, waiting = self._activity.running_and_waiting()
        parts = [f"Running {running}, waiting {waiting}, ended {grown['ended_requests']}"]
        parts += _work(grown, elapsed_s)
        parts.append(f"KV cache {self._activity.kv_usage():.1%}")
        phases = [_crowd(*each, now) for each in self._activity.by_phase().items() if each[1]]
        parts.append(f"open: {', '.join(phases)}" if phases else "now idle")
        if not self._activity.core_is_up:
            parts.append("the engine is restarting")
        elif (silence_s := now - self._activity.clock.stepped_at) >= LONG_S:
            parts.append(f"no step has finished for {silence_s:.0f} s")
        return "; ".join(parts)

    def _read(self) -> dict[str, float]:
        return asdict(self._activity.totals()) | asdict(self._activity.counts)


def _work(grown: dict[str, float], elapsed_s: float) -> Iterator[str]:
    """Leaves out each ratio that had nothing to count."""
    prefill, decode = grown["prefill_tokens"], grown["generated_tokens"]
    yield (
        f"prefill {prefill} tokens ({prefill / elapsed_s:.0f}/s), "
        f"decode {decode} ({decode / elapsed_s:.0f}/s)"
    )
    needed_items = grown["encoded_items"] + grown["reused_items"]
    ratios = [
        ("batch {:.1f}", grown["batched_sequences"], grown["batches"]),
        ("vision batch {:.1f}", grown["encoded_items"], grown["encoder_batches"]),
        ("prefix hits {:.0%}", grown["prefix_hits"], grown["prefix_queries"]),
        ("encoder hits {:.0%}", grown["reused_items"], needed_items),
        ("drafts accepted {:.0%}", grown["accepted_tokens"], grown["drafted_tokens"]),
    ]
    if known := [form.format(part / whole) for form, part, whole in ratios if whole]:
        yield ", ".join(known)
    if grown["preemptions"]:
        yield f"{grown['preemptions']} preempted"


def _crowd(phase: Phase, traces: list[Trace], now: float) -> str:
    oldest = traces[0]
    age_s = now - oldest.arrived_at
    named = f" (the oldest, {oldest.id}, came {age_s:.0f} s ago)" if age_s >= LONG_S else ""
    return f"{len(traces)} in {phase}{named}"
