"""The line for each request, and the periodic one. Of a client's text, they hold only names."""

import re
import time
from collections.abc import Iterator

from msgspec.structs import asdict

from ..errors import EngineCrashed, RequestTimeout
from .activity import Activity
from .trace import TIMED_PHASES, Phase, RequestTrace

SLOW_READER_S = 1.0
LONG_S = 5.0  # a request's age, or the time since the last step, is shown from here on
FIELD_PATH = re.compile(r"[\w.\[\]]{1,100}", re.ASCII)  # a `param` may end in a key of the client's


def describe_request(trace: RequestTrace, names_replica: bool = False) -> str:
    choices = trace.choices
    milliseconds = {phase: round(trace.seconds[phase] * 1000) for phase in TIMED_PHASES}
    phases = " + ".join(f"{phase} {count / 1000:.3f}" for phase, count in milliseconds.items())
    parts = [
        f"Request {trace.id} {_outcome(trace)}: {trace.prompt_tokens} prompt tokens "
        f"({trace.cached_tokens} cached, {trace.image_tokens} image), "
        f"{sum(choice.output_tokens for choice in choices)} output"
        + (f" in {len(choices)} answers" if len(choices) > 1 else ""),
        f"{sum(milliseconds.values()) / 1000:.3f} s = {phases}",
    ]
    if field := FIELD_PATH.match(trace.param or ""):
        parts.append(f"param {field[0]}")
    if names_replica and trace.replica is not None:
        parts.append(f"replica {trace.replica}")
    if trace.resumptions:
        parts.append(f"resumed {trace.resumptions} time(s)")
    if (waited := trace.seconds["send"]) >= SLOW_READER_S:
        parts.append(f"then {waited:.1f} s waiting for its reader")
    return "; ".join(parts)


def request_fields(trace: RequestTrace) -> dict[str, object]:
    """The same facts, for a JSON log."""
    return {
        "request_id": trace.id,
        "outcome": _outcome(trace),
        "error": trace.error and trace.error.code,
        "replica": trace.replica,
        "prompt_tokens": trace.prompt_tokens,
        "cached_tokens": trace.cached_tokens,
        "output_tokens": sum(choice.output_tokens for choice in trace.choices),
        "seconds": {phase: round(trace.seconds[phase], 3) for phase in TIMED_PHASES},
    }


def _outcome(trace: RequestTrace) -> str:
    if trace.finished:
        reasons = sorted({str(choice.finish_reason) for choice in trace.choices})
        return f"finished ({', '.join(reasons) or 'tokenize'})"
    phase = trace.stopped_in or trace.phase
    if not trace.error:
        return f"cancelled in {phase}"
    if issubclass(trace.error, RequestTimeout):
        return f"timed out in {phase}"
    refused = phase in ("fetch", "preprocess") and trace.error is not EngineCrashed
    return f"{'refused' if refused else 'failed'} ({trace.error.code}) in {phase}"


class Summary:
    """The periodic line. Each one covers the time since the last."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._last_at, self._last = time.monotonic(), self._read()

    def line(self) -> str | None:
        """None if no request is open, and none has ended since the last."""
        now, counts = time.monotonic(), self._read()
        since_last = {name: count - self._last[name] for name, count in counts.items()}
        elapsed_s, self._last_at, self._last = now - self._last_at, now, counts
        if not (self._activity.open or since_last["ended_requests"]):
            return None
        running, waiting = self._activity.running_and_waiting()
        parts = [f"Running {running}, waiting {waiting}, ended {since_last['ended_requests']}"]
        parts += _describe_work(since_last, elapsed_s)
        parts.append(f"KV cache {self._activity.kv_usage():.1%}")
        phases = [
            _describe_phase(*each, now) for each in self._activity.by_phase().items() if each[1]
        ]
        parts.append(f"open: {', '.join(phases)}" if phases else "now idle")
        for replica, core in enumerate(cores := self._activity.cores):
            name = f"replica {replica}" if len(cores) > 1 else ""
            if not core.is_up:
                parts.append(f"{name or 'the engine'} is restarting")
            elif (silence_s := now - core.last_step_at) >= LONG_S:
                parts.append(f"no step has finished for {silence_s:.0f} s{name and ' on '}{name}")
        return "; ".join(parts)

    def _read(self) -> dict[str, float]:
        counts = asdict(self._activity.totals()) | asdict(self._activity.counts)
        return {name: count for name, count in counts.items() if isinstance(count, int)}


def _describe_work(since_last: dict[str, float], elapsed_s: float) -> Iterator[str]:
    """A ratio whose denominator is zero is left out."""
    prefill, decode = since_last["prefill_tokens"], since_last["generated_tokens"]
    yield (
        f"prefill {prefill} tokens ({prefill / elapsed_s:.0f}/s), "
        f"decode {decode} ({decode / elapsed_s:.0f}/s)"
    )
    needed_items = since_last["encoded_items"] + since_last["reused_items"]
    ratios = [
        ("batch {:.1f}", since_last["batched_sequences"], since_last["batches"]),
        ("vision batch {:.1f}", since_last["encoded_items"], since_last["encoder_batches"]),
        ("prefix hits {:.0%}", since_last["prefix_hits"], since_last["prefix_queries"]),
        ("encoder hits {:.0%}", since_last["reused_items"], needed_items),
        ("drafts accepted {:.0%}", since_last["accepted_tokens"], since_last["drafted_tokens"]),
    ]
    if known := [form.format(part / whole) for form, part, whole in ratios if whole]:
        yield ", ".join(known)
    if since_last["preemptions"]:
        yield f"{since_last['preemptions']} preempted"


def _describe_phase(phase: Phase, traces: list[RequestTrace], now: float) -> str:
    oldest = traces[0]
    age_s = now - oldest.arrived_at
    named = f" (the oldest, {oldest.id}, came {age_s:.0f} s ago)" if age_s >= LONG_S else ""
    return f"{len(traces)} in {phase}{named}"
