"""Shares a step's token budget among prefills, so that a long prompt holds up nobody."""

from collections.abc import Mapping

from ..protocol import Limits
from .request import RunningRequest


def chunk_lengths(
    wanted: Mapping[RunningRequest, int], decodes: int, limits: Limits
) -> dict[RunningRequest, int]:
    """How many of the tokens that they want the runs get, in a step with `decodes` other tokens.

    Each gets one. The prompt that is nearest its end may take half of the rest, and what remains
    goes to the runs in order. If images must be whole, a run that has reached one gets all of it
    first, or else nothing.
    """
    spare = limits.step_tokens - decodes - len(wanted)
    lengths, whole = dict.fromkeys(wanted, 1), 0
    for run in wanted if limits.two_way_tokens else ():
        if span := run.request.prompt.span_around(run.num_scheduled + 1):
            extra = span.stop - run.num_scheduled - 1
            # Beside streams, images take turns once the step is as long as it should be.
            full = decodes and whole >= (limits.prefill_tokens_while_streaming or spare + 1)
            lengths[run] = 0 if full or whole + extra > spare else 1 + extra
            whole += extra * bool(lengths[run])
    if decodes and limits.prefill_tokens_while_streaming:
        spare = min(spare, limits.prefill_tokens_while_streaming)
    spare = max(spare - whole, 0)
    nearest = min(wanted, key=lambda run: (run.request.urgency, run.num_needed - run.num_scheduled))
    for run, share in [(nearest, 0.5), *((run, 1) for run in wanted)]:
        # Far into a long prompt, attention makes a token cost as much as several.
        price = max(1, run.num_scheduled / (limits.costly_positions or limits.max_model_len))
        extra = min(wanted[run] - lengths[run], int(spare * share / price))
        if limits.two_way_tokens:
            stop = run.num_scheduled + lengths[run] + extra
            span = run.request.prompt.span_around(stop)
            extra = extra - (stop - span.start if span else 0) if lengths[run] else 0
        lengths[run] += extra
        spare -= extra * price
    return lengths
